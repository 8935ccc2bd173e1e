"""From the command's arguments to the rows and columns that they name."""

import re
from argparse import Namespace
from dataclasses import dataclass
from itertools import combinations

import pandas as pd

from circe_torch.tables import Table, read_table
from circe_torch.tables.files import ARRAY_SUFFIXES

_ARRAY_FILE = re.compile(
    rf"(?P<path>.+(?:{'|'.join(map(re.escape, ARRAY_SUFFIXES))}))(?::(?P<key>.+))?", re.IGNORECASE
)


@dataclass(frozen=True)
class Question:
    """The data of one audit.

    Attributes:
        source: Names the file.
        frame: The selected columns, indexed by the row's number in the file.
        roles: The columns of `features`, `nuisance`, `given` and `groups`.
        numbers: The columns that the user declared to be quantities.
        dropped_rows: How many rows were left out for a missing value.
    """

    source: str
    frame: pd.DataFrame
    roles: dict[str, list[str]]
    numbers: list[str]
    dropped_rows: int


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
    }
    for name in dict.fromkeys(name for name in options.features if _is_file(name, table)):
        arrays = _read_arrays(name, taken=table.columns)
        table = table.beside(arrays)
        roles["features"] += arrays.columns
    if len(roles["groups"]) > 1:
        raise ValueError(f"--groups must be one column, but matches {roles['groups']}")

    labels, numbers = table.pick(options.labels), table.pick(options.numbers)
    for first, second in combinations(("features", "nuisance", "given"), 2):
        _refuse_overlap(first, roles[first], second, roles[second])
    _refuse_overlap("nuisance", roles["nuisance"], "groups", roles["groups"])
    _refuse_overlap("labels", labels, "numbers", numbers)

    tested = roles["features"] + roles["nuisance"] + roles["given"]
    identifiers = [name for name in roles["groups"] if name not in tested]
    frame = table.select(
        tested + identifiers,
        labels=labels,
        identifiers=identifiers,
        drop_missing=options.drop_missing,
    )
    for name in numbers:
        if name in tested and frame[name].dtype == "category":
            raise ValueError(f"--numbers names {name!r}, which holds {frame[name].iloc[0]!r}")
    return Question(table.source, frame, roles, numbers, len(table) - len(frame))


def _is_file(name: str, table: Table) -> bool:
    return name not in table.columns and _ARRAY_FILE.fullmatch(name) is not None


def _read_arrays(argument: str, taken: list[str]) -> Table:
    [(path, key)] = _ARRAY_FILE.findall(argument)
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
