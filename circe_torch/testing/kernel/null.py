"""Null distributions: from the terms to a p-value, with and without the regressions' bias."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from circe_torch.precision import fastest_float
from circe_torch.sampling import CHUNK_ENTRIES, chunks
from circe_torch.testing.kernel.bias import Bias
from circe_torch.testing.kernel.split import Split
from circe_torch.testing.kernel.statistic import BlockSums, Term

MAX_GAMMA_ROWS = 8000
SMALLEST = 1e-300


@dataclass(frozen=True)
class Outcome:
    """A calibrated statistic.

    Attributes:
        p_value: Allowing for as much missed signal as the bias bounds.
        chance_p_value: Allowing for none.
        tail_p_value: The same, continued beyond the largest draw.
        means: Each term's mean over its pairs of rows.
        strongest: The term that decided.
    """

    p_value: float
    chance_p_value: float
    tail_p_value: float
    statistic: float
    draws: Tensor | None
    means: Tensor
    strongest: int = 0

    @staticmethod
    def of(biased: Tensor, chance: Tensor, means: Tensor, strongest: int = 0) -> "Outcome":
        """From two vectors, each of the observed statistic and then its draws."""
        p, by_chance, tail_p = _p_value(biased), _p_value(chance), 1.0
        tail = chance[1:].topk(len(chance) // 20).values
        if len(tail) >= 5 and chance[0] > tail[0] > tail[-1]:  # the tail is exponential
            tail_p = math.exp((tail[0] - chance[0]) / (tail - tail[-1]).mean())
        p_values = max(p, by_chance), by_chance, max(by_chance * tail_p, SMALLEST)
        return Outcome(*p_values, biased[0].item(), biased[1:], means, strongest)


def random_signs(draws: int, count: int, seed: int, like: Tensor) -> Tensor:
    """A (draws, count) matrix of ±1."""
    bits = np.random.default_rng([seed % 2**64, 0]).integers(2, size=(draws, count), dtype=np.bool_)
    return torch.from_numpy(bits.view(np.int8) * 2 - 1).to(like)


def wild_bootstrap(
    terms: list[Term], biases: list[Bias], split: Split, draws: int, seed: int
) -> Outcome:
    """Flip the sign of each block's residuals at random, and recompute every term.

    With mᵦ the sum of a ⊗ b ⊗ w in block β and signs s, a draw is ‖Σ sᵦmᵦ‖², less the pairs that
    do not count. Missed signal makes it ‖Σ sᵦmᵦ + nμ‖², where ‖μ‖² is at most the bias's bound.
    The draws take μ that long, and along the axis on which the mᵦ vary most.
    """
    summer, rows, pairs = BlockSums(split), len(split.tested), split.pair_count
    signs = random_signs(draws, len(split.pairs), seed, split.pairs)
    quick = signs.to(fastest_float(signs.device))
    chance, biased = signs.new_empty(2, len(terms), draws + 1)
    for k, (term, bias) in enumerate(zip(terms, biases, strict=True)):
        sums = summer.pair_sums(term)
        counted = sums * split.pairs / pairs
        size = counted.abs().max().clamp_min(SMALLEST)  # float32 has a narrow range
        chance[k, 0] = counted.sum() - bias.shift / pairs
        chance[k, 1:] = ((quick @ (counted / size).to(quick)) * quick).sum(1)
        chance[k, 1:] *= size * bias.widening
        biased[k] = chance[k]
        if bias.bound:
            along = signs @ _leading_scores(sums) * math.sqrt(bias.widening) / rows
            biased[k, 1:] += 2 * math.sqrt(bias.bound) * along + bias.bound
    return _combine(terms, biased, chance)


def _leading_scores(gram: Tensor) -> Tensor:
    """The ⟨mᵦ, u⟩ for a unit vector u near the leading axis, from the Gram matrix of the mᵦ."""
    weights = gram.sum(1)
    scores = gram @ weights
    return (scores / (weights @ scores).sqrt()).nan_to_num(0, 0, 0)


def permutation(terms: list[Term], classes: Tensor, draws: int, seed: int) -> Outcome:
    """Shuffle the nuisance among the rows of each class. Exact for independent rows."""
    rows, generator = len(classes), np.random.default_rng([seed % 2**64, 1])
    sizes = classes.bincount()
    order = classes.argsort(stable=True)
    starts = sizes.cumsum(0) - sizes
    # Classes of one size are shuffled and multiplied as one batch.
    batches = [
        order[starts[sizes == size, None] + torch.arange(size, device=order.device)]
        for size in sizes[sizes > 1].unique().tolist()
    ]
    widest = max(term.b.width * (rows + term.a.width * len(sizes)) for term in terms)
    table = terms[0].a.features.new_zeros(len(terms), draws + 1)
    for chunk in torch.arange(draws + 1).split(max(1, CHUNK_ENTRIES // widest)):
        shuffles = []
        for members in batches:
            listed = members.cpu().numpy()
            shuffled = generator.permuted(np.repeat(listed[:, None], len(chunk), 1), axis=2)
            if chunk[0] == 0:
                shuffled[:, 0] = listed  # the data as observed
            shuffles.append(torch.from_numpy(shuffled).to(members.device).mT.contiguous())
        for row, term in zip(table, terms, strict=True):
            row[chunk] = _shuffled_sums(term, batches, shuffles, len(chunk))
    table /= rows * (rows - 1)
    return _combine(terms, table, table)


def _shuffled_sums(term: Term, batches: list[Tensor], shuffles: list[Tensor], count: int) -> Tensor:
    """The term's sum over pairs i ≠ j under each shuffle. Its weight is constant in a class."""
    a, b, weight = term.a.features, term.b.features, term.weight.features
    moments = a.new_zeros(weight.shape[1], a.shape[1] * count * b.shape[1])
    diagonal = a.new_zeros(count)
    own, other = term.a.diagonal * term.weight.diagonal, term.b.diagonal
    for members, shuffled in zip(batches, shuffles, strict=True):
        flat = shuffled.flatten()
        moved = b.index_select(0, flat).view(*members.shape, -1)
        moments.addmm_(weight[members[:, 0]].T, (a[members].mT @ moved).flatten(1))
        diagonal += own[members.flatten()] @ other.index_select(0, flat).view(-1, count)
    return moments.view(-1, count, b.shape[1]).square().sum(0).sum(1) - diagonal


def _combine(terms: list[Term], biased: Tensor, chance: Tensor) -> Outcome:
    """Calibrate the most surprising term by the most surprising term of each draw.

    Both tables have a row for each term: the observed value, then the draws.
    """
    if len(terms) == 1:
        return Outcome.of(biased[0], chance[0], chance[:, 0])
    priors = chance.new_tensor([math.log(term.prior) for term in terms])[:, None]
    without = _surprise(chance) + priors
    with_bias = without if biased is chance else _surprise(biased) + priors
    strongest = int(with_bias[:, 0].argmax())
    return Outcome.of(with_bias.amax(0), without.amax(0), chance[:, 0], strongest)


def _surprise(table: Tensor) -> Tensor:
    """About −log p: the excess over the draws' top eighth, in units of their mean excess.

    A quadratic form has an exponential tail. Unlike a rank, this does not saturate when the
    dependence is overwhelming.
    """
    draws = table[:, 1:]
    tail = draws.topk(min(draws.shape[1], max(2, table.shape[1] // 8)), sorted=False).values
    start = tail.amin(1, keepdim=True)
    excess = tail.mean(1, keepdim=True) - start
    # With few distinct draws, those of the tail may all be equal.
    excess = excess.maximum(0.2 * draws.std(1, correction=0, keepdim=True))
    return ((table - start) / excess).nan_to_num(-1e3, 1e3, -1e3)


def _p_value(values: Tensor) -> float:
    """The observed ``values[0]`` counts as a draw, so p is never 0; near-ties count against it."""
    return int((values >= values[0] - 1e-5 * values[0].abs()).sum()) / len(values)


def gamma(term: Term, bias: Bias) -> Outcome:
    """Match a gamma distribution to the biased, centred statistic (Zhang et al., 2011)."""
    rows = len(term.a.features)
    if rows > MAX_GAMMA_ROWS:
        raise ValueError(
            f'null="gamma" is quadratic and takes at most {MAX_GAMMA_ROWS} tested rows, got '
            f'{rows}: use "wild_bootstrap"'
        )
    summands = _centred(term.a.gram()).mul_(_centred(term.b.gram().mul_(term.weight.gram())))
    statistic = summands.mean().item()
    mean, variance = summands.trace() / rows**2, 2 * summands.square_().mean() / rows**2
    shape, rate = mean**2 / variance, mean / variance / bias.widening

    def p_value(value: float) -> float:
        return torch.special.gammaincc(shape, max(value, 0) * rate).item() if mean > 0 else 1.0

    return _by_formula(p_value, statistic, bias, statistic - mean)


def hoeffding(term: Term, bias: Bias, bound: float) -> Outcome:
    """Hoeffding's inequality for a U-statistic whose summands lie within ±4 ``bound``."""
    if math.isinf(bound):
        raise ValueError('null="hoeffding" needs bounded kernels, such as Gaussian or Delta')
    rows = len(term.a.features)
    total = sum(term.gram(chunk).sum() for chunk in chunks(rows, rows)) - term.diagonal().sum()
    mean = (total - bias.shift) / (rows * (rows - 1))

    def p_value(value: float) -> float:
        return math.exp(-2 * (rows // 2) * (max(value, 0) / (8 * bound)) ** 2)

    return _by_formula(p_value, mean.item(), bias, mean)


def _by_formula(
    p_value: Callable[[float], float], statistic: float, bias: Bias, mean: Tensor
) -> Outcome:
    """The statistic is a squared norm, of which missed signal explains √bound at most."""
    rest = max(0, math.sqrt(max(statistic, 0)) - math.sqrt(bias.bound)) ** 2
    p, by_chance = (max(p_value(value), SMALLEST) for value in (rest, statistic))
    return Outcome(p, by_chance, by_chance, statistic, None, mean[None])


def _centred(gram: Tensor) -> Tensor:
    means = gram.mean(0)
    return gram.sub_(means).sub_(means[:, None]).add_(means.mean())
