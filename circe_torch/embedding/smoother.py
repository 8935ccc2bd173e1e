"""The tests' default regression: a linear smoother, with what is known of its residuals.

Prediction balances bias against variance. A test must not: a bias that two regressions share
looks like dependence, while their extra variance is known and can be accounted for. So the
smoother is undersmoothed.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.embedding.regression_kernel import RegressionKernel
from circe_torch.embedding.ridge import class_means, has_classes, ridge_factor
from circe_torch.embedding.tuning import FLOAT32_SIGNAL, tune, tuning_rows
from circe_torch.inputs import Variable, class_codes
from circe_torch.kernels import FeatureMap, Gaussian
from circe_torch.kernels.feature_map import factorise
from circe_torch.precision import fastest_float
from circe_torch.sampling import chunks, subsample

RIDGE = 0.2
"""λ: a fifth of the ridge that would predict best."""

TUNING_ROWS = (120, 40, 400)
"""Tune on at least 120 rows and 40 for each column, up to 400. On fewer, tuning overlooks signal
that is spread over many columns."""

DENSE_ROWS = 640
"""Up to here, inverting the whole Gram matrix is faster than factorising it to low rank."""

MAX_CLASSES = 2000


class Smoother(ABC):
    """A linear map S from the outputs of the first ``fitting`` rows to predictions for all rows.

    Attributes:
        leverage: The diagonal of S, for the fitting rows.
        variance: Each residual's variance when the noise has variance 1.
        missed: The signal that the fitting rows' residuals are expected to hold, were it drawn
            from the tuned kernel K: tr(QKQ) for Q = I − S, in units of the noise's variance.
        freedom: The degrees of freedom tr S that K alone would take.
    """

    fitting: int
    leverage: Tensor
    variance: Tensor
    missed: float = 0.0
    freedom: float = 0.0

    @abstractmethod
    def residual(self, outputs: Tensor) -> Tensor:
        """(I − S) ``outputs``, for (n, p) outputs."""

    def overlap(self) -> Tensor:
        """Each residual's sum of squared correlations with the others, fitting or not as it is.

        This is exact for a projection. Held-out rows share the errors of their predictions.
        """
        inside, outside = self.variance[: self.fitting], self.variance[self.fitting :]
        own = inside / (1 - self.leverage).square().clamp_min(1e-6) - 1
        held_out = len(outside) / self.fitting * (outside - 1) / outside.square()
        return torch.cat([own.clamp(0, 1), held_out])


class ClassSmoother(Smoother):
    """Class means. A class with no fitting row has no prediction, so its residuals are zero."""

    def __init__(self, given: Tensor, fitting: int) -> None:
        self.fitting, self.codes = fitting, class_codes(given)
        self.classes = int(self.codes.max()) + 1
        counts = self._count(self.codes[:fitting]).to(given.dtype)
        self.seen, share = counts > 0, 1 / counts.clamp_min(1)
        self.leverage = share[:fitting]
        self.variance = torch.cat([1 - self.leverage, 1 + share[fitting:]]).clamp_min(1e-6)

    def residual(self, outputs: Tensor) -> Tensor:
        means = class_means(outputs[: self.fitting], self.codes[: self.fitting], self.classes)
        return (-means)[self.codes].add_(outputs).mul_(self.seen[:, None])

    def overlap(self) -> Tensor:
        overlap, rest = super().overlap(), slice(self.fitting, None)
        others = self._count(self.codes[rest])[rest] - 1
        overlap[rest] = others * (1 - 1 / self.variance[rest]).square()
        return overlap

    def _count(self, codes: Tensor) -> Tensor:
        return codes.bincount(minlength=self.classes)[self.codes]


class DenseSmoother(Smoother):
    """Kernel ridge regression as written: Q = λ(K + λI)⁻¹, so that tr(QKQ) = λ(tr Q − tr Q²)."""

    def __init__(self, kernel: RegressionKernel, given: Tensor, fitting: int) -> None:
        self.fitting = fitting
        gram = kernel.gram(given, given if fitting == len(given) else given[:fitting])
        if gram.diagonal().mean() < RIDGE * FLOAT32_SIGNAL:
            gram = gram.to(fastest_float(given.device))
        inverse = torch.cholesky_inverse(ridge_factor(gram[:fitting], RIDGE))
        self.maker = torch.cat([RIDGE * inverse, -gram[fitting:] @ inverse]).to(given)
        self.leverage, self.variance = 1 - self.maker.diagonal(), self.maker.square().sum(1)
        self.missed = RIDGE * float(self.maker.trace() - self.variance[:fitting].sum())
        self.variance[fitting:] += 1
        self.freedom = self.leverage.sum().item()

    def residual(self, outputs: Tensor) -> Tensor:
        outputs = outputs - outputs[: self.fitting].mean(0)
        residual = self.maker @ outputs[: self.fitting]
        residual[self.fitting :] += outputs[self.fitting :]
        return residual


class LowRankSmoother(Smoother):
    """The same on features F with FFᵀ ≈ K, as S = ZZᵀ. What F leaves of K counts as missed.

    With FᵀF = V diag(s) Vᵀ over the fitting rows, Z = FV diag(s + λ)^(−1/2).
    """

    def __init__(self, kernel: RegressionKernel, given: Tensor, fitting: int) -> None:
        self.fitting = fitting
        budget = min(640, max(320, round(36 * fitting**0.25)))
        max_rank = budget + kernel.design.classes + kernel.design.columns
        basis, features = factorise(kernel, given, max_rank, 0.1 / fitting**0.5)
        gram = self._store_features(kernel, basis, given, features)
        spectrum, axes = torch.linalg.eigh(gram)
        root = axes * (spectrum.clamp_min_(0) + RIDGE).rsqrt()
        kept = spectrum / (spectrum + RIDGE)  # the eigenvalues of S
        few = subsample(given[:fitting], 500)
        left_out = fitting * (kernel.diagonal(few) - basis(few).square().sum(1)).mean().clamp_min(0)
        self.missed = float(left_out + RIDGE * kept @ (1 - kept))
        own = torch.linalg.eigvalsh(gram[: basis.rank, : basis.rank]).clamp_min(0)
        self.freedom = (own / (own + RIDGE)).sum().item()
        root, kept = root.to(self.factor), kept.to(self.factor)
        norms, self.variance = given.new_empty(2, len(given))
        for chunk in self.chunks:
            self.factor[chunk] = block = self.factor[chunk] @ root
            norms[chunk], self.variance[chunk] = block.square_().sum(1), 1 + block @ kept
        self.leverage = norms[:fitting]
        self.variance[:fitting] -= 2 * self.leverage
        self.variance.clamp_min_(1e-6)

    def _store_features(
        self, kernel: RegressionKernel, basis: FeatureMap, given: Tensor, features: Tensor | None
    ) -> Tensor:
        """Keep F, and the spare features after it, as the factor. Returns FᵀF."""
        spare = _SpareFeatures(kernel.design, given, self.fitting)
        rank = basis.rank + spare(given[:1]).shape[1]
        self.chunks = list(chunks(len(given), 2 * rank))
        mild = kernel.diagonal(basis.pivots).median() < 10 * FLOAT32_SIGNAL
        huge = len(given) * rank >= 2**26  # memory then counts for more than the last digits
        stored = fastest_float(given.device) if mild or huge else given.dtype
        self.factor = given.new_empty(len(given), rank, dtype=stored)
        gram = given.new_zeros(rank, rank)
        for chunk in self.chunks:
            block = basis(given[chunk]) if features is None else features[chunk]
            self.factor[chunk, : basis.rank] = block
            self.factor[chunk, basis.rank :] = spare(given[chunk])
            fitted = self.factor[: self.fitting][chunk].to(gram)
            gram.addmm_(fitted.T, fitted)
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


class _SpareFeatures:
    """Smooth functions that are fitted whatever tuning found, on up to 3% of the rows' freedom.

    Tuning sees a subsample, and drops effects too weak to show there. All the rows together would
    reveal them, as false dependence.
    """

    def __init__(self, design: Design, given: Tensor, rows: int) -> None:
        self.design, self.waves = design, min(16, min(rows // 100, 160) // max(design.columns, 1))
        points = design(subsample(given, 1000)).smooth
        kernel = Gaussian(max(points.shape[1], 1) ** 0.5)
        rank = max(1, min(rows // 50, 160))
        self.joint = FeatureMap.fit(kernel, self._points(points), max_rank=rank, tolerance=1e-3)

    def __call__(self, given: Tensor) -> Tensor:
        u = self.design(given)
        return torch.cat([u.waves(self.waves).flatten(1), self.joint(self._points(u.smooth))], 1)

    @staticmethod
    def _points(smooth: Tensor) -> Tensor:
        return smooth if smooth.shape[1] else smooth.new_zeros(len(smooth), 1)


def tune_smoother(given: Variable, outputs: Tensor, faint: bool = False) -> RegressionKernel | None:
    """The kernel for regressing (n, p) ``outputs`` on ``given``, or None for class means.

    A signal that is known to be ``faint`` beside its noise is tuned on more rows.
    """
    if has_classes(given):
        return None
    design = Design.fit(given)
    if design.classes > MAX_CLASSES:
        raise ValueError(
            f"given mixes several columns with {design.classes} distinct labels, over the limit "
            f"of {MAX_CLASSES}"
        )
    base, each, most = TUNING_ROWS
    rows = tuning_rows(len(given), most if faint else min(base + each * given.schema.width, most))
    kernel, columns = tune(design, given.values, outputs, rows), max(design.columns, 1)
    # Lines and labels are cheap to fit in full, unless the labels are integers that seldom recur.
    additive, sparse = kernel.additive.clone(), 8 * design.classes > len(given)
    floors = ~torch.isin(design.labels, design.numbers) | (not sparse)
    additive[design.columns :].clamp_(min=floors.to(additive))
    # Beyond this many, the waves of even the roughest column are too faint to be fitted.
    visible = math.sqrt(2 * len(given) * max([0, *additive[: design.columns].tolist()]) / RIDGE)
    waves = max(kernel.waves, min(round(visible), len(given) // 3, 256, 512 // columns))
    linear = kernel.linear.clamp_min(1 / columns)
    return replace(kernel, waves=waves, linear=linear, additive=additive)


def make_smoother(kernel: RegressionKernel | None, given: Tensor, fitting: int) -> Smoother:
    """The smoother of a kernel from `tune_smoother`, on the first ``fitting`` rows of ``given``."""
    if kernel is None:
        return ClassSmoother(given, fitting)
    return (DenseSmoother if len(given) <= DENSE_ROWS else LowRankSmoother)(kernel, given, fitting)
