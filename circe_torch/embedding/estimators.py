"""Conditional means from the user's own regressor or sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from circe_torch.embedding.ridge import Outputs
from circe_torch.inputs import Data, Schema, Variable

Sampler = Callable[[Tensor], Data]
"""Takes (n, d) rows of ``given`` and draws one value of the other variable for each."""

SAMPLER_DRAWS = 50


@dataclass(frozen=True)
class SampledMean:
    """The mean output over draws from a conditional sampler."""

    sampler: Sampler
    schema: Schema
    outputs: Outputs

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

    def __init__(self, regressor: Any, given: Variable, outputs: Tensor) -> None:
        from sklearn.base import clone
        from sklearn.compose import ColumnTransformer
        from sklearn.multioutput import MultiOutputRegressor
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import OneHotEncoder

        regressor = clone(regressor)
        unseeded = {
            name: 0
            for name, value in regressor.get_params().items()
            if name.endswith("random_state") and value is None
        }
        regressor.set_params(**unseeded)
        targets = outputs.cpu().numpy()
        if not regressor.__sklearn_tags__().target_tags.multi_output:
            regressor = MultiOutputRegressor(regressor)
        elif targets.shape[1] == 1:
            targets = targets[:, 0]
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        labels = [("labels", one_hot, list(given.schema.labels))]
        self.pipeline = make_pipeline(ColumnTransformer(labels, remainder="passthrough"), regressor)
        self.pipeline.fit(given.values.cpu().numpy(), targets)

    def __call__(self, given: Tensor) -> Tensor:
        predicted = np.reshape(self.pipeline.predict(given.cpu().numpy()), (len(given), -1))
        return torch.from_numpy(predicted).to(given)
