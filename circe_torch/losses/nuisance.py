"""The part of the nuisance that ``given`` does not predict, as kernel features."""

from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.embedding.ridge import ClassMeans, KernelRidge, has_classes
from circe_torch.inputs import Variable, varying_columns
from circe_torch.kernels import Delta, FeatureMap, Gaussian, Kernel, default_kernel
from circe_torch.kernels.scales import FENCE, centre_and_scale, tame
from circe_torch.losses.grams import Gram, inner_products, kernel_gram
from circe_torch.losses.lookup import Function, tabulate, untabulated
from circe_torch.losses.spectrum import SAMPLE_ROWS, UNEVENED, whitening
from circe_torch.sampling import chunks, spread_rows, subsample
from circe_torch.state import record

_STRETCH = 2.5  # of the median distance; evened out, so wide a kernel acts like low polynomials
_RANK = 128
_WHITENED_RANK = 256
_REFINING_ROWS = 100_000
_LEAST_SPREAD = 0.15
_DETERMINED = 1e-3  # a residual this small beside its column's scale is the regression's own error


@record
class Columns:
    """The nuisance itself as features: scaled numbers, and an indicator for each label."""

    numbers: Tensor
    centre: Tensor
    scale: Tensor
    labels: Tensor  # for each indicator, its column
    classes: Tensor  # and its label
    tamed: bool

    @staticmethod
    def fit(nuisance: Variable, scaled: bool = True, indicators: bool = True) -> "Columns":
        values, labels = nuisance.values, nuisance.schema.labels
        is_number = varying_columns(values)
        is_number[list(labels)] = False
        centre, scale = centre_and_scale(values[:, is_number])
        pairs = [
            (j, label) for j in labels if indicators for label in values[:, j].unique().tolist()
        ]
        columns, classes = values.new_tensor(pairs).reshape(-1, 2).T
        scale = scale if scaled else torch.ones_like(scale)
        return Columns(is_number.nonzero()[:, 0], centre, scale, columns.long(), classes, scaled)

    def __call__(self, values: Tensor) -> Tensor:
        numbers = (values.index_select(1, self.numbers) - self.centre) / self.scale
        numbers = tame(numbers) if self.tamed else numbers
        if not len(self.labels):
            return numbers
        return torch.cat([numbers, values.index_select(1, self.labels) == self.classes], 1)


@record
class Trend:
    """Replaces the nuisance's numbers by their scaled residuals.

    Given ``given`` the two hold the same information. But a shortcut follows the target closely,
    so a kernel scaled to its whole range could not resolve what is left of it, least of all where
    the shortcut is most precise and so most tempting.
    """

    columns: Columns
    mean: Function
    gains: Tensor  # 0 for a column that `given` determines
    spread: Function  # the mean absolute residual, after the gains

    def __call__(self, values: Tensor, given: Tensor) -> Tensor:
        residuals = (self.columns(values) - self.mean(given)).mul_(self.gains)
        residuals /= self.spread(given).clamp_min(_LEAST_SPREAD)
        return values.index_copy(1, self.columns.numbers, residuals)


@record
class Residuals:
    """eᵢ = ψ(bᵢ) − μ(cᵢ), whose mean is zero for every value of ``given``."""

    trend: Trend | None
    features: FeatureMap | Columns
    mean: Function
    leading: Tensor | None  # from residuals to their evened-out principal components
    exact: bool  # whether pairs use the kernel itself, since the user chose it

    @property
    def regression(self) -> KernelRidge | ClassMeans:
        """The first regression of the nuisance on ``given``."""
        mean = untabulated(self.mean if self.trend is None else self.trend.mean)
        assert isinstance(mean, KernelRidge | ClassMeans)
        return mean

    def __call__(self, values: Tensor, given: Tensor, dtype: torch.dtype) -> "NuisanceRows":
        return NuisanceRows(self, values, given, dtype)


class NuisanceRows:
    """One batch of the nuisance."""

    def __init__(
        self, fitted: Residuals, values: Tensor, given: Tensor, dtype: torch.dtype
    ) -> None:
        self.fitted, self.dtype = fitted, dtype
        self.values = values if fitted.trend is None else fitted.trend(values, given)
        self.mean = fitted.mean(given)
        self.residuals = fitted.features(self.values) - self.mean
        self._leading: Tensor | None = None

    def leading(self) -> Tensor:
        """The residuals' principal components, strongest first."""
        if self._leading is None:
            axes = self.fitted.leading
            leading = self.residuals if axes is None else self.residuals @ axes
            self._leading = leading.to(self.dtype)
        return self._leading

    def gram(self) -> Gram:
        """The residuals' inner products."""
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
    trend, exact = None, embedding.kernel is not None
    earlier_trend = like.trend if like else None
    if not exact and (fitted := _fit_trend(embedding, nuisance, given, earlier_trend)):
        trend, nuisance, given = fitted
    features = embedding.fit_feature_map(nuisance) if exact else _default_features(nuisance, trend)
    mean = _regress(embedding, nuisance, given, features, like.mean if like else None)
    residuals = _sample_residuals(features, mean, nuisance, given)
    leading = None
    if features.rank <= _WHITENED_RANK or not isinstance(features.kernel, Delta):
        leading = whitening(residuals, UNEVENED if exact else 0.05, _RANK * 2)
    return Residuals(trend, features, mean, leading, exact)


def fit_linear_residuals(
    embedding: ConditionalMeanEmbedding,
    nuisance: Variable,
    given: Variable,
    like: Residuals | None,
    scaled: bool,
) -> Residuals:
    """Residuals of the nuisance's own columns, each of unit variance if ``scaled``."""
    columns = Columns.fit(nuisance, scaled)
    if nuisance.is_constant:  # one label, whose residual is zero
        columns = Columns.fit(nuisance.with_kinds({0: "label"}), scaled)
    mean = _regress(embedding, nuisance, given, columns, like.mean if like else None)
    leading = None
    if scaled and len(columns.numbers) + len(columns.labels) <= _WHITENED_RANK:
        gains = _gains(_sample_residuals(columns, mean, nuisance, given))
        leading = gains.diag()[:, gains > 0]
    return Residuals(None, columns, mean, leading, exact=False)


def _fit_trend(
    embedding: ConditionalMeanEmbedding, nuisance: Variable, given: Variable, like: Trend | None
) -> tuple[Trend, Variable, Variable] | None:
    """The trend, and enough rows of the detrended nuisance and of ``given`` to refine it by."""
    columns = Columns.fit(nuisance, indicators=False)
    if not len(columns.numbers) or given.is_constant:
        return None
    mean = _regress(embedding, nuisance, given, columns, like.mean if like else None)
    if not has_classes(given):
        rows = spread_rows(len(given), _REFINING_ROWS)
        nuisance, given = nuisance[rows], given[rows]
    residuals = columns(nuisance.values) - _in_chunks(mean, given.values)
    gains = _gains(residuals)
    residuals *= gains
    sizes = Variable(residuals.abs().clamp_max(FENCE), nuisance.schema)
    spread = _regress(embedding, sizes, given, torch.clone, like.spread if like else None)
    residuals /= _in_chunks(spread, given.values).clamp_min(_LEAST_SPREAD)
    detrended = replace(nuisance, values=nuisance.values.index_copy(1, columns.numbers, residuals))
    return Trend(columns, mean, gains, spread), detrended, given


def _in_chunks(function: Function, values: Tensor) -> Tensor:
    return torch.cat([function(values[rows]) for rows in chunks(len(values), _WHITENED_RANK)])


def _regress(
    embedding: ConditionalMeanEmbedding,
    nuisance: Variable,
    given: Variable,
    outputs: Function,
    like: Function | None,
) -> Function:
    mean, _ = embedding.regress(nuisance, given, outputs, like and untabulated(like))
    smooth = embedding.given_kernel is None and not given.schema.labels and not given.is_constant
    return tabulate(mean, given.values) if smooth else mean


def _gains(residuals: Tensor) -> Tensor:
    robust = torch.where(varying_columns(residuals), centre_and_scale(residuals)[1], 0)
    spread = robust.maximum(residuals.abs().mean(0) / 2)  # the second sees rare events
    return torch.where(spread > _DETERMINED, 1 / spread, 0)


def _default_features(nuisance: Variable, trend: Trend | None) -> FeatureMap:
    kernel: Kernel = default_kernel(nuisance)
    if isinstance(kernel, Gaussian) and not nuisance.schema.all_labels:
        kernel = kernel.stretched(_STRETCH)
        if trend is not None and isinstance(kernel.lengthscale, Tensor):
            # In a column that is mostly one value, the median distance is the regression's error.
            kernel = replace(kernel, lengthscale=kernel.lengthscale.clamp_min(1))
    return FeatureMap.fit(kernel, nuisance.values, max_rank=_RANK, tolerance=1e-5)


def _sample_residuals(
    features: Function, mean: Function, nuisance: Variable, given: Variable
) -> Tensor:
    rows = min(SAMPLE_ROWS, 2**23 // features(nuisance.values[:1]).shape[1])
    return features(subsample(nuisance.values, rows)) - mean(subsample(given.values, rows))
