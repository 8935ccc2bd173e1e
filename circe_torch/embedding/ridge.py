"""Kernel ridge regression in low-rank form, chosen by leave-one-out error."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.inputs import Variable, class_codes
from circe_torch.kernels import Delta, FeatureMap, Kernel
from circe_torch.kernels.feature_map import distinct_rows, factorise
from circe_torch.kernels.standard import same_rows
from circe_torch.sampling import chunks
from circe_torch.state import record

Outputs = Callable[[Tensor], Tensor]
"""Maps rows of the regressed variable to the outputs, which may be too wide to hold at once."""


@record
class KernelRidge:
    """The prediction ``offset + k(c, pivots) weights``."""

    kernel: Kernel
    ridge: float
    pivots: Tensor
    weights: Tensor
    offset: Tensor

    def __call__(self, given: Tensor) -> Tensor:
        return torch.addmm(self.offset, self.kernel.gram(given, self.pivots), self.weights)


@record
class ClassMeans:
    """The mean output of each class. A class that was never seen gets the overall mean."""

    pivots: Tensor
    means: Tensor  # a row for each class, then the overall mean

    kernel = Delta()
    ridge = 0.0

    def __call__(self, given: Tensor) -> Tensor:
        found, position = same_rows(given, self.pivots).max(1)
        return self.means[torch.where(found, position, len(self.pivots))]


class Choice(NamedTuple):
    """A candidate regression and its mean squared leave-one-out error."""

    error: float
    ridge: float
    feature_map: FeatureMap


def has_classes(given: Variable) -> bool:
    """Whether class means are the right regression: all labels, in cells that are not sparse."""
    if not given.schema.all_labels:
        return given.is_constant
    return given.schema.width <= 1 or 8 * int(class_codes(given.values).max()) < len(given)


def fit_class_means(given: Tensor, values: Tensor, outputs: Outputs) -> ClassMeans:
    """Average the outputs within each distinct row of ``given``."""
    classes, codes = distinct_rows(given)
    sums = given.new_zeros(len(classes), outputs(values[:1]).shape[1])
    for rows in chunks(len(given), sums.shape[1]):
        sums.index_add_(0, codes[rows], outputs(values[rows]))
    overall = sums.sum(0, keepdim=True) / len(given)
    return ClassMeans(classes, torch.cat([sums / codes.bincount()[:, None], overall]))


def fit_ridge(
    basis: FeatureMap, ridge: float, given: Tensor, values: Tensor, outputs: Outputs, offset: Tensor
) -> KernelRidge:
    """Solve (FᵀF + λI) coefficients = Fᵀ(G − offset) in one pass over the rows."""
    gram = ridge * torch.eye(basis.rank, dtype=given.dtype, device=given.device)
    moments = given.new_zeros(basis.rank, len(offset))
    for rows in chunks(len(given), 4 * max(moments.shape)):
        features = basis(given[rows])
        gram.addmm_(features.T, features)
        moments.addmm_(features.T, outputs(values[rows]) - offset)
    weights = basis.pivot_weights(torch.linalg.solve(gram, moments))
    return KernelRidge(basis.kernel, ridge, basis.pivots, weights.contiguous(), offset)


def leave_one_out(
    kernel: Kernel,
    ridges: Sequence[float],
    given: Tensor,
    outputs: Tensor,
    max_rank: int,
    tolerance: float | None,
) -> list[Choice]:
    """The leave-one-out error of every ridge, from one eigendecomposition."""
    basis, features = factorise(kernel, given, max_rank, tolerance)
    features = basis(given) if features is None else features
    spectrum, axes = torch.linalg.eigh(features.T @ features)
    rotated = features @ axes
    moments = rotated.T @ outputs
    filters = 1 / (spectrum.clamp_min(0) + given.new_tensor(ridges)[:, None])
    leverages = (filters @ rotated.square().T).clamp_max(1 - 1e-12)
    choices = []
    for ridge, spectral_filter, leverage in zip(ridges, filters, leverages, strict=True):
        residuals = torch.addmm(outputs, rotated, spectral_filter[:, None] * moments, alpha=-1)
        error = (residuals.norm(dim=1) / (1 - leverage)).square().mean()
        choices.append(Choice(error.item(), float(ridge), basis))
    return choices
