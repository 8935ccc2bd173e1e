"""What validation rows say of a network: its shifted loss, and how to correct its last layer."""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from circe_torch.inputs import Variable
from circe_torch.invariance.correction import (
    HeldOut,
    fit_correction,
    independent_part,
    keep_decisions,
)
from circe_torch.invariance.dependence import Instruments, shifted_loss
from circe_torch.invariance.head import Rows, fit_model
from circe_torch.invariance.last_layer import NetworkRows, device_of, read_layer, write_layer
from circe_torch.invariance.linear import Affine, Losses, principal_components, ridge_regression
from circe_torch.invariance.shortcut import Shortcut
from circe_torch.precision import full_precision
from circe_torch.tasks import Task, widen

MIN_ROWS = 20
"""Fewer rows with a known nuisance choose and correct nothing."""

UNCORRECTED = (
    f"the last layer is not corrected: that takes {MIN_ROWS} training rows and as many validation "
    "rows whose nuisance is known, in batches that can be read again"
)

_MAX_REFERENCE_OUTPUTS = 32  # with more, the linear model would take minutes
_DEAR = 0.25  # a correction that adds this share to the shifted loss must halve the dependence


@dataclass(frozen=True)
class Validation:
    """Judges and corrects one network, by rows that may be as skewed as its training rows.

    Attributes:
        conditional: Whether dependence that the target explains is allowed.
        tolerance: The dependence that a correction may leave.
    """

    network: nn.Module
    task: Task
    losses: Losses
    shortcut: Shortcut
    conditional: bool
    tolerance: float

    def measure(self, held_out: NetworkRows) -> dict[str, float]:
        """The `shifted_loss` and the `dependence`; NaN if too few rows have a known nuisance."""
        with torch.inference_mode(False), full_precision():
            rows = self._known(held_out)
            if rows is None:
                return {"shifted_loss": math.nan, "dependence": math.nan}
            target, losses = self.task.read_target(rows.target), self._rated(held_out.output, rows)
            return {
                "shifted_loss": shifted_loss(
                    self.shortcut, rows.output, target, rows.nuisance, losses
                ),
                "dependence": self._instruments(rows).dependence(rows.output),
            }

    def correct(self, seen: NetworkRows | None, held_out: NetworkRows) -> NetworkRows:
        """Correct the last layer in place if that is worth it, and return its new rows.

        Args:
            seen: Training rows, which give the correction's directions.
            held_out: Rows with the last layer and its features, which give its size.
        """
        assert held_out.layer is not None
        assert held_out.features is not None
        with torch.inference_mode(False), full_precision():
            corrected = self._corrected_layer(read_layer(held_out.layer), seen, held_out)
        if corrected is None:
            return held_out
        output = corrected(held_out.features).to(held_out.output).view_as(held_out.output)
        changed = held_out._replace(output=output)
        before, after = self.measure(held_out), self.measure(changed)
        cost = after["shifted_loss"] - before["shifted_loss"]
        cheap = cost <= _DEAR * abs(before["shifted_loss"])
        if not (cheap or after["dependence"] < before["dependence"] / 2):  # or either is NaN
            return held_out
        write_layer(held_out.layer, corrected)
        return changed

    def _corrected_layer(
        self, layer: Affine, seen: NetworkRows | None, held_out: NetworkRows
    ) -> Affine | None:
        """The last layer's new map; `None` if the held-out rows give no reason to change it."""
        train, rows = seen and self._known(seen), self._known(held_out)
        if train is None or train.features is None or rows is None:
            warnings.warn(UNCORRECTED, stacklevel=4)
            return None
        assert rows.features is not None
        output, labels, nuisance = map(torch.cat, zip(train[:3], rows[:3], strict=True))
        both = NetworkRows(output, labels, nuisance)
        instruments, count = self._instruments(both), len(train.output)
        directions, _ = ridge_regression(
            principal_components(train.features), instruments[:count].values.to(train.features)
        )
        reference = None
        affordable = (
            rows.output.shape[1] <= _MAX_REFERENCE_OUTPUTS and both.target.unique().numel() > 1
        )
        if train.frozen is not None and rows.frozen is not None and affordable:
            linear = self._linear_outputs(both, torch.cat([train.frozen, rows.frozen]))
            reference = independent_part(linear, instruments, self.task.classifies)[count:]
        target = self.task.read_target(rows.target)
        evidence = HeldOut(
            rows.output, directions(rows.features), target, instruments[count:], reference
        )
        # A sampler may have given the classes other shares than validation rows have.
        weights = self.shortcut.class_weights(target)
        rated = self._rated(held_out.output, rows)
        correction = fit_correction(
            evidence,
            lambda outputs, target: weights * rated(outputs, target),
            self.task.classifies,
            self.tolerance,
            evidence.instruments.inliers(rows.output) if self.conditional else slice(None),
        )
        if not correction.multipliers.any():
            return None
        if self.task.classifies and rows.output.shape[1] <= 2:
            correction = keep_decisions(correction, evidence)
        return correction.fold(layer, directions)

    def _linear_outputs(self, rows: NetworkRows, frozen: Tensor) -> Tensor:
        """The cross-fitted outputs of a linear model on features that memorise nothing."""
        nuisance = Variable(rows.nuisance, self.shortcut.schema)
        read = Rows.read(self.task, frozen, nuisance, rows.target, None)
        read = replace(read, outputs=rows.output.shape[1])
        return fit_model(self.task, read, self.shortcut if self.conditional else None).held_out

    def _known(self, rows: NetworkRows) -> NetworkRows | None:
        """The rows whose nuisance is known, encoded, with outputs of shape (n, k); if enough."""
        nuisance = self.shortcut.encode(rows.nuisance)
        known = ~nuisance.isnan().any(1)
        if known.sum() < MIN_ROWS or not rows.output.isfinite().all():
            return None
        output = widen(rows.output).reshape(len(known), -1)
        features, frozen = (None if x is None else x[known] for x in (rows.features, rows.frozen))
        return NetworkRows(output[known], rows.target[known], nuisance[known], features, frozen)

    def _instruments(self, rows: NetworkRows) -> Instruments:
        given = self.task.read_target(rows.target) if self.conditional else None
        return Instruments.of(self.shortcut, rows.nuisance, given)

    def _rated(self, output: Tensor, rows: NetworkRows) -> Losses:
        """The loss on `rows`, which gets its arguments in the form and place that training gave."""
        device, dtype = device_of(self.network), widen(output).dtype
        shape, target = (-1, *output.shape[1:]), rows.target.to(device)
        return lambda outputs, _: (
            self.losses(outputs.to(device, dtype).reshape(shape), target).cpu().to(outputs.dtype)
        )
