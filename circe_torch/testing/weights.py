"""The kernels on ``given`` that weight pairs of rows. They decide which dependence is seen."""

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.embedding.ridge import has_classes
from circe_torch.inputs import Variable, class_codes
from circe_torch.kernels import FeatureMap, Gaussian, Kernel, default_kernel, fit_kernel
from circe_torch.sampling import subsample
from circe_torch.testing.default_side import label_features
from circe_torch.testing.sides import View

TUNING_FACTORS = (16, 4, 2, 1, 0.5, 0.25, 0.125, 0.0625)


def constant_weight(given: Variable) -> View:
    """Sees dependence of one sign everywhere, which is the commonest kind."""
    return View.of("constant", given.values.new_ones(len(given), 1))


def default_weights(given: Variable) -> list[View]:
    """A constant weight, and local ones that see dependence which cancels over ``given``."""
    weights = [constant_weight(given)]
    if given.is_constant:
        return weights
    if has_classes(given):
        classes = class_codes(given.values).to(given.values.dtype)
        return [*weights, _local("same class", label_features(classes, max_width=64), 0.5)]
    kernel = Gaussian(labels=given.schema.labels).fit(given.values)
    weights.append(_weight("broad", kernel, given, 24, 0.3 if given.schema.width <= 3 else 0.15))
    if given.schema.width <= 3:
        weights.append(_weight("narrow", kernel.stretched(1 / 3), given, 64, 0.2))
    design = Design.fit(given)
    if 1 < (columns := len(design.numbers)) <= 32:
        count = min(8, 96 // columns)
        waves = torch.cat([design(rows).waves(count) for rows in given.values.split(2**14)])
        waves *= torch.arange(1, count + 1, device=waves.device)
        weights.append(_local("one column at a time", waves.flatten(1), 0.15))
    return weights


def chosen_weight(kernel: Kernel | None, given: Variable) -> tuple[View, float]:
    """The user's kernel, or else one at the median distance, and its largest value."""
    fitted = fit_kernel(kernel, given)
    features = FeatureMap.fit(fitted, given.values, max_rank=max(64, 2**24 // len(given)))
    return View.of(repr(fitted), features(given.values)), fitted.bound


def candidate_weights(given: Variable) -> list[Kernel]:
    """The kernels among which the most powerful is sought."""
    kernel = default_kernel(given)
    if not isinstance(kernel, Gaussian):
        return [kernel, Gaussian(float("inf"))]
    candidates: list[Kernel] = [kernel.stretched(factor) for factor in TUNING_FACTORS]
    if 1 < given.schema.width <= 20:
        for column in set(range(given.schema.width)) - set(given.schema.labels):
            single = Gaussian().fit(given.values[:, [column]])
            candidates += [single.stretched(factor).on(column) for factor in (1, 0.3)]
    return candidates


def _weight(name: str, kernel: Kernel, given: Variable, rank: int, prior: float) -> View:
    features = FeatureMap.fit(kernel, subsample(given.values, 512), max_rank=rank, tolerance=0.01)
    return _local(name, features(given.values), prior)


def _local(name: str, features: Tensor, prior: float) -> View:
    """Centred, since the constant weight already sees what all rows have in common."""
    return View.of(name, features - features.mean(0), prior=prior)
