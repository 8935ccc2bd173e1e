"""The KCI statistic, Σ R_A ∘ K_C ∘ R_B, summed over pairs of blocks of rows."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from circe_torch.sampling import CHUNK_ENTRIES, chunks
from circe_torch.testing.layout import Layout
from circe_torch.testing.sides import View, probe

LOCAL_WIDTH = 8
"""How many components of a default view meet a weight that is not constant."""

_MAX_FLOPS = 1e11
# Both readings of the missed signal fall short of it, typically by about these factors.
_PER_SHARED, _PER_EXPECTED = 3.0, 2.0


@dataclass(frozen=True)
class Term:
    """One statistic: a view of each side and a weight, on the tested rows."""

    a: View
    b: View
    weight: View

    @property
    def name(self) -> str:
        return f"{self.a.name} features, {self.b.name} nuisance, {self.weight.name} weight"

    @property
    def prior(self) -> float:
        """Its share of the level. Dependence is likelier between views of one kind."""
        alike = 1 if self.a.prior == self.b.prior else 0.6
        return alike * min(self.a.prior, self.b.prior) * self.weight.prior

    def diagonal(self) -> Tensor:
        return self.a.diagonal() * self.b.diagonal() * self.weight.diagonal()

    def gram(self, rows: slice = slice(None)) -> Tensor:
        return self.a.gram(rows).mul_(self.b.gram(rows)).mul_(self.weight.gram(rows))


def make_terms(a: list[View], b: list[View], weights: list[View], rows: Tensor) -> list[Term]:
    """Every combination of the views and weights, on the given rows. Later weights are local."""
    a, b, weights = ([view.at(rows) for view in views] for views in (a, b, weights))
    terms, priors = [], [{view.prior for view in views} for views in (a, b)]
    for weight, u, v in itertools.product(weights, a, b):
        if weight is not weights[0]:
            if u.prior != v.prior and u.prior in priors[1] and v.prior in priors[0]:
                continue  # too unlikely to be worth its share of the level
            u, v = u.leading(LOCAL_WIDTH), v.leading(LOCAL_WIDTH)
        terms.append(Term(u, v, weight))
    return terms


class BlockSums:
    """Sums over the rows of each block, as batched matrix products."""

    def __init__(self, layout: Layout) -> None:
        # Blocks are cut into slots of equal length, so that a large group costs no padding.
        self.blocks, self.count = layout.blocks, len(layout.pairs)
        rows, device = len(self.blocks), self.blocks.device
        sizes = self.blocks.bincount(minlength=self.count)
        length = -(-rows // self.count)
        slots = -(-sizes // length)
        order = self.blocks.argsort(stable=True)
        shift = (slots.cumsum(0) - slots) * length - (sizes.cumsum(0) - sizes)
        self.owner = torch.arange(self.count, device=device).repeat_interleave(slots)
        table = torch.full((len(self.owner) * length,), -1, device=device)
        table[torch.arange(rows, device=device) + shift[self.blocks[order]]] = order
        self.table = table.view(-1, length)

    def moments(self, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        """Σ aᵢ ⊗ bᵢ ⊗ wᵢ within each block, of shape (blocks, p·q·r)."""
        sums = a.new_zeros(self.count, a.shape[1] * b.shape[1] * weight.shape[1])
        pair_wider = a.shape[1] > weight.shape[1]
        width = b.shape[1] * min(a.shape[1], weight.shape[1]) + a.shape[1] + weight.shape[1]
        step = max(1, CHUNK_ENTRIES // (width * self.table.shape[1]))
        for slots, owner in zip(self.table.split(step), self.owner.split(step), strict=True):
            left, middle, right = a[slots], b[slots] * (slots >= 0)[..., None], weight[slots]
            if pair_wider:
                right = (middle[..., :, None] * right[..., None, :]).flatten(2)
            else:
                left = (left[..., :, None] * middle[..., None, :]).flatten(2)
            sums.index_add_(0, owner, (left.mT @ right).flatten(1))
        return sums

    def pair_sums(self, term: Term) -> Tensor:
        """The term's summands added up for each pair of blocks, by the cheaper of two routes."""
        rows, views = len(self.blocks), [term.a, term.b, term.weight]
        while True:
            p, q, r = (view.width for view in views)
            by_pairs, by_moments = rows**2 * (p + q + r + 50), p * q * r * (rows + self.count**2)
            if min(by_pairs, by_moments) <= _MAX_FLOPS or max(p, q, r) <= LOCAL_WIDTH:
                break
            widest = max(p, q, r)  # any kernel gives a valid test, so a cut costs only power
            views = [view.leading(widest // 4 * 2) for view in views]
        a, b, weight = views
        sums = a.features.new_zeros(self.count, self.count)
        if by_pairs < by_moments:
            for chunk in chunks(rows, rows):
                gram = Term(a, b, weight).gram(chunk)
                by_row = gram.new_zeros(len(gram), self.count).index_add_(1, self.blocks, gram)
                sums.index_add_(0, self.blocks[chunk], by_row)
            return sums
        step = max(1, 2**16 // (q * r))
        for columns, signs in zip(a.features.split(step, 1), a.signs.split(step), strict=True):
            moments = self.moments(columns, b.features, weight.features)
            sums.addmm_(moments * signs.kron(b.signs).kron(weight.signs), moments.T)
        return sums


def shared_noise(term: Term, layout: Layout) -> float:
    """What in-sample fitting adds to the sum over all pairs of rows, under the hypothesis.

    A regression makes the residuals of neighbouring rows correlate. When both sides' do, so do
    their products: the sum gains Σ K_ij corr_A,ij corr_B,ij H_ii, and spreads out in proportion.
    """
    a, b, diagonal = term.a, term.b, term.diagonal()
    if a.class_overlap is not None and b.class_overlap is not None:
        total = diagonal @ (a.class_overlap * b.class_overlap).sqrt()
    elif a.correlation is not None and b.correlation is not None:
        rows = probe(len(diagonal))
        weight = term.weight.features[rows]
        both = a.correlation * b.correlation
        if layout.groups is not None:  # pairs within a group are not in the statistic
            both *= layout.groups[rows, None] != layout.groups[rows]
        overlap = ((both @ weight.to(both)) * weight).sum(1)
        energy = a.diagonal()[rows] * b.diagonal()[rows]
        share = (energy @ overlap) / diagonal[rows].sum().clamp_min(1e-30)
        total = diagonal.sum() * share * (len(diagonal) - 1) / (len(rows) - 1)
    else:
        return 0.0
    return max(0.0, total.item() * _design_effect(a, layout) * _design_effect(b, layout))


def shared_bias(a: View, b: View, layout: Layout) -> float:
    """The squared z-score that missed signal could give, if both regressions clearly miss some."""
    first, second = a.unresolved, b.unresolved
    significant = first.shared + second.shared > 2.3 * math.hypot(first.error, second.error)
    if not significant and not (first.expected and second.expected):
        return 0.0
    missed = [
        max(_PER_EXPECTED * side.expected, _PER_SHARED * (side.shared - side.error / 2))
        for side in (first, second)
    ]
    independent_rows = len(a.features) / min(_design_effect(a, layout), _design_effect(b, layout))
    return independent_rows * missed[0] * missed[1]


def variance_shortfall(a: View, b: View) -> float:
    """How far the products' observed variance falls short of what their factors' would give.

    When two rare events happen never to coincide, the products look far steadier than they are,
    and a bootstrap that believed them would reject.
    """
    first, second = a.features.square().sum(1), b.features.square().sum(1)
    predicted_first = first.mean().expand_as(first) if a.energy is None else a.energy
    predicted_second = second.mean().expand_as(second) if b.energy is None else b.energy
    if a.energy is not None:
        predicted_first = predicted_first * first.sum() / predicted_first.sum()
    if b.energy is not None:
        predicted_second = predicted_second * second.sum() / predicted_second.sum()
    expected = (predicted_first @ second + first @ predicted_second) / 2
    return (expected / (first @ second)).nan_to_num(1, 1).item() / 1.1  # a tenth may be chance


def _design_effect(view: View, layout: Layout) -> float:
    """By how much the likeness of a group's rows inflates the variance of their sum."""
    if layout.groups is None:
        return 1.0
    sums = view.features.new_zeros(int(layout.groups.max()) + 1, view.width)
    sums.index_add_(0, layout.groups[layout.tested], view.features)
    return max(1.0, (sums.square().sum() / view.features.square().sum()).item())
