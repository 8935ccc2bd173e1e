"""One stream of (x, y) rows, or one class of it: when its witness is used, updated and refitted.

All the work is done on blocks whose edges depend only on how many rows came before. So the
payoffs are the same, to the last bit, however the rows were delivered.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
MAX_BLOCK = 256


@dataclass(frozen=True)
class Rules:
    """The settings that all lanes share. ``x_width`` columns of a row are x, and the rest y."""

    payoff: str
    batch: int
    x_width: int
    fit_kernels: Callable[[Pair], Kernels]

    def split(self, rows: Tensor) -> Pair:
        return rows[:, : self.x_width], rows[:, self.x_width :]

    def whole_rounds(self, rows: int) -> int:
        return math.ceil(rows / self.batch) * self.batch


@record
class Lane:
    """What is remembered of a stream.

    Attributes:
        past: The latest rows that the witness has learned from.
        pending: The rows of the unfinished block. Its whole rounds have been paid.
        learned: How many rows came before ``pending``.
        refit_at: The value of ``learned`` at which the witness is next fitted anew.
    """

    past: Tensor
    pending: Tensor
    learned: int
    refit_at: int
    witness: Any = None

    @staticmethod
    def start(like: Tensor, rules: Rules) -> "Lane":
        empty = like.new_empty(0, like.shape[1])
        return Lane(empty, empty, 0, rules.batch)

    def advance(self, rows: Tensor, rules: Rules) -> tuple[range, list[float], "Lane"]:
        """Play the rounds that ``rows`` complete.

        Returns:
            For each round, the position in ``rows`` of its last row, and its payoff; then the lane.
        """
        past, learned, refit_at, witness = self.past, self.learned, self.refit_at, self.witness
        played = pending = torch.cat([self.pending, rows])
        paid = len(self.pending) // rules.batch
        payoffs: list[float] = []
        while True:
            size = min(_block_size(witness, learned, rules), refit_at - learned)
            block = pending[:size]
            rounds = len(block) // rules.batch
            if rounds == paid:
                break
            if witness is not None:
                encoded = witness.encode(*rules.split(_padded(block, size)))
                payoffs += witness.payoffs(encoded, rules.batch)[paid:rounds].tolist()
            if len(block) < size:
                break
            past, pending = torch.cat([past, block])[-KEPT_ROWS:], pending[size:]
            learned, paid = learned + size, 0
            if witness is not None:
                witness = witness.learn(encoded)
            if learned == refit_at:
                witness, refit_at = _refit(witness, past, learned, rules)

        # The payoffs belong to the last whole rounds. Tied rows must pay exactly zero, since a
        # rounding error of steady sign would be a steady win.
        stop = len(played) // rules.batch * rules.batch
        start = stop - len(payoffs) * rules.batch
        x_varies, y_varies = (_varies(own, rules.batch) for own in rules.split(played[start:stop]))
        payoffs = [
            f * fair for f, fair in zip(payoffs, (x_varies & y_varies).tolist(), strict=True)
        ]
        ends = range(start + rules.batch - 1 - len(self.pending), len(rows), rules.batch)
        return ends, payoffs, Lane(past, pending.clone(), learned, refit_at, witness)


def _block_size(witness: object, learned: int, rules: Rules) -> int:
    if isinstance(witness, LowRankWitness):
        return rules.whole_rounds(min(learned // 8, MAX_BLOCK))
    return rules.whole_rounds(MAX_BLOCK) if isinstance(witness, CanonicalWitness) else rules.batch


def _refit(witness: object, past: Tensor, learned: int, rules: Rules) -> tuple[object, int]:
    """A witness with kernels chosen from the past rows, and when to replace it."""
    rows = rules.split(past)
    kernels = rules.fit_kernels(rows)
    refit_at = learned + rules.whole_rounds(min(learned, KEPT_ROWS))
    if isinstance(witness, LowRankWitness):
        return witness.rebased(kernels, rows), refit_at
    if learned >= EXACT_ROWS:
        return LowRankWitness.fit(kernels, rows, rules.payoff), refit_at
    if rules.payoff in ("coco", "kcc"):
        refit_at = rules.whole_rounds(2 * (math.isqrt(learned // 2) + 1) ** 2)
        return CanonicalWitness.fit(kernels, rows, rules.payoff), refit_at
    refit_at = min(refit_at, rules.whole_rounds(EXACT_ROWS))
    return GramWitness.fit(kernels, rows, normalised=rules.payoff == "hsic"), refit_at


def _padded(block: Tensor, size: int) -> Tensor:
    """A matrix product's rounding depends on its shape, so every block gets its final one."""
    return torch.cat([block, block[:1].expand(size - len(block), -1)])


def _varies(rows: Tensor, batch: int) -> Tensor:
    rounds = rows.reshape(-1, batch, rows.shape[1])
    return (rounds != rounds[:, :1]).flatten(1).any(1)
