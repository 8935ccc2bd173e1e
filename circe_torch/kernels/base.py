"""The kernel interface, and the kernels that are made of other kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from circe_torch.state import evaluating, record


class Kernel(ABC):
    """A positive semidefinite similarity between rows.

    Kernels are immutable: `fit` returns a copy, so one object may serve several variables.
    They combine with ``+`` and ``*``, and scale by a positive number.
    """

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The (n, m) Gram matrix of (n, d) and (m, d) rows; ``y`` defaults to ``x``."""
        x = _as_rows(x)
        return self.gram(x, x if y is None else _as_rows(y))

    @abstractmethod
    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        """The Gram matrix of two floating-point matrices."""

    def diagonal(self, x: Tensor) -> Tensor:
        """k(x, x) for each row."""
        return torch.cat([self.gram(rows, rows).diagonal() for rows in x.split(128)])

    def among(self, values: Tensor) -> Callable[[Tensor, Tensor | slice], Tensor]:
        """A function from two sets of row numbers to that block of the Gram matrix."""
        return lambda rows, others: self.gram(values[rows], values[others])

    def fit(self, values: Tensor) -> Self:
        """A copy with every unset parameter chosen from ``values``."""
        return self

    @property
    def bound(self) -> float:
        """The kernel lies between 0 and this; infinite if that is not known."""
        return float("inf")

    def on(self, *columns: int) -> "Kernel":
        """This kernel on some of the columns only."""
        return OnColumns(self, columns)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        return Product(self, other if isinstance(other, Kernel) else Constant(float(other)))

    __rmul__ = __mul__


def _as_rows(x: Tensor) -> Tensor:
    x = torch.as_tensor(x)
    x = x.flatten(1) if x.ndim > 1 else x.reshape(-1, 1)
    return x if x.is_floating_point() else x.double()


@record
class Constant(Kernel):
    """k(x, y) = value."""

    value: float = 1.0

    def __post_init__(self) -> None:
        if not self.value > 0:
            raise ValueError(f"a kernel's factor must be positive, got {self.value}")

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_full((len(x), len(y)), self.value)

    @property
    def bound(self) -> float:
        return self.value


@record
class _Pair(Kernel):
    left: Kernel
    right: Kernel

    def fit(self, values: Tensor) -> Self:
        return replace(self, left=self.left.fit(values), right=self.right.fit(values))


@record
class Sum(_Pair):
    """``left + right``."""

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return self.left.gram(x, y) + self.right.gram(x, y)

    @property
    def bound(self) -> float:
        return self.left.bound + self.right.bound

    def __repr__(self) -> str:
        return f"({self.left} + {self.right})"


@record
class Product(_Pair):
    """``left * right``."""

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return self.left.gram(x, y) * self.right.gram(x, y)

    @property
    def bound(self) -> float:
        return self.left.bound * self.right.bound

    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"


@record
class OnColumns(Kernel):
    """``kernel.on(*columns)``."""

    kernel: Kernel
    columns: Sequence[int]

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return self.kernel.gram(self._select(x), self._select(y))

    def fit(self, values: Tensor) -> Self:
        return replace(self, kernel=self.kernel.fit(self._select(values)))

    @property
    def bound(self) -> float:
        return self.kernel.bound

    def _select(self, x: Tensor) -> Tensor:
        if not self.columns or max(self.columns) >= x.shape[1]:
            raise ValueError(f"columns {self.columns} were asked of {x.shape[1]} columns")
        return torch.stack([x[:, column] for column in self.columns], 1)


@record
class Custom(Kernel):
    """Your own kernel: a function from (n, d) and (m, d) tensors to their Gram matrix.

    Example:
        >>> quadratic = Custom(lambda x, y: (1 + x @ y.T) ** 2)
        >>> quadratic(torch.tensor([1.0, 2.0]))
        tensor([[ 4.,  9.],
                [ 9., 25.]])
    """

    function: Callable[[Tensor, Tensor], Tensor]

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        gram = self.function(x, y)
        if gram.shape != (len(x), len(y)):
            raise ValueError(
                f"a Custom kernel must return shape {(len(x), len(y))}, got {tuple(gram.shape)}"
            )
        return gram.to(x.dtype)

    def __repr__(self) -> str:
        return f"Custom({getattr(self.function, '__name__', type(self.function).__name__)})"


@record
class OnFeatures(Kernel):
    """``kernel`` on what ``network`` computes from the flattened rows.

    `fit` takes a snapshot of the network's weights, so that a precomputed embedding stays
    consistent while the network trains on. Refit to catch up.
    """

    network: nn.Module
    kernel: Kernel
    weights: dict[str, Tensor] | None = None

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        features = self._features(x)
        return self.kernel.gram(features, features if y is x else self._features(y))

    def fit(self, values: Tensor) -> Self:
        weights = {
            name: weight.to(values.device, values.dtype if weight.is_floating_point() else None)
            for name, weight in self.network.state_dict().items()
        }
        frozen = replace(self, weights={name: weight.clone() for name, weight in weights.items()})
        with torch.no_grad():
            features = torch.cat([frozen._features(rows) for rows in values.split(4096)])
        return replace(frozen, kernel=self.kernel.fit(features))

    @property
    def bound(self) -> float:
        return self.kernel.bound

    def _features(self, x: Tensor) -> Tensor:
        if self.weights is None:
            raise ValueError("OnFeatures is not fitted: call .fit(values) first")
        # Dropout or batch statistics would make the kernel differ from call to call.
        with evaluating(self.network):
            features = torch.func.functional_call(self.network, self.weights, x, tie_weights=False)
        return _as_rows(features)

    def __repr__(self) -> str:
        return f"OnFeatures({type(self.network).__name__}, {self.kernel})"
