"""Conditional means from the user's own regressor or sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from circe_torch.embedding.ridge import Outputs
from circe_torch.inputs import Data, Encoder, Schema, Variable

Sampler = Callable[[Tensor], Data]
"""Takes (n, d) rows of ``given`` and draws one value of the other variable for each."""

SAMPLER_DRAWS = 50
"""Their mean adds a fiftieth to the variance of a residual."""


def seeded_clone(estimator: Any, seed: int) -> Any:
    """An unfitted copy of a scikit-learn estimator, with every unset ``random_state`` set."""
    from sklearn.base import clone

    settings = estimator.get_params()
    unset = [name for name in settings if name.endswith("random_state") and settings[name] is None]
    return clone(estimator).set_params(**dict.fromkeys(unset, seed % 2**32))


@dataclass(frozen=True)
class SampledMean:
    """The mean output over draws from a conditional sampler."""

    sampler: Sampler
    schema: Schema
    outputs: Outputs

    kernel = ridge = leave_one_out_error = None

    def __call__(self, given: Tensor) -> Tensor:
        total = self._draw(given)
        for _ in range(SAMPLER_DRAWS - 1):
            total += self._draw(given)
        return total / SAMPLER_DRAWS

    def _draw(self, given: Tensor) -> Tensor:
        drawn = self.schema.encode(self.sampler(given.clone())).to(given.device)
        if len(drawn) != len(given) or not drawn.isfinite().all():
            raise ValueError(f"sampler must return {len(given)} finite rows, one for each given")
        return self.outputs(drawn)


class RegressorMean:
    """A copy of a scikit-learn regressor, fitted from ``given`` to the outputs."""

    kernel = ridge = leave_one_out_error = None

    def __init__(self, regressor: Any, given: Variable, outputs: Tensor) -> None:
        from sklearn.multioutput import MultiOutputRegressor

        regressor = seeded_clone(regressor, 0)
        targets = outputs.cpu().numpy()
        if not regressor.__sklearn_tags__().target_tags.multi_output:
            regressor = MultiOutputRegressor(regressor)
        elif targets.shape[1] == 1:
            targets = targets[:, 0]
        self.encoder = Encoder.fit(given.read_one_way())
        self.regressor = regressor.fit(self._inputs(given.values), targets)

    def __call__(self, given: Tensor) -> Tensor:
        predicted = np.reshape(self.regressor.predict(self._inputs(given)), (len(given), -1))
        return torch.from_numpy(predicted).to(given)

    def _inputs(self, given: Tensor) -> np.ndarray:
        """Indicators of the labels, then the numbers as the user wrote them."""
        parts = self.encoder.indicators(given), given[:, self.encoder.number_columns]
        return torch.cat(parts, 1).cpu().numpy() if self.encoder.width else given.cpu().numpy()
