"""One stream of (x, y) rows, or one class of it: when its witness is used, updated and refitted.

All the work is done on blocks whose edges depend only on how many rows came before. So the
payoffs are the same however the rows were delivered.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from circe_torch.inputs import varying_columns
from circe_torch.state import record
from circe_torch.testing.sequential.witnesses import (
    CanonicalWitness,
    GramWitness,
    Kernels,
    LowRankWitness,
    Pair,
)

EXACT_ROWS = 512
"""The witness is exact until the history is this long, and of low rank afterwards."""
KEPT_ROWS = 1024
"""The latest rows, from which kernels and features are chosen anew once all have changed."""
MAX_BLOCK, EXACT_BLOCK = 256, 32
"""Rows scored at once. Larger blocks are faster in bulk, and slower for a single row."""
ORDERED = 0.1
"""Rows of a round that differ by a tenth of the usual variance show a tenth of the dependence."""


@dataclass(frozen=True)
class Settings:
    """The settings that all strata share. ``x_width`` columns of a row are x, and the rest y."""

    payoff: str
    batch: int
    x_width: int
    fit_kernels: Callable[[Pair], Kernels]

    def split(self, rows: Tensor) -> Pair:
        return rows[:, : self.x_width], rows[:, self.x_width :]

    def whole_rounds(self, rows: int) -> int:
        return math.ceil(rows / self.batch) * self.batch


@record
class Stratum:
    """What is remembered of a stream.

    Attributes:
        past: The latest rows that the witness has learned from.
        pending: The rows of the unfinished block. Its whole rounds have been paid.
        learned: How many rows came before ``pending``.
        refit_at: The value of ``learned`` at which the witness is next fitted anew.
        opening: The first rows, kept once ``past`` is about to lose them.
    """

    past: Tensor
    pending: Tensor
    learned: int
    refit_at: int
    witness: Any = None
    opening: Tensor | None = None

    @staticmethod
    def start(like: Tensor, settings: Settings) -> "Stratum":
        empty = like.new_empty(0, like.shape[1])
        return Stratum(empty, empty, 0, settings.batch)

    def advance(self, rows: Tensor, settings: Settings) -> tuple[range, list[float], "Stratum"]:
        """Play the rounds that ``rows`` complete.

        Returns:
            The position in ``rows`` of each round's last row; the payoffs; the next state.
        """
        past, learned, refit_at, witness = self.past, self.learned, self.refit_at, self.witness
        played = pending = torch.cat([self.pending, rows])
        paid = len(self.pending) // settings.batch
        opening, payoffs = self.opening, list[float]()
        while True:
            size = min(_block_size(witness, learned, settings), refit_at - learned)
            block = pending[:size]
            rounds = len(block) // settings.batch
            if rounds == paid:
                break
            if witness is not None:
                encoded = witness.encode(*settings.split(_padded(block, size)))
                payoffs += witness.payoffs(encoded, settings.batch)[paid:rounds].tolist()
            if len(block) < size:
                break
            past, pending = torch.cat([past, block])[-KEPT_ROWS:], pending[size:]
            learned, paid = learned + size, 0
            if witness is not None:
                witness = witness.learn(encoded)
            if learned == refit_at:
                witness, refit_at = _refit(witness, past, learned, settings)
                opening = past if opening is None and learned >= EXACT_ROWS else opening

        # The payoffs belong to the last whole rounds. Tied rows must pay exactly zero, since a
        # rounding error of steady sign would be a steady win.
        stop = len(played) // settings.batch * settings.batch
        start = stop - len(payoffs) * settings.batch
        x_varies, y_varies = (
            _varies(own, settings.batch) for own in settings.split(played[start:stop])
        )
        payoffs = [
            f * fair for f, fair in zip(payoffs, (x_varies & y_varies).tolist(), strict=True)
        ]
        ends = range(start + settings.batch - 1 - len(self.pending), len(rows), settings.batch)
        return ends, payoffs, Stratum(past, pending.clone(), learned, refit_at, witness, opening)

    def ordered_columns(self, batch: int) -> Tensor:
        """A mask of the columns that vary over the stream, but hardly within a round.

        Those whose von Neumann ratio, mean (xᵢ₊ₗ − xᵢ)² / 2 var x for a lag l of half a round, is
        below `ORDERED`. In random order it is about 1.
        """
        rows, lag = torch.cat([self.past, self.pending]), batch // 2
        if self.opening is not None and self.learned > KEPT_ROWS:
            rows = torch.cat([self.opening, rows])
        if len(rows) <= 2 * lag:
            return rows.new_zeros(rows.shape[1], dtype=torch.bool)
        ratio = (rows[lag:] - rows[:-lag]).square().mean(0) / (2 * rows.var(0))
        return varying_columns(rows) & (ratio < ORDERED)


def _block_size(witness: object, learned: int, settings: Settings) -> int:
    if isinstance(witness, LowRankWitness):
        return settings.whole_rounds(min(learned // 8, MAX_BLOCK))
    return settings.whole_rounds(
        MAX_BLOCK if isinstance(witness, CanonicalWitness) else EXACT_BLOCK
    )


def _refit(witness: object, past: Tensor, learned: int, settings: Settings) -> tuple[object, int]:
    """A witness with kernels chosen from the past rows, and when to replace it."""
    rows = settings.split(past)
    kernels = settings.fit_kernels(rows)
    refit_at = learned + settings.whole_rounds(min(learned, KEPT_ROWS))
    if isinstance(witness, LowRankWitness):
        return witness.rebased(kernels, rows), refit_at
    if learned >= EXACT_ROWS:
        return LowRankWitness.fit(kernels, rows, settings.payoff), refit_at
    if settings.payoff in ("coco", "kcc"):
        refit_at = settings.whole_rounds(2 * (math.isqrt(learned // 2) + 1) ** 2)
        return CanonicalWitness.fit(kernels, rows, settings.payoff), refit_at
    refit_at = min(refit_at, settings.whole_rounds(EXACT_ROWS))
    return GramWitness.fit(kernels, rows, normalised=settings.payoff == "hsic"), refit_at


def _padded(block: Tensor, size: int) -> Tensor:
    """A matrix product's rounding depends on its shape, so every block gets its final one."""
    return torch.cat([block, block[:1].expand(size - len(block), -1)])


def _varies(rows: Tensor, batch: int) -> Tensor:
    rounds = rows.reshape(-1, batch, rows.shape[1])
    return (rounds != rounds[:, :1]).flatten(1).any(1)
