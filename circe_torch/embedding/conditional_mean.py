"""The conditional mean embedding: what the conditioning variable predicts of another."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.embedding.estimators import RegressorMean, SampledMean, Sampler
from circe_torch.embedding.ridge import (
    Choice,
    ClassMeans,
    KernelRidge,
    Outputs,
    fit_class_means,
    fit_ridge,
    has_classes,
    leave_one_out,
)
from circe_torch.embedding.tuning import tune, tuning_rows
from circe_torch.inputs import Data, Schema, Variable, read_aligned
from circe_torch.kernels import Delta, FeatureMap, Kernel, Stationary, fit_kernel
from circe_torch.precision import full_precision
from circe_torch.sampling import subsample
from circe_torch.state import Fitted, record

RIDGES = (1e-4, 1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
SEARCH_ROWS = 10_000
DEFAULT_RANK = 256
EXPLICIT_RANK = 1536


@record
class Embedding:
    """A fitted embedding, on rows that the schemas have encoded."""

    schema: Schema
    given_schema: Schema
    feature_map: FeatureMap
    mean: Callable[[Tensor], Tensor]
    leave_one_out_error: float | None

    def encode(self, values: Data, given: Data) -> tuple[Tensor, Tensor]:
        """Both variables as matrices on the embedding's device."""
        b = self.schema.encode(values)
        c = self.given_schema.encode(given, len(b))
        if len(b) != len(c):
            raise ValueError(f"given has {len(c)} rows, but {self.schema.name} has {len(b)}")
        return b.to(self.feature_map.pivots), c.to(self.feature_map.pivots)


class ConditionalMeanEmbedding(Fitted[Embedding]):
    """Regress a variable's kernel features on the conditioning variable.

    μ(c) = E[ψ(b) | c] is estimated by kernel ridge regression, (FᵀF + λI)⁻¹FᵀG, on low-rank
    features F of ``given`` and G of the values (Song et al., ICML 2009). Fitting takes time linear
    in the rows, in float64; afterwards no cost depends on them.

    Args:
        kernel: The kernel on the values. By default Gaussian for numbers, delta for labels.
        given_kernel: The regression's kernel, or a list to choose from by leave-one-out error.
            By default class means for labels, and otherwise a sum of constant, linear, one-column
            and Gaussian terms with a lengthscale for each column.
        ridge: λ, not scaled by the number of rows, or a list to choose from.
        max_rank: The most features on either side: 256, or 1,536 for a kernel that you set.
        regressor: A scikit-learn regressor to use in place of kernel ridge regression.
        sampler: In place of any regression, a function from an (n, d) tensor of ``given`` to one
            draw of the values for each row.

    Example:
        >>> c = torch.linspace(-2, 2, 200)
        >>> embedding = ConditionalMeanEmbedding().fit(c.sin(), given=c)
        >>> bool(embedding.residual(c.sin(), given=c).abs().max() < 0.01)
        True
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        given_kernel: Kernel | Sequence[Kernel] | None = None,
        ridge: float | Sequence[float] | None = None,
        *,
        max_rank: int | None = None,
        regressor: Any = None,
        sampler: Sampler | None = None,
    ) -> None:
        super().__init__()
        ridges = [ridge] if isinstance(ridge, numbers.Real) else RIDGES if ridge is None else ridge
        self._ridges = tuple(map(float, ridges))  # type: ignore[arg-type]
        if not self._ridges or not all(0 < value < math.inf for value in self._ridges):
            raise ValueError(f"ridge must be positive, got {ridge}")
        if max_rank is not None and max_rank < 1:
            raise ValueError(f"max_rank must be at least 1, got {max_rank}")
        ridge_regression = given_kernel is not None or ridge is not None
        if ridge_regression + (regressor is not None) + (sampler is not None) > 1:
            raise ValueError("pass only one of regressor, sampler, and given_kernel or ridge")
        self.kernel = kernel
        self.given_kernel = (
            list(given_kernel) if isinstance(given_kernel, Sequence) else given_kernel
        )
        self.ridge = ridge
        self.max_rank = max_rank
        self.regressor = regressor
        self.sampler = sampler

    @full_precision()
    def fit(self, values: Data, *, given: Data = None, name: str = "values") -> Self:
        """Fit on (n, ...) ``values`` and ``given``. Error messages call the values ``name``."""
        b, c = read_aligned(2, **{name: values, "given": given})
        feature_map = self.fit_feature_map(b)
        mean, error = self.regress(b, c, feature_map)
        self.store(Embedding(b.schema, c.schema, feature_map, mean, error))
        return self

    @full_precision()
    def refit(self, values: Data, *, given: Data = None) -> Self:
        """Fit again without a search, keeping the regression's kernel and ridge.

        For a kernel on learned features, which drift as the network trains.
        """
        old = self.fitted()
        encoded = old.encode(values, given)
        b, c = read_aligned(2, **{old.schema.name: encoded[0], "given": encoded[1]})
        b, c = Variable(b.values, old.schema), Variable(c.values, old.given_schema)
        feature_map = self.fit_feature_map(b)
        mean, error = self.regress(b, c, feature_map, like=old.mean)
        self.store(Embedding(b.schema, c.schema, feature_map, mean, error))
        return self

    def forward(self, given: Data) -> Tensor:
        """μ(c): the (n, rank) predicted features."""
        c = self.fitted().given_schema.encode(given)
        return self.fitted(c.device).mean(c)

    def residual(self, values: Data, *, given: Data = None) -> Tensor:
        """ψ(b) − μ(c), of shape (n, rank), in float64."""
        fitted = self._fitted_beside(values)
        b, c = fitted.encode(values, given)
        return fitted.feature_map(b) - fitted.mean(c)

    def residual_gram(self, values: Data, *, given: Data = None) -> Tensor:
        """The (n, n) inner products of the residuals, with what the rank leaves out added back."""
        fitted = self._fitted_beside(values)
        b, c = fitted.encode(values, given)
        mean = fitted.mean(c)
        half = (mean / 2 - fitted.feature_map(b)) @ mean.T
        return fitted.feature_map.kernel.gram(b, b) + half + half.T

    @property
    def kernel_(self) -> Kernel:
        """The fitted kernel on the values."""
        return self.fitted().feature_map.kernel

    @property
    def given_kernel_(self) -> Kernel | None:
        """The regression's fitted kernel; None with a regressor or a sampler."""
        return getattr(self.fitted().mean, "kernel", None)

    @property
    def ridge_(self) -> float | None:
        """The chosen ridge; 0 for class means."""
        return getattr(self.fitted().mean, "ridge", None)

    @property
    def rank_(self) -> int:
        """The number of features of the values."""
        return self.fitted().feature_map.rank

    @property
    def leave_one_out_error_(self) -> float | None:
        """The chosen regression's mean squared leave-one-out error, if it was chosen by that."""
        return self.fitted().leave_one_out_error

    def fit_feature_map(self, values: Variable) -> FeatureMap:
        """ψ: the features of this embedding's kernel, fitted to ``values``."""
        explicit = self.kernel is not None
        return FeatureMap.fit(
            fit_kernel(self.kernel, values),
            values.values,
            max_rank=self._rank_limit(explicit),
            tolerance=None if explicit else 1e-5,
        )

    def regress(
        self, values: Variable, given: Variable, outputs: Outputs, like: object = None
    ) -> tuple[Callable[[Tensor], Tensor], float | None]:
        """The regression of ``outputs(values)`` on ``given``, and its leave-one-out error.

        ``like`` is an earlier regression whose kernel and ridge are reused.
        """
        b, c = values.values, given.values
        if self.sampler is not None:
            return SampledMean(self.sampler, values.schema, outputs), None
        if isinstance(like, ClassMeans) or self._takes_class_means(given):
            return fit_class_means(c, b, outputs), None
        if self.regressor is not None:
            return RegressorMean(self.regressor, given, outputs(b)), None
        sample = outputs(subsample(b, SEARCH_ROWS))
        # A kernel that the user sets gives the papers' estimator, which has no intercept.
        offset = sample.mean(0) if self.given_kernel is None else torch.zeros_like(sample[0])
        if isinstance(like, KernelRidge):
            basis = FeatureMap.fit(like.kernel, like.pivots, max_rank=len(like.pivots), tolerance=0)
            return fit_ridge(basis, like.ridge, c, b, outputs, offset), None
        error, ridge, basis = self._search(given, sample - offset)
        return fit_ridge(basis, ridge, c, b, outputs, offset), error

    def _takes_class_means(self, given: Variable) -> bool:
        if not given.schema.width:
            return True
        if self.ridge is not None or self.regressor is not None:
            return False
        return isinstance(self.given_kernel, Delta) or (
            self.given_kernel is None and has_classes(given)
        )

    def _search(self, given: Variable, outputs: Tensor) -> Choice:
        c = subsample(given.values, SEARCH_ROWS)
        limit, tolerance = self._rank_limit(self.given_kernel is not None), None
        kernels: list[Kernel]
        if self.given_kernel is None:
            tuned = tune(Design.fit(given), c, outputs, min(tuning_rows(len(c)), 400))
            kernels = [tuned, tuned.stretched(0.5)]
            limit, tolerance = limit + tuned.design.classes, 1 / len(c)
        elif isinstance(self.given_kernel, list):
            kernels = [fit_kernel(kernel, given) for kernel in self.given_kernel]
        else:
            kernels = [fitted := fit_kernel(self.given_kernel, given)]
            if isinstance(fitted, Stationary) and fitted.centre is not None:
                kernels += [fitted.stretched(factor) for factor in (2, 0.5, 0.25)]
        if not kernels:
            raise ValueError("given_kernel is an empty list")
        choices = (leave_one_out(k, self._ridges, c, outputs, limit, tolerance) for k in kernels)
        return min((choice for row in choices for choice in row), key=lambda choice: choice.error)

    def _rank_limit(self, explicit: bool) -> int:
        return self.max_rank or (EXPLICIT_RANK if explicit else DEFAULT_RANK)

    def _fitted_beside(self, values: Data) -> Embedding:
        return self.fitted(values.device if isinstance(values, Tensor) else None)

    def extra_repr(self) -> str:
        if not self.is_fitted:
            return "not fitted"
        fitted = self.fitted()
        return (
            f"{fitted.schema.name}: {fitted.schema.describe()}, "
            f"given: {fitted.given_schema.describe()}, kernel={self.kernel_}, rank={self.rank_}, "
            f"given_kernel={self.given_kernel_}, ridge={self.ridge_}"
        )
