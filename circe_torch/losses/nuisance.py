"""The part of the nuisance b that ``given`` c does not predict, as kernel features.

`fit_residuals` fits three steps, and `NuisanceRows` applies them to a batch:

1. `Trend` replaces b's numbers by (b − m(c)) / s(c), for their conditional mean and spread.
2. The kernel's features lose their conditional mean: e = ψ(b) − μ(c).
3. Soft whitening turns e into uncorrelated components of similar variance.
"""

from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.embedding.ridge import ClassMeans, KernelRidge
from circe_torch.inputs import Encoder, Variable, varying_columns
from circe_torch.inputs.scales import FENCE, centre_and_scale
from circe_torch.kernels import Delta, FeatureMap, Gaussian, Kernel, default_kernel
from circe_torch.kernels.grams import Gram, inner_products
from circe_torch.kernels.spectrum import SAMPLE_ROWS, SOFTNESS, UNEVENED, sample_rows, whitening
from circe_torch.kernels.standard import kernel_gram
from circe_torch.losses.lookup import Function, tabulate, untabulated
from circe_torch.sampling import chunks, spread_rows, subsample
from circe_torch.state import record

_STRETCH = 2.5  # of the median distance; evened out, so wide a kernel acts like low polynomials
_RANK = 128
_WHITENED_RANK = 256  # with more labels than this, whitening would cost more than the step
_INDICATORS = 1024  # for all the columns that may be codes, together
_REFINING_ROWS = 100_000
_LEAST_SPREAD = 0.15  # of the typical one, so that a quiet stretch does not magnify m's error
_DETERMINED = 1e-3  # a residual this small beside its column's scale is the regression's own error


@record
class Trend:
    """Replaces the nuisance's numbers by their scaled residuals, (b − m(c)) / s(c).

    Given c the two hold the same information. But a shortcut follows the target closely, so a
    kernel scaled to its whole range could not resolve what is left of it, least of all where the
    shortcut is most precise and so most tempting.
    """

    columns: Encoder
    mean: Function
    gains: Tensor  # 0 for a column that `given` determines
    spread: Function  # the mean absolute residual, after the gains

    def __call__(self, values: Tensor, given: Tensor) -> Tensor:
        residuals = (self.columns(values) - self.mean(given)).mul_(self.gains)
        residuals /= self.spread(given).clamp_min(_LEAST_SPREAD)
        return values.index_copy(1, self.columns.number_columns, residuals)


@record
class Residuals:
    """e = ψ(b) − μ(c), whose mean is zero for every value of c.

    Attributes:
        features: ψ, from (n, d) rows to (n, r).
        mean: μ, likewise.
        leading: The (r, k) map from e to its components; a factor, or None, if e serves as it is.
        exact: Whether pairs use the kernel itself, since the user chose it.
        as_labels: The second reading of whole numbers that may be codes.
    """

    trend: Trend | None
    features: FeatureMap | Encoder
    mean: Function
    leading: Tensor | None
    exact: bool
    as_labels: "Residuals | None" = None

    @property
    def regression(self) -> KernelRidge | ClassMeans:
        """The first regression of the nuisance on ``given``."""
        mean = untabulated(self.mean if self.trend is None else self.trend.mean)
        assert isinstance(mean, KernelRidge | ClassMeans)
        return mean

    def __call__(self, values: Tensor, given: Tensor, dtype: torch.dtype) -> "NuisanceRows":
        return NuisanceRows(self, values, given, dtype)


class NuisanceRows:
    """The residuals of one batch of n rows."""

    def __init__(
        self, fitted: Residuals, values: Tensor, given: Tensor, dtype: torch.dtype
    ) -> None:
        self.fitted, self.dtype = fitted, dtype
        self.values = values if fitted.trend is None else fitted.trend(values, given)
        self.mean = fitted.mean(given)
        self.residuals = fitted.features(self.values) - self.mean
        self._as_labels = fitted.as_labels(values, given, dtype) if fitted.as_labels else None
        self._leading: Tensor | None = None

    def leading(self) -> Tensor:
        """The (n, k) components, strongest first, and then those of any second reading."""
        if self._leading is None:
            axes, leading = self.fitted.leading, self.residuals
            if axes is not None:
                leading = leading @ axes if axes.ndim else leading * axes
            self._leading = leading.to(self.dtype)
            if self._as_labels is not None:
                self._leading = torch.cat([self._leading, self._as_labels.leading()], 1)
        return self._leading

    def gram(self) -> Gram:
        """The inner products ⟨eᵢ, eⱼ⟩."""
        if not self.fitted.exact:
            return inner_products(self.leading(), self.leading())
        # k(b, b) − ψμᵀ − μψᵀ + μμᵀ is right even for rows beyond the reach of the feature map.
        assert isinstance(self.fitted.features, FeatureMap)
        gram = kernel_gram(self.fitted.features.kernel, self.values, self.dtype)
        mean, half = self.mean.to(self.dtype), (self.residuals + self.mean / 2).to(self.dtype)
        left, right = torch.cat([mean, half], 1), torch.cat([half, mean], 1)
        return lambda rows, columns: gram(rows, columns).addmm_(
            left[rows], right[columns].T, alpha=-1
        )


def fit_residuals(
    embedding: ConditionalMeanEmbedding, nuisance: Variable, given: Variable, like: Residuals | None
) -> Residuals:
    """Residuals in the embedding's kernel, or in the default if it has none.

    The regressions of ``like`` lend their kernels and ridges, which spares the search.
    """
    exact = embedding.kernel is not None
    b, c, trend = nuisance if exact else nuisance.read_either_as("number"), given, None
    if not exact and (fitted := _fit_trend(embedding, b, c, like.trend if like else None)):
        trend, b, c = fitted
    features = embedding.fit_feature_map(b) if exact else _default_features(b, trend)
    mean = regress(embedding, b, c, features, like.mean if like else None)
    residuals = Residuals(trend, features, mean, None, exact)
    if features.rank <= _WHITENED_RANK or not isinstance(features.kernel, Delta):
        sample = _sample(residuals, nuisance, given)
        axes = whitening(sample, UNEVENED if exact else SOFTNESS, _WHITENED_RANK)
        residuals = replace(residuals, leading=axes)
    return residuals if exact else _with_codes(residuals, embedding, nuisance, given, like)


def fit_linear_residuals(
    embedding: ConditionalMeanEmbedding,
    nuisance: Variable,
    given: Variable,
    like: Residuals | None,
    scaled: bool,
) -> Residuals:
    """Residuals of the nuisance's own columns, each of unit variance if ``scaled``."""
    b = nuisance.read_either_as("number") if scaled else nuisance.read_one_way()
    columns = FeatureMap.fit(Delta(), b.values) if b.is_constant else Encoder.fit(b, scaled=scaled)
    mean = regress(embedding, b, given, columns, like.mean if like else None)
    residuals = Residuals(None, columns, mean, None, exact=False)
    if not scaled:
        return residuals
    if (sample := _sample(residuals, b, given)).shape[1] <= _WHITENED_RANK:
        gains = _gains(sample)
        residuals = replace(residuals, leading=gains.diag()[:, gains > 0])
    return _with_codes(residuals, embedding, nuisance, given, like)


def _fit_trend(
    embedding: ConditionalMeanEmbedding, nuisance: Variable, given: Variable, like: Trend | None
) -> tuple[Trend, Variable, Variable] | None:
    """The trend, and enough rows of the detrended nuisance and of ``given`` to refine it by."""
    columns = Encoder.fit(nuisance, max_indicators=0)
    if not columns.width or given.is_constant:
        return None
    mean = regress(embedding, nuisance, given, columns, like.mean if like else None)
    if not isinstance(mean, ClassMeans):  # which are cheap, and need every row of a rare class
        rows = spread_rows(len(given), _REFINING_ROWS)
        nuisance, given = nuisance[rows], given[rows]
    residuals = columns(nuisance.values) - _in_chunks(mean, given.values)
    gains = _gains(residuals)
    residuals *= gains
    sizes = Variable(residuals.abs().clamp_max(FENCE), nuisance.schema)
    spread = regress(embedding, sizes, given, torch.clone, like.spread if like else None)
    residuals /= _in_chunks(spread, given.values).clamp_min(_LEAST_SPREAD)
    detrended = nuisance.values.index_copy(1, columns.number_columns, residuals)
    return Trend(columns, mean, gains, spread), replace(nuisance, values=detrended), given


def _default_features(nuisance: Variable, trend: Trend | None) -> FeatureMap:
    kernel: Kernel = default_kernel(nuisance)
    if isinstance(kernel, Gaussian) and not nuisance.schema.all_labels:
        kernel = kernel.stretched(_STRETCH)
        if trend is not None and isinstance(kernel.lengthscale, Tensor):
            # In a column that is mostly one value, the median distance is the regression's error.
            kernel = replace(kernel, lengthscale=kernel.lengthscale.clamp_min(1))
    return FeatureMap.fit(kernel, nuisance.values, max_rank=_RANK, tolerance=1e-5)


def _with_codes(
    residuals: Residuals,
    embedding: ConditionalMeanEmbedding,
    nuisance: Variable,
    given: Variable,
    like: Residuals | None,
) -> Residuals:
    """Add the indicators of the columns that may be codes, with a covariance of the same norm."""
    if not (either := nuisance.schema.either):
        return residuals
    b = nuisance.read_either_as("label")
    codes = Encoder.fit(b, columns=either, max_indicators=max(_INDICATORS // len(either), 16))
    wanted = _covariance_norm(residuals, nuisance, given)
    if not codes.width or not wanted:
        return residuals
    earlier = like.as_labels.mean if like and like.as_labels else None
    mean = regress(embedding, b, given, codes, earlier)
    as_labels, axes = Residuals(None, codes, mean, None, exact=False), b.values.new_ones(())
    if codes.width <= _WHITENED_RANK:
        axes = whitening(_sample(as_labels, b, given), SOFTNESS, _WHITENED_RANK)
    if not (norm := _covariance_norm(replace(as_labels, leading=axes), b, given)):
        return residuals  # given determines the codes
    return replace(residuals, as_labels=replace(as_labels, leading=axes * (wanted / norm) ** 0.5))


def regress(
    embedding: ConditionalMeanEmbedding,
    nuisance: Variable,
    given: Variable,
    outputs: Function,
    like: Function | None,
) -> Function:
    """E[outputs(b) | c], as a lookup table where it is a smooth function of one number."""
    mean, _ = embedding.regress(nuisance, given, outputs, like and untabulated(like))
    smooth = embedding.given_kernel is None and not given.schema.labels and not given.is_constant
    return tabulate(mean, given.values) if smooth else mean


def _in_chunks(function: Function, values: Tensor) -> Tensor:
    return torch.cat([function(values[rows]) for rows in chunks(len(values), _WHITENED_RANK)])


def _gains(residuals: Tensor) -> Tensor:
    """One over each column's spread; 0 if it has none."""
    robust = torch.where(varying_columns(residuals), centre_and_scale(residuals)[1], 0)
    spread = robust.maximum(residuals.abs().mean(0) / 2)  # the second sees rare events
    return torch.where(spread > _DETERMINED, 1 / spread, 0)


def _sample(
    residuals: Residuals, nuisance: Variable, given: Variable, rows: int = SAMPLE_ROWS
) -> Tensor:
    """The components of enough rows to estimate their covariance, in at most 64 MB."""
    rows = min(rows, sample_rows(residuals.mean(given.values[:1]).shape[1]))
    b, c = subsample(nuisance.values, rows), subsample(given.values, rows)
    return residuals(b, c, b.dtype).leading()


def _covariance_norm(residuals: Residuals, nuisance: Variable, given: Variable) -> float:
    """The Frobenius norm, from distinct pairs of rows: wide rows would inflate it otherwise."""
    rows = _sample(residuals, nuisance, given, 1024)
    return float((rows @ rows.T).triu(1).norm()) * 2**0.5 / len(rows)
