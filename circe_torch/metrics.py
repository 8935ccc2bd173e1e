"""Fairness metrics, for labelled and continuous attributes alike.

The group metrics take each label of the nuisance as a group, and cut numbers at their quartiles.
With several nuisance columns they report the worst one; for intersections, pass a combined label.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from circe_torch.inputs import Data, Schema, Variable, as_labels, as_numbers, class_codes, read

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
    return max(
        _spread((tp + fp) / (tp + fp + tn + fn)).mean().item()
        for tp, fp, tn, fn in _confusions(decisions, nuisance, decisions)
    )


def odds_gap(decisions: Data, nuisance: Data, *, given: Data) -> float:
    """The largest gap between groups in true positive rate, plus that in false positive rate.

    It is 0 under equalised odds (Hardt et al., 2016). With more than two classes, the mean of each
    one's gap against the rest. A group without positives or negatives is left out of that rate.

    Args:
        decisions: Predicted classes, of shape (n,).
        nuisance: The sensitive attribute, of shape (n,) or (n, d).
        given: True classes, of shape (n,).

    Example:
        >>> odds_gap([1, 0, 1, 1], ["a", "a", "b", "b"], given=[1, 0, 1, 0])
        1.0
    """
    return max(
        (_spread(tp / (tp + fn)) + _spread(fp / (fp + tn))).mean().item()
        for tp, fp, tn, fn in _confusions(decisions, nuisance, given)
    )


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
    values = _column(read(as_numbers(errors), "errors"))
    classes = torch.zeros_like(values)
    if given is not None:
        classes = _column(_read_beside(values, as_labels(given), "given"))
    cells = (
        class_codes(torch.stack([classes, codes.double()], dim=1))
        for codes in group_codes(_read_beside(values, nuisance, "nuisance"))
    )
    return max((cell.bincount(values) / cell.bincount()).max().item() for cell in cells)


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
    values = read(as_numbers(scores), "scores").values.cpu()
    values = values - values.mean(0)
    controls = splines(_read_beside(values, given, "given"), pieces=8)
    attributes = splines(_read_beside(values, nuisance, "nuisance"), pieces=4)
    if controls.shape[1] * attributes.shape[1] <= min(_MAX_INTERACTIONS, len(values) // 10):
        both = (controls[:, :, None] * attributes[:, None, :]).flatten(1)
    else:
        both = torch.cat([controls, attributes], dim=1)
    before, after = (_residual_variance(values, basis) for basis in (controls, both))
    # What is left of scores that `given` explains in full is rounding error.
    return max(0.0, 1 - after / before) if before > 1e-10 * values.square().mean() else 0.0


def group_codes(variable: Variable) -> Iterator[Tensor]:
    """For each column, the rows' groups 0, 1, ...: its labels, or the quartiles of its numbers."""
    for index, column in enumerate(variable.values.cpu().T.contiguous()):
        if index not in variable.schema.labels:
            edges = _quantiles(column, 4)
            # A value that fills a quarter by itself is a group by itself.
            common = torch.isin(column, edges[1:][edges.diff() == 0])
            column = 2 * torch.bucketize(column, edges[1:-1]) + common
        yield column.unique(return_inverse=True)[1]


def _confusions(decisions: Data, nuisance: Data, target: Data) -> Iterator[Tensor]:
    """For each nuisance column, the counts tp, fp, tn and fn, each of shape (groups, classes)."""
    from torchmetrics.functional.classification import multiclass_stat_scores

    predicted = read(as_labels(decisions), "decisions")
    if predicted.schema.fractional:
        raise ValueError("decisions must be classes, but holds fractions: threshold the scores")
    column = _column(predicted)
    _column(_read_beside(column, as_labels(target), "given"))
    # The same table must number the classes of both, whatever the columns are called.
    truth = _unnamed(predicted.schema).encode(target).cpu()[:, 0]
    classes, (column, truth) = torch.stack([column, truth]).unique(return_inverse=True)
    for codes in group_codes(_read_beside(column, nuisance, "nuisance")):
        groups = codes.argsort().split(codes.bincount().tolist())
        counts = [
            multiclass_stat_scores(
                column[rows], truth[rows], max(2, len(classes)), average=None, validate_args=False
            )
            for rows in groups
        ]
        yield torch.stack(counts).double().permute(2, 0, 1)[:4]


def _unnamed(schema: Schema) -> Schema:
    return Schema("given", (replace(schema.fields[0], name=""),))


def _spread(rates: Tensor) -> Tensor:
    """Each column's largest value minus its smallest, ignoring NaN."""
    return (rates.nan_to_num(0.0).amax(0) - rates.nan_to_num(1.0).amin(0)).clamp(min=0)


def _column(variable: Variable) -> Tensor:
    if variable.schema.width != 1:
        raise ValueError(f"{variable.schema.name} must be one column, got {variable.schema.width}")
    return variable.values.cpu()[:, 0]


def _read_beside(other: Tensor, data: Data, name: str) -> Variable:
    variable = read(data, name, len(other))
    if len(variable) != len(other):
        raise ValueError(f"{name} has {len(variable)} rows, but {len(other)} were expected")
    return variable


def _quantiles(column: Tensor, pieces: int) -> Tensor:
    positions = torch.arange(pieces + 1) * (len(column) - 1) // pieces
    return column.sort().values[positions]


def splines(variable: Variable, pieces: int) -> Tensor:
    """A constant, an indicator for each label, and a ramp between each pair of quantiles."""
    basis = [torch.ones(len(variable), 1, dtype=torch.float64)]
    for index, column in enumerate(variable.values.cpu().double().T):
        if index in variable.schema.labels:
            basis.append(F.one_hot(column.unique(return_inverse=True)[1])[:, 1:].double())
        else:
            knots = _quantiles(column, pieces).unique()
            basis.append(((column[:, None] - knots[:-1]) / knots.diff()).clamp(0, 1))
    return torch.cat(basis, dim=1)


def least_squares(values: Tensor, basis: Tensor) -> tuple[Tensor, int]:
    """The residuals of `values` on the columns of `basis`, and their degrees of freedom."""
    fit = torch.linalg.lstsq(basis.T @ basis, basis.T @ values, rcond=1e-12, driver="gelsd")
    return values - basis @ fit.solution, len(values) - int(fit.rank)


def _residual_variance(values: Tensor, basis: Tensor) -> float:
    residuals, freedom = least_squares(values, basis)
    return residuals.square().sum().item() / freedom if freedom > 0 else float("nan")
