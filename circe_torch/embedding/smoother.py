"""In-sample regression residuals, for tests: deliberately undersmoothed, with their covariance.

Prediction balances bias against variance. A test must not: a bias that two regressions share
looks like dependence, while their extra variance is known and can be accounted for.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.embedding.regression_kernel import RegressionKernel
from circe_torch.embedding.tuning import likeliest_roughness, tune, tuning_rows
from circe_torch.inputs import Variable, class_codes
from circe_torch.kernels.feature_map import factorise
from circe_torch.precision import fastest_float
from circe_torch.sampling import chunks, subsample

RIDGE = 0.2
"""A fifth of the ridge that would predict best."""

ROUGH_MARGIN = 5
"""Where a fit is rough, much of the signal is finer still, so the term gets this much more."""

MAX_CLASSES = 2000


class Smoother(ABC):
    """A linear map S from the outputs of the first ``fitting`` rows to predictions for all rows."""

    fitting: int

    leverage: Tensor
    """The diagonal of S, for the fitting rows."""

    variance: Tensor
    """Each residual's variance when the noise has variance 1."""

    support: Tensor
    """From 0 to 1: how well the other fitting rows predict each row."""

    @abstractmethod
    def residual(self, outputs: Tensor) -> Tensor:
        """(I − S) ``outputs``, for (n, p) outputs."""


class ClassSmoother(Smoother):
    """Class means. A class with no fitting row has no prediction, so its residuals are zero."""

    def __init__(self, given: Tensor, fitting: int) -> None:
        self.fitting, self.codes = fitting, class_codes(given)
        self.classes = int(self.codes.max()) + 1
        counts = self.codes[:fitting].bincount(minlength=self.classes)[self.codes].to(given.dtype)
        self.seen, self.share = counts > 0, 1 / counts.clamp_min(1)
        self.leverage = self.share[:fitting]
        self.variance = torch.cat([1 - self.leverage, 1 + self.share[fitting:]]).clamp_min(1e-6)
        self.support = torch.cat([1 - self.leverage, self.seen[fitting:] / self.variance[fitting:]])

    def residual(self, outputs: Tensor) -> Tensor:
        sums = outputs.new_zeros(self.classes, outputs.shape[1])
        sums.index_add_(0, self.codes[: self.fitting], outputs[: self.fitting])
        return (outputs - sums[self.codes] * self.share[:, None]) * self.seen[:, None]


class KernelSmoother(Smoother):
    """Kernel ridge regression in the form S = ZZᵀ.

    Attributes:
        missed: The share of the residuals' variance that would be signal, were the signal as
            rough as the kernel's tuning found. 0 for a smooth kernel.
    """

    def __init__(
        self, kernel: RegressionKernel, given: Tensor, fitting: int, quick: bool = False
    ) -> None:
        self.fitting = fitting
        gram = self._store_features(kernel, given, quick)
        captured = gram.trace()
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        cholesky = torch.linalg.cholesky(gram + RIDGE * identity)
        root = torch.linalg.solve_triangular(cholesky.T, identity, upper=True)
        inner = identity - RIDGE * root.T @ root  # ZᵀZ over the fitting rows
        root, self.inner = root.to(self.factor), inner.to(self.factor)
        norms, self.variance = given.new_empty(2, len(given))
        for chunk in self.chunks:
            self.factor[chunk] = block = self.factor[chunk] @ root
            norms[chunk] = block.square().sum(1)
            self.variance[chunk] = 1 + (block @ self.inner).mul_(block).sum(1)
        self.leverage = norms[:fitting]
        self.support = torch.cat([1 - self.leverage, 1 / (1 + norms[fitting:])]).clamp_min(0)
        self.variance[:fitting] -= 2 * self.leverage
        self.variance.clamp_min_(1e-6)
        self.missed = 0.0
        if kernel.rough:
            total = sum(kernel.diagonal(given[:fitting][chunk]).sum() for chunk in self.chunks)
            shrunk = RIDGE * (inner.trace() - inner.square().sum())
            signal = (total - captured + shrunk).clamp_min(0) / ROUGH_MARGIN
            self.missed = (signal / (signal + self.variance[:fitting].sum())).item()

    def _store_features(self, kernel: RegressionKernel, given: Tensor, quick: bool) -> Tensor:
        """Keep the rows' low-rank features F as the factor, and return FᵀF of the fitting rows."""
        budget = min(640, max(320, round(36 * self.fitting**0.25))) // (2 if quick else 1)
        max_rank = budget + kernel.design.classes + len(kernel.design.numbers)
        basis, features = factorise(kernel, given, max_rank, 0.1 / self.fitting**0.5)
        self.chunks = list(chunks(len(given), basis.rank))
        # float32 halves the time and memory of large problems, if it rounds far below the noise.
        large = len(given) * basis.rank >= 2**21
        mild = len(given) * basis.rank >= 2**26 or kernel.diagonal(basis.pivots).median() < 1e4
        stored = fastest_float(given.device) if large and mild else given.dtype
        self.factor = given.new_empty(len(given), basis.rank, dtype=stored)
        gram = given.new_zeros(basis.rank, basis.rank)
        for chunk in self.chunks:
            self.factor[chunk] = basis(given[chunk]) if features is None else features[chunk]
            block = self.factor[: self.fitting][chunk].to(gram)
            gram.addmm_(block.T, block)
        return gram

    def residual(self, outputs: Tensor) -> Tensor:
        residual = outputs - outputs[: self.fitting].mean(0)
        moments = outputs.new_zeros(self.factor.shape[1], outputs.shape[1])
        for chunk in self.chunks:
            block = self.factor[: self.fitting][chunk]
            moments += block.T @ residual[: self.fitting][chunk].to(block)
        moments = moments.to(self.factor)
        for chunk in self.chunks:
            residual[chunk] -= self.factor[chunk] @ moments
        return residual

    def correlation(self, rows: Tensor) -> Tensor:
        """The correlations that fitting puts between the residuals of distinct fitting rows."""
        block = self.factor[rows] * self.variance[rows, None].rsqrt().to(self.factor)
        return ((block @ self.inner - 2 * block) @ block.T).fill_diagonal_(0)


def tune_for_test(given: Variable, outputs: Tensor, quick: bool = False) -> RegressionKernel:
    """Tune the kernel of a test's regression."""
    design = Design.fit(given)
    if design.classes > MAX_CLASSES:
        raise ValueError(
            f"given mixes several columns with {design.classes} distinct labels, over the limit "
            f"of {MAX_CLASSES}"
        )
    rows = tuning_rows(len(given))
    kernel = _with_reserve(tune(design, given.values, outputs, rows, quick), len(given))
    if quick and kernel.smooth < 0.01:
        return kernel
    # Roughness shows between near neighbours, which a small subsample lacks.
    sample = (subsample(x, min(2 * rows, 1500)) for x in (given.values, outputs))
    return replace(kernel, rough=ROUGH_MARGIN * likeliest_roughness(kernel, *sample))


def _with_reserve(kernel: RegressionKernel, rows: int) -> RegressionKernel:
    """Give every term a least weight.

    Tuning sees a subsample, and drops effects too weak to show there. All the rows together would
    reveal them, as false dependence. With these floors the fit takes up more as the rows grow.
    """
    columns = len(kernel.design.numbers)
    floor = min(0.03, 2e-5 * rows)
    floors = torch.ones_like(kernel.additive)
    if 8 * kernel.design.classes > rows:  # integers that seldom recur are probably just numbers
        floors[columns:][torch.isin(kernel.design.labels, kernel.design.numbers)] = floor
    floors[:columns] = floor / max(1, columns / 4)
    additive = kernel.additive.maximum(floors)
    # Beyond this many, the waves of even the roughest column are too faint to be fitted.
    visible = math.sqrt(2 * rows * max(additive[:columns].tolist(), default=0) / RIDGE)
    return replace(
        kernel,
        waves=max(2, min(round(visible), rows // 3, 256, 512 // max(columns, 1))),
        linear=kernel.linear.clamp_min(1 / max(columns, 1)),
        additive=additive,
        reserve=floor,
    )
