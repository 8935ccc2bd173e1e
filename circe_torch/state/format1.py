"""The one migration: from format 1, which stored a nested dict by class and field name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from circe_torch.state.records import RECORDS
from circe_torch.state.storage import user_object


def _schema(
    name: str,
    columns: tuple[str, ...],
    labels: tuple[int, ...],
    tables: dict[int, tuple[str, ...]],
    fractional: tuple[int, ...],
    guessed: tuple[int, ...],
) -> Any:
    fields = (
        RECORDS["field"](
            column,
            "label" if j in labels else "number",
            guessed=j in guessed,
            table=tables.get(j),
            fractional=j in fractional,
        )
        for j, column in enumerate(columns)
    )
    return RECORDS["schema"](name, tuple(fields))


def _regression_kernel(
    design: Any, precisions: Tensor, reserve: float, rough: float = 0.0, **same: Any
) -> Any:
    """Steps were no coordinates of the Gaussian. Stored kernels had no reserve or rough term."""
    numbers, labels = precisions.tensor_split([len(precisions) - len(design.labels)])
    precisions = torch.cat([numbers, torch.zeros_like(design.steps), labels])
    return RECORDS["regression_kernel"](design=design, precisions=precisions, **same)


def _renamed(record: str, **names: str) -> Callable[..., Any]:
    """The upgrade to today's ``record``, in which some fields have new ``names``."""
    return lambda **old: RECORDS[record](**{names.get(key, key): old[key] for key in old})


def _terms(numbers: Tensor, centre: Tensor, scale: Tensor, **rest: Any) -> Any:
    encoder = RECORDS["encoder"](numbers, centre, scale, numbers[:0], centre[:0], tamed=True)
    return RECORDS["terms"](encoder, **rest)


UPGRADES: dict[str, Callable[..., Any]] = {
    "Schema": _schema,
    "NuisanceFit": lambda residuals, rows, **_: RECORDS["nuisance_fit"](residuals, rows),
    "Controller": lambda log_weight, **_: RECORDS["controller"](log_weight.exp(), {}),
    "Columns": _renamed(
        "encoder", numbers="number_columns", labels="label_columns", classes="labels"
    ),
    "Terms": _terms,
    "Table": _renamed("interpolation"),
    "RegressionKernel": _regression_kernel,
    "Lane": _renamed("stratum"),
    "Ledger": _renamed("wealth_process"),
    "Stream": _renamed("stream", lanes="strata", ledger="process"),
}
"""For each class that has changed since: a function from its old fields to today's value."""


def from_format_1(state: dict[str, Any], user_objects: Sequence[object]) -> dict[str, Any]:
    """The tree that `from_bytes` would give, had this state been stored today."""

    def unpack(value: Any) -> Any:
        match value:
            case Tensor():
                return value.clone()  # training changes some in place
            case list() | tuple():
                return type(value)(map(unpack, value))
            case {"dict": items}:
                return {key: unpack(item) for key, item in items.items()}
            case {"record": name, "items": fields}:
                snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
                return (UPGRADES.get(name) or RECORDS[snake_case])(**unpack(fields))
            case {"user_object": position, "type": kind}:
                return user_object(user_objects, position, kind)
        return value

    return {
        "module": state.get("penalty"),
        "settings": unpack(state.get("settings", {"dict": {}})),
        "fitted": unpack(state["fitted"]),
    }
