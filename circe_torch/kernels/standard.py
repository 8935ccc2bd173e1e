"""The standard kernels, and the default for a variable."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Self, TypeGuard

import torch
from torch import Tensor

from circe_torch.inputs import Variable, centre_and_scale
from circe_torch.inputs.kinds import same_rows
from circe_torch.kernels.base import Kernel
from circe_torch.kernels.distances import (
    MEDIAN_ROWS,
    median_positive,
    squared_distances,
)
from circe_torch.kernels.grams import Gram, gaussian_blocks, gaussian_gram
from circe_torch.sampling import subsample
from circe_torch.state import record

LOWEST_EXPONENT = -40.0
"""exp of anything lower is as good as zero, and products of such numbers are slow denormals."""

_FARTHEST = 1e4  # lengthscales; the square of a wilder outlier would swamp its neighbours'


def decay(x: Tensor, rate: float = 1.0) -> Tensor:
    """exp(−rate·x), through exp2, which is several times faster on many CPUs."""
    return (x * (-rate / math.log(2))).clamp_min(LOWEST_EXPONENT / math.log(2)).exp2()


def _pooled(x: Tensor, y: Tensor) -> Tensor:
    """The rows of both, sorted, so that k(x, y) and k(y, x) choose the same scale."""
    rows, counts = torch.cat([x, y]).detach().unique(dim=0, return_counts=True)
    return rows.repeat_interleave(counts, 0)


def _beside(x: Tensor, parameter: Tensor) -> Tensor:
    """A kernel that the user made is on the CPU. Copying from there need not wait for a GPU."""
    return parameter.to(x, non_blocking=parameter.is_cpu)


@record
class Stationary(Kernel):
    """A kernel that falls with the distance between rows, measured in lengthscales.

    Attributes:
        lengthscale: A number, or one for each column, in the data's own units. If unset, `fit`
            scales the columns robustly and takes the median distance between rows.
        labels: Columns that hold labels. Two labels are 0 or 2 apart, like the two values of a
            standardised coin flip.
    """

    lengthscale: float | Sequence[float] | Tensor | None = None
    _: KW_ONLY
    labels: tuple[int, ...] = ()
    centre: Tensor | None = None

    def __post_init__(self) -> None:
        if self.lengthscale is None or self.centre is not None:
            return
        given = torch.as_tensor(self.lengthscale, dtype=torch.float64)
        if given.ndim > 1 or not (given > 0).all():
            raise ValueError(
                f"lengthscale must be positive, one for all columns or for each: got {given}"
            )
        object.__setattr__(self, "lengthscale", given.detach() if given.ndim else given.item())

    @abstractmethod
    def profile(self, distances: Tensor) -> Tensor:
        """The kernel's value at the given `distances`."""

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        if self.lengthscale is None:
            return self.fit(x if y is x else _pooled(x, y)).gram(x, y)
        return self.profile(self.distances(x, y))

    def diagonal(self, x: Tensor) -> Tensor:
        return x.new_ones(len(x))

    def distances(self, x: Tensor, y: Tensor) -> Tensor:
        """Squared distances in lengthscales (for `Laplace`, city-block distances)."""
        u, v = self._scaled(x, y)
        if not self.labels:
            return self._between(u, v)
        lengthscale = self.lengthscale_for(x)
        for column in self.labels:
            u[:, column], v[:, column] = 0, 0
        distances = self._between(u, v)
        for column in self.labels:
            apart = 2 / (lengthscale if isinstance(lengthscale, float) else lengthscale[column])
            distances = distances + (x[:, column, None] != y[:, column]) * self._term(apart, x)
        return distances

    def fit(self, values: Tensor) -> Self:
        if self.lengthscale is not None:
            self.lengthscale_for(values)
            return self
        centre, scale = centre_and_scale(values.detach())
        scale[list(self.labels)] = 1
        scaled = replace(self, lengthscale=scale, centre=centre)
        sample = subsample(values.detach(), MEDIAN_ROWS)
        return scaled.stretched(self._length(median_positive(scaled.distances(sample, sample))))

    def stretched(self, factor: float) -> Self:
        """A copy with every lengthscale multiplied by ``factor``."""
        assert isinstance(self.lengthscale, float | Tensor), "fit the kernel first"
        return replace(self, lengthscale=self.lengthscale * factor)

    @property
    def bound(self) -> float:
        return 1.0

    def _scaled(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        lengthscale = self.lengthscale_for(x)
        centre = y.detach().mean(0) if self.centre is None else self.centre.to(x)
        u, v = (x - centre) / lengthscale, (y - centre) / lengthscale
        if self.centre is not None and x.shape[1] > 1:
            return u.clamp(-_FARTHEST, _FARTHEST), v.clamp(-_FARTHEST, _FARTHEST)
        return u, v

    def _between(self, u: Tensor, v: Tensor) -> Tensor:
        return squared_distances(u, v)

    def _term(self, gap: Tensor | float, like: Tensor) -> Tensor:
        return like.new_ones(()) * gap**2

    def _length(self, distance: float) -> float:
        return math.sqrt(distance)

    def lengthscale_for(self, x: Tensor) -> Tensor | float:
        """The lengthscale, ready to divide the rows ``x``."""
        if isinstance(self.lengthscale, float):
            return self.lengthscale
        assert isinstance(self.lengthscale, Tensor)
        if len(self.lengthscale) != x.shape[1]:
            raise ValueError(
                f"{self} has {len(self.lengthscale)} lengthscales for {x.shape[1]} columns"
            )
        return _beside(x, self.lengthscale)

    def __repr__(self) -> str:
        shown = "" if self.lengthscale is None else format_numbers(self.lengthscale)
        return f"{type(self).__name__}({shown})"


@record
class Gaussian(Stationary):
    """k(x, y) = exp(−‖x − y‖² / 2ℓ²).

    Example:
        >>> Gaussian(1.0)(torch.tensor([0.0, 1.0]))
        tensor([[1.0000, 0.6065],
                [0.6065, 1.0000]])
    """

    def profile(self, distances: Tensor) -> Tensor:
        return decay(distances, 0.5)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        if self.lengthscale is not None and is_plain_gaussian(self):
            return gaussian_gram(*self._scaled(x, y))
        return super().gram(x, y)


@record
class Laplace(Stationary):
    """k(x, y) = exp(−‖x − y‖₁ / ℓ). For the Euclidean norm, take ``Matern(nu=0.5)``."""

    def profile(self, distances: Tensor) -> Tensor:
        return decay(distances)

    def _between(self, u: Tensor, v: Tensor) -> Tensor:
        return torch.cdist(u, v, p=1)

    def _term(self, gap: Tensor | float, like: Tensor) -> Tensor:
        return like.new_ones(()) * gap

    def _length(self, distance: float) -> float:
        return distance


@record
class Matern(Stationary):
    """The Matérn kernel of smoothness ``nu``: 0.5, 1.5 or 2.5.

    With r = √(2ν)‖x − y‖ / ℓ it is exp(−r) times 1, 1 + r, or 1 + r + r²/3.
    """

    nu: float = 2.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {self.nu}")

    def profile(self, distances: Tensor) -> Tensor:
        # The floor keeps the root's gradient finite where two rows coincide.
        r = (2 * self.nu * distances).clamp(1e-30, LOWEST_EXPONENT**2).sqrt()
        if self.nu == 0.5:
            return decay(r)
        return decay(r) * (1 + r if self.nu == 1.5 else 1 + r + r.square() / 3)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}{'' if self.lengthscale is None else ', '}nu={self.nu})"


@record
class Linear(Kernel):
    """k(x, y) = xᵀy / ℓ². With no lengthscale, `fit` centres and scales the columns first."""

    lengthscale: float | Sequence[float] | Tensor | None = None
    _: KW_ONLY
    centre: Tensor | None = None

    def features(self, x: Tensor) -> Tensor:
        """The rows whose inner products the kernel takes."""
        if self.centre is not None:
            x = x - self.centre.to(x)
        if self.lengthscale is None:
            return x
        if isinstance(self.lengthscale, int | float):
            return x / self.lengthscale
        return x / _beside(x, torch.as_tensor(self.lengthscale, dtype=x.dtype))

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return self.features(x) @ self.features(y).T

    def diagonal(self, x: Tensor) -> Tensor:
        return self.features(x).square().sum(1)

    def fit(self, values: Tensor) -> Self:
        if self.lengthscale is not None:
            return self
        centre, scale = centre_and_scale(values.detach())
        return replace(self, lengthscale=scale * math.sqrt(values.shape[1]), centre=centre)

    def __repr__(self) -> str:
        return f"Linear({'' if self.lengthscale is None else format_numbers(self.lengthscale)})"


@record
class Delta(Kernel):
    """k(x, y) = 1 where the rows are equal, else 0: the kernel for class labels."""

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return same_rows(x, y).to(x.dtype)

    def diagonal(self, x: Tensor) -> Tensor:
        return x.new_ones(len(x))

    @property
    def bound(self) -> float:
        return 1.0


def default_kernel(variable: Variable) -> Kernel:
    """`Delta` for one column of labels or for no column, else a fitted `Gaussian`."""
    schema = variable.schema
    if schema.all_labels and schema.width <= 1:
        return Delta()
    return Gaussian(labels=schema.labels).fit(variable.values)


def fit_kernel(kernel: Kernel | None, variable: Variable) -> Kernel:
    """Fit the user's kernel to a variable, or choose one if there is none."""
    if kernel is None:
        return default_kernel(variable)
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"the kernel for {variable.schema.name} must be a Kernel, such as Gaussian() or "
            f"Custom(function), got {kernel!r}"
        )
    if isinstance(kernel, Stationary) and not kernel.labels:
        # The codes that stand for text have no order.
        kernel = replace(kernel, labels=tuple(variable.schema.tables))
    return kernel.fit(variable.values)


def is_plain_gaussian(kernel: Kernel) -> TypeGuard[Gaussian]:
    """Whether ``kernel`` is a Gaussian on numbers alone, which has a faster form."""
    return type(kernel) is Gaussian and not kernel.labels


def kernel_gram(kernel: Kernel, values: Tensor, dtype: torch.dtype) -> Gram:
    """A fitted kernel's Gram matrix on (n, d) ``values``, in ``dtype``, a block at a time."""
    if is_plain_gaussian(kernel):
        # Centring first keeps the digits that a large offset would take from float32.
        scaled = (values - values.median(0).values) / kernel.lengthscale_for(values)
        return gaussian_blocks(scaled.to(dtype))
    return lambda rows, columns: kernel.gram(values[rows], values[columns]).to(dtype, copy=True)


def format_numbers(numbers: float | Sequence[float] | Tensor) -> str:
    """Three digits each of the first few numbers."""
    listed = torch.as_tensor(numbers).flatten().tolist()
    shown = ", ".join(f"{number:.3g}" for number in listed[:6])
    return shown if len(listed) == 1 else f"[{shown}{', ...' * (len(listed) > 6)}]"
