"""The regression on ``given``: its settings, and the one place where its method is picked."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.embedding.estimators import RegressorMean, SampledMean, Sampler
from circe_torch.embedding.ridge import (
    ClassMeans,
    KernelRidge,
    Outputs,
    has_classes,
    leave_one_out,
)
from circe_torch.embedding.tuning import tune, tuning_rows
from circe_torch.inputs import Variable
from circe_torch.kernels import Delta, FeatureMap, Kernel, Stationary, fit_kernel
from circe_torch.sampling import subsample

RIDGES = (1e-4, 1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
"""Finest around 1, which is the Gaussian-process ridge of the default kernel."""

SEARCH_ROWS = 10_000
"""The kernel and the ridge are chosen on this many rows, and then fitted to all."""

TUNING_ROWS = 400
"""Tuning is cubic in its rows, and leave-one-out error on more rows corrects its scale."""

DEFAULT_RANK, EXPLICIT_RANK = 256, 1536
"""The most features: of a default kernel, and of a user's, who may want the dense formula."""


class ConditionalMean(Protocol):
    """A fitted c ↦ E[outputs | c]. A user's regressor or sampler has None for each attribute."""

    @property
    def kernel(self) -> Kernel | None:
        """Its kernel; `Delta` for class means."""

    @property
    def ridge(self) -> float | None:
        """Its λ; 0 for class means."""

    @property
    def leave_one_out_error(self) -> float | None:
        """The mean squared error by which it was chosen, if it was."""

    def __call__(self, given: Tensor) -> Tensor:
        """The (n, p) predicted outputs for (n, d) encoded rows of ``given``."""


def kernel_on(given: Variable, chosen: Kernel | None = None) -> Kernel | None:
    """The ``chosen`` kernel; else `Delta` if ``given`` falls into classes, or None if not."""
    return Delta() if chosen is None and has_classes(given) else chosen


@dataclass(frozen=True)
class Regressor:
    """How to estimate E[outputs | given]. `ConditionalMeanEmbedding` describes the settings."""

    given_kernel: Kernel | Sequence[Kernel] | None = None
    ridge: float | Sequence[float] | None = None
    max_rank: int | None = None
    regressor: Any = None
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        if not self._ridges or not all(0 < value < math.inf for value in self._ridges):
            raise ValueError(f"ridge must be positive, got {self.ridge}")
        if isinstance(self.given_kernel, Sequence) and not self.given_kernel:
            raise ValueError("given_kernel is an empty list")
        if self.max_rank is not None and self.max_rank < 1:
            raise ValueError(f"max_rank must be at least 1, got {self.max_rank}")
        ridge_regression = self.given_kernel is not None or self.ridge is not None
        if ridge_regression + (self.regressor is not None) + (self.sampler is not None) > 1:
            raise ValueError("pass only one of regressor, sampler, and given_kernel or ridge")

    def fit(
        self,
        values: Variable | Tensor,
        given: Variable,
        outputs: Outputs = torch.clone,
        like: ConditionalMean | None = None,
    ) -> ConditionalMean:
        """Regress ``outputs(values)`` on ``given``.

        Args:
            values: n rows. A sampler draws more of them, so it needs a `Variable`.
            given: n rows.
            outputs: Maps rows of the values to the (n, p) outputs, which need not fit in memory.
            like: An earlier regression, whose kernel and ridge spare the search.
        """
        if self.sampler is not None:
            assert isinstance(values, Variable)
            return SampledMean(self.sampler, values.schema, outputs)
        b, c = values.values if isinstance(values, Variable) else values, given.values
        if isinstance(like, ClassMeans) or self._takes_class_means(given):
            return ClassMeans.fit(c, b, outputs)
        if self.regressor is not None:
            return RegressorMean(self.regressor, given, outputs(b))
        sample = outputs(subsample(b, SEARCH_ROWS))
        # A kernel that the user sets gives the papers' estimator, which has no intercept.
        offset = sample.mean(0) if self.given_kernel is None else torch.zeros_like(sample[0])
        if isinstance(like, KernelRidge):
            basis = FeatureMap.fit(like.kernel, like.pivots, max_rank=len(like.pivots), tolerance=0)
            return KernelRidge.fit(basis, like.ridge, c, b, outputs, offset)
        error, ridge, basis = self._search(given, sample - offset)
        return KernelRidge.fit(basis, ridge, c, b, outputs, offset, error)

    @property
    def _ridges(self) -> tuple[float, ...]:
        ridge = RIDGES if self.ridge is None else self.ridge
        return tuple(map(float, [ridge] if isinstance(ridge, numbers.Real) else ridge))  # type: ignore[arg-type]

    def _takes_class_means(self, given: Variable) -> bool:
        if not given.schema.width:
            return True
        if self.ridge is not None or self.regressor is not None:
            return False
        kernel = self.given_kernel
        return not isinstance(kernel, Sequence) and isinstance(kernel_on(given, kernel), Delta)

    def _search(self, given: Variable, outputs: Tensor) -> tuple[float, float, FeatureMap]:
        """The least leave-one-out error, with its ridge and the features of its kernel."""
        c, tolerance = subsample(given.values, SEARCH_ROWS), None
        rank = self.max_rank or (DEFAULT_RANK if self.given_kernel is None else EXPLICIT_RANK)
        kernels: list[Kernel]
        if self.given_kernel is None:
            tuned = tune(Design.fit(given), c, outputs, min(tuning_rows(len(c)), TUNING_ROWS))
            kernels = [tuned, tuned.stretched(0.5)]
            rank, tolerance = rank + tuned.design.classes, 1 / len(c)
        elif isinstance(self.given_kernel, Sequence):
            kernels = [fit_kernel(kernel, given) for kernel in self.given_kernel]
        else:
            kernels = [fitted := fit_kernel(self.given_kernel, given)]
            if isinstance(fitted, Stationary) and fitted.centre is not None:  # the scale was unset
                kernels += [fitted.stretched(factor) for factor in (2, 0.5, 0.25)]
        choices = (leave_one_out(k, self._ridges, c, outputs, rank, tolerance) for k in kernels)
        return min(choices, key=lambda choice: choice[0])
