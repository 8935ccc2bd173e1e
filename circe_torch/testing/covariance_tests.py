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
from circe_torch.testing.kernel.arguments import Inputs
from circe_torch.testing.kernel.bias import bias_of, variance_shortfall
from circe_torch.testing.kernel.factors import Factor
from circe_torch.testing.kernel.features import encode
from circe_torch.testing.kernel.null import Outcome, random_signs
from circe_torch.testing.kernel.pipeline import report
from circe_torch.testing.kernel.regression import Regression
from circe_torch.testing.kernel.residuals import default_factors
from circe_torch.testing.kernel.split import Sample, Split, split_rows
from circe_torch.testing.kernel.statistic import BlockSums, Term
from circe_torch.testing.kernel.weights import constant_weight
from circe_torch.testing.result import IndependenceResult

Weights = Literal["fixed", "estimated"]

QUANTILES, TESTED_SHARE = 7, 0.7
"""As in the paper: where fixed weights flip, and the rows left once weights are estimated."""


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
    return _run("GCM", Inputs.read(features, nuisance, given, groups, alpha, seed, draws), None)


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
    inputs = Inputs.read(features, nuisance, given, groups, alpha, seed, draws)
    return _run("Weighted GCM", inputs, weights)


@full_precision()
def _run(method: str, inputs: Inputs, weights: Weights | None) -> IndependenceResult:
    inputs, settings = inputs.without_constant_columns(), {"weights": weights or "constant"}
    given, like = inputs.given, inputs.features.values
    whole = split = split_rows(like, inputs.groups, inputs.seed)
    if weights == "estimated":
        # One regression for all would tie the tested rows to those that choose the weights.
        split = split_rows(like, inputs.groups, inputs.seed, test_share=TESTED_SHARE)
        whole = replace(whole, parts=[split.parts[0], split.tested])
    samples = [Sample.of(x, given, whole) for x in (inputs.features, inputs.nuisance)]
    samples[0].require_fitting_rows()
    a, b = (cached(default_factors, sample, None, True) for sample in samples)
    if not a.factors or not b.factors:
        return report(method, inputs, split, (a, b), [], None, settings)
    term = Term(a.factors[0], b.factors[0], constant_weight(given))
    weight = term.weight.features
    if weights is not None:
        weight = _fixed_weights(given) if weights == "fixed" else _estimated(term, given, split)
    rows = split.tested
    term, weight = Term(term.a.at(rows), term.b.at(rows), term.weight.at(rows)), weight[rows]
    biased, chance, best = _largest_covariance(term, weight, split, inputs)
    term = replace(term, weight=Factor.of(settings["weights"], weight[:, best, None]))
    mean = (BlockSums(split).pair_sums(term) * split.pairs).sum() / split.pair_count
    outcome = Outcome.of(biased, chance, mean[None])
    return report(method, inputs, split, (a, b), [term], outcome, settings)


def _largest_covariance(
    term: Term, weight: Tensor, split: Split, inputs: Inputs
) -> tuple[Tensor, Tensor, int]:
    """The largest score and its draws, with and without missed signal, and its weight's column.

    Missed signal adds at most n √(E δ_A² E δ_B² E w²) to a sum of products, and each draw has that.
    """
    a, b, summer = term.a.features, term.b.features, BlockSums(split)
    signs = random_signs(inputs.draws, len(split.pairs), inputs.seed, a)
    shortfall = variance_shortfall(term.a, term.b)
    widening = bias_of(term, split).widening / max(1, shortfall)
    missed = term.a.missed * term.b.missed * len(a) ** 2
    # Products of two rare indicators look steadier than they are, pair by pair.
    floor = (
        shortfall * term.diagonal().sum() / (a.square().mean(0).sum() * b.square().mean(0).sum())
    )
    others = b.square().mean(0).kron(weight.square().mean(0))
    observed = weight.new_zeros(weight.shape[1])
    biased, chance = signs.new_zeros(2, len(signs))
    for columns in a.split(max(1, 2**12 // len(others)), 1):
        moments, sizes = summer.moments(columns, b, weight), columns.square().mean(0).kron(others)
        variances = moments.square().sum(0).clamp_min(1e-30)
        widened = widening * variances.maximum(floor * sizes)
        scores = moments.sum(0).abs() / widened.sqrt()
        observed = observed.maximum(scores.view(-1, weight.shape[1]).amax(0))
        pieces = (moments / variances.sqrt()).split(2**12, 1)
        for piece, shift in zip(
            pieces, (missed * sizes / widened).sqrt().split(2**12), strict=True
        ):
            draws = signs @ piece
            chance = chance.maximum(draws.abs().amax(1))
            biased = biased.maximum(draws.add_(shift).abs_().amax(1))
    statistic, best = observed.max(0, keepdim=True)
    return torch.cat([statistic, biased]), torch.cat([statistic, chance]), int(best)


def _fixed_weights(given: Variable) -> Tensor:
    weights = [constant_weight(given).features]
    for column, values in enumerate(given.values.T):
        if column in given.schema.labels:
            weights.append((encode(given, "label", [column], 32) > 0).to(values.dtype) * 2 - 1)
        else:
            ordered = subsample(values, 2048).sort().values
            cuts = ordered[torch.arange(1, QUANTILES + 1) * len(ordered) // (QUANTILES + 1)]
            weights.append((values[:, None] >= cuts).to(values.dtype) * 2 - 1)
    return torch.cat(weights, 1)


def _estimated(term: Term, given: Variable, split: Split) -> Tensor:
    """The sign of a regression of the leading products, fitted on the rows that are not tested."""
    a, b = (_leading_scores(factor.features) for factor in (term.a, term.b))
    products = (a[:, :, None] * b[:, None, :]).flatten(1)
    residual = Regression(Sample.of(given, given, split), products).residual(products)
    # A class that the regression never saw has no residual, so its prediction is the row itself.
    return (products - residual).sign() * (residual != 0)


def _leading_scores(features: Tensor) -> Tensor:
    return features if features.shape[1] <= 3 else leading_components(features)[:, :3]
