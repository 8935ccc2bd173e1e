"""Fitted values are trees of records, tensors, containers and plain data."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, TypeVar, dataclass_transform

import torch
from torch import Tensor

from circe_torch.precision import widest_float

T = TypeVar("T")

RECORDS: dict[str, type] = {}
"""Each record class, by the name that it is stored under."""

_STORED_NAMES: dict[type, str] = {}


@dataclass_transform(frozen_default=True, eq_default=False)
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that a `Fitted` module can store.

    It is stored under its class attribute ``stored_as``, which lets the class be renamed, or else
    under its name in snake case. A field that is added with a default opens older files.
    """
    name = vars(cls).get("stored_as") or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
    if RECORDS.get(name, cls).__module__ != cls.__module__:
        raise TypeError(f"{cls} and {RECORDS[name]} would both be stored as {name!r}")
    RECORDS[name], _STORED_NAMES[cls] = cls, name
    has_repr = cls.__repr__ is not object.__repr__
    return dataclasses.dataclass(frozen=True, eq=False, repr=not has_repr)(cls)


def stored_name(value: object) -> str | None:
    """The name that a record is stored under; None for anything else."""
    return _STORED_NAMES.get(type(value))


def fields_of(value: Any) -> dict[str, Any]:
    """A record's fields, by name."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def leaves(value: Any) -> Iterator[object]:
    """Everything in a tree that is neither a record nor a container."""
    if stored_name(value):
        value = fields_of(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def move(value: Any, device: torch.device) -> Any:
    """Copy every tensor in a tree to ``device``."""
    if isinstance(value, Tensor):
        wide = value.dtype == torch.float64
        # A copy made while validating under inference mode must still serve in training.
        with torch.inference_mode(False):
            moved = value.to(device, widest_float(device) if wide else value.dtype)
            frozen = not torch.compiler.is_compiling() and moved.is_inference()
            return moved.clone() if frozen else moved
    if isinstance(value, dict):
        return {key: move(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(move(item, device) for item in value)
    if stored_name(value):
        return type(value)(**move(fields_of(value), device))
    return value
