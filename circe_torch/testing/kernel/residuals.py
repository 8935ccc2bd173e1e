"""From a variable to its residual factors: features of it, less what ``given`` predicts."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.embedding.ridge import left_out
from circe_torch.inputs import centre_and_scale
from circe_torch.kernels import Kernel, fit_kernel
from circe_torch.testing.kernel.arguments import require_sight
from circe_torch.testing.kernel.factors import Residuals
from circe_torch.testing.kernel.features import curves, encode, whitened
from circe_torch.testing.kernel.regression import Regression, UserRegression
from circe_torch.testing.kernel.split import Sample

NONLINEAR_PRIOR, CODES_PRIOR, RAW_PRIOR = 0.25, 0.4, 0.2
"""Shares of the level beside the linear factor's 1: most dependence shows as correlation."""

CLIP, DOMINATED = 4.5, 0.6
"""Residuals are clipped at this many robust standard deviations. If that leaves less than this
share of their variance, the outliers had dominated the tuning."""

SMALL_SQUARE = 0.05
"""Added before a logarithm, so that residuals near zero do not count as outliers."""

MAX_LOG_SPREAD, MAX_LOG_WEIGHT = 1.5, 0.5
"""The spread is itself estimated, so it scales no row by much, and least of all upwards."""

RAW_COLUMNS, RAW_LENGTHSCALE = 3, 0.4
"""Fine functions of a variable are of use in a few columns, at this share of the usual scale."""

MAX_CODE_COLUMNS = 8
"""More columns of whole numbers than this are counts or pixels, not codes."""


@dataclass(frozen=True)
class Regressed:
    """One variable after its regressions.

    Attributes:
        factors: On all the test's rows; none if ``given`` leaves nothing of the variable.
        quality: The first regression's held-out R².
        settings: What to report of it.
        bound: The kernel's largest value.
    """

    factors: list[Residuals]
    quality: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    bound: float = float("inf")


def regress_out(
    sample: Sample,
    embeddings: list[ConditionalMeanEmbedding],
    own_rows: bool = True,
    one_kernel: bool = False,
) -> Regressed:
    """The variable's factors. The user's ``embeddings``, one a part, replace only what they set."""
    if sample.variable.is_constant:
        return Regressed([], bound=1.0)
    if not embeddings or any(e.sampler is None for e in embeddings):
        sample.require_fitting_rows()
    for kernel in (e.given_kernel for e in embeddings if isinstance(e.given_kernel, Kernel)):
        require_sight(fit_kernel(kernel, sample.given), sample.given)
    settings = (s for e in embeddings for s in (e.given_kernel, e.ridge, e.regressor, e.sampler))
    users = any(setting is not None for setting in settings)
    if one_kernel or any(e.kernel or e.sampler or e.max_rank for e in embeddings):
        feature_map = embeddings[0].fit_feature_map(sample.variable)
        require_sight(feature_map.kernel, sample.variable)
        outputs = feature_map(sample.variable.values)
        regression = (
            UserRegression(sample, embeddings, own_rows, feature_map)
            if users
            else Regression(sample, outputs)
        )
        described = regression.describe() | {"kernel": repr(feature_map.kernel)}
        factors = [regression.factor("kernel", outputs)]
        return Regressed(factors, regression.quality(outputs), described, feature_map.kernel.bound)
    return default_factors(sample, UserRegression(sample, embeddings, True) if users else None)


def default_factors(
    sample: Sample, chosen: Regression | None = None, columns_only: bool = False
) -> Regressed:
    """The factors of the default tests, each of shape (n, ·), for a variable x.

    - linear: r = x − E[x | given].
    - nonlinear: φ(r) − E[φ(r) | given]. Subtracting a function of ``given`` leaves the hypothesis
      as it is, and makes this second regression easy however steep the first one was.
    - coded: the same as linear for the labels of whole numbers that may be codes.
    - raw: φ(x) − E[φ(x) | given].

    With ``columns_only`` there is one factor, with the residual of each column and label.
    """
    schema = sample.variable.schema
    outputs = encode(sample.variable, "number")
    if not outputs.shape[1]:
        return Regressed([])
    regression = chosen or Regression(sample, outputs)
    quality = regression.quality(outputs)
    if len(set(schema.labels) - set(schema.either)) < schema.width:
        outputs, regression = _clip_outliers(outputs, regression)
    residual, settings = regression.residual(outputs), regression.describe()
    spread = residual.std(0)
    # What is left of an exact function of given is the regression's error, not the variable's.
    left = spread > (1e-9 if regression.kernel is None else 1e-4)
    if not left.any():
        return Regressed([], quality, settings)
    outputs, residual = (x[:, left] / spread[left] for x in (outputs, residual))
    codes = outputs[:, :0]
    if 0 < len(schema.either) <= MAX_CODE_COLUMNS:
        codes = encode(sample.variable, "label", schema.either)
    # A held-out row far from the fitting rows keeps its signal. Fitting rows shrink by themselves.
    trust = 1 / regression.variance.clamp_min(1)
    if columns_only:
        columns = regression.factor("linear", torch.cat([outputs, codes], 1), trust)
        return Regressed([columns], quality, settings)
    outputs = whitened(outputs, residual)
    others: list[Residuals] = []
    if schema.width > 1 or schema.fields[0].kind != "label":
        others, evenness = _nonlinear(outputs, regression, trust)
        trust = trust * evenness
    if codes.shape[1]:
        factor = regression.refitted(codes).factor("coded", codes, trust)
        others.append(replace(factor, prior=CODES_PRIOR))
    if others and regression.kernel is not None and outputs.shape[1] <= RAW_COLUMNS:
        others += _raw(outputs, regression, trust)
    linear = regression.factor("linear", outputs, trust)
    # Signal that the first regression missed is in every function of its residual.
    others = [replace(factor, missed=max(factor.missed, linear.missed)) for factor in others]
    return Regressed([linear, *others], quality, settings)


def _clip_outliers(outputs: Tensor, regression: Regression) -> tuple[Tensor, Regression]:
    """Pull wild residuals in, and tune again for as long as they had dominated the fit."""
    for _ in range(3):
        deviation = regression.variance.sqrt()
        scaled = regression.residual(outputs) / deviation
        centre, scale = centre_and_scale(scaled)
        reach = CLIP * scale.maximum(0.5 * scaled.std(0))  # the floor spares a sparse column
        kept = scaled.clamp(centre - reach, centre + reach)
        outputs = outputs - (scaled - kept) * deviation
        if kept.square().sum() >= DOMINATED * scaled.square().sum() or regression.kernel is None:
            break
        regression = Regression(regression.sample, outputs)
    return outputs, regression


def _nonlinear(outputs: Tensor, first: Regression, trust: Tensor) -> tuple[list[Residuals], Tensor]:
    """The factor of φ(r / σ), if there is one, and 1 / σ, where log σ is a regression of log |r|.

    Left in, a spread that varies with ``given`` would be most of what φ(r) shows, and noisy
    stretches would drown out quiet ones.
    """
    residual, leverage = first.standardised(outputs)
    squares = residual.square().mean(1, keepdim=True)
    size = (squares / squares.mean() + SMALL_SQUARE).log() / 2
    second, log_spread = first.refitted(size), torch.zeros_like(size)
    if second is not first:
        error = left_out(second.residual(size), second.leverage)
        log_spread = (size - error - size.mean()).clamp(-MAX_LOG_SPREAD, MAX_LOG_SPREAD)
    curved = curves(residual / log_spread.exp())
    evenness = (-log_spread).clamp_max(MAX_LOG_WEIGHT).exp()
    if not curved.shape[1]:
        return [], evenness
    # Scaled up, the residual of a row that no other predicts is mostly signal.
    support = trust * (1 - leverage) if first.kernel is not None else trust
    factor = second.factor("nonlinear", curved * support, support)
    return [replace(factor, prior=NONLINEAR_PRIOR)], evenness


def _raw(outputs: Tensor, first: Regression, trust: Tensor) -> list[Residuals]:
    """The factor of fine functions φ(x) of the variable itself, if there are any.

    The other variable may follow an intricate function of x, which subtracting E[x | given] would
    scramble. No regression is tuned to φ(x), so all that is left of it may be missed signal.
    """
    curved = curves(outputs, RAW_LENGTHSCALE)
    if not curved.shape[1]:
        return []
    factor = first.factor("raw", curved, trust)
    return [replace(factor, prior=RAW_PRIOR, missed=1.0, partner="linear")]
