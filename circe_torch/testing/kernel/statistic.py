"""The KCI statistic: T = Σᵢⱼ Hᵢⱼ with H = R_A ∘ K_C ∘ R_B, summed by pairs of blocks of rows.

With features a, b and w for the three factors, Hᵢⱼ = ⟨aᵢ ⊗ bᵢ ⊗ wᵢ, aⱼ ⊗ bⱼ ⊗ wⱼ⟩. So the sum over
two blocks is the inner product of their sums of a ⊗ b ⊗ w, which takes time linear in the rows.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from circe_torch.sampling import CHUNK_ENTRIES, chunks
from circe_torch.testing.kernel.factors import Factor, Residuals
from circe_torch.testing.kernel.split import Split

LOCAL_WIDTH = 8
"""How many components of a default factor meet a weight that is not constant."""

UNLIKE_PRIOR = 0.6
"""Dependence is likelier between factors of one kind."""

_MAX_FLOPS = 1e11
"""A few seconds for one term. Beyond it the factors are cut to their leading columns."""


@dataclass(frozen=True)
class Term:
    """One statistic: a factor of each variable and a weight, on the tested rows."""

    a: Residuals
    b: Residuals
    weight: Factor

    @property
    def name(self) -> str:
        return f"{self.a.name} features, {self.b.name} nuisance, {self.weight.name} weight"

    @property
    def prior(self) -> float:
        """Its share of the level."""
        alike = 1 if self.a.prior == self.b.prior else UNLIKE_PRIOR
        return alike * min(self.a.prior, self.b.prior) * self.weight.prior

    def diagonal(self) -> Tensor:
        return self.a.diagonal * self.b.diagonal * self.weight.diagonal

    def gram(self, rows: slice = slice(None)) -> Tensor:
        return self.a.gram(rows).mul_(self.b.gram(rows)).mul_(self.weight.gram(rows))


def make_terms(
    a: list[Residuals], b: list[Residuals], weights: list[Factor], split: Split
) -> list[Term]:
    """Every combination of the factors and weights, on the tested rows. Later weights are local."""
    if split.held_out:
        a, b = ([factor.at(split.tested) for factor in factors] for factors in (a, b))
        weights = [weight.at(split.tested) for weight in weights]
    terms, shared = [], {u.name for u in a} & {v.name for v in b}
    for weight, u, v in itertools.product(weights, a, b):
        if u.partner not in (None, v.name) or v.partner not in (None, u.name):
            continue
        if weight is not weights[0]:
            if u.partner or v.partner or (u.name != v.name and {u.name, v.name} <= shared):
                continue  # too unlikely to be worth its share of the level
            u, v = u.leading(LOCAL_WIDTH), v.leading(LOCAL_WIDTH)
        terms.append(Term(u, v, weight))
    return terms


class BlockSums:
    """Sums over the rows of each block, as batched matrix products."""

    def __init__(self, split: Split) -> None:
        # Blocks are cut into slots of equal length, so that a large group costs no padding.
        self.blocks, self.count = split.blocks, len(split.pairs)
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
        rows, a, b, weight = len(self.blocks), term.a, term.b, term.weight
        while True:
            p, q, r = a.width, b.width, weight.width
            by_pairs, by_moments = rows**2 * (p + q + r + 50), p * q * r * (rows + self.count**2)
            if min(by_pairs, by_moments) <= _MAX_FLOPS or max(p, q, r) <= LOCAL_WIDTH:
                break
            cut = max(p, q, r) // 4 * 2  # any kernel gives a valid test, so this costs only power
            a, b, weight = a.leading(cut), b.leading(cut), weight.leading(cut)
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
