"""Which rows fit the regressions, which are tested, and which pairs of rows count."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from circe_torch.inputs import Data, as_labels, class_codes, read
from circe_torch.sampling import seeded

MAX_BLOCKS = 128
MIN_GROUPS = 16


@dataclass(frozen=True)
class Layout:
    """The rows' roles in one test.

    Tested rows are dealt into blocks. The bootstrap flips one sign for each block, and pairs
    within a block are left out: that costs under 1% of the pairs, keeps the rows of a group
    together, and makes the test linear in the rows.

    Attributes:
        parts: The rows of each regression: one set, or two disjoint halves.
        tested: The tested rows.
        held_out: Whether the tested rows are outside the parts, or all of them.
        blocks: Each tested row's block.
        pairs: Which pairs of blocks enter the statistic.
        groups: Each row's group, if rows are not independent.
    """

    parts: list[Tensor]
    tested: Tensor
    held_out: bool
    blocks: Tensor
    pairs: Tensor
    groups: Tensor | None

    @property
    def active_rows(self) -> int:
        """How many rows are in some pair."""
        return int(self.pairs.any(0)[self.blocks].sum())

    @property
    def active_share(self) -> float:
        return self.active_rows / len(self.tested)

    def thinned(self, share: float) -> "Layout":
        """Test only a ``share`` of the blocks, if that leaves enough. The rest only regress."""
        kept = max(MAX_BLOCKS // 2, round(share * len(self.pairs)))
        active = torch.arange(len(self.pairs), device=self.pairs.device) < kept
        return replace(self, pairs=self.pairs * (active[:, None] & active))

    @property
    def pair_count(self) -> float:
        """The number of ordered pairs of rows in the statistic."""
        sizes = self.blocks.bincount(minlength=len(self.pairs)).to(self.pairs)
        return (sizes @ self.pairs @ sizes).item()


def read_groups(groups: Data, like: Tensor) -> Tensor | None:
    """Number the groups of the rows of ``like`` from zero."""
    if groups is None:
        return None
    codes = class_codes(read(as_labels(groups), "groups").values).to(like.device)
    if len(codes) != len(like):
        raise ValueError(f"groups has {len(codes)} rows, but features has {len(like)}")
    if (count := int(codes.max()) + 1) < MIN_GROUPS:
        raise ValueError(
            f"groups holds {count} groups: too few, {MIN_GROUPS} are needed, since each group "
            "counts as one observation"
        )
    return codes


def make_layout(
    like: Tensor,
    groups: Tensor | None,
    seed: int,
    *,
    halves: bool = False,
    test_share: float | None = None,
) -> Layout:
    """Shuffle the rows of ``like``, or their groups, into roles.

    With no ``test_share`` every row is regressed on and tested. If there are ``halves``, only
    pairs across them count, so the two residuals of a pair share no regression row.
    """
    rows = torch.arange(len(like), device=like.device)
    units = rows if groups is None else groups
    count = int(units.max()) + 1
    place = torch.randperm(count, generator=seeded(seed)).to(like.device)[units]
    tested_count = count if test_share is None else round(test_share * count)
    if tested_count < 4:
        raise ValueError(f"test_share={test_share} leaves {tested_count} to test: 4 are needed")
    tested = rows[place < tested_count]
    fitting = rows if test_share is None else rows[place >= tested_count]
    block = torch.arange(min(MAX_BLOCKS, tested_count), device=like.device)
    pairs = block[:, None] != block
    if halves and test_share is None:
        pairs = block[:, None] % 2 != block % 2
    parts = [fitting[place[fitting] % 2 == half] for half in (0, 1)] if halves else [fitting]
    blocks = place[tested] % len(block)
    return Layout(parts, tested, test_share is not None, blocks, pairs.to(like.dtype), groups)
