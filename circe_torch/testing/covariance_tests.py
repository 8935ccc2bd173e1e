"""The generalised covariance measure, plain and weighted."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from circe_torch.embedding.tuning import leading_components
from circe_torch.inputs import Data, Variable
from circe_torch.precision import full_precision
from circe_torch.sampling import subsample
from circe_torch.testing.cache import cached
from circe_torch.testing.default_side import default_side, label_features
from circe_torch.testing.layout import Layout, make_layout
from circe_torch.testing.nulls import Outcome, p_value_of, random_signs
from circe_torch.testing.question import Question
from circe_torch.testing.regression import Regression
from circe_torch.testing.result import IndependenceResult
from circe_torch.testing.sides import Sample, View
from circe_torch.testing.statistic import (
    BlockSums,
    Term,
    shared_bias,
    shared_noise,
    variance_shortfall,
)
from circe_torch.testing.weights import constant_weight

Weights = Literal["fixed", "estimated"]

QUANTILES = 7
TESTED_SHARE = 0.7


def gcm(
    features: Data,
    nuisance: Data,
    *,
    given: Data = None,
    groups: Data = None,
    alpha: float = 0.05,
    seed: int = 0,
    draws: int | None = None,
) -> IndependenceResult:
    """Test whether any column of ``features`` covaries with any of ``nuisance``, given ``given``.

    For residual products P the statistic is the largest |ΣP| / √(ΣP²) over pairs of columns,
    calibrated by a multiplier bootstrap (Shah and Peters, arXiv 1804.07203). It is blind to
    dependence without correlation. The arguments are those of `split_kci`.

    Example:
        >>> c, e, f = torch.randn(3, 400, generator=torch.Generator().manual_seed(0))
        >>> gcm(c.sin() + e, c**2 + f + e, given=c).rejected
        True
    """
    return _run("GCM", Question.read(features, nuisance, given, groups, alpha, seed, draws), None)


def weighted_gcm(
    features: Data,
    nuisance: Data,
    *,
    given: Data = None,
    weights: Weights = "fixed",
    groups: Data = None,
    alpha: float = 0.05,
    seed: int = 0,
    draws: int | None = None,
) -> IndependenceResult:
    """`gcm` with the products weighted by w(given), to see a covariance that changes sign.

    ``"fixed"`` weights are signs that flip at seven quantiles of each column. ``"estimated"`` ones
    are the sign of a regression of the products on 30% of the rows, which are then not tested
    (Scheidegger et al., JMLR 2022).

    Example:
        >>> c, e, f = torch.randn(3, 400, generator=torch.Generator().manual_seed(0))
        >>> weighted_gcm(e, f + c.sign() * e, given=c).rejected
        True
    """
    if weights not in ("fixed", "estimated"):
        raise ValueError(f'weights must be "fixed" or "estimated", got {weights!r}')
    question = Question.read(features, nuisance, given, groups, alpha, seed, draws)
    return _run("Weighted GCM", question, weights)


@full_precision()
def _run(method: str, question: Question, weights: Weights | None) -> IndependenceResult:
    question = question.without_constant_columns()
    given, like = question.given, question.features.values
    layout = split = make_layout(like, question.groups, question.seed)
    if weights == "estimated":
        # One regression for all would tie the tested rows to those that choose the weights.
        split = make_layout(like, question.groups, question.seed, test_share=TESTED_SHARE)
        layout = replace(layout, parts=[split.parts[0], split.tested])
    sides = [
        cached(default_side, Sample.gather(variable, given, layout, None), True)
        for variable in (question.features, question.nuisance)
    ]
    if not all(side.views for side in sides):
        return question.answer(method, layout, sides, [], None)
    term = Term(sides[0].views[0], sides[1].views[0], constant_weight(given))
    widening = 1 + shared_noise(term, layout) / term.diagonal().sum().clamp_min(1e-30).item()
    widening += shared_bias(term.a, term.b, layout)
    weight = term.weight.features
    if weights == "fixed":
        weight = _fixed_weights(given)
    elif weights == "estimated":
        layout = split
        weight = _estimated_weights(term, given, layout)
    term = Term(*(view.at(layout.tested) for view in (term.a, term.b, term.weight)))
    weight = weight[layout.tested]
    outcome, best = _largest_covariance(term, weight, layout, widening, question)
    term = replace(term, weight=View.of(weights or "constant", weight[:, best, None]))
    mean = (BlockSums(layout).pair_sums(term) * layout.pairs).sum() / layout.pair_count
    outcome = replace(outcome, means=mean[None])
    return question.answer(method, layout, sides, [term], outcome, weights=weights or "constant")


def _largest_covariance(
    term: Term, weight: Tensor, layout: Layout, widening: float, question: Question
) -> tuple[Outcome, int]:
    """The outcome, and the column of ``weight`` that showed the most."""
    a, b, summer = term.a.features, term.b.features, BlockSums(layout)
    signs = random_signs(question.draws, len(layout.pairs), question.seed, a)
    # Products of two rare indicators look steadier than they are, pair by pair.
    expected = term.diagonal().sum() * variance_shortfall(term.a, term.b)
    floors = [x.square().sum(0) / x.square().sum() for x in (a, b)]
    others = expected * floors[1].kron(weight.square().mean(0))
    observed, resampled = weight.new_zeros(weight.shape[1]), signs.new_zeros(len(signs))
    step = max(1, 2**12 // len(others))
    for columns, shares in zip(a.split(step, 1), floors[0].split(step), strict=True):
        moments = summer.moments(columns, b, weight)
        variances = moments.square().sum(0).clamp_min(1e-30)
        widened = widening * variances.maximum(shares.kron(others))
        scores = moments.sum(0).abs() / widened.sqrt()
        observed = observed.maximum(scores.view(-1, weight.shape[1]).amax(0))
        for piece in (moments / variances.sqrt()).split(2**12, 1):
            resampled = resampled.maximum((signs @ piece).abs_().amax(1))
    statistic, best = observed.max(0)
    outcome = Outcome(p_value_of(statistic, resampled), statistic.item(), resampled, observed)
    return outcome, int(best)


def _fixed_weights(given: Variable) -> Tensor:
    weights = [constant_weight(given).features]
    for column, values in enumerate(given.values.T):
        if column in given.schema.labels:
            weights.append(label_features(values, max_width=32).clamp_min(0).sign() * 2 - 1)
        else:
            ordered = subsample(values, 2048).sort().values
            cuts = ordered[torch.arange(1, QUANTILES + 1) * len(ordered) // (QUANTILES + 1)]
            weights.append((values[:, None] >= cuts).to(values.dtype) * 2 - 1)
    return torch.cat(weights, 1)


def _estimated_weights(term: Term, given: Variable, layout: Layout) -> Tensor:
    """The sign of a regression of the leading products, fitted on the rows that are not tested."""
    a, b = (_leading_scores(view.features) for view in (term.a, term.b))
    products = (a[:, :, None] * b[:, None, :]).flatten(1)
    sample = Sample.gather(replace(given, values=products), given, layout, None)
    sample.require_fitting_rows()
    regression = Regression(sample, products)
    # A class that the regression never saw has no residual, so its prediction is the row itself.
    return (products - regression.residual(products)).sign() * (regression.support > 0)


def _leading_scores(features: Tensor) -> Tensor:
    return features if features.shape[1] <= 3 else leading_components(features)[:, :3]
