"""Gram matrices of a batch, computed a block at a time."""

import math
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from circe_torch.kernels import Gaussian, Kernel

_LOG2_E = math.log2(math.e)
_LOWEST_POWER = -35.0  # a product of three such entries is still clear of the slow denormals

Gram = Callable[[slice, slice], Tensor]
"""Maps row and column ranges to a new tensor, which the caller may overwrite."""


def inner_products(left: Tensor, right: Tensor) -> Gram:
    """The matrix ``left @ right.T``."""
    if left.shape[1] == 1:  # broadcasting beats so thin a matrix product
        return lambda rows, columns: left[rows] * right[columns].T
    return lambda rows, columns: left[rows] @ right[columns].T


def product(first: Gram, second: Gram) -> Gram:
    """The entrywise product of two matrices."""
    return lambda rows, columns: first(rows, columns).mul_(second(rows, columns))


def kernel_gram(kernel: Kernel, values: Tensor, dtype: torch.dtype) -> Gram:
    """The kernel's Gram matrix on ``values``, in ``dtype``."""
    if is_plain_gaussian(kernel):
        # Centring first keeps the digits that a large offset would take from float32.
        scaled = (values - values.median(0).values) / kernel.lengthscale_for(values)
        return gaussian_gram(scaled.to(dtype))
    return lambda rows, columns: kernel.gram(values[rows], values[columns]).to(dtype, copy=True)


def is_plain_gaussian(kernel: Kernel) -> TypeGuard[Gaussian]:
    """Whether ``kernel`` is a Gaussian on numbers alone, which has a faster form."""
    return type(kernel) is Gaussian and not kernel.labels


def gaussian_gram(x: Tensor) -> Gram:
    """exp(−‖xᵢ − xⱼ‖²/2), by way of exp2, which CPUs compute several times faster than exp."""
    x = x * _LOG2_E**0.5
    if x.shape[1] == 1:
        left, right = x * 0.5**0.5, x.T * 0.5**0.5
    else:
        norms = x.square().sum(1, keepdim=True).mul_(-0.5)
        ones = torch.ones_like(norms)
        left, right = torch.cat([x, norms, ones], 1), torch.cat([x, ones, norms], 1).T

    def block(rows: slice, columns: slice) -> Tensor:
        if x.shape[1] == 1:
            exponent = (left[rows] - right[:, columns]).square_().neg_()
        else:
            exponent = left[rows] @ right[:, columns]
        return exponent.clamp_(_LOWEST_POWER, 0).exp2_()

    return block
