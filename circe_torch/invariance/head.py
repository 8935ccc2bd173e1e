"""A linear model on frozen features whose output is independent of a nuisance on new rows."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from circe_torch.inputs import Data, Encoder, Schema, Variable, as_numbers, read, read_known
from circe_torch.inputs.containers import require_same_order
from circe_torch.invariance.correction import HeldOut, fit_correction
from circe_torch.invariance.dependence import Instruments
from circe_torch.invariance.linear import (
    Affine,
    Components,
    CrossFit,
    fit_linear_model,
    principal_components,
    ridge_regression,
)
from circe_torch.invariance.shortcut import Shortcut
from circe_torch.precision import full_precision
from circe_torch.state import Fitted, record
from circe_torch.tasks import Task, describe_collapse, find_task, widen

MIN_ROWS = 20
MAX_FEATURES = 16_384  # their covariance takes 2 GB, and its eigenvectors minutes
_MAX_INDICATORS = 256


@record
class FrameEncoder:
    """How a frame's columns become features: numbers are scaled, and labels become indicators."""

    schema: Schema
    encoder: Encoder

    def __call__(self, frame: Data) -> Tensor:
        values = self.schema.read(frame).values
        return self.encoder(values.to(self.encoder.centre.device)).float()


@record
class HeadState:
    """output = linear(features) + score_weight · scores."""

    table: FrameEncoder | None
    linear: Affine
    score_weight: float | None

    def __call__(self, features: Tensor, scores: Tensor | None) -> Tensor:
        outputs = features @ self.linear.weight.to(features) + self.linear.bias.to(features)
        if scores is None or self.score_weight is None:
            return outputs
        if scores.shape != outputs.shape:
            raise ValueError(f"scores has shape {tuple(scores.shape)}, not {tuple(outputs.shape)}")
        return outputs + self.score_weight * scores.to(outputs)


class InvariantHead(Fitted[HeadState]):
    """A linear head for frozen embeddings, or a correction of another model's scores.

    `fit` trains a ridge-regularised linear model in which the nuisance's own prediction of the
    target is a covariate, so a shortcut earns nothing. It then subtracts as much of the features'
    prediction of the nuisance as makes the cross-fitted outputs uncorrelated with it. Both ridges
    are chosen by cross-validation. The fitted head needs no nuisance.

    Args:
        task: `"regression"`, `"binary"` (one logit per row) or `"multiclass"`.
        tolerance: How much dependence may stay, as a correlation. See `trade_off`.
        conditional: Whether dependence that the target explains is allowed (equalised odds).
            `False` asks for plain independence (demographic parity).

    Example:
        >>> target, blur, noise = torch.randn(3, 2000, generator=torch.Generator().manual_seed(0))
        >>> shortcut = target + 0.2 * noise
        >>> features = torch.stack([target + 0.5 * blur, shortcut], 1)
        >>> head = InvariantHead(task="regression").fit(features, shortcut, given=target)
        >>> slopes = head(torch.eye(2)) - head(torch.zeros(2, 2))
        >>> bool(slopes[0] > 0.7 and slopes[1].abs() < 0.15)  # least squares gives it 0.83
        True
    """

    _stored_settings = ("task", "tolerance", "conditional")

    def __init__(self, *, task: str, tolerance: float = 0.0, conditional: bool = True) -> None:
        super().__init__()
        find_task(task)
        self.task, self.conditional = task, bool(conditional)
        self.tolerance = check_tolerance(tolerance)

    def fit(self, features: Data, nuisance: Data, *, given: Data, scores: Data = None) -> Self:
        """Fit on n rows, on the CPU.

        Args:
            features: An (n, d) matrix, or a frame, whose text and categories count as labels.
            nuisance: Labels, numbers or both. NaN or None marks a row where it is unknown.
            given: The target: class indices from 0, or numbers of shape (n,) or (n, k).
            scores: Another model's logits or predicted values, to be corrected. That model must
                not have been trained on these rows.
        """
        with torch.inference_mode(False), full_precision():
            task = find_task(self.task)
            rows = Rows.read(task, features, nuisance, given, scores)
            state, held_out = Fitter(task, rows, self.conditional).solve(self.tolerance)
            self.store(replace(state, linear=rows.in_own_units(state.linear)))
            if collapse := describe_collapse(task.score(held_out, rows.target)):
                warnings.warn(f"{collapse} A higher tolerance may keep more.", stacklevel=2)
        return self

    def forward(self, features: Data, scores: Data = None) -> Tensor:
        """Logits or predicted values, of shape (n, k). Gradients reach the features."""
        state = self.fitted()
        if (scores is None) != (state.score_weight is None):
            saw = "no scores" if state.score_weight is None else "scores, so pass them here too"
            raise ValueError(f"fit saw {saw}")
        values = _matrix(features, "features") if state.table is None else state.table(features)
        if values.shape[1] != (width := len(state.linear.weight)):
            raise ValueError(f"features has {values.shape[1]} columns, but fit saw {width}")
        scores = None if scores is None else _matrix(scores, "scores")
        return self.fitted(values.device)(values, scores)

    def extra_repr(self) -> str:
        return f"task={self.task!r}, tolerance={self.tolerance}, conditional={self.conditional}"


def check_tolerance(tolerance: float) -> float:
    """The tolerance as a float, if it is a correlation."""
    if not 0 <= tolerance <= 1:
        raise ValueError(f"tolerance is a correlation, from 0 to 1; got {tolerance}")
    return float(tolerance)


@dataclass(frozen=True)
class Rows:
    """The checked arguments of a fit, on the CPU.

    Attributes:
        features: Centred and scaled by `standardiser`, of shape (n, d).
        nuisance: Only the rows where it is `known`.
    """

    table: FrameEncoder | None
    standardiser: tuple[Tensor, Tensor]
    features: Tensor
    target: Tensor
    scores: Tensor | None
    nuisance: Variable
    known: Tensor
    outputs: int

    @staticmethod
    def read(
        task: Task,
        features: Data,
        nuisance: Data,
        given: Data,
        scores: Data,
        min_rows: int = MIN_ROWS,
    ) -> "Rows":
        if given is None:
            raise ValueError(
                "given is the target, which the head learns to predict; for independence without "
                "conditioning on it, pass conditional=False"
            )
        arguments = {"features": features, "nuisance": nuisance, "given": given, "scores": scores}
        require_same_order(arguments)
        target = task.read_target(given)
        variable, _, known = read_known(nuisance, as_numbers(target), min_rows)
        table, values = _read_features(features)
        scores = None if scores is None else _read_scores(task, scores, target)
        for name, rows in ("features", values), ("scores", scores):
            if rows is not None and len(rows) != len(target):
                raise ValueError(f"{name} has {len(rows)} rows, but given has {len(target)}")
        if (target == target[0]).all():
            raise ValueError("given is constant, so there is nothing to predict")
        # A table's indicators stay as they are, so that the ridge holds rare labels back.
        spread, mean = torch.std_mean(values, 0)
        spread = spread.where((spread > 0) & (table is None), 1)
        values = (values - mean).div_(spread).float()
        variable = replace(variable, values=variable.values.cpu())
        outputs = len(task.constant(target))
        return Rows(table, (mean, spread), values, target, scores, variable, known.cpu(), outputs)

    @cached_property
    def components(self) -> Components:
        """The features' principal components."""
        return principal_components(self.features)

    def __getitem__(self, mask: Tensor) -> "Rows":
        return replace(
            self,
            features=self.features[mask],
            target=self.target[mask],
            scores=None if self.scores is None else self.scores[mask],
            nuisance=replace(self.nuisance, values=self.nuisance.values[mask[self.known]]),
            known=self.known[mask],
        )

    def in_own_units(self, linear: Affine) -> Affine:
        """A map of the standardised features, as one of the features as they came."""
        mean, spread = self.standardiser
        weight = linear.weight / spread[:, None]
        return Affine(weight, linear.bias - mean.double() @ weight)


class Fitter:
    """Finds the head for any tolerance, sharing the work that does not depend on it."""

    def __init__(self, task: Task, rows: Rows, conditional: bool) -> None:
        self.task, self.rows, self.conditional = task, rows, conditional
        target = rows.target[rows.known]
        self.shortcut = Shortcut.fit(rows.nuisance, target, task.classifies)
        given = target if conditional else None
        self.instruments = Instruments.of(self.shortcut, rows.nuisance.values, given)
        self._starts: dict[bool, tuple[CrossFit, CrossFit]] = {}

    def solve(self, tolerance: float) -> tuple[HeadState, Tensor]:
        """The head on standardised features, and its cross-fitted outputs on the fitting rows."""
        task, rows, known = self.task, self.rows, self.rows.known
        # The covariate aims at no dependence at all, so any tolerance starts from the plain model.
        controlled = self.conditional and not tolerance and rows.scores is None
        model, directions = self._start(controlled)
        outputs = model.held_out[known]
        # Without the shortcut, a stray output is a sign of a wrong label. Such rows depend on the
        # nuisance under any accurate model, and correcting for them would turn the shortcut round.
        trusted = self.instruments.inliers(outputs) if controlled else slice(None)
        held_out = HeldOut(outputs, directions.held_out, rows.target[known], self.instruments)
        correction = fit_correction(held_out, task.losses, task.classifies, tolerance, trusted)
        linear = correction.fold(model.model, directions.model)
        score_weight = None if rows.scores is None else correction.scale.item()
        predicted = directions.model(rows.features).index_put_((known,), directions.held_out)
        outputs = correction(model.held_out.double(), predicted.double())
        return HeadState(rows.table, linear, score_weight), outputs

    def _start(self, controlled: bool) -> tuple[CrossFit, CrossFit]:
        """The model to correct, and the directions to correct it in."""
        if controlled not in self._starts:
            rows = self.rows
            model = fit_model(self.task, rows, self.shortcut if controlled else None)
            features = (rows if rows.known.all() else rows[rows.known]).components
            directions = ridge_regression(features, self.instruments.values.float())
            self._starts[controlled] = model, directions
        return self._starts[controlled]


def fit_model(task: Task, rows: Rows, shortcut: Shortcut | None) -> CrossFit:
    """The uncorrected linear model, with the `shortcut`'s own prediction as a covariate."""
    if rows.scores is not None:
        nothing = torch.zeros(rows.features.shape[1] + 1, rows.scores.shape[1])
        return CrossFit(Affine(nothing[1:], nothing[0]), rows.scores)
    constant = task.constant(rows.target, rows.outputs)
    control = torch.zeros(len(rows.target), len(constant))
    if task.classifies:
        if shortcut is not None:
            control[rows.known] = shortcut.offset(rows.nuisance.values, len(constant))
        return fit_linear_model(rows.components, rows.target, task.losses, constant, control)
    spread = rows.target.std()
    if shortcut is not None:
        control[rows.known] = ((shortcut(rows.nuisance.values) - constant) / spread).float()
    target = ((rows.target - constant) / spread).float()
    fit = fit_linear_model(rows.components, target, task.losses, control[0] * 0, control)
    units = Affine(spread * torch.eye(len(constant), dtype=torch.float64), constant)
    return CrossFit(fit.model.then(units), units(fit.held_out))


def _read_features(features: Data) -> tuple[FrameEncoder | None, Tensor]:
    table = None
    if _is_matrix(features):
        values = _matrix(features, "features").detach().cpu()
        if not values.sum().isfinite():
            read(as_numbers(values), "features")  # names the first value at fault
    else:
        variable = read(features, "features")
        table = FrameEncoder(variable.schema, Encoder.fit(variable, max_indicators=_MAX_INDICATORS))
        values = table.encoder(variable.values).cpu()
    if not 0 < values.shape[1] <= MAX_FEATURES:
        raise ValueError(f"features needs 1 to {MAX_FEATURES} columns, got {values.shape[1]}")
    return table, values


def _read_scores(task: Task, scores: Data, target: Tensor) -> Tensor:
    values = read(as_numbers(scores), "scores").values.cpu()
    if values.shape[1] != (width := len(task.constant(target))):
        raise ValueError(f"scores has {values.shape[1]} columns, but this task has {width} outputs")
    if task.classifies and values.min() >= 0 and values.max() <= 1:
        raise ValueError(
            "scores lie between 0 and 1, like probabilities; pass logits, such as a scikit-learn "
            "model's decision_function, or the probabilities' logit (for several classes, log)"
        )
    return values


def _is_matrix(data: Data) -> bool:
    return isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind in "fiub")


def _matrix(data: Data, name: str) -> Tensor:
    """Numbers as (n, d), in at least float32; a tensor of these is not copied."""
    if not _is_matrix(data):
        return read(as_numbers(data), name).values
    values = (
        data if isinstance(data, Tensor) else torch.from_numpy(np.require(data, None, ["C", "W"]))
    )
    return widen(values).reshape(len(values), values.shape[1:].numel())
