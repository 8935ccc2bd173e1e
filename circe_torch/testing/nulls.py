"""Null distributions: from statistics to a p-value."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from circe_torch.sampling import CHUNK_ENTRIES, chunks, seeded
from circe_torch.testing.layout import Layout
from circe_torch.testing.statistic import (
    BlockSums,
    Term,
    shared_bias,
    shared_noise,
    variance_shortfall,
)

MAX_GAMMA_ROWS = 8000


@dataclass(frozen=True)
class Outcome:
    """A p-value, with each term's mean over its pairs of rows and which term decided."""

    p_value: float
    statistic: float
    draws: Tensor | None
    means: Tensor
    strongest: int = 0


def random_signs(draws: int, count: int, seed: int, like: Tensor) -> Tensor:
    """A (draws, count) matrix of ±1."""
    return torch.randint(2, (draws, count), generator=seeded(seed + 1)).to(like) * 2 - 1


def p_value_of(statistic: Tensor, draws: Tensor) -> float:
    """The observed statistic counts as a draw, so p is never 0; near-ties count against it."""
    return (1 + int((draws >= statistic - 1e-9 * statistic.abs()).sum())) / (1 + len(draws))


def wild_bootstrap(terms: list[Term], layout: Layout, draws: int, seed: int) -> Outcome:
    """Flip the sign of each block's residuals at random, and recompute every term."""
    summer = BlockSums(layout)
    signs = random_signs(draws, len(layout.pairs), seed, layout.pairs)
    observed, resampled = [], []
    for term in terms:
        sums = summer.pair_sums(term)
        diagonal, noise = sums.trace().item(), shared_noise(term, layout)
        sums *= layout.pairs
        # Across halves no residuals correlate, so the sum is wider but not shifted.
        total = sums.sum() - (noise if len(layout.parts) == 1 else 0)
        bias = shared_bias(term.a, term.b, layout) * layout.active_share
        widening = 1 + bias + (noise / diagonal * layout.active_share if diagonal > 0 else 0)
        widening *= max(1, variance_shortfall(term.a, term.b))
        observed.append(total)
        resampled.append(((signs @ sums) * signs).sum(1) * widening)
    table = torch.cat([torch.stack(observed)[:, None], torch.stack(resampled)], 1)
    return _combine(terms, table / layout.pair_count)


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
    return _combine(terms, table / (rows * (rows - 1)))


def _shuffled_sums(term: Term, batches: list[Tensor], shuffles: list[Tensor], count: int) -> Tensor:
    """The term's sum over pairs i ≠ j under each shuffle. Its weight is constant in a class."""
    a, b, weight = term.a.features, term.b.features, term.weight.features
    moments = a.new_zeros(weight.shape[1], a.shape[1] * count * b.shape[1])
    diagonal = a.new_zeros(count)
    own, other = term.a.diagonal() * term.weight.diagonal(), term.b.diagonal()
    for members, shuffled in zip(batches, shuffles, strict=True):
        flat = shuffled.flatten()
        moved = b.index_select(0, flat).view(*members.shape, -1)
        moments.addmm_(weight[members[:, 0]].T, (a[members].mT @ moved).flatten(1))
        diagonal += own[members.flatten()] @ other.index_select(0, flat).view(-1, count)
    return moments.view(-1, count, b.shape[1]).square().sum(0).sum(1) - diagonal


def _combine(terms: list[Term], table: Tensor) -> Outcome:
    """Calibrate the most surprising term by the most surprising term of each draw.

    ``table`` has a row for each term: the observed value, then the draws. A quadratic form has an
    exponential tail, so its excess over a high quantile, in units of the mean excess, is about
    −log p. Unlike a rank, that does not saturate when the dependence is overwhelming.
    """
    scores, strongest = table[0], 0
    if len(terms) > 1:
        tail = table[:, 1:].topk(min(table.shape[1] - 1, max(2, table.shape[1] // 8))).values
        excess = (tail - tail[:, -1:]).mean(1, keepdim=True)
        excess = excess.maximum(0.2 * table[:, 1:].std(1, correction=0, keepdim=True))
        priors = table.new_tensor([math.log(term.prior) for term in terms])
        surprises = ((table - tail[:, -1:]) / excess).nan_to_num(-1e3, 1e3, -1e3) + priors[:, None]
        scores, strongest = surprises.amax(0), int(surprises[:, 0].argmax())
    p_value = p_value_of(scores[0], scores[1:])
    return Outcome(p_value, scores[0].item(), scores[1:], table[:, 0], strongest)


def gamma(term: Term) -> Outcome:
    """Match a gamma distribution to the biased, centred statistic (Zhang et al., 2011)."""
    rows = len(term.a.features)
    if rows > MAX_GAMMA_ROWS:
        raise ValueError(
            f'null="gamma" is quadratic and takes at most {MAX_GAMMA_ROWS} tested rows, got '
            f'{rows}: use "wild_bootstrap"'
        )
    summands = _centred(term.a.gram()).mul_(_centred(term.b.gram().mul_(term.weight.gram())))
    statistic = summands.mean()
    mean, variance = summands.trace() / rows**2, 2 * summands.square_().mean() / rows**2
    shape, rate = mean**2 / variance, mean / variance
    p_value = torch.special.gammaincc(shape, statistic.clamp_min(0) * rate) if mean > 0 else 1.0
    return Outcome(max(float(p_value), 1e-300), statistic.item(), None, (statistic - mean)[None])


def hoeffding(term: Term, bound: float) -> Outcome:
    """Hoeffding's inequality for a U-statistic whose summands lie within ±4 ``bound``."""
    if math.isinf(bound):
        raise ValueError('null="hoeffding" needs bounded kernels, such as Gaussian or Delta')
    rows = len(term.a.features)
    total = sum(term.gram(chunk).sum() for chunk in chunks(rows, rows)) - term.diagonal().sum()
    mean = total / (rows * (rows - 1))
    exponent = 2 * (rows // 2) * (max(mean.item(), 0) / (8 * bound)) ** 2
    return Outcome(max(math.exp(-exponent), 1e-300), mean.item(), None, mean[None])


def _centred(gram: Tensor) -> Tensor:
    means = gram.mean(0)
    return gram.sub_(means).sub_(means[:, None]).add_(means.mean())
