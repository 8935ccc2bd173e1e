"""Gram matrices a block at a time, and the one fast Gaussian."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Gram = Callable[[slice, slice], Tensor]
"""Maps row and column ranges to a new tensor, which the caller may overwrite."""

_ROOT_LOG2_E = math.log2(math.e) ** 0.5


def inner_products(left: Tensor, right: Tensor) -> Gram:
    """The matrix ``left @ right.T``."""
    if left.shape[1] == 1:  # broadcasting beats so thin a matrix product
        return lambda rows, columns: left[rows] * right[columns].T
    return lambda rows, columns: left[rows] @ right[columns].T


def product(first: Gram, second: Gram) -> Gram:
    """The entrywise product of two matrices."""
    return lambda rows, columns: first(rows, columns).mul_(second(rows, columns))


def gaussian_gram(x: Tensor, y: Tensor | None = None) -> Tensor:
    """The (n, m) matrix exp(−‖xᵢ − yⱼ‖²/2) of centred (n, d) and (m, d) rows."""
    return gaussian_blocks(x, y)(slice(None), slice(None))


def gaussian_blocks(x: Tensor, y: Tensor | None = None) -> Gram:
    """Blocks of `gaussian_gram`, each from one matrix product and two passes over its entries.

    The exponent is [x, −‖x‖²/2, 1]·[y, 1, −‖y‖²/2], in base 2, since many CPUs compute exp2
    several times faster than exp.
    """
    # Entries stop at a floor below rounding error, so that a product of three is no slow denormal.
    floor = -58.0 if x.dtype == torch.float64 else -35.0
    if x.shape[1] == 1:  # broadcasting beats so thin a matrix product
        u = x * (_ROOT_LOG2_E / 2**0.5)
        v = (u if y is None else y * (_ROOT_LOG2_E / 2**0.5)).T
        return lambda i, j: (u[i] - v[:, j]).square_().neg_().clamp_min_(floor).exp2_()
    u, u_norms = _scaled(x)
    v, v_norms = (u, u_norms) if y is None else _scaled(y)
    left = torch.cat([u, u_norms, torch.ones_like(u_norms)], 1)
    right = torch.cat([v, torch.ones_like(v_norms), v_norms], 1).T
    return lambda i, j: (left[i] @ right[:, j]).clamp_(floor, 0).exp2_()


def _scaled(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x * _ROOT_LOG2_E
    # Shaving off the rounding error leaves equal rows at exactly 1.
    return x, x.square().sum(1, keepdim=True) * (2 * torch.finfo(x.dtype).eps - 0.5)
