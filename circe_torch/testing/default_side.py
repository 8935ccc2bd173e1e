"""The default side: a linear and a nonlinear view, each with a regression tuned to it."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.inputs import (
    Variable,
    class_codes,
    possible_codes,
    possible_quantities,
    varying_columns,
)
from circe_torch.inputs.scales import centre_and_scale, standardise
from circe_torch.kernels import FeatureMap, Gaussian
from circe_torch.kernels.spectrum import principal_axes
from circe_torch.sampling import fixed_normals, subsample
from circe_torch.testing.regression import Regression
from circe_torch.testing.sides import Sample, Side, View

CLIP = 4.5  # robust standard deviations of a residual
NONLINEAR_PRIOR, RECODED_PRIOR = 0.4, 0.2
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
    recoded = _recoded_views(sample)
    if columns_only:
        view = regression.view("linear", clipped)
        joined = torch.cat([part.features for part in (view, *recoded)], 1)
        signs = joined.new_ones(joined.shape[1])
        return Side([replace(view, features=joined, signs=signs)], quality, settings)
    whiten = _soft_whitening(residual)
    views: list[View] = []
    evening = torch.ones_like(regression.support)
    if not (schema.all_labels and schema.width == 1):
        normalised = whiten(residual) * regression.variance[:, None].rsqrt()
        views, evening = _nonlinear_view(sample, normalised, regression)
    # A row far from the fitting rows keeps its signal. In-sample residuals shrink by themselves.
    evening[sample.held_out] *= regression.support[sample.held_out]
    linear = regression.view("linear", whiten(clipped), scale=evening)
    # Signal that the first regression missed is in every function of its residual.
    views = [
        replace(view, unresolved=view.unresolved.or_worse(linear.unresolved)) for view in views
    ]
    return Side([linear, *views, *recoded], quality, settings)


def _recoded_views(sample: Sample) -> list[View]:
    """Integers may be hospital numbers or percentages, so the kind not chosen is tested too."""
    variable, values = sample.values, sample.values.values
    blocks = [label_features(values[:, column]) for column in possible_codes(variable)]
    blocks += [standardise(values[:, [column]]) for column in possible_quantities(variable)]
    if not blocks:
        return []
    outputs = torch.cat(blocks, 1)
    return [Regression(sample, outputs, quick=True).view("recoded", outputs, RECODED_PRIOR)]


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
        table = fixed_normals(classes, width, labels).sign() / width**0.5
    return table.to(labels)[codes]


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
) -> tuple[list[View], Tensor]:
    """The view, if there is one, and the factor that evens out the residual's spread."""
    curved, evening = _nonlinear_features(residual), torch.ones_like(first.support)
    if not curved.shape[1]:
        return [], evening
    regression = first if first.kernel is None else Regression(sample, curved, quick=True)
    if first.kernel is not None and regression.quality(curved) > 0.02:
        # Noisy stretches would drown out quiet ones, and no one lengthscale would suit both.
        size = (residual.square().mean(1, keepdim=True) / residual.square().mean() + 0.05).log() / 2
        error = regression.residual(size) / (1 - regression.leverage[:, None]).clamp_min(1e-3)
        predicted = size - error - size.mean()
        curved = _nonlinear_features(residual / predicted.clamp(-1.5, 1.5).exp())
        evening = (-predicted.clamp(-0.5, 1.5)).exp()
    if not curved.shape[1]:
        return [], evening
    # Scaled up, the residual of a row that no other predicts is mostly signal.
    view = regression.view(
        "nonlinear", curved * first.support, NONLINEAR_PRIOR, scale=first.support
    )
    return [view], evening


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
