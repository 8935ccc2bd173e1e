"""The kernels on ``given`` that weight pairs of rows. They decide which dependence is seen."""

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.inputs import Variable, as_labels, read
from circe_torch.kernels import FeatureMap, Gaussian, Kernel, default_kernel, fit_kernel
from circe_torch.sampling import subsample
from circe_torch.testing.kernel.factors import Factor, Residuals
from circe_torch.testing.kernel.features import encode
from circe_torch.testing.kernel.split import Split

LOCAL_PRIOR, CLASS_PRIOR = 0.08, 0.3
"""Shares of the level beside the constant weight's 1. Local weights overlap, so need less."""

NARROW_COLUMNS = 3
"""In more columns, a narrow kernel finds no two rows alike."""

TUNING_FACTORS = (16, 4, 2, 1, 0.5, 0.25, 0.125, 0.0625)


def constant_weight(given: Variable) -> Factor:
    """Sees dependence of one sign everywhere, which is the commonest kind."""
    return Factor.of("constant", given.values.new_ones(len(given), 1))


def default_weights(given: Variable, classes: Tensor | None) -> list[Factor]:
    """A constant weight, and local ones that see dependence which cancels over ``given``."""
    weights = [constant_weight(given)]
    if given.is_constant:
        return weights
    if classes is not None:
        indicators = encode(read(as_labels(classes), "given"), "label", max_width=64)
        return [*weights, _local("same class", indicators, CLASS_PRIOR)]
    kernel = Gaussian(labels=given.schema.labels).fit(given.values)
    weights.append(_weight("broad", kernel, given, 24))
    if given.schema.width <= NARROW_COLUMNS:
        weights.append(_weight("narrow", kernel.stretched(1 / 3), given, 64))
    design = Design.fit(given)
    if 1 < (columns := len(design.numbers)) <= 32:
        count = min(8, 96 // columns)
        waves = torch.cat([design(rows).waves(count) for rows in given.values.split(2**14)])
        waves *= torch.arange(1, count + 1, device=waves.device)
        weights.append(_local("one column at a time", waves.flatten(1)))
    return weights


def chosen_weight(kernel: Kernel | None, given: Variable) -> tuple[Factor, float]:
    """The user's kernel, or else one at the median distance, and its largest value."""
    fitted = fit_kernel(kernel, given)
    features = FeatureMap.fit(fitted, given.values, max_rank=max(64, 2**24 // len(given)))
    return Factor.of(repr(fitted), features(given.values)), fitted.bound


def most_powerful_weight(
    given: Variable, split: Split, a: list[Residuals], b: list[Residuals]
) -> Kernel:
    """Maximise the statistic over its standard deviation, on untested rows (He et al., 2025)."""
    rows = subsample(torch.cat(split.parts), 1500)
    if len(rows) < 10:
        raise ValueError('weight_kernel="tuned" needs 10 untested rows: lower test_share')
    grams = [[factor.at(rows).gram() for factor in factors] for factors in (a, b)]
    left, right = (sum(gram / gram.trace().clamp_min(1e-30) for gram in side) for side in grams)
    products = torch.as_tensor(left * right).fill_diagonal_(0)
    if split.groups is not None:
        products *= split.groups[rows, None] != split.groups[rows]

    def signal_to_noise(kernel: Kernel) -> float:
        summands = products * kernel(given.values[rows])
        means = summands.mean(1)
        # The second term is the variance under the null, without which narrow kernels always win.
        variance = 4 * means.var() + 2 * summands.square().mean() / len(rows)
        return (means.mean() / variance.sqrt()).nan_to_num(0).item()

    return max(_candidates(given[rows]), key=signal_to_noise)


def _candidates(given: Variable) -> list[Kernel]:
    kernel = default_kernel(given)
    if not isinstance(kernel, Gaussian):
        return [kernel, Gaussian(float("inf"))]
    candidates: list[Kernel] = [kernel.stretched(factor) for factor in TUNING_FACTORS]
    if 1 < given.schema.width <= 20:
        for column in set(range(given.schema.width)) - set(given.schema.labels):
            single = Gaussian().fit(given.values[:, [column]])
            candidates += [single.stretched(factor).on(column) for factor in (1, 0.3)]
    return candidates


def _weight(name: str, kernel: Kernel, given: Variable, rank: int) -> Factor:
    features = FeatureMap.fit(kernel, subsample(given.values, 512), max_rank=rank, tolerance=0.01)
    return _local(name, features(given.values))


def _local(name: str, features: Tensor, prior: float = LOCAL_PRIOR) -> Factor:
    """Centred, since the constant weight already sees what all rows have in common."""
    return Factor.of(name, features.sub_(features.mean(0)), prior)
