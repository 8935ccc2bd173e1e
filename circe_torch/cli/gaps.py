"""How far apart a nuisance's groups lie, in the features' own units."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from circe_torch.inputs import Variable, class_codes
from circe_torch.metrics import group_codes, least_squares, splines

MAX_GROUPS = 12
"""Beyond this many groups, the smallest are pooled."""


@dataclass(frozen=True)
class Gaps:
    """One feature's averages in the groups of one nuisance column.

    Attributes:
        feature: The feature column on which the groups differ most.
        values: That column's value in each row.
        groups: Each row's group.
        table: For each group its `rows`, its `mean`, its `gap` from the average row with the same
            `given`, and that gap's standard `error`. A gap is NaN where `given` reveals the group.
    """

    feature: str
    values: pd.Series
    groups: pd.Series
    table: pd.DataFrame


def measure_gaps(
    features: pd.DataFrame, nuisance: pd.Series, variable: Variable, given: Variable
) -> Gaps:
    """Regress the features on the groups and on `given` together; `variable` is the nuisance."""
    groups = name_groups(nuisance, variable)
    codes = torch.tensor(groups.cat.codes.to_numpy(), dtype=torch.long)
    members = F.one_hot(codes).double()
    shares = {name: f"the share with {name}" for name in features.select_dtypes("category")}
    columns = pd.get_dummies(features, shares, " = ", columns=list(shares), dtype=float)
    both = torch.cat([members, torch.tensor(columns.to_numpy(dtype=float))], dim=1)
    both -= both.mean(0)
    adjusted_members, adjusted = _adjust(both, given).split([members.shape[1], columns.shape[1]], 1)

    # Group effects are fixed only up to a constant, so the mean over rows is taken as zero.
    gram = adjusted_members.T @ adjusted_members
    centring = torch.eye(len(gram), dtype=gram.dtype) - members.mean(0)
    estimator = centring @ torch.linalg.pinv(gram, atol=1e-6, hermitian=True) @ adjusted_members.T
    effects = estimator @ adjusted
    explained = (effects * (gram @ effects)).sum(0) / adjusted.square().sum(0)
    best = int(explained.nan_to_num(0.0).argmax())

    noise = adjusted[:, best] - adjusted_members @ effects[:, best]
    values = columns.iloc[:, best]
    table = values.groupby(groups, observed=True).agg(rows="size", mean="mean")
    table["gap"] = effects[:, best].numpy()
    table["error"] = (estimator * noise).norm(dim=1).numpy()
    if torch.linalg.matrix_rank(gram, atol=1e-6, hermitian=True) < len(gram) - 1:
        table[["gap", "error"]] = np.nan
    return Gaps(str(columns.columns[best]), values, groups, table)


def name_groups(column: pd.Series, variable: Variable) -> pd.Series:
    """Each row's group, as a categorical: its label, or the range of its quarter of the rows."""
    [codes] = group_codes(variable)
    by_code = column.groupby(codes.numpy())
    if column.name in column.attrs.get("dates", ()):
        names = by_code.agg(lambda part: _name_days(part.min(), part.max()))
    elif variable.schema.labels:
        names = by_code.first().sort_values().astype(str)
    else:
        names = by_code.agg(lambda part: _name_range(part.min(), part.max()))
    if len(names) > MAX_GROUPS:
        largest = by_code.size().nlargest(MAX_GROUPS - 1).index
        names = names.where(names.index.isin(largest), f"{len(names) - len(largest)} other groups")
        names = names.sort_index(key=lambda index: ~index.isin(largest), kind="stable")
    groups = pd.Categorical(names[codes.numpy()], categories=names.unique())
    return pd.Series(groups, index=column.index)


def _name_days(*days: float) -> str:
    return " to ".join(dict.fromkeys(f"{pd.Timestamp(day, unit='D'):%Y-%m-%d}" for day in days))


def _name_range(low: float, high: float) -> str:
    """Both ends, with enough decimals to show three digits of their distance."""
    if low == high:
        return f"{low:.15g}"
    decimals = 2 - math.floor(math.log10(high - low))
    return " to ".join(f"{round(float(end), max(0, decimals)):.15g}" for end in (low, high))


def _adjust(values: Tensor, given: Variable) -> Tensor:
    if given.schema.all_labels:
        codes = class_codes(given.values)
        sums = values.new_zeros(int(codes.max()) + 1, values.shape[1]).index_add_(0, codes, values)
        return values - (sums / codes.bincount()[:, None])[codes]
    return least_squares(values, splines(given, pieces=8))[0]
