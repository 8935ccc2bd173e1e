"""In-sample regression residuals, for tests: deliberately undersmoothed, with their covariance.

Prediction balances bias against variance. A test must not: a bias that two regressions share
looks like dependence, while their extra variance is known and can be accounted for.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.embedding.regression_kernel import RegressionKernel
from circe_torch.embedding.ridge import has_classes
from circe_torch.embedding.tuning import tune, tuning_rows
from circe_torch.inputs import Variable, class_codes
from circe_torch.kernels.feature_map import factorise
from circe_torch.kernels.scales import standardise
from circe_torch.sampling import chunks

RIDGE = 0.2
"""A fifth of the ridge that would predict best."""

MAX_CLASSES = 2000


class Smoother(ABC):
    """A linear map S from outputs to fitted values. The residuals are (I − S) outputs."""

    leverage: Tensor
    """The diagonal of S."""

    variance: Tensor
    """The diagonal of (I − S)²: each residual's variance when the noise has variance 1."""

    @abstractmethod
    def fitted(self, outputs: Tensor) -> Tensor:
        """S ``outputs``, for (n, p) outputs."""

    @abstractmethod
    def covariance(self, rows: Tensor) -> Tensor:
        """The block of (I − S)² at the given rows, off its diagonal."""

    def residual(self, outputs: Tensor) -> Tensor:
        centred = outputs - outputs.mean(0)
        return centred - self.fitted(centred)


class ClassSmoother(Smoother):
    """Class means."""

    def __init__(self, given: Tensor) -> None:
        self.codes = class_codes(given)
        self.leverage = 1 / self.codes.bincount()[self.codes].to(given.dtype)
        self.variance = 1 - self.leverage

    def fitted(self, outputs: Tensor) -> Tensor:
        sums = outputs.new_zeros(int(self.codes.max()) + 1, outputs.shape[1])
        return sums.index_add_(0, self.codes, outputs)[self.codes] * self.leverage[:, None]

    def covariance(self, rows: Tensor) -> Tensor:
        return -self.leverage[rows] * (self.codes[rows, None] == self.codes[rows])


class KernelSmoother(Smoother):
    """Kernel ridge regression in the form S = ZZᵀ."""

    def __init__(self, kernel: RegressionKernel, given: Tensor) -> None:
        rows = len(given)
        if kernel.design.classes > MAX_CLASSES:
            raise ValueError(
                f"given mixes numbers with {kernel.design.classes} distinct labels, over the "
                f"limit of {MAX_CLASSES}"
            )
        budget = min(640, max(256, round(40 * rows**0.25)))
        max_rank = budget + kernel.design.classes + len(kernel.design.numbers)
        basis, features = factorise(kernel, given, max_rank, RIDGE * min(0.03, 10 / rows))
        self.chunks = list(chunks(rows, basis.rank))
        # float32 halves the memory of large problems, and its rounding is far below the noise.
        stored = given.dtype if rows * basis.rank < 2**24 else torch.float32
        self.factor = given.new_empty(rows, basis.rank, dtype=stored)
        identity = torch.eye(basis.rank, dtype=given.dtype, device=given.device)
        gram = RIDGE * identity
        for chunk in self.chunks:
            self.factor[chunk] = basis(given[chunk]) if features is None else features[chunk]
            block = self.factor[chunk].to(given.dtype)
            gram.addmm_(block.T, block)
        root = torch.linalg.solve_triangular(torch.linalg.cholesky(gram).T, identity, upper=True)
        self.middle = -identity - RIDGE * root.T @ root  # ZᵀZ − 2I
        self.leverage, self.variance = given.new_empty(2, rows)
        for chunk in self.chunks:
            self.factor[chunk] = self.factor[chunk].to(given.dtype) @ root
            block = self.factor[chunk]
            self.leverage[chunk] = block.square().sum(1)
            self.variance[chunk] = 1 + ((block @ self.middle.to(stored)) * block).sum(1)
        self.variance.clamp_min_(1e-6)

    def fitted(self, outputs: Tensor) -> Tensor:
        moments = outputs.new_zeros(self.factor.shape[1], outputs.shape[1])
        for chunk in self.chunks:
            moments.addmm_(self.factor[chunk].to(outputs.dtype).T, outputs[chunk])
        return torch.cat([self.factor[chunk].to(outputs.dtype) @ moments for chunk in self.chunks])

    def covariance(self, rows: Tensor) -> Tensor:
        block = self.factor[rows].to(self.middle.dtype)
        return block @ self.middle @ block.T


def with_reserve(kernel: RegressionKernel, rows: int) -> RegressionKernel:
    """Give every term a least weight.

    Tuning sees a subsample, and drops effects too weak to show there. All the rows together would
    reveal them, as false dependence. With these floors the fit takes up more as the rows grow.
    """
    columns = len(kernel.design.numbers)
    floor = min(0.03, 2e-5 * rows)
    floors = torch.ones_like(kernel.additive)
    floors[:columns] = floor / max(1, columns / 4)
    return replace(
        kernel,
        waves=max(kernel.waves, min(round(2 * rows**0.4), 512 // max(columns, 1))),
        linear=kernel.linear.clamp_min(1 / max(columns, 1)),
        additive=kernel.additive.maximum(floors),
        fine=kernel.fine.clamp_min(floor / 4),
        isotropic=floor if len(kernel.precisions) > 1 else 0.0,
    )


def leave_one_out_residuals(values: Tensor, given: Variable) -> Tensor:
    """The standardised columns of ``values``, less what the other rows' ``given`` predicts."""
    outputs, c = standardise(values), given.values
    smoother: Smoother
    if has_classes(given):
        smoother = ClassSmoother(c)
    else:
        kernel = tune(Design.fit(given), c, outputs, tuning_rows(len(c)))
        smoother = KernelSmoother(with_reserve(kernel, len(c)), c)
    return smoother.residual(outputs) / (1 - smoother.leverage[:, None]).clamp_min(1e-6)
