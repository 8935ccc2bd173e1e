"""Gram matrices of a batch, computed a block at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from circe_torch.kernels import Gaussian, Kernel
from circe_torch.kernels.standard import LOWEST_EXPONENT

Gram = Callable[[slice, slice], Tensor]
"""Maps row and column ranges to a new tensor, which the caller may overwrite."""


def inner_products(left: Tensor, right: Tensor) -> Gram:
    """The matrix ``left @ right.T``."""
    return lambda rows, columns: left[rows] @ right[columns].T


def product(first: Gram, second: Gram) -> Gram:
    """The entrywise product of two matrices."""
    return lambda rows, columns: first(rows, columns).mul_(second(rows, columns))


def kernel_gram(kernel: Kernel, values: Tensor, dtype: torch.dtype) -> Gram:
    """The kernel's Gram matrix on ``values``, in ``dtype``."""
    if is_plain_gaussian(kernel):
        # Centring first keeps the digits that a large offset would take from float32.
        scaled = (values - values.median(0).values) / lengthscale_of(kernel, values)
        return gaussian_gram(*augment(scaled.to(dtype)))
    return lambda rows, columns: kernel.gram(values[rows], values[columns]).to(dtype, copy=True)


def is_plain_gaussian(kernel: Kernel) -> bool:
    """Whether ``kernel`` is a Gaussian on numbers alone, which has a faster form."""
    return type(kernel) is Gaussian and not kernel.labels


def lengthscale_of(kernel: Kernel, values: Tensor) -> Tensor | float:
    """A fitted Gaussian's lengthscale, ready to divide ``values``."""
    assert isinstance(kernel, Gaussian)
    lengthscale = kernel.lengthscale
    assert isinstance(lengthscale, Tensor | float)
    return lengthscale.to(values) if isinstance(lengthscale, Tensor) else lengthscale


def augment(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows [x, −‖x‖²/2, 1] and [x, 1, −‖x‖²/2], whose inner products are −‖xᵢ − xⱼ‖²/2."""
    norms = x.square().sum(1, keepdim=True).mul_(-0.5)
    ones = torch.ones_like(norms)
    return torch.cat([x, norms, ones], 1), torch.cat([x, ones, norms], 1)


def gaussian_gram(left: Tensor, right: Tensor) -> Gram:
    """The unit Gaussian kernel, from the two halves of `augment`."""
    # A product of two such entries must stay clear of float32's slow denormal numbers.
    lowest = LOWEST_EXPONENT * 0.6
    return lambda rows, columns: (left[rows] @ right[columns].T).clamp_(lowest, 0).exp_()
