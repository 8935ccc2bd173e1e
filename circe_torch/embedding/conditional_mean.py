"""The conditional mean embedding: what the conditioning variable predicts of another."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from circe_torch.embedding.estimators import Sampler
from circe_torch.embedding.regression import DEFAULT_RANK, EXPLICIT_RANK, ConditionalMean, Regressor
from circe_torch.embedding.ridge import Outputs
from circe_torch.inputs import Data, Schema, Variable, read_aligned, read_like
from circe_torch.inputs.containers import require_same_order
from circe_torch.kernels import FeatureMap, Kernel, fit_kernel
from circe_torch.precision import full_precision
from circe_torch.state import Fitted, record


@record
class Embedding:
    """A fitted embedding, on rows that the schemas have encoded."""

    schema: Schema
    given_schema: Schema
    feature_map: FeatureMap
    mean: ConditionalMean
    leave_one_out_error: float | None

    def encode(self, values: Data, given: Data) -> tuple[Tensor, Tensor]:
        """Both variables as matrices on the embedding's device."""
        require_same_order({self.schema.name: values, "given": given})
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
        >>> import torch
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
        self._regressor = Regressor(given_kernel, ridge, max_rank, regressor, sampler)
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
        return self._fit(b, c, None)

    @full_precision()
    def refit(self, values: Data, *, given: Data = None) -> Self:
        """Fit again without a search, keeping the regression's kernel and ridge.

        For a kernel on learned features, which drift as the network trains.
        """
        old = self.fitted()
        b, c = read_like((old.schema, old.given_schema), values, given, 2)
        return self._fit(b, c, self.fitted(b.values.device).mean)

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
        return self.fitted().mean.kernel

    @property
    def ridge_(self) -> float | None:
        """The chosen ridge; 0 for class means."""
        return self.fitted().mean.ridge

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
            max_rank=self.max_rank or (EXPLICIT_RANK if explicit else DEFAULT_RANK),
            tolerance=None if explicit else 1e-5,
        )

    def regress(
        self, values: Variable, given: Variable, outputs: Outputs, like: Any = None
    ) -> tuple[ConditionalMean, float | None]:
        """`Regressor.fit` with this embedding's settings, and its leave-one-out error."""
        mean = self._regressor.fit(values, given, outputs, like)
        return mean, mean.leave_one_out_error

    def _fit(self, values: Variable, given: Variable, like: ConditionalMean | None) -> Self:
        feature_map = self.fit_feature_map(values)
        mean, error = self.regress(values, given, feature_map, like)
        self.store(Embedding(values.schema, given.schema, feature_map, mean, error))
        return self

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
