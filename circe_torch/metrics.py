"""Fairness metrics for labelled and continuous attributes: single numbers, to log or rank by.

Groups and rates are those of `circe_torch.testing.gaps`, which adds intervals and crossed cells.
With several nuisance columns the metrics report the worst one. A group too small to judge is left
out of a gap, provided that two others remain. A gap that no two groups have rows for is NaN.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from circe_torch.inputs import Data, Variable, as_numbers, read
from circe_torch.inputs.containers import require_same_order
from circe_torch.inputs.kinds import FEW_VALUES
from circe_torch.testing.gaps.bounds import Units
from circe_torch.testing.gaps.grouping import Grouping, by_kind, by_value, column_of, cross
from circe_torch.testing.gaps.measure import judged_groups, measure_shares
from circe_torch.testing.gaps.rates import Classes, Outcome, Rate, align, define_rates

_MAX_INTERACTIONS = 256


def parity_gap(decisions: Data, nuisance: Data) -> float:
    """The largest difference between two groups in the rate of positive decisions.

    max_g P(decision = 1 | g) − min_g P(decision = 1 | g), which is 0 under demographic parity
    (Dwork et al., 2012). With more than two classes, the mean of each one's gap against the rest.

    Args:
        decisions: Predicted classes, of shape (n,).
        nuisance: The sensitive attribute, of shape (n,) or (n, d).

    Example:
        >>> parity_gap([1, 1, 1, 0], ["a", "a", "b", "b"])
        0.5
    """
    chosen, attributes = _read(decisions=decisions, nuisance=nuisance)
    classes = _classes(chosen)
    return _worst_column(attributes, Classes(_two_or_more(classes), classes.codes), Outcome())


def odds_gap(decisions: Data, nuisance: Data, *, given: Data) -> float:
    """The largest gap between groups in true positive rate, plus that in false positive rate.

    It is 0 under equalised odds (Hardt et al., 2016). With more than two classes, the mean of each
    one's gap against the rest. A group without positives or negatives is left out of that rate.
    Decisions coded 0 and 1 beside classes coded 1 and 2 are an error, unless they are declared with
    `as_labels`.

    Args:
        decisions: Predicted classes, of shape (n,).
        nuisance: The sensitive attribute, of shape (n,) or (n, d).
        given: True classes, of shape (n,).

    Example:
        >>> odds_gap([1, 0, 1, 1], ["a", "a", "b", "b"], given=[1, 0, 1, 0])
        1.0
    """
    chosen, attributes, target = _read(decisions=decisions, nuisance=nuisance, given=given)
    predicted, truth = _classes(chosen), _classes(target)
    if chosen.schema.tables.keys() != target.schema.tables.keys() or (
        chosen.schema.guessed and _are_shifted(predicted, truth)
    ):
        raise ValueError(
            f"decisions has the classes {predicted.names[:5]}, but given has {truth.names[:5]}: "
            "code them alike"
        )
    if (
        chosen.schema.guessed
        and len(predicted) <= 2
        and len(truth) > FEW_VALUES
        and not target.schema.labels
    ):
        raise ValueError("given must be classes, but holds amounts: see gaps")
    classes = align(predicted.names, predicted.codes, _two_or_more(truth, predicted))
    outcome = Outcome(truth, Classes(classes.names, truth.codes))
    return _worst_column(attributes, classes, outcome)


def worst_group_error(errors: Data, nuisance: Data, *, given: Data = None) -> float:
    """The largest mean error of a class within a group, max_{y,g} E[error | y, g].

    This is the measure of Sagawa et al. (2020): a shortcut harms the rows whose class is unusual
    for their group, and the group's other rows would hide that.

    Args:
        errors: Each row's error, of shape (n,).
        nuisance: The sensitive attribute or domain, of shape (n,) or (n, d).
        given: True classes, of shape (n,). Without them, as for regression, groups are not split.

    Example:
        >>> worst_group_error([0, 0, 1, 0], ["a", "a", "b", "b"], given=[0, 1, 0, 1])
        1.0
    """
    values, attributes, target = _read(errors=as_numbers(errors), nuisance=nuisance, given=given)
    classes = [by_value(_one_column(target))] if target.schema.width else []
    cells = (cross(by_kind(attributes, j), *classes) for j in range(attributes.schema.width))
    row_errors = column_of(_one_column(values))
    return max(float((np.bincount(cell.codes, row_errors) / cell.rows).max()) for cell in cells)


def nuisance_r2(scores: Data, nuisance: Data, *, given: Data = None) -> float:
    """The share of the scores' variance, left after `given`, that the nuisance explains.

    1 − MSE(scores | nuisance, given) / MSE(scores | given), from least squares on linear splines,
    adjusted for degrees of freedom and clipped at 0. It needs no groups and no threshold, and
    sees curved dependence, but only in the mean.

    Args:
        scores: Predictions, of shape (n,) or (n, d); columns count by their variance.
        nuisance: Labels, numbers or both, of shape (n,) or (n, d).
        given: What is controlled for, usually the target.

    Example:
        >>> age = torch.linspace(-1, 1, 200)
        >>> round(nuisance_r2(age**2, age), 1)  # their correlation is 0
        1.0
    """
    output, others, held = _read(scores=as_numbers(scores), nuisance=nuisance, given=given)
    values = output.values.cpu() - output.values.cpu().mean(0)
    controls, attributes = _splines(held, pieces=8), _splines(others, pieces=4)
    if controls.shape[1] * attributes.shape[1] <= min(_MAX_INTERACTIONS, len(values) // 10):
        both = (controls[:, :, None] * attributes[:, None, :]).flatten(1)
    else:
        both = torch.cat([controls, attributes], dim=1)
    before, after = (_residual_variance(values, basis) for basis in (controls, both))
    # What is left of scores that `given` explains in full is rounding error.
    return max(0.0, 1 - after / before) if before > 1e-10 * values.square().mean() else 0.0


def _read(**arguments: Data) -> list[Variable]:
    """Unlike a test, a metric takes labels that never repeat, as in one batch of many classes."""
    require_same_order(arguments)
    (name, data), *others = arguments.items()
    variables = [first := read(data, name)]
    for name, data in others:
        variables.append(variable := read(data, name, len(first)))
        if len(variable) != len(first):
            raise ValueError(f"{name} has {len(variable)} rows, but {len(first)} were expected")
    return variables


def _one_column(variable: Variable) -> Variable:
    if variable.schema.width != 1:
        raise ValueError(f"{variable.schema.name} must be one column, got {variable.schema.width}")
    return variable


def _classes(variable: Variable) -> Grouping:
    if _one_column(variable).values.frac().any():
        advice = "threshold the scores" if variable.schema.name == "decisions" else "see gaps"
        raise ValueError(f"{variable.schema.name} must be classes, but holds fractions: {advice}")
    return by_value(variable)


def _are_shifted(first: Grouping, second: Grouping) -> bool:
    """Whether two sets of numbered classes differ as 0, 1 and 1, 2 do, or 0, 1 and -1, 1."""
    if len(first) != len(second) or len(first) < 2 or first.names == second.names:
        return False
    steps = np.array(first.names, dtype=float) - np.array(second.names, dtype=float)
    return len(first) == 2 or bool(np.ptp(steps) == 0)


def _two_or_more(*classes: Grouping) -> list[str]:
    """The classes' names. A lone class is given another, which no row has."""
    names = list(dict.fromkeys(name for grouping in classes for name in grouping.names))
    return names if len(names) > 1 else [*names, f"not {names[0]}"]


def _worst_column(attributes: Variable, decisions: Classes, outcome: Outcome) -> float:
    """The largest over columns of the mean over classes of the sum of a class's gaps."""
    all_units = [Units(by_kind(attributes, j), None) for j in range(attributes.schema.width)]
    by_class: dict[str, np.ndarray] = {}
    for rate in define_rates(decisions, outcome):
        if rate.compared:
            label = rate.name.partition(" ")[2]
            spreads = [_spread(units, rate) for units in all_units]
            by_class[label] = by_class.get(label, 0) + np.array(spreads)
    means = (_known(column) for column in np.transpose(list(by_class.values())))
    return max((float(np.mean(known)) for known in means if known), default=math.nan)


def _spread(units: Units, rate: Rate) -> float:
    shares = measure_shares(units, rate)
    judged = shares.estimate[judged_groups(shares)]
    rates = judged if len(judged) > 1 else _known(shares.estimate)
    return float(np.ptp(rates)) if len(rates) > 1 else math.nan


def _known(values: Iterable[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _quantiles(column: Tensor, pieces: int) -> Tensor:
    positions = torch.arange(pieces + 1) * (len(column) - 1) // pieces
    return column.sort().values[positions]


def _splines(variable: Variable, pieces: int) -> Tensor:
    """A constant, an indicator for each label, and a ramp between each pair of quantiles."""
    basis = [torch.ones(len(variable), 1, dtype=torch.float64)]
    for index, column in enumerate(variable.values.cpu().double().T):
        if index in variable.schema.labels:
            basis.append(F.one_hot(column.unique(return_inverse=True)[1])[:, 1:].double())
        else:
            knots = _quantiles(column, pieces).unique()
            basis.append(((column[:, None] - knots[:-1]) / knots.diff()).clamp(0, 1))
    return torch.cat(basis, dim=1)


def _residual_variance(values: Tensor, basis: Tensor) -> float:
    fit = torch.linalg.lstsq(basis.T @ basis, basis.T @ values, rcond=1e-12, driver="gelsd")
    freedom = len(values) - int(fit.rank)
    squares = (values - basis @ fit.solution).square().sum().item()
    return squares / freedom if freedom > 0 else math.nan
