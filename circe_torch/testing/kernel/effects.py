"""How strong the dependence is, and where along ``given`` it sits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from circe_torch.inputs import Variable
from circe_torch.sampling import spread_rows, subsample
from circe_torch.testing.kernel.factors import Factor
from circe_torch.testing.kernel.statistic import LOCAL_WIDTH, Term

_ROWS = 50_000
_MAX_CLASSES = 12
_MAX_COLUMNS = 32


@dataclass(frozen=True)
class Profile:
    """The effect size within stretches, or classes, of one column of ``given``.

    Attributes:
        column: The column's name.
        positions: Each stretch's median, or each class's label.
        effect_sizes: The effect size among the rows there.
        errors: Its standard deviation if there were no dependence.
    """

    column: str
    positions: list[float] | list[str]
    effect_sizes: list[float]
    errors: list[float]


def effect_size(terms: list[Term], means: Tensor) -> float:
    """The largest of the terms' ``means`` over pairs of rows, each over its factors' sizes."""
    sizes = means.new_tensor([term.a.size * term.b.size * term.weight.size for term in terms])
    return (means / sizes).nan_to_num(0, 0, 0).clamp(-1, 1).max().item()


def profile(term: Term, given: Variable) -> Profile | None:
    """The effect size along the column of ``given`` along which it changes most."""
    rows = spread_rows(len(given), _ROWS)
    a, b = (factor.leading(LOCAL_WIDTH).at(rows) for factor in (term.a, term.b))
    products = (a.features[:, :, None] * b.features[:, None, :]).flatten(1)
    joint, given = Factor("", products, a.signs.kron(b.signs)), given[rows]
    columns = range(min(given.schema.width, _MAX_COLUMNS))
    choices = [(j, *found) for j in columns if len((found := _bins(given, j))[1]) > 1]
    if not choices or not a.size * b.size:
        return None
    centred = products - products.mean(0)

    def change(bins: Tensor) -> float:
        return ((bins.T @ centred).square().sum(1) / bins.sum(0)).mean().item()

    column, bins, positions = max(choices, key=lambda choice: change(choice[1]))
    counts = bins.sum(0)

    def sizes(factor: Factor) -> Tensor:
        """`Factor.size` within each bin."""
        e, signs = factor.features, factor.signs
        moments = torch.stack([(e.T * members) @ e for members in bins.T])
        return (moments.square() @ signs @ signs).clamp_min(1e-100).sqrt() / counts

    sums = (bins.T @ products).square() @ joint.signs - bins.T @ joint.diagonal
    scale = counts * sizes(a) * sizes(b)
    effects, errors = (sums / (counts - 1) / scale).clamp(-1, 1), 2**0.5 * sizes(joint) / scale
    name = given.schema.columns[column] or ("given" if given.schema.width == 1 else "")
    return Profile(name or f"given, column {column}", positions, effects.tolist(), errors.tolist())


def _bins(given: Variable, column: int) -> tuple[Tensor, list[float] | list[str]]:
    """Indicators of the commonest classes, or of stretches with about equal numbers of rows."""
    values = given.values[:, column]
    if column in given.schema.labels:
        classes, counts = values.unique(return_counts=True)
        commonest = counts.argsort(descending=True, stable=True)[:_MAX_CLASSES].sort().values
        classes = classes[commonest[counts[commonest] > 3]]
        names = [given.schema.label_name(column, code) for code in classes.tolist()]
        return (values[:, None] == classes).to(values.dtype), names
    ordered = subsample(values, 2048).sort().values
    count = max(2, min(8, len(values) // 60))
    marks = ordered[torch.arange(2 * count) * len(ordered) // (2 * count)]
    lows, highs = marks[::2].clone(), marks[::2].roll(-1)
    lows[0], highs[-1] = -torch.inf, torch.inf
    bins = (values[:, None] >= lows) & (values[:, None] < highs)
    filled = bins.sum(0) > 3
    return bins[:, filled].to(values.dtype), marks[1::2][filled].tolist()
