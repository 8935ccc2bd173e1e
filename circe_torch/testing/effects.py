"""How strong the dependence is, and where along ``given`` it sits."""

import torch
from torch import Tensor

from circe_torch.inputs import Variable
from circe_torch.sampling import spread_rows, subsample
from circe_torch.testing.result import Profile
from circe_torch.testing.sides import PROBE_ROWS, View
from circe_torch.testing.statistic import LOCAL_WIDTH, Term

_ROWS = 50_000
_MAX_CLASSES = 12
_MAX_COLUMNS = 32


def alignment(term: Term, mean: float) -> float:
    """The term's ``mean`` over pairs of rows, divided by the size of its three factors."""
    size = _root_mean_square(term.a) * _root_mean_square(term.b) * _root_mean_square(term.weight)
    return max(-1.0, min(1.0, mean / size)) if size > 0 else 0.0


def profile(term: Term, given: Variable) -> Profile | None:
    """The effect size along the column of ``given`` along which it changes most."""
    rows = spread_rows(len(given), _ROWS)
    a, b = (view.leading(LOCAL_WIDTH).at(rows) for view in (term.a, term.b))
    products = (a.features[:, :, None] * b.features[:, None, :]).flatten(1)
    signs, size = a.signs.kron(b.signs), _root_mean_square(a) * _root_mean_square(b)
    best, most = None, -1.0
    for column in range(min(given.schema.width, _MAX_COLUMNS)):
        bins, positions = _bins(given[rows], column)
        if len(positions) < 2 or not size:
            continue
        counts = bins.sum(0)
        moments = bins.T @ products / counts[:, None]
        change = (counts @ (moments - products.mean(0)).square().sum(1)).item() / len(positions)
        if change > most:
            best, most = (column, bins, positions, counts, moments), change
    if best is None:
        return None
    column, bins, positions, counts, moments = best
    effects, errors = [], []
    for members, count, moment in zip(bins.T.bool(), counts.tolist(), moments, strict=True):
        inside = products[members]
        mean = (count * moment.square() - inside.square().mean(0)) @ signs / (count - 1)
        size = max(_root_mean_square(a.at(members)) * _root_mean_square(b.at(members)), 1e-300)
        effects.append(max(-1.0, min(1.0, mean.item() / size)))
        errors.append(2**0.5 * _root_mean_square(View("", inside, signs)) / count / size)
    name = given.schema.columns[column] or ("given" if given.schema.width == 1 else "")
    return Profile(name or f"given, column {column}", positions, effects, errors)


def _root_mean_square(view: View) -> float:
    """Of the Gram matrix's entries."""
    if view.width > 64:
        gram = View("", subsample(view.features, PROBE_ROWS), view.signs).gram()
        return gram.fill_diagonal_(0).square().mean().sqrt().item()
    features = subsample(view.features, _ROWS)
    moments = features.T @ features / len(features)
    return (view.signs @ moments.square() @ view.signs).clamp_min(0).sqrt().item()


def _bins(given: Variable, column: int) -> tuple[Tensor, list[float] | list[str]]:
    """Indicators of the commonest classes, or of stretches with about equal numbers of rows."""
    values = given.values[:, column]
    if column in given.schema.labels:
        classes, counts = values.unique(return_counts=True)
        commonest = counts.argsort(descending=True, stable=True)[:_MAX_CLASSES].sort().values
        classes = classes[commonest[counts[commonest] > 3]]
        table = given.schema.tables.get(column)
        names = [f"{code:g}" if table is None else table[int(code)] for code in classes.tolist()]
        return (values[:, None] == classes).to(values.dtype), names
    ordered = subsample(values, 2048).sort().values
    count = max(2, min(8, len(values) // 60))
    marks = ordered[torch.arange(2 * count) * len(ordered) // (2 * count)]
    lows, highs = marks[::2].clone(), marks[::2].roll(-1)
    lows[0], highs[-1] = -torch.inf, torch.inf
    bins = (values[:, None] >= lows) & (values[:, None] < highs)
    filled = bins.sum(0) > 3
    return bins[:, filled].to(values.dtype), marks[1::2][filled].tolist()
