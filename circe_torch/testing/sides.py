"""One side of a test: a variable with what ``given`` predicts of it taken out."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from circe_torch.inputs import Data, Variable, read_aligned
from circe_torch.sampling import spread_rows
from circe_torch.testing.layout import Layout

PROBE_ROWS = 512


class Unresolved(NamedTuple):
    """Two readings of the share of the residuals' variance that is signal which a fit missed.

    Attributes:
        shared: What neighbouring rows have in common, which noise does not.
        error: The standard error of that.
        expected: What a signal as rough as this one would leave.
    """

    shared: float = 0.0
    error: float = 0.0
    expected: float = 0.0

    def or_worse(self, other: "Unresolved") -> "Unresolved":
        """The more worrying of each reading."""
        clearer = max(self, other, key=lambda reading: reading.shared - reading.error)
        return clearer._replace(expected=max(self.expected, other.expected))


NOTHING = Unresolved()


@dataclass(frozen=True)
class View:
    """Residual features E of the rows, whose Gram matrix is E diag(signs) Eᵀ.

    Attributes:
        features: (n, p), the most important columns first.
        signs: (p,). Two regressions' residuals s + d and s − d have the symmetrised inner product
            ⟨s, s′⟩ − ⟨d, d′⟩, so the columns of d carry −1.
        prior: This view's share of the level, relative to the others'.
        unresolved: How much of the residuals is signal which the regression missed.
        energy: What ``given`` predicts of each row's ‖E‖².
        correlation: Between the residuals of the `probe` rows, if they fitted the regression.
        class_overlap: Its stand-in for class means: each row's sum of squared correlations.
    """

    name: str
    features: Tensor
    signs: Tensor
    prior: float = 1.0
    unresolved: Unresolved = NOTHING
    energy: Tensor | None = None
    correlation: Tensor | None = None
    class_overlap: Tensor | None = None

    @staticmethod
    def of(name: str, features: Tensor, difference: Tensor | None = None, **known: Any) -> "View":
        """A view of one residual, or of the mean and half the ``difference`` of two."""
        signs = features.new_ones(features.shape[1])
        if difference is not None:
            features = torch.stack([features, difference], 2).flatten(1)
            signs = torch.stack([signs, -signs], 1).flatten()
        return View(name, features, signs, **known)

    @property
    def width(self) -> int:
        return len(self.signs)

    def leading(self, count: int) -> Self:
        return replace(self, features=self.features[:, :count], signs=self.signs[:count])

    def at(self, rows: Tensor) -> Self:
        """The same view of some rows only."""
        per_row = {"features": self.features, "energy": self.energy}
        per_row["class_overlap"] = self.class_overlap
        changes: dict[str, Any] = {k: v[rows] for k, v in per_row.items() if v is not None}
        return replace(self, **changes)

    def gram(self, rows: slice = slice(None)) -> Tensor:
        return (self.features[rows] * self.signs) @ self.features.T

    def diagonal(self) -> Tensor:
        return self.features.square() @ self.signs


@dataclass(frozen=True)
class Side:
    """The views of one variable on all rows; none if ``given`` leaves nothing of it.

    Attributes:
        quality: The regression's held-out R².
        bound: The kernel's largest value.
    """

    views: list[View]
    quality: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    bound: float = float("inf")


@dataclass(frozen=True)
class Sample:
    """A variable and ``given``, with any extra rows appended, and the rows of each regression.

    Attributes:
        rows: How many of the rows are the test's own.
        held_out: Rows that every part predicts and none is fitted on.
        groups: Each row's group, if there are groups.
    """

    values: Variable
    given: Variable
    rows: int
    parts: list[Tensor]
    held_out: Tensor
    groups: Tensor | None

    @staticmethod
    def gather(values: Variable, given: Variable, layout: Layout, extra: Data) -> "Sample":
        rows, parts, groups = len(values), layout.parts, layout.groups
        if extra is not None:
            values, given = _append(values, given, extra)
            added = torch.arange(rows, len(values), device=layout.tested.device)
            parts = [torch.cat([own, added[k :: len(parts)]]) for k, own in enumerate(parts)]
            groups = None if groups is None else torch.cat([groups, added])
        held_out = layout.tested if layout.held_out else layout.tested[:0]
        return Sample(values, given, rows, parts, held_out, groups)

    def require_fitting_rows(self) -> None:
        if (fewest := min(map(len, self.parts))) < 4:
            raise ValueError(
                f"a regression of {self.values.schema.name} would have {fewest} rows: too few, 4 "
                "are needed. Lower test_share, or pass more rows"
            )


def probe(rows: int) -> Tensor:
    """The rows on which the correlation between residuals is measured."""
    return spread_rows(rows, PROBE_ROWS)


def _append(values: Variable, given: Variable, extra: Data) -> tuple[Variable, Variable]:
    name = f"extra_{values.schema.name}"
    if not isinstance(extra, tuple | list) or len(extra) != 2:
        raise ValueError(f"{name} must be a pair ({values.schema.name}, given)")
    try:
        read_aligned(**{values.schema.name: extra[0], "given": extra[1]})
        more = values.schema.encode(extra[0])
        more_given = given.schema.encode(extra[1], len(more))
    except ValueError as error:
        raise ValueError(f"in {name}: {error}") from error
    return (
        replace(values, values=torch.cat([values.values, more.to(values.values)])),
        replace(given, values=torch.cat([given.values, more_given.to(given.values)])),
    )
