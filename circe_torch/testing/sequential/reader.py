"""Read a stream's columns in a way that does not depend on where it was cut into updates."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from circe_torch.inputs import Data, Schema, Variable, read


def read_more(data: Data, name: str, schema: Schema | None) -> Variable:
    """Read and check further rows. The schema that comes back knows any new text labels."""
    if np.isscalar(data) or getattr(data, "ndim", None) == 0:
        data = data[None] if isinstance(data, Tensor) else np.asarray(data)[None]
    if schema is None:
        first = Schema.infer(data, name)
        declared = tuple(j for j in first.labels if j not in first.guessed)
        schema = replace(first, labels=declared, fractional=())
    elif schema.tables:
        seen = Schema.infer(data, name).tables
        tables = {
            j: tuple(dict.fromkeys(old + seen.get(j, ()))) for j, old in schema.tables.items()
        }
        schema = replace(schema, tables=tables)
    values = schema.encode(data)
    if not values.isfinite().all():
        read(data, name)  # raises, naming the place
    return Variable(values, schema)


def with_guessed_labels(values: Tensor, schema: Schema) -> Variable:
    """Past rows, with the undeclared columns that look like labels there marked as labels."""
    guesses = set(Schema.infer(values, schema.name).labels).intersection(schema.guessed)
    return Variable(values, replace(schema, labels=tuple(sorted(guesses.union(schema.labels)))))


def rows_by_class(given: Variable) -> dict[tuple[float, ...], list[int]]:
    """The positions of each class's rows."""
    guessed = given.values[:, list(given.schema.guessed)]
    if guessed.frac().any():
        raise ValueError(
            f"given must hold class labels, but has the value {guessed[guessed.frac() != 0][0]:g}: "
            "rows are paired within a class, so a continuous variable needs kci or split_kci. If "
            "these are labels, pass as_labels(given)"
        )
    if not given.schema.width:
        return {(): list(range(len(given)))}
    classes: dict[tuple[float, ...], list[int]] = {}
    for row, label in enumerate(given.values.tolist()):
        classes.setdefault(tuple(label), []).append(row)
    return classes
