"""The default side: a linear and a nonlinear view, each with a regression tuned to it."""

from collections.abc import Callable

import torch
from torch import Tensor

from circe_torch.embedding.neighbours import nearest_neighbours
from circe_torch.embedding.regression_kernel import RegressionKernel
from circe_torch.embedding.ridge import has_classes
from circe_torch.embedding.smoother import ClassSmoother, KernelSmoother, Smoother, tune_for_test
from circe_torch.inputs import Variable, class_codes, varying_columns
from circe_torch.kernels import FeatureMap, Gaussian
from circe_torch.kernels.feature_map import distinct_rows
from circe_torch.kernels.scales import centre_and_scale, principal_axes, standardise
from circe_torch.sampling import seeded, subsample
from circe_torch.testing.cache import cached
from circe_torch.testing.sides import NOTHING, Estimate, Sample, Side, View, probe

NEIGHBOURS = 3
CLIP = 4.5  # robust standard deviations of a residual
NONLINEAR_PRIOR = 0.4
_AXES_ROWS = 10_000
_WIDE_AXES = 48


def default_side(sample: Sample, columns_only: bool = False) -> Side:
    """Regress the variable on ``given``, then smooth functions of its residual on ``given`` again.

    Subtracting a function of ``given`` from a variable leaves the hypothesis as it is, and makes
    the second regression easy however steep the first one was. With ``columns_only`` there is
    just the residual of each column.
    """
    sample.require_fitting_rows()
    outputs = column_features(sample.values)
    if not outputs.shape[1]:
        return Side([])
    regression = Regression(sample, outputs)
    quality = regression.quality(outputs)
    schema = sample.values.schema
    clipped = outputs
    if not schema.all_labels:
        clipped, regression = _clip_outliers(sample, outputs, regression)
    residual = regression.residual(clipped)
    spread = residual.std(0)
    # What is left of an exact function of given is the regression's error, not the variable's.
    left = spread > (1e-9 if regression.kernel is None else 1e-4)
    settings = regression.describe()
    if not left.any():
        return Side([], quality, settings)
    clipped = clipped[:, left] / spread[left]
    residual = residual[:, left] / spread[left]
    if columns_only:
        return Side([regression.view("linear", clipped)], quality, settings)
    whiten = _soft_whitening(residual)
    views, evening = [], None
    if not (schema.all_labels and schema.width == 1):
        normalised = whiten(residual) * regression.variance[:, None].rsqrt()
        views, evening = _nonlinear_view(sample, normalised, regression)
    return Side(
        [regression.view("linear", whiten(clipped), scale=evening), *views], quality, settings
    )


def column_features(variable: Variable) -> Tensor:
    """Standardised numbers beside indicators of labels, without the constant columns."""
    values = variable.values
    is_number = varying_columns(values)
    is_number[list(variable.schema.labels)] = False
    blocks = [standardise(values[:, is_number])]
    blocks += [label_features(values[:, column]) for column in variable.schema.labels]
    return torch.cat(blocks, 1)


def label_features(labels: Tensor, max_width: int = 256) -> Tensor:
    """One-hot rows; for very many classes, random codes that are as good as orthogonal."""
    codes = class_codes(labels[:, None])
    classes, width = int(codes.max()) + 1, min(max_width, max(32, 2**25 // len(labels)))
    if classes <= width:
        table = torch.eye(classes)[:, int(classes <= 2) :] * 2
    else:
        table = torch.randn(classes, width, generator=seeded(0)).sign() / width**0.5
    return table.to(labels)[codes]


class Regression:
    """A smoother for each part of a sample, with one tuned kernel for all of them."""

    def __init__(self, sample: Sample, outputs: Tensor, quick: bool = False) -> None:
        self.sample, self.kernel = sample, _tuned_kernel(sample, outputs, quick)
        self.rows = [torch.cat([part, sample.held_out]) for part in sample.parts]
        self.smoothers: list[Smoother] = [
            ClassSmoother(sample.given.values[rows], len(part))
            if self.kernel is None
            else KernelSmoother(self.kernel, sample.given.values[rows], len(part), quick)
            for part, rows in zip(sample.parts, self.rows, strict=True)
        ]
        self.variance = self._merge([s.variance[:, None] for s in self.smoothers])[:, 0]
        self.leverage = torch.zeros_like(self.variance)
        for part, smoother in zip(sample.parts, self.smoothers, strict=True):
            self.leverage[part] = smoother.leverage

    def residual(self, outputs: Tensor) -> Tensor:
        """Each row's residual in its own part; for held-out rows, the mean over the parts."""
        return self._merge(self._residuals(outputs))

    def view(
        self, name: str, outputs: Tensor, prior: float = 1.0, scale: Tensor | None = None
    ) -> View:
        """The residuals of the test's own rows, with what is known of their noise."""
        residuals, held_out = self._residuals(outputs), self.sample.held_out
        unresolved = self._unresolved(residuals)
        if scale is not None:
            residuals = [
                part * scale[rows] for part, rows in zip(residuals, self.rows, strict=True)
            ]
        features, own = self._merge(residuals), slice(self.sample.rows)
        energy = features.square().sum(1, keepdim=True)
        known = {"prior": prior, "energy": (energy - self.residual(energy))[own, 0]}
        known["unresolved"] = unresolved
        difference = None
        if len(held_out) and len(residuals) == 2:
            first, second = (residual[-len(held_out) :] for residual in residuals)
            difference = torch.zeros_like(features[own])
            difference[held_out] = (first - second) / 2
        if not len(held_out) and self.kernel is None:
            known["class_overlap"] = (self.leverage / self.variance)[own].clamp_max(1)
        elif not len(held_out):
            known["correlation"] = self._correlation()
        return View.of(name, features[own], difference, **known)

    def quality(self, outputs: Tensor) -> float:
        """The leave-one-out R², over the rows that have others to be predicted from."""
        predictable = self.leverage < 0.99
        errors = self.residual(outputs)[predictable] / (1 - self.leverage[predictable, None])
        return 1 - (errors.square().sum(1).mean() / outputs.var(0).sum()).nan_to_num(1).item()

    def describe(self) -> dict[str, object]:
        return {
            "regression": "class means" if self.kernel is None else repr(self.kernel),
            "regression_rows": [len(part) for part in self.sample.parts],
            "degrees_of_freedom": round(self.leverage.sum().item() / len(self.smoothers), 1),
        }

    def _residuals(self, outputs: Tensor) -> list[Tensor]:
        pairs = zip(self.smoothers, self.rows, strict=True)
        return [smoother.residual(outputs[rows]) for smoother, rows in pairs]

    def _merge(self, pieces: list[Tensor]) -> Tensor:
        merged = pieces[0].new_zeros(len(self.sample.values), pieces[0].shape[1])
        for piece, rows in zip(pieces, self.rows, strict=True):
            merged.index_add_(0, rows, piece)
        merged[self.sample.held_out] /= len(pieces)
        return merged

    def _unresolved(self, residuals: list[Tensor]) -> Estimate:
        """The share of the residuals' variance that neighbouring rows have in common.

        Noise is not shared, so that much is signal which the regression missed.
        """
        if self.kernel is None:
            return NOTHING
        shared = variance = 0.0
        groups = self.sample.groups
        for part, smoother, residual in zip(
            self.sample.parts, self.smoothers, residuals, strict=True
        ):
            points = self.kernel.locate(self.sample.given.values[part])
            i, j = nearest_neighbours(points, NEIGHBOURS, None if groups is None else groups[part])
            noise = torch.randn(len(residual), 4, generator=seeded(0)).to(residual)
            fitted_noise, residual = smoother.residual(noise), residual[:, :8]
            # Fitting alone makes neighbours' residuals disagree, by as much as it does for noise.
            expected = (fitted_noise[i] * fitted_noise[j] - noise[i] * noise[j]).mean()
            expected /= fitted_noise[: len(part)].square().mean()
            products = (residual[i] * residual[j]).sum(1) / residual[: len(part)].square().sum(
                1
            ).mean()
            shared += (products.mean() - expected).nan_to_num(0).item()
            variance += (1.7 * products.square().mean() / len(products)).nan_to_num(0).item()
        return Estimate(shared / len(residuals), variance**0.5 / len(residuals))

    def _correlation(self) -> Tensor:
        rows = probe(self.sample.rows).to(self.variance.device)
        correlation = self.variance.new_zeros(len(rows), len(rows))
        for part, smoother in zip(self.sample.parts, self.smoothers, strict=True):
            assert isinstance(smoother, KernelSmoother)
            inside = torch.isin(rows, part).nonzero()
            places = torch.searchsorted(part, rows[inside[:, 0]])
            correlation[inside, inside.T] = smoother.correlation(places)
        return correlation


def _tuned_kernel(sample: Sample, outputs: Tensor, quick: bool) -> RegressionKernel | None:
    if has_classes(sample.given):
        return None
    rows = torch.cat(sample.parts).sort().values
    if sample.groups is not None:
        # Rows that repeat within a group would pass for a variable without noise.
        keyed = torch.cat([sample.groups[rows, None], sample.given.values[rows]], 1)
        codes = distinct_rows(keyed)[1]
        rows = rows.new_zeros(int(codes.max()) + 1).scatter_reduce(0, codes, rows, "amax")
    if sample.given[rows].is_constant:
        return None
    return cached(tune_for_test, sample.given[rows], outputs[rows], quick)


def _clip_outliers(
    sample: Sample, outputs: Tensor, regression: Regression
) -> tuple[Tensor, Regression]:
    """Pull wild residuals in, and tune again for as long as they had dominated the fit."""
    for _ in range(3):
        deviation = regression.variance[:, None].sqrt()
        scaled = regression.residual(outputs) / deviation
        centre, scale = centre_and_scale(scaled)
        # A floor on the scale spares the rare value of a sparse column.
        reach = CLIP * scale.maximum(0.5 * scaled.std(0))
        kept = scaled.clamp(centre - reach, centre + reach)
        outputs = outputs - (scaled - kept) * deviation
        if kept.square().sum() >= 0.6 * scaled.square().sum() or regression.kernel is None:
            break
        regression = Regression(sample, outputs)
    return outputs, regression


def _soft_whitening(residual: Tensor) -> Callable[[Tensor], Tensor]:
    """Even out correlated columns, without blowing up directions that hold next to nothing."""
    sample = subsample(residual, _AXES_ROWS)
    if residual.shape[1] <= 2 * _WIDE_AXES:
        variances, axes = principal_axes(sample, residual.shape[1])
        return lambda x: x @ (axes * (variances + 0.3 * variances.mean()).rsqrt())
    # Only the leading axes need shrinking. The rest of each row follows them as it is.
    variances, axes = principal_axes(sample, _WIDE_AXES)
    rest = 0.3 + (1 - variances.sum() / residual.shape[1]).clamp_min(0)

    def whiten(x: Tensor) -> Tensor:
        scores = x @ axes
        remainder = torch.addmm(x, scores, axes.T, alpha=-1).div_(rest.sqrt())
        return torch.cat([scores * (variances + 0.3).rsqrt(), remainder], 1)

    return whiten


def _nonlinear_view(
    sample: Sample, residual: Tensor, first: Regression
) -> tuple[list[View], Tensor | None]:
    """The view, if there is one, and the factor that evens out the residual's spread."""
    curved, evening = _nonlinear_features(residual), None
    if not curved.shape[1]:
        return [], None
    regression = first if first.kernel is None else Regression(sample, curved, quick=True)
    if first.kernel is not None and regression.quality(curved) > 0.02:
        # Noisy stretches would drown out quiet ones, and no one lengthscale would suit both.
        size = (residual.square().mean(1, keepdim=True) / residual.square().mean() + 0.05).log() / 2
        error = regression.residual(size) / (1 - regression.leverage[:, None]).clamp_min(1e-3)
        predicted = size - error - size.mean()
        curved = _nonlinear_features(residual / predicted.clamp(-1.5, 1.5).exp())
        evening = (-predicted.clamp(-0.5, 1.5)).exp()
    return [regression.view("nonlinear", curved, NONLINEAR_PRIOR)] * bool(curved.shape[1]), evening


def _nonlinear_features(residual: Tensor) -> Tensor:
    """The leading Gaussian-kernel components of the residual, less their linear part."""
    leading = residual[:, : min(32, len(residual) // 10 + 1)]
    kernel = Gaussian().fit(leading)
    if leading.shape[1] > 1:  # whitening has set the columns' relative scales
        kernel = Gaussian(torch.as_tensor(kernel.lengthscale).square().mean().sqrt().item())
    rank = 16 + 4 * leading.shape[1]
    features = FeatureMap.fit(kernel, subsample(leading, 512), max_rank=rank, tolerance=1e-4)(
        leading
    )
    features, leading = features - features.mean(0), leading - leading.mean(0)
    slopes = torch.linalg.pinv(leading.T @ leading, hermitian=True) @ (leading.T @ features)
    features -= leading @ slopes
    variances, axes = principal_axes(subsample(features, _AXES_ROWS), 12)
    return features @ axes[:, (variances > 0.02 * variances[:1]) & (variances > 1e-6)]
