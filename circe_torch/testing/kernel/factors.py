"""The Gram matrices that the statistic multiplies, held as features."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from circe_torch.sampling import subsample


@dataclass(frozen=True)
class Factor:
    """The Gram matrix E diag(signs) Eᵀ of (n, p) features E, the most important columns first.

    Attributes:
        signs: (p,). Two regressions' residuals s + d and s − d have the symmetrised inner product
            ⟨s, s′⟩ − ⟨d, d′⟩, so the columns of d carry −1.
        prior: This factor's share of the level, relative to the others'.
    """

    name: str
    features: Tensor
    signs: Tensor
    prior: float = 1.0

    @staticmethod
    def of(name: str, features: Tensor, prior: float = 1.0) -> "Factor":
        """The factor EEᵀ."""
        return Factor(name, features, torch.ones_like(features[0]), prior)

    @property
    def width(self) -> int:
        return len(self.signs)

    def leading(self, count: int) -> Self:
        """The same factor, cut to ``count`` columns."""
        if count >= self.width:
            return self
        return replace(self, features=self.features[:, :count], signs=self.signs[:count])

    def at(self, rows: Tensor) -> Self:
        """The same factor on some rows only."""
        return replace(self, features=self.features[rows])

    def gram(self, rows: slice = slice(None)) -> Tensor:
        return (self.features[rows] * self.signs) @ self.features.T

    @cached_property
    def diagonal(self) -> Tensor:
        return torch.cat([rows.square() @ self.signs for rows in self.features.split(2**15)])

    @cached_property
    def size(self) -> float:
        """The root mean square of the Gram matrix's entries, judged on a sample of the rows."""
        if self.width > 64:
            gram = Factor("", subsample(self.features, 512), self.signs).gram()
            return gram.fill_diagonal_(0).square().mean().sqrt().item()
        features = subsample(self.features, 50_000)
        moments = features.T @ features / len(features)
        return (self.signs @ moments.square() @ self.signs).clamp_min(0).sqrt().item()


@dataclass(frozen=True)
class Residuals(Factor):
    """A factor of regression residuals, with what `bias` needs to know of them.

    Attributes:
        missed: The largest share of their variance that may be signal, E‖δ‖² / E‖E‖².
        overlap: (n,) each row's sum of squared correlations with the others, through the fit.
        spread: (n,) what ``given`` predicts of each row's ‖E‖².
        partner: If set, the only factor of the other variable that this one meets.
    """

    missed: float = field(kw_only=True)
    overlap: Tensor = field(kw_only=True)
    spread: Tensor = field(kw_only=True)
    partner: str | None = None

    def at(self, rows: Tensor) -> Self:
        return replace(super().at(rows), overlap=self.overlap[rows], spread=self.spread[rows])
