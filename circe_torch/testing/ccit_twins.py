"""Real rows and their nearest-neighbour imitations, as inputs for `ccit`'s classifiers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from circe_torch.embedding.ridge import left_out
from circe_torch.embedding.smoother import make_smoother, tune_smoother
from circe_torch.embedding.tuning import leading_components
from circe_torch.inputs import Encoder, Variable, class_codes, standardise

MAX_INDICATORS = 32
COMPONENTS = 3
PREDICTION_WEIGHT = 3.0
"""In the search for neighbours, what ``given`` predicts counts this much more than ``given``."""
LABEL_WEIGHT = 100.0
"""Far enough that a neighbour has the same labels whenever one can."""


class Twins(NamedTuple):
    """The classifiers' inputs for some rows, followed by those for their imitations."""

    full: np.ndarray
    reduced: np.ndarray
    is_real: np.ndarray
    neighbours: np.ndarray


class _Regressed(NamedTuple):
    """The features or the nuisance, and leading components of its two parts."""

    columns: np.ndarray
    residual: np.ndarray
    predicted: np.ndarray
    quality: float

    @staticmethod
    def prepare(variable: Variable, given: Variable) -> "_Regressed":
        """Subtract what ``given`` predicts, or the features would help as a proxy for it."""
        numbers, labels = _encode(variable)
        values = torch.cat([numbers, standardise(labels)], 1)
        smoother = make_smoother(tune_smoother(given, values), given.values, len(given))
        in_sample = smoother.residual(values)
        residual = left_out(in_sample, smoother.leverage[:, None])
        # A leave-one-out prediction would jump with the row's own value, and neighbours matched
        # on it would share that value. This one is smooth in ``given``.
        predicted = values[:, :0] if given.is_constant else leading_components(values - in_sample)
        # Labels stay whole: the residual of a label gives the prediction away exactly.
        columns = torch.cat([residual[:, : numbers.shape[1]], labels], 1)
        leading = leading_components(residual)[:, :COMPONENTS], predicted[:, :COMPONENTS]
        quality = 1 - float(residual.square().mean() / values.var(0, correction=0).mean())
        return _Regressed(_array(columns), _array(leading[0]), _array(leading[1]), quality)


@dataclass(frozen=True)
class PreparedRows:
    """All rows, ready to be split.

    Attributes:
        context: What both classifiers see of ``given``.
        places: The coordinates in which neighbours are found.
        ties: Equal for rows whose ``given`` is equal.
    """

    x: _Regressed
    y: _Regressed
    context: np.ndarray
    places: np.ndarray
    ties: np.ndarray
    quality: dict[str, float]

    @staticmethod
    def prepare(features: Variable, nuisance: Variable, given: Variable) -> "PreparedRows":
        x, y = _Regressed.prepare(features, given), _Regressed.prepare(nuisance, given)
        # Equal integers are nearest neighbours whether they are codes or amounts.
        numbers, labels = map(
            _array, _encode(given.with_kinds(dict.fromkeys(given.schema.either, "number")))
        )
        predicted = np.hstack([x.predicted, y.predicted])
        # Among many columns no neighbour is close in all, so it must be close in what matters.
        spread = numbers / np.sqrt(max(numbers.shape[1], 1))
        places = np.hstack([spread, LABEL_WEIGHT * labels, PREDICTION_WEIGHT * predicted])
        quality = {} if given.is_constant else {"features": x.quality, "nuisance": y.quality}
        context = np.hstack([numbers, labels, predicted])
        return PreparedRows(x, y, context, places, _array(class_codes(given.values)), quality)

    def twins(self, rows: np.ndarray) -> Twins:
        neighbours = nearest_neighbours(self.places[rows], self.ties[rows])
        own, source = np.tile(rows, 2), np.concatenate([rows, rows[neighbours]])
        reduced = np.hstack([self.y.columns[source], self.context[own]])
        # Neither variable alone tells twins apart, so a greedy tree needs their product to start.
        products = self.x.residual[own, :, None] * self.y.residual[source, None, :]
        full = np.hstack([reduced, self.x.columns[own], products.reshape(len(own), -1)])
        is_real = np.repeat([1, 0], len(rows))
        # Single precision drops the rounding noise that a tree would otherwise split on.
        return Twins(full.astype(np.float32), reduced.astype(np.float32), is_real, neighbours)


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def _encode(variable: Variable) -> tuple[Tensor, Tensor]:
    """The scaled numbers, and the indicators of the labels."""
    encoder = Encoder.fit(variable, max_indicators=MAX_INDICATORS, drop_binary=True)
    return encoder.numbers(variable.values), encoder.indicators(variable.values)


def nearest_neighbours(places: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Each row's nearest other row. Tied rows pair off, so that no one row serves them all."""
    from sklearn.neighbors import NearestNeighbors

    order = np.argsort(ties, kind="stable")
    first, stop = (np.searchsorted(ties[order], ties[order], side) for side in ("left", "right"))
    partner = first + ((np.arange(len(ties)) - first) ^ 1)
    neighbours = np.empty_like(order)
    neighbours[order] = order[np.where(partner < stop, partner, partner - 2)]
    alone = order[stop - first == 1]
    if len(alone):
        search = NearestNeighbors(algorithm="kd_tree" if places.shape[1] <= 10 else "brute")
        nearest, second = search.fit(places).kneighbors(places[alone], 2, return_distance=False).T
        neighbours[alone] = np.where(nearest == alone, second, nearest)
    return neighbours
