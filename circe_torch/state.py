"""Fitted state that survives checkpoints, precision casts and moves between devices."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, dataclass_transform

import torch
from torch import Tensor, nn

from circe_torch.precision import widest_float

FORMAT_VERSION = 1

T = TypeVar("T")

_RECORDS: dict[str, type] = {}
_PLAIN = (type(None), bool, int, float, str, Tensor)


class NotFittedError(RuntimeError):
    """A penalty or an embedding was used before ``fit``."""


@dataclass_transform(frozen_default=True, eq_default=False)
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that `Fitted` can store.

    The names of the class and of its fields are part of the stored format.
    """
    _RECORDS[cls.__name__] = cls
    has_repr = cls.__repr__ is not object.__repr__
    return dataclasses.dataclass(frozen=True, eq=False, repr=not has_repr)(cls)


class Fitted(nn.Module, Generic[T]):
    """A module whose ``fit`` stores one value: records, tensors and plain data, nested freely.

    The value is extra state, not a set of buffers. So its shapes may depend on the data,
    ``.half()`` cannot round it, and DDP does not broadcast it at every step.
    """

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
        tensors = [leaf for leaf in _leaves(fitted) if isinstance(leaf, Tensor)]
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

    def get_extra_state(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "fitted": self.pack(self._fitted)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["version"] > FORMAT_VERSION:
            raise ValueError(
                f"this state has format version {state['version']}, but this circe_torch reads "
                f"up to version {FORMAT_VERSION}: upgrade circe_torch"
            )
        self.store(self.unpack(state["fitted"]))

    def pack(self, value: Any) -> Any:
        """Reduce a value to what ``torch.load(weights_only=True)`` accepts."""
        return _pack(value, self._user_objects())

    def unpack(self, packed: Any) -> Any:
        """Rebuild what `pack` was given."""
        return _unpack(packed, self._user_objects())

    def _user_objects(self) -> list[object]:
        """The user's callables among the settings. A state dict refers to them by position."""
        settings = [value for name, value in vars(self).items() if not name.startswith("_")]
        return [leaf for leaf in _leaves(settings) if not isinstance(leaf, _PLAIN)]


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


def move(value: Any, device: torch.device) -> Any:
    """Copy every tensor in a nested value to ``device``."""
    if isinstance(value, Tensor):
        wide = value.dtype == torch.float64
        # A copy made while validating under inference mode must still serve in training.
        with torch.inference_mode(False):
            moved = value.to(device, widest_float(device) if wide else value.dtype)
            frozen = not torch.compiler.is_compiling() and moved.is_inference()
            return moved.clone() if frozen else moved
    if isinstance(value, dict):
        return {key: move(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(move(item, device) for item in value)
    if _is_record(value):
        return type(value)(**move(_fields(value), device))
    return value


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and type(value) in _RECORDS.values()


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _leaves(value: Any) -> Iterator[object]:
    if _is_record(value):
        value = _fields(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _pack(value: Any, user_objects: list[object]) -> Any:
    if _is_record(value):
        return {"record": type(value).__name__, "items": _pack(_fields(value), user_objects)}
    if isinstance(value, dict):
        return {"dict": {key: _pack(item, user_objects) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return type(value)(_pack(item, user_objects) for item in value)
    if isinstance(value, float):
        return float(value)  # NumPy's float64 is a float that cannot be loaded
    if isinstance(value, _PLAIN):
        return value
    for position, candidate in enumerate(user_objects):
        if candidate is value:
            return {"user_object": position, "type": type(value).__name__}
    raise TypeError(f"a state dict cannot hold a {type(value).__name__}: pickle the module instead")


def _unpack(value: Any, user_objects: list[object]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_unpack(item, user_objects) for item in value)
    if not isinstance(value, dict):
        return value
    if "record" in value:
        return _RECORDS[value["record"]](**_unpack(value["items"], user_objects))
    if "dict" in value:
        return {key: _unpack(item, user_objects) for key, item in value["dict"].items()}
    if value["user_object"] >= len(user_objects):
        raise ValueError(
            f"this state was fitted with your own {value['type']}, which a state dict does not "
            "hold: construct the module with the same kernels before loading"
        )
    return user_objects[value["user_object"]]
