"""From the command's arguments to the rows and columns that they name."""

import re
from argparse import Namespace
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from circe_torch.tables import Table, read_table
from circe_torch.tables.files import ARRAY_SUFFIXES

if TYPE_CHECKING:
    from circe_torch.inputs import Variable

_ARRAY_FILE = re.compile(
    rf"(?P<path>.+(?:{'|'.join(map(re.escape, ARRAY_SUFFIXES))}))(?::(?P<key>.+))?", re.IGNORECASE
)


@dataclass(frozen=True)
class Question:
    """The data of one audit.

    Attributes:
        source: Names the file.
        paths: The files that were read.
        frame: The selected columns, indexed by the row's number in the file.
        roles: The columns of `features`, `nuisance`, `given`, `groups`, `weights` and `compare`.
        numbers: The columns that the user declared to be quantities.
        dropped_rows: How many rows were left out for a missing value.
    """

    source: str
    paths: list[Path]
    frame: pd.DataFrame
    roles: dict[str, list[str]]
    numbers: list[str]
    dropped_rows: int
    _variables: dict[tuple[str, ...], "Variable"] = field(default_factory=dict, init=False)

    @property
    def subjects(self) -> np.ndarray | None:
        """The number of each row's person or place, if `groups` has a column."""
        return self.frame[self.roles["groups"][0]].factorize()[0] if self.roles["groups"] else None

    def read(self, role: str, names: list[str] | None = None) -> "Variable":
        """A role's columns, or these, read exactly as a data frame of them is read in Python."""
        from circe_torch.inputs import read

        names = self.roles[role] if names is None else names
        if (key := (role, *names)) not in self._variables:
            declared = [j for j, name in enumerate(names) if name in self.numbers]
            variable = read(self.frame[names], role)
            self._variables[key] = variable.with_kinds(dict.fromkeys(declared, "number"))
        return self._variables[key]


def read_question(options: Namespace) -> Question:
    """Read the file, and any array files named as features, and pick each role's columns."""
    table = read_table(
        options.file, sheet=options.sheet, decimal=options.decimal, encoding=options.encoding
    )
    roles = {
        "features": table.pick(name for name in options.features if not _is_file(name, table)),
        "nuisance": table.pick(options.nuisance),
        "given": table.pick(options.given),
        "groups": table.pick([options.groups] if options.groups else []),
        "weights": table.pick([options.weights] if options.weights else []),
        "compare": table.pick(options.compare),
    }
    paths = [Path(options.file)]
    for name in dict.fromkeys(name for name in options.features if _is_file(name, table)):
        [(path, key)] = _ARRAY_FILE.findall(name)
        paths.append(Path(path))
        arrays = _read_arrays(path, key, taken=table.columns)
        table = table.beside(arrays)
        roles["features"] += arrays.columns
    for role in ("groups", "weights"):
        if len(roles[role]) > 1:
            raise ValueError(f"--{role} must be one column, but matches {roles[role]}")

    labels, numbers = table.pick(options.labels), table.pick(options.numbers)
    for first, second in combinations(("features", "compare", "nuisance", "given"), 2):
        _refuse_overlap(first, roles[first], second, roles[second])
    _refuse_overlap("nuisance", roles["nuisance"], "groups", roles["groups"])
    _refuse_overlap("labels", labels, "numbers", numbers)

    tested = [name for role, names in roles.items() if role != "groups" for name in names]
    identifiers = [name for name in roles["groups"] if name not in tested]
    frame = table.select(
        tested + identifiers,
        labels=labels,
        identifiers=identifiers,
        drop_missing=options.drop_missing,
    )
    for flag, names in (("--numbers", numbers), ("--weights", roles["weights"])):
        for name in names:
            if name in tested and frame[name].dtype == "category":
                raise ValueError(f"{flag} names {name!r}, which holds {frame[name].iloc[0]!r}")
    source, dropped = table.source, len(table) - len(frame)
    del table
    pa.default_memory_pool().release_unused()  # Arrow would keep the text's memory from the test
    return Question(source, paths, frame, roles, numbers + roles["weights"], dropped)


def _is_file(name: str, table: Table) -> bool:
    return name not in table.columns and _ARRAY_FILE.fullmatch(name) is not None


def _read_arrays(path: str, key: str, taken: list[str]) -> Table:
    table = read_table(path)
    # The other arrays of such a file are often the very labels to be tested against.
    if not key and len(table.blocks) > 1:
        raise ValueError(
            f"{table.source} holds the arrays {list(table.blocks)}; pick one, as in "
            f"{path}:{next(iter(table.blocks))}"
        )
    names = table.pick([key]) if key else table.columns
    cells = table.cells.set_axis(table.columns, axis=1)[names]
    if set(names) & set(taken):
        names = [f"{path}:{name}" for name in names]
    return Table(table.source, names, cells)


def _refuse_overlap(first: str, names: list[str], second: str, others: list[str]) -> None:
    if common := [name for name in names if name in others]:
        raise ValueError(f"column {common[0]!r} is in both --{first} and --{second}")
