"""Which rows fit the regressions, which are tested, and which pairs of rows count."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from circe_torch.inputs import Data, Variable, class_codes, read_like
from circe_torch.sampling import seeded

MAX_BLOCKS = 128
"""Pairs within a block are left out, which then costs under 1% of the pairs."""

MIN_ROWS = 4


@dataclass(frozen=True)
class Split:
    """The rows' roles in one test.

    Tested rows are dealt into blocks, and the bootstrap flips one sign for each block. That keeps
    the rows of a group together, and makes the test linear in the rows.

    Attributes:
        parts: The rows of each regression: one set, or two disjoint halves.
        tested: The tested rows.
        held_out: Whether the tested rows are outside the parts, or all of them.
        blocks: Each tested row's block.
        pairs: (blocks, blocks), 1 for the pairs of blocks that enter the statistic.
        groups: Each row's group, if rows are not independent.
    """

    parts: list[Tensor]
    tested: Tensor
    held_out: bool
    blocks: Tensor
    pairs: Tensor
    groups: Tensor | None

    @property
    def pair_count(self) -> float:
        """The number of ordered pairs of rows in the statistic."""
        sizes = self.blocks.bincount(minlength=len(self.pairs)).to(self.pairs)
        return (sizes @ self.pairs @ sizes).item()


def split_rows(
    like: Tensor,
    groups: Tensor | None,
    seed: int,
    halves: bool = False,
    test_share: float | None = None,
) -> Split:
    """Shuffle the rows of ``like``, or their groups, into roles.

    With no ``test_share`` every row is regressed on and tested. If there are ``halves``, only
    pairs across them count, so the two residuals of a pair share no regression row.
    """
    rows = torch.arange(len(like), device=like.device)
    units = rows if groups is None else groups
    count = int(units.max()) + 1
    place = torch.randperm(count, generator=seeded(seed)).to(like.device)[units]
    tested_count = count if test_share is None else round(test_share * count)
    if tested_count < MIN_ROWS:
        raise ValueError(
            f"test_share={test_share} leaves {tested_count} to test: {MIN_ROWS} are needed"
        )
    tested = rows[place < tested_count]
    fitting = rows if test_share is None else rows[place >= tested_count]
    block = torch.arange(min(MAX_BLOCKS, tested_count), device=like.device)
    pairs = block[:, None] != block
    if halves and test_share is None:
        pairs = block[:, None] % 2 != block % 2
    parts = [fitting[place[fitting] % 2 == half] for half in (0, 1)] if halves else [fitting]
    blocks = place[tested] % len(block)
    return Split(parts, tested, test_share is not None, blocks, pairs.to(like.dtype), groups)


@dataclass(frozen=True)
class Sample:
    """What one variable's regressions see: it and ``given``, with any extra rows appended.

    Attributes:
        rows: How many of the rows are the test's own.
        parts: The rows of each regression.
        held_out: Rows that every part predicts and none is fitted on.
        groups: Each row's group, if there are groups.
    """

    variable: Variable
    given: Variable
    rows: int
    parts: list[Tensor]
    held_out: Tensor
    groups: Tensor | None

    @staticmethod
    def of(variable: Variable, given: Variable, split: Split, extra: Data = None) -> "Sample":
        """``extra`` is a pair of further rows of both, which are dealt to the parts in turn."""
        rows, parts, groups = len(variable), split.parts, split.groups
        if extra is not None:
            variable, given = _append(variable, given, extra)
            added = torch.arange(rows, len(variable), device=split.tested.device)
            parts = [torch.cat([own, added[k :: len(parts)]]) for k, own in enumerate(parts)]
            groups = None if groups is None else torch.cat([groups, added])
        held_out = split.tested if split.held_out else split.tested[:0]
        return Sample(variable, given, rows, parts, held_out, groups)

    def groups_of(self, rows: Tensor) -> Tensor | None:
        return None if self.groups is None else self.groups[rows]

    def require_fitting_rows(self) -> None:
        if (fewest := min(map(len, self.parts))) < MIN_ROWS:
            raise ValueError(
                f"a regression of {self.variable.schema.name} would have {fewest} rows: too few, "
                f"{MIN_ROWS} are needed. Lower test_share, or pass more rows"
            )


def one_of_each(keys: Tensor) -> Tensor:
    """The position of one row for each distinct row of (n, k) ``keys``."""
    codes, rows = class_codes(keys), torch.arange(len(keys), device=keys.device)
    return rows.new_zeros(int(codes.max()) + 1).scatter_reduce(0, codes, rows, "amax")


def _append(variable: Variable, given: Variable, extra: Data) -> tuple[Variable, Variable]:
    name = f"extra_{variable.schema.name}"
    if not isinstance(extra, tuple | list) or len(extra) != 2:
        raise ValueError(f"{name} must be a pair ({variable.schema.name}, given)")
    try:
        more = read_like((variable.schema, given.schema), *extra)
    except ValueError as error:
        raise ValueError(f"in {name}: {error}") from error
    b, c = (
        replace(new, values=torch.cat([old.values, new.values.to(old.values)]))
        for old, new in zip((variable, given), more, strict=True)
    )
    return b, c
