"""Read and check the arguments of a call, whose rows pair by position."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.inputs.containers import (
    Data,
    Declared,
    Parsed,
    describe_column,
    parse,
    require_same_order,
)
from circe_torch.inputs.kinds import FEW_VALUES
from circe_torch.inputs.schema import Schema, Variable, require_finite
from circe_torch.precision import widest_float


def read(data: Data, name: str, rows: int = 0) -> Variable:
    """Read and check one argument. ``None`` gives ``rows`` rows of no columns."""
    return data if isinstance(data, Variable) else Variable.of(parse(data, name, rows), name)


def read_aligned(min_rows: int = 1, /, **arguments: Data) -> list[Variable]:
    """Read arguments whose rows pair by position. Only ``given`` may be empty."""
    require_same_order(arguments)
    variables: list[Variable] = []
    for name, data in arguments.items():
        variable = read(data, name, len(variables[0]) if variables else 0)
        first = variables[0] if variables else variable
        if name != "given" and not variable.schema.width:
            raise ValueError(f"{name} has no columns")
        _require_rows(name, len(variable), first.schema.name, len(first))
        if len(variable) < min_rows:
            hint = " (several columns go in a dict)" if isinstance(data, tuple) else ""
            raise ValueError(
                f"{name} has {len(variable)} rows: too few, {min_rows} are needed{hint}"
            )
        if len(variable) > FEW_VALUES:
            _reject_identifiers(variable)
        variables.append(replace(variable, values=variable.values.to(first.values.device)))
    return variables


def read_variables(
    features: Data, nuisance: Data, given: Data, min_rows: int = 8
) -> tuple[Variable, Variable, Variable]:
    """Read the three variables of an independence test."""
    a, b, c = read_aligned(min_rows, features=features, nuisance=nuisance, given=given)
    return a, b, c


def read_like(
    schemas: tuple[Schema, Schema], values: Data, given: Data, min_rows: int = 1
) -> tuple[Variable, Variable]:
    """Read further rows of a variable and of ``given``, as their ``schemas`` read the first."""
    require_same_order({schemas[0].name: values, "given": given})
    b = schemas[0].read(values)
    b, c = read_aligned(min_rows, **{b.schema.name: b, "given": schemas[1].read(given, len(b))})
    return b, c


def read_known(
    nuisance: Data, given: Data, min_rows: int = 1, like: tuple[Schema, Schema] | None = None
) -> tuple[Variable, Variable, Tensor]:
    """Read a nuisance in which NaN, None or ``pd.NA`` marks a row as unknown.

    Args:
        min_rows: How many known rows are needed.
        like: The two schemas of an earlier fit, to read these rows by.

    Returns:
        The nuisance's known rows; all n rows of ``given``; the (n,) mask of the known rows.
    """
    require_same_order({"nuisance": nuisance, "given": given})
    if isinstance(nuisance, Variable):
        b, known = nuisance, nuisance.values.new_ones(len(nuisance), dtype=torch.bool)
    else:
        parsed = parse(nuisance, "nuisance")
        require_finite(parsed, "nuisance", allow_missing=True)
        known = ~parsed.numbers.isnan().any(1)
        if not known.all():
            if (count := int(known.sum())) < min_rows:
                raise ValueError(
                    f"nuisance is known in {count} of its {len(known)} rows: too few, {min_rows} "
                    "are needed"
                )
            parsed = _take(parsed, known)
        b = Variable.of(like[0].in_order(parsed) if like else parsed, "nuisance", like and like[0])
    (b,) = read_aligned(min_rows, nuisance=b)
    c = like[1].read(given, len(known)) if like else read(given, "given", len(known))
    _require_rows("given", len(c), "nuisance", len(known))
    (c,) = read_aligned(given=c)
    return b, replace(c, values=c.values.to(b.values.device)), known


def encode_batch(
    schemas: tuple[Schema, Schema], nuisance: Data, given: Data, features: Tensor
) -> tuple[Tensor, Tensor]:
    """A batch's nuisance and ``given`` as matrices beside ``features``. Only shapes are checked."""
    if given is None and schemas[1].width:
        raise ValueError("given is None, but fit saw one: pass given=..., or fit without it")
    if not isinstance(nuisance, Tensor):
        require_same_order({"nuisance": nuisance, "given": given})
    rows, device = features.shape[0], features.device

    def beside(schema: Schema, data: Data) -> Tensor:
        if data is None and not schema.width:
            return features.new_empty(rows, 0, dtype=widest_float(device))
        matrix = schema.encode(data, rows)
        _require_rows(schema.name, matrix.shape[0], "features", rows)
        return matrix if matrix.device == device else matrix.to(device, widest_float(device))

    return beside(schemas[0], nuisance), beside(schemas[1], given)


def with_labels_in(data: Data, columns: Collection[int], name: str) -> Data:
    """Declare that these ``columns`` of ``data`` hold labels, and the others quantities."""
    positions = range(len(parse(data, name).columns))
    if not set(columns) <= set(positions):
        raise ValueError(f"{name} has {len(positions)} columns, so no labels in {list(columns)}")
    return Declared(data, tuple("label" if j in columns else "number" for j in positions))


def _take(parsed: Parsed, mask: Tensor) -> Parsed:
    rows = mask.nonzero()[:, 0].tolist()
    columns = (
        column._replace(
            text=column.text and [column.text[row] for row in rows],
            integers=column.integers and (column.integers[0][rows], column.integers[1]),
        )
        for column in parsed.columns
    )
    return Parsed(parsed.numbers[mask], tuple(columns))


def _require_rows(name: str, rows: int, other: str, expected: int) -> None:
    if rows != expected:
        raise ValueError(f"{name} has {rows} rows, but {other} has {expected}")


def _reject_identifiers(variable: Variable) -> None:
    for column in variable.schema.labels:
        labels = variable.values[:, column]
        # The first rows nearly always settle it.
        if all(len(part.unique()) == len(part) for part in (labels[:256], labels)):
            place = describe_column(variable.schema.name, variable.schema.columns, column)
            raise ValueError(
                f"{place} holds labels that never repeat, so no two rows can be compared: is it "
                "an identifier, or numbers stored as text?"
            )
