"""A penalty that pushes as hard as it must and no harder, judged on training batches alone."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from circe_torch.inputs import Data
from circe_torch.losses.base import Batch, without_autocast
from circe_torch.losses.layer import Layer
from circe_torch.losses.multiplier import Multiplier, Setting
from circe_torch.losses.residual_penalty import ResidualPenalty
from circe_torch.losses.task_gradient import with_gradient
from circe_torch.losses.unit import UnitObserver
from circe_torch.state import Fitted, record

_FIRST_WEIGHT = 0.01
_MAX_SHAPES = 8

_CHECK_STEPS = 250  # looking at the dependence waits for the device
_CHECKS = 3
_NOTABLE = 0.1  # a correlation beyond the tolerance
_FALLING = 0.8


@record
class Controller:
    """All that `AutoWeight` has learned: its weight, and each layer's state, by their widths."""

    weight: Tensor
    layers: dict[str, list[Layer]]
    latest: str = ""


class LayerStep(NamedTuple):
    """One layer's result: its gradient is ``relative`` times ``scale``."""

    value: Tensor
    relative: Tensor
    scale: Tensor


class AutoWeight(Fitted[Controller]):
    """Push on the features just hard enough to remove the dependence, with nothing to tune.

    The penalty is the squared norm of a matrix m of cross-covariances. This is the method of
    multipliers for the constraint ‖m‖ ≤ ``tolerance``, in time linear in the batch. Evidence adds
    up across batches, so they may be small. The push is measured in units of the task's own
    gradient, which the backward pass shows, and is never more than 20 of them. If no useful model
    meets the constraint, it settles at its bound, and a warning says so once.

    Pass a classifier's logits. It adapts in training mode only; in evaluation mode, or with
    gradients off, it returns `weight` times the penalty.

    Args:
        penalty: A `CIRCE`, `KCI`, `HSIC` or `GCM`.
        tolerance: How much `dependence` may remain. Raise it, to 0.05 say, to give up some
            invariance for accuracy.

    Example:
        >>> from circe_torch import CIRCE
        >>> target, noise = torch.randn(2, 256, generator=torch.Generator().manual_seed(0))
        >>> penalty = AutoWeight(CIRCE()).fit(target + noise, given=target)
        >>> for _ in range(50):
        ...     loss = penalty(noise, target + noise, given=target)
        >>> bool(penalty.dependence > 0.9)
        True
    """

    def __init__(self, penalty: ResidualPenalty, *, tolerance: float = 0.0) -> None:
        super().__init__()
        if not isinstance(penalty, ResidualPenalty):
            raise TypeError(
                "penalty must be a CIRCE, KCI, HSIC or GCM, which average zero under independence; "
                f"got {type(penalty).__name__}: multiply that by a fixed weight instead"
            )
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance}")
        self.penalty = penalty
        self.tolerance = float(tolerance)
        self._step_count = 0
        self._readings: list[float] | None = []
        self._compiled_step: Any = None
        self.store(Controller(torch.tensor(_FIRST_WEIGHT, dtype=torch.float32), {}))

    @property
    def is_fitted(self) -> bool:
        """Whether the penalty is fitted."""
        return self.penalty.is_fitted

    @property
    def dependence(self) -> Tensor:
        """What recent training batches show, from 0 to 1: a partial correlation, less chance."""
        parts = self._multipliers()
        if not parts:
            return torch.zeros_like(self.fitted().weight)
        probes = self.penalty.fitted(parts[0].limit.device).nuisance.probes
        return torch.stack([part.dependence(probes) for part in parts]).max()

    @property
    def push(self) -> Tensor:
        """The last step's gradient on the features, as a multiple of the task's."""
        pushes = [layer.push for layer in self._latest()]
        return torch.stack(pushes).max() if pushes else torch.zeros_like(self.fitted().weight)

    @property
    def weight(self) -> Tensor:
        """`push` in the loss's own units: the size of that gradient on one row."""
        return self.fitted().weight.clone()

    def fit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Fit the penalty, and start the evidence afresh."""
        self.penalty.fit(nuisance, given=given)
        return self._forget()

    def refit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Refit the penalty, and start the evidence afresh."""
        self.penalty.refit(nuisance, given=given)
        return self._forget()

    def forward(self, features: Data, nuisance: Data, *, given: Data = None) -> Tensor:
        """The term to add to the loss. The arguments are the penalty's.

        In training its gradient is the push, and its value the sum over layers of `weight` · m̄².
        """
        if not (self.training and torch.is_grad_enabled()):
            value = self.penalty(features, nuisance, given=given)
            return self.fitted(value.device).weight.clone() * value
        _, batch = self.penalty.read_batch(features, nuisance, given, gather=True)
        device = batch.nuisance.device
        if not len(batch.nuisance):
            return batch.zero()
        self._prepare(batch)
        # A compiled graph hides the task's gradient, if it holds the task at all.
        eager = not torch.compiler.is_compiling()
        fast = eager and self._compiled_step is None  # inference mode saves a fifth of the time
        with torch.inference_mode() if fast else torch.no_grad(), without_autocast(device):
            steps = (self._compiled_step or self._step)(batch.detach(), eager)
        terms = []
        later_pushes: list[Tensor] = []
        for x, layer, step in zip(batch.layers, self._latest(), steps, strict=True):
            gradient = step.relative * step.scale
            if eager:
                follow = layer.read_out.follow if layer.read_out else None
                observer = UnitObserver(
                    layer.unit, len(x), step.scale.clone(), layer.push.clone(), later_pushes, follow
                )
                terms.append(with_gradient(x, step.value, gradient, observer))
            else:
                terms.append(with_gradient(x, step.value, _opaque_copy(gradient)))
        if eager:
            self._watch()
        return sum(terms[1:], terms[0])

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the step. Unlike ``torch.compile``, this still sees the task's gradient."""
        self._compiled_step = torch.compile(self._step, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled_step": None}  # which is bound to this module

    def _step(self, batch: Batch, observed: bool) -> list[LayerStep]:
        """Advance each layer's state, and return its value and gradient."""
        fit, n = self.penalty.fitted(), len(batch.nuisance)
        # A row whose features are not finite shows in the value, and is otherwise unknown.
        sums = [x.sum(1, keepdim=True) for x in batch.layers]
        nans = sum(sums[1:], sums[0]).mul_(0)
        nuisance, dtype = batch.nuisance + nans, nans.dtype
        rows = fit.nuisance.probe_rows(fit.given, nuisance, batch.given, dtype)
        setting, steps, weights = self._setting(), [], []
        for x, layer in zip(batch.layers, self._latest(), strict=True):
            relative, root = layer.step(x.nan_to_num(0, 0, 0), rows, setting), x.shape[1] ** 0.5
            size = layer.unit.size(fit.nuisance.gradient / root, observed)
            weights.append(layer.push * size * root)
            value = nans.sum().addcmul_(weights[-1], layer.columns.power, value=1 / x.shape[1])
            steps.append(LayerStep(value, relative, size / n))
        self.fitted().weight.copy_(sum(weights[1:], weights[0]))
        return steps

    def _setting(self) -> Setting:
        fit = self.penalty.fitted()
        known, kernel = fit.nuisance.rows, self.penalty.moment_kernel
        share = known / (known + fit.unknown)
        return Setting(fit.nuisance.probes, kernel, self.tolerance, known, share)

    def _prepare(self, batch: Batch) -> None:
        """Make the state for layers of these widths the latest, on the batch's device."""
        fit = self.penalty.probed(batch)
        state = self.fitted(batch.nuisance.device)
        key = f"{[x.shape[1] for x in batch.layers]} {batch.layers[0].dtype}"
        if key not in state.layers and len(state.layers) == _MAX_SHAPES:
            raise ValueError(
                f"features has had over {_MAX_SHAPES} different widths, so no evidence can add up "
                "across batches: pool over the positions first"
            )
        if key not in state.layers or not state.layers[key][0].columns.suits(fit.nuisance.probes):
            setting, outputs = self._setting(), fit.given.outputs
            with torch.inference_mode(False):
                state.layers[key] = [Layer.start(x, setting, outputs) for x in batch.layers]
        if key != state.latest:
            self._fitted = replace(state, latest=key)  # on the same device

    def _latest(self) -> list[Layer]:
        state = self.fitted()
        return state.layers.get(state.latest, [])

    def _multipliers(self) -> list[Multiplier]:
        return [part for layer in self._latest() for part in layer.multipliers]

    def _watch(self) -> None:
        """Warn once if notable dependence has stopped falling."""
        self._step_count += 1
        if self._readings is None or self._step_count % _CHECK_STEPS:
            return
        if self.fitted().weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        self._readings = recent = [*self._readings[1 - _CHECKS :], float(self.dependence)]
        notable = len(recent) == _CHECKS and min(recent) > self.tolerance + _NOTABLE
        if not notable or recent[-1] < _FALLING * recent[0]:
            return
        self._readings = None
        if any(part.limit < 1 for part in self._multipliers()):
            cause = (
                "Removing it would cost the model more than the task allows: the features may have "
                "no other way to predict the target, or the target may all but fix the nuisance"
            )
        else:
            cause = (
                "More push does not remove it. It lies in rows whose features are far from their "
                "target's, as mislabelled rows are, or in groups with very few rows"
            )
        warnings.warn(
            f"the features still depend on the nuisance, with a correlation of {recent[-1]:.2f}, "
            f"after {self._step_count} steps. {cause}. The push stays bounded, at "
            f"{self.push:.1f} times the task's gradient",
            stacklevel=5,
        )

    def _forget(self) -> Self:
        self.store(Controller(self.weight, {}))
        return self

    def extra_repr(self) -> str:
        return f"dependence={self.dependence:.2f}, push={self.push:.2g}, tolerance={self.tolerance}"


@torch.library.custom_op("circe_torch::opaque_copy", mutates_args=())
def _opaque_copy(tensor: Tensor) -> Tensor:
    """Keeps a compiler from computing ``tensor`` again in the backward pass, from newer state."""
    return tensor.clone()


_opaque_copy.register_fake(lambda tensor: torch.empty_like(tensor))
