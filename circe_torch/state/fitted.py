"""The base of every module that has a ``fit``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from circe_torch.state.format1 import from_format_1
from circe_torch.state.records import leaves, move
from circe_torch.state.storage import PLAIN, from_bytes, to_bytes

T = TypeVar("T")


class NotFittedError(RuntimeError):
    """A penalty or an embedding was used before ``fit``."""


class Fitted(nn.Module, Generic[T]):
    """A module whose ``fit`` stores one value: records, tensors and plain data, nested freely.

    The value is extra state, not a set of buffers. So its shapes may depend on the data,
    ``.half()`` cannot round it, and DDP does not broadcast it at every step. In a state dict it is
    the tensor ``_extra_state``.
    """

    _stored_settings: tuple[str, ...] = ()
    """The attributes that a fitted state brings along, so that it loads into a blank module."""

    def __init__(self) -> None:
        super().__init__()
        self._fitted: T | None = None
        self._fitted_device: torch.device | None = None

    @property
    def is_fitted(self) -> bool:
        """Whether ``fit`` was called or a fitted state was loaded."""
        return self._fitted is not None

    def store(self, fitted: T | None) -> None:
        """Replace the fitted value."""
        tensors = [leaf for leaf in leaves(fitted) if isinstance(leaf, Tensor)]
        devices = {tensor.device for tensor in tensors}
        ready = len(devices) == 1 and not any(tensor.is_inference() for tensor in tensors)
        self._fitted, self._fitted_device = fitted, devices.pop() if ready else None

    def fitted(self, device: torch.device | None = None) -> T:
        """Return the fitted value, moved to ``device`` if it is not there yet."""
        if self._fitted is None:
            raise NotFittedError(
                f"{type(self).__name__} is not fitted: call its .fit(..., given=...) on the "
                "training data first, or load a fitted state dict"
            )
        if device is not None and device != self._fitted_device:
            self._fitted, self._fitted_device = move(self._fitted, device), device
        return self._fitted

    def get_extra_state(self) -> Tensor:
        own = (kind for kind in type(self).__mro__ if kind.__module__.startswith("circe_torch."))
        settings = {name: getattr(self, name) for name in self._stored_settings}
        tree = {"module": next(own).__name__, "settings": settings, "fitted": self._fitted}
        return to_bytes(tree, self._user_objects())

    def set_extra_state(self, state: Tensor | dict[str, Any]) -> None:
        objects = self._user_objects()
        with torch.inference_mode(False):
            if isinstance(state, Tensor):
                tree = from_bytes(state, objects)
            else:
                tree = from_format_1(state, objects)
        if tree["fitted"] is not None:
            if tree["module"] not in (None, *(kind.__name__ for kind in type(self).__mro__)):
                raise ValueError(
                    f"this state is of a {tree['module']}, but is being loaded into a "
                    f"{type(self).__name__}: pass the one that was trained with"
                )
            self._check_loaded(tree["fitted"])
            vars(self).update(tree["settings"])
        self.store(tree["fitted"])

    def _check_loaded(self, fitted: T) -> None:
        """Refuse a stored value that does not suit this module, before anything changes."""

    def _user_objects(self) -> list[object]:
        """The user's callables among the settings. A state dict refers to them by position."""
        settings = [value for name, value in vars(self).items() if not name.startswith("_")]
        return [leaf for leaf in leaves(settings) if not isinstance(leaf, (*PLAIN, Tensor))]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, then give every part its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
