"""Read a stream's columns in a way that does not depend on where it was cut into updates."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from circe_torch.inputs import Data, Schema, Variable


def read_more(data: Data, name: str, schema: Schema | None) -> Variable:
    """Read and check further rows. The schema that comes back knows any new text labels."""
    if np.isscalar(data) or getattr(data, "ndim", None) == 0:
        data = data[None] if isinstance(data, Tensor) else np.asarray(data)[None]
    return (schema or Schema.infer(data, name).declared_only()).read(data)


def with_guessed_labels(values: Tensor, schema: Schema) -> Variable:
    """Past rows, with the kinds of the undeclared columns decided from them."""
    pairs = zip(schema.fields, Schema.infer(values, schema.name).fields, strict=True)
    fields = (replace(seen, name=own.name) if own.guessed else own for own, seen in pairs)
    return Variable(values, Schema(schema.name, tuple(fields)))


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
