"""What the penalties do with ``given`` c: weigh pairs of rows, and regress within the batch.

`fit_conditioning` picks `Classes` or `Smooth`. Called on a batch, either gives `GivenRows`, so a
training step never asks which it has.
"""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from circe_torch.embedding.regression import kernel_on
from circe_torch.embedding.ridge import class_sums, hat_root, ridge_factor
from circe_torch.inputs import Encoder, Variable, varying_columns
from circe_torch.inputs.kinds import class_positions, distinct_rows, same_rows
from circe_torch.kernels import Delta, FeatureMap, Kernel, Matern
from circe_torch.kernels.grams import Gram, inner_products
from circe_torch.kernels.spectrum import SAMPLE_ROWS, UNEVENED, whitening
from circe_torch.kernels.standard import kernel_gram
from circe_torch.losses.lookup import Function, tabulate
from circe_torch.sampling import subsample
from circe_torch.state import record

_RANK_PER_COLUMN, _RANK, _COMPONENTS = 32, 96, 64  # of the default kernel's features
_CURVES = 8  # in a batch's regression; more would fit away the dependence that is to be measured
_BATCH_RIDGE = 0.1  # keeps that regression solvable when a batch repeats its values
_BASIS_CURVES = 12
_BASIS_CLASSES = 1024  # any further ones share a column
_LEAST_MASS = 0.02  # of the largest class's, so that a class of a few rows cannot take over


class GivenRows(Protocol):
    """One batch of ``given``."""

    def gram(self) -> Gram:
        """The (n, n) weights k(cᵢ, cⱼ) of the pairs of rows."""

    def residual(self, x: Tensor) -> Tensor:
        """(I − H)x for (n, d) ``x``, where H is a smooth regression on these rows."""

    def smoother(self, ridge: float, intercept: bool = False) -> Tensor:
        """The (n, r) matrix B with BBᵀ = K(K + λI)⁻¹, the hat matrix of these rows."""


@record
class Classes:
    """Class labels. Two rows weigh ``shared``, plus the class's squared scale if within it."""

    pivots: Tensor
    scales: Tensor  # for each class, then 0 for labels that were never seen
    shared: float

    def __call__(self, given: Tensor, dtype: torch.dtype) -> GivenRows:
        return _ClassRows(self, given, dtype)

    @property
    def outputs(self) -> int:
        """How many columns a model's prediction of ``given`` has at most; 0 if none is given."""
        return len(self.pivots) if len(self.pivots) > 1 else 0

    def basis(self, given: Tensor) -> Tensor:
        """(n, q) indicators of the classes; none is set for a class that was never seen."""
        members = same_rows(given[:, : self.pivots.shape[1]], self.pivots)
        if len(self.pivots) > _BASIS_CLASSES:
            rest = members[:, _BASIS_CLASSES:].any(1, keepdim=True)
            members = torch.cat([members[:, :_BASIS_CLASSES], rest], 1)
        return members.to(given.dtype)


@record
class Terms:
    """The standardised numbers of ``given``, then its kernel's leading features."""

    numbers: Encoder
    kernel: Kernel
    pivots: Tensor
    weights: Tensor

    def __call__(self, given: Tensor) -> Tensor:
        leading = self.kernel.gram(given, self.pivots) @ self.weights
        return torch.cat([self.numbers(given), leading], 1)


@record
class Smooth:
    """Numbers, or labels in sparse cells. Rows weigh by the inner product of explicit features."""

    terms: Function
    linear: int  # how many of the terms are the numbers themselves
    exact: FeatureMap | None  # of the user's kernel, by which the pairs then weigh

    def __call__(self, given: Tensor, dtype: torch.dtype) -> GivenRows:
        return _SmoothRows(self, given, dtype)

    @property
    def outputs(self) -> int:
        """How many columns a model's prediction of ``given`` has."""
        return max(self.linear, 1)

    def basis(self, given: Tensor) -> Tensor:
        """(n, q) functions of ``given``: a constant, the numbers, and the smoothest curves."""
        return torch.nn.functional.pad(
            self.terms(given)[:, : self.linear + _BASIS_CURVES], (1, 0), value=1
        )


Conditioning = Classes | Smooth


def fit_conditioning(
    given: Variable, kernel: Kernel | None, spread: Callable[[], Tensor] | None = None
) -> Conditioning:
    """Prepare for batches of ``given``.

    Args:
        given: The fitting rows.
        kernel: The user's fitted kernel, or None for the default.
        spread: Gives the squared norm of each row's nuisance residual, to balance classes by.
    """
    if given.is_constant or isinstance(kernel_on(given, kernel), Delta):
        return _fit_classes(given, spread() if spread and kernel is None else None)
    values, labels = given.values, given.schema.labels
    if kernel is None:
        # A rough kernel weighs at every scale. A smooth one would let a model use the nuisance in
        # a sawtooth along the target, whose effects cancel within a lengthscale.
        rank = min(_RANK_PER_COLUMN * int(varying_columns(values).sum()), _RANK)
        default = Matern(nu=0.5, labels=labels).fit(values).stretched(2)
        feature_map = FeatureMap.fit(default, values, max_rank=rank)
    else:
        feature_map = FeatureMap.fit(kernel, values)
    sample = feature_map(subsample(values, SAMPLE_ROWS))
    axes = whitening(sample, 1.0 if kernel is None else UNEVENED, _COMPONENTS)
    numbers = Encoder.fit(given.read_one_way(), max_indicators=0)
    terms = Terms(numbers, feature_map.kernel, feature_map.pivots, feature_map.pivot_weights(axes))
    if kernel is not None:
        return Smooth(terms, numbers.width, feature_map)
    return Smooth(tabulate(terms, values), numbers.width, None)


def _fit_classes(given: Variable, spread: Tensor | None) -> Classes:
    # A constant `given` asks the unconditional question, whatever later batches hold.
    pivots, codes = distinct_rows(given.values[:, :0] if given.is_constant else given.values)
    scales, shared = pivots.new_ones(len(pivots)), 0.0
    if spread is not None and spread.any():
        # Unweighted, a class counts by the square of its size, and a model equalises the largest
        # class at the others' expense. Here every class counts alike.
        mass = class_sums(spread[:, None], codes, len(pivots))[:, 0] / spread.sum()
        scales = (mass + _LEAST_MASS * mass.max()).rsqrt()
        # With many classes few rows of a batch share one, so pairs across classes count too.
        shared = max(math.sqrt(len(pivots)) - 3, 0.0)
    return Classes(pivots, torch.cat([scales, scales.new_zeros(1)]), shared)


class _ClassRows:
    def __init__(self, classes: Classes, given: Tensor, dtype: torch.dtype) -> None:
        self.classes, self.count, self.dtype = classes, len(classes.pivots), dtype
        self.codes = class_positions(given[:, : classes.pivots.shape[1]], classes.pivots)
        self.scales = classes.scales[self.codes, None].to(dtype)
        ones = torch.ones_like(self.scales)
        self.sizes = self._class_sums(ones)

    def gram(self) -> Gram:
        codes, squares, shared = (
            self.codes.to(self.dtype),
            self.scales.square(),
            self.classes.shared,
        )

        def block(rows: slice, columns: slice) -> Tensor:
            weights = (codes[rows, None] - codes[columns]).eq_(0).mul_(squares[rows])
            return weights.add_(shared) if shared else weights

        return block

    def residual(self, x: Tensor) -> Tensor:
        x = x - x.mean(0)
        # Shrinking the means leaves a residual to rows that are alone in their class.
        return torch.addcdiv(x, self._class_sums(x), self.sizes + 1, value=-1)

    def smoother(self, ridge: float, intercept: bool = False) -> Tensor:
        # Sorting numbers the classes present without asking the host how many there are.
        ordered, order = self.codes.sort()
        ranks = torch.cat([ordered[:1] * 0, (ordered.diff() > 0).cumsum(0)])
        present = torch.empty_like(ranks).scatter_(0, order, ranks)
        columns = torch.arange(min(len(present), self.count + 1), device=present.device)
        shares = (self.sizes + ridge).reciprocal()
        basis = (present[:, None] == columns) * shares.sqrt()
        if not (intercept and ridge):
            return basis
        # A free intercept adds rrᵀ / Σr, where r = λ / (size + λ) is what is left of a constant.
        return torch.cat([basis, shares * (ridge / shares.sum()).sqrt()], 1)

    def _class_sums(self, x: Tensor) -> Tensor:
        return class_sums(x, self.codes, self.count + 1).index_select(0, self.codes)


class _SmoothRows:
    def __init__(self, smooth: Smooth, given: Tensor, dtype: torch.dtype) -> None:
        self.smooth, self.given, self.dtype = smooth, given, dtype
        self._parts: tuple[Tensor, Tensor] | None = None

    def gram(self) -> Gram:
        if self.smooth.exact is not None:
            return kernel_gram(self.smooth.exact.kernel, self.given, self.dtype)
        leading, _ = self._leading_and_smoother()
        return inner_products(leading, leading)

    def residual(self, x: Tensor) -> Tensor:
        _, basis = self._leading_and_smoother()
        return torch.addmm(x, basis, basis.T @ x, alpha=-1)

    def smoother(self, ridge: float, intercept: bool = False) -> Tensor:
        exact = self.smooth.exact
        if exact is None:
            return self._leading_and_smoother()[1]
        if len(self.given) <= exact.rank:
            gram = exact.kernel.gram(self.given, self.given)
            features = ridge_factor(gram, 1e-10 * gram.diagonal().mean())
        else:
            features = exact(self.given)
        return _ridge_smoother(features, ridge, intercept).to(self.dtype)

    def _leading_and_smoother(self) -> tuple[Tensor, Tensor]:
        if self._parts is None:
            terms, linear = self.smooth.terms(self.given), self.smooth.linear
            count = min(len(terms) // 4, linear + _CURVES)
            basis = _ridge_smoother(terms[:, :count], _BATCH_RIDGE, intercept=True)
            self._parts = terms[:, linear:].to(self.dtype).contiguous(), basis.to(self.dtype)
        return self._parts


def _ridge_smoother(features: Tensor, ridge: float, intercept: bool) -> Tensor:
    """`hat_root`, with a further column for an ``intercept``."""
    if intercept:
        features = features - features.mean(0)
    basis = hat_root(features, ridge)
    return torch.nn.functional.pad(basis, (0, int(intercept)), value=len(basis) ** -0.5)
