"""The computation that the penalties share: Σ k(xᵢ, xⱼ)·Lᵢⱼ over a batch, and its gradient in x.

L is symmetric and carries no gradient. So only the upper triangle is visited, in strips of rows
that fit the cache, and each strip gives its share of the value and of the gradient at once.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.kernels import Gaussian, Kernel
from circe_torch.kernels.grams import Gram, gaussian_blocks
from circe_torch.kernels.standard import is_plain_gaussian
from circe_torch.losses.task_gradient import with_gradient

KEPT_ROWS = 2048
"""Up to this many rows, L is computed once and kept. Beyond it memory grows linearly."""

Strip = tuple[slice, slice, Tensor]
Correction = Callable[[slice, slice, Tensor], Tensor]


class PairWeights:
    """The matrix L: zero on its diagonal, unless ``diagonal`` is set.

    Args:
        gram: Its entries off the diagonal.
        like: A tensor with the batch's rows, dtype and device.
    """

    def __init__(self, gram: Gram, like: Tensor) -> None:
        self.rows = len(like)
        self.diagonal: Tensor | None = None
        self._gram, self._like = gram, like
        self._correction: Correction | None = None
        self._kept = list(self._compute()) if self.rows <= KEPT_ROWS else None

    def strips(self) -> Iterable[Strip]:
        """Rows, columns and entries of the blocks that cover the upper triangle."""
        return self._compute() if self._kept is None else self._kept

    def times(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        """L @ ``basis`` and the Frobenius norm of L, before any subtraction."""
        product, squares = _SymmetricProduct(basis), []
        for rows, columns, block in self.strips():
            product.add(rows, columns, block)
            squares.append(_sum_of_squares(block))
        return product.result(), (2 * torch.stack(squares).sum()).sqrt()

    def subtract(self, left: Tensor, right: Tensor) -> None:
        """Take ``left @ right.T`` and its transpose from the entries off the diagonal."""
        first, second = torch.cat([left, right], 1), torch.cat([right, left], 1)
        self._correct(lambda i, j, block: block.addmm_(first[i], second[j].T, alpha=-1))

    def subtract_effects(self, effects: Tensor) -> None:
        """Take effectsᵢ + effectsⱼ from the entries off the diagonal."""
        self._correct(lambda i, j, block: block.sub_(effects[i]).sub_(effects[j].T))

    def _correct(self, correction: Correction) -> None:
        self._correction = correction
        for strip in self._kept or ():
            correction(*strip).triu_(1)

    def _compute(self) -> Iterator[Strip]:
        for rows in _row_ranges(self.rows, self._like.device):
            columns = slice(rows.start, self.rows)
            block = self._gram(rows, columns)
            if self._correction is not None:
                self._correction(rows, columns, block)
            yield rows, columns, block.triu_(1)


def centre(weights: PairWeights, row_sums: Tensor) -> None:
    """Remove L's row and column effects, so that the sum over pairs is an unbiased HSIC."""
    n = weights.rows
    effects = (row_sums - row_sums.sum() / (2 * (n - 1))) / (n - 2)
    weights.subtract_effects(effects)


def project_out(weights: PairWeights, basis: Tensor, product: Tensor) -> None:
    """Replace L by QLQ, for Q = I − BBᵀ. ``product`` is LB."""
    effects = torch.addmm(product, basis, basis.T @ product, alpha=-0.5)
    weights.subtract(basis, effects)
    weights.diagonal = -2 * (basis * effects).sum(1)


class PairSum(NamedTuple):
    """Σ KᵢⱼLᵢⱼ, and the Frobenius norm of the centred K if it was asked for."""

    total: Tensor
    kernel_norm: Tensor | None


def pair_sum(x: Tensor, kernel: Kernel, weights: PairWeights, with_norm: bool) -> PairSum:
    """Sum the kernel on the rows of ``x`` against L. The total is differentiable in ``x``."""
    norm = _CentredNorm(x) if with_norm else None
    if is_plain_gaussian(kernel):
        total, gradient = _gaussian_sum(x.detach(), kernel, weights, norm, x.requires_grad)
    else:
        total, gradient = _general_sum(x.detach(), kernel, weights, norm, x.requires_grad)
    if gradient is not None:
        total = with_gradient(x, total, gradient)
    if weights.diagonal is not None:
        total = total + (kernel.diagonal(x) * weights.diagonal).sum()
    return PairSum(total, None if norm is None else norm.result())


def linear_pair_sum(x: Tensor, y: Tensor) -> Tensor:
    """Σ (xᵢ·xⱼ)(yᵢ·yⱼ) over i ≠ j, by whichever order of products is cheaper."""
    if x.shape[1] * y.shape[1] > len(x) * (x.shape[1] + y.shape[1]):
        return 2 * ((x @ x.T) * (y @ y.T)).triu(1).sum()
    return (x.T @ y).square().sum() - x.square().sum(1) @ y.square().sum(1)


class _CentredNorm:
    """Accumulates the norm that K would have after `centre`."""

    def __init__(self, x: Tensor) -> None:
        self._sums = x.new_zeros(len(x))
        self._squares: list[Tensor] = []
        self._shift: Tensor | None = None

    def add(self, rows: slice, columns: slice, block: Tensor) -> None:
        # Wide features make K nearly constant, and its small variation would be lost to rounding.
        if self._shift is None:
            self._shift = block[0, 1:].mean()
        shifted = (block - self._shift).triu_(1)
        self._sums[rows].add_(shifted.sum(1))
        self._sums[columns].add_(shifted.sum(0))
        self._squares.append(_sum_of_squares(shifted))

    def result(self) -> Tensor:
        sums, n = self._sums, len(self._sums)
        effects = (sums @ sums - sums.sum().square() / (2 * (n - 1))) / (n - 2)
        return (2 * (torch.stack(self._squares).sum() - effects)).clamp_min(0).sqrt()


def _gaussian_sum(
    x: Tensor,
    kernel: Gaussian,
    weights: PairWeights,
    norm: _CentredNorm | None,
    differentiate: bool,
) -> tuple[Tensor, Tensor | None]:
    """With P = K∘L and u = x/ℓ, the gradient in u is 2(P − diag(P1))u."""
    lengthscale = kernel.lengthscale_for(x)
    scaled = (x - x.mean(0)) / lengthscale
    gram, ones = gaussian_blocks(scaled), torch.ones_like(x[:, :1])
    product = _SymmetricProduct(torch.cat([scaled, ones], 1) if differentiate else ones)
    for rows, columns, block in weights.strips():
        similarities = gram(rows, columns)
        if norm is not None:
            norm.add(rows, columns, similarities)
        product.add(rows, columns, similarities.mul_(block))
    pull = product.result()
    row_sums = pull[:, -1:]
    if not differentiate:
        return row_sums.sum(), None
    return row_sums.sum(), pull[:, :-1].addcmul(row_sums, scaled, value=-1).mul_(2 / lengthscale)


def _general_sum(
    x: Tensor, kernel: Kernel, weights: PairWeights, norm: _CentredNorm | None, differentiate: bool
) -> tuple[Tensor, Tensor | None]:
    total, gradient = x.new_zeros(()), torch.zeros_like(x) if differentiate else None
    for rows, columns, block in weights.strips():
        if gradient is None:
            similarities = kernel.gram(x[rows], x[columns]).detach()
        else:
            similarities, pull_back = torch.func.vjp(kernel.gram, x[rows], x[columns])[:2]
            for part, pull in zip((rows, columns), pull_back(2 * block), strict=True):
                gradient[part].add_(pull.detach())
            similarities = similarities.detach()
        if norm is not None:
            norm.add(rows, columns, similarities)
        total = total + 2 * (similarities * block).sum()
    return total, gradient


def _sum_of_squares(block: Tensor) -> Tensor:
    flat = block.flatten()
    return flat @ flat


class _SymmetricProduct:
    """Accumulates (U + Uᵀ) @ ``basis`` from strips of an upper triangle U."""

    def __init__(self, basis: Tensor) -> None:
        self._basis = basis
        self._upper: list[Tensor] = []
        self._lower = basis.new_zeros(basis.shape[::-1])  # transposed, which BLAS likes better

    def add(self, rows: slice, columns: slice, block: Tensor) -> None:
        self._upper.append(block @ self._basis[columns])
        self._lower[:, columns].addmm_(self._basis[rows].T, block)

    def result(self) -> Tensor:
        return torch.cat(self._upper).add_(self._lower.T)


def _row_ranges(rows: int, device: torch.device) -> list[slice]:
    # A CPU wants strips that stay in its cache, and an accelerator wants few launches.
    height = (
        (256 if rows <= KEPT_ROWS else 128) if device.type == "cpu" else max(2**24 // rows, 128)
    )
    return [slice(start, start + height) for start in range(0, rows, height)]
