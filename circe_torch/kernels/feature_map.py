"""Low-rank feature maps: φ(x)ᵀφ(y) ≈ k(x, y), by randomly pivoted Cholesky factorisation."""

import torch
from torch import Tensor

from circe_torch.inputs.kinds import distinct_rows
from circe_torch.kernels.base import Kernel
from circe_torch.kernels.standard import Delta
from circe_torch.sampling import chunks, seeded, spread_rows
from circe_torch.state import record

POOL_ROWS = 6000
"""Pivots are chosen among this many rows, so that the choice costs no more for a million."""

MAX_CLASSES = 20_000
"""Labels get a feature each, and 10,000 rows of this many take 1.6 GB."""

_FRESH = 0.03  # the share of its variance that a block's earlier rows must leave a pivot


@record
class FeatureMap:
    """φ(x) = L⁻¹ k(pivots, x), where LLᵀ is the pivots' Gram matrix.

    Example:
        >>> from circe_torch.kernels import Gaussian
        >>> x = torch.linspace(-2, 2, 500, dtype=torch.float64)[:, None]
        >>> phi = FeatureMap.fit(Gaussian(1.0), x)
        >>> phi.rank < 25, torch.allclose(phi(x) @ phi(x).T, Gaussian(1.0)(x))
        (True, True)
    """

    kernel: Kernel
    pivots: Tensor
    cholesky: Tensor | None  # None for labels, whose features are one-hot

    @staticmethod
    def fit(
        kernel: Kernel, values: Tensor, *, max_rank: int = 1024, tolerance: float | None = None
    ) -> "FeatureMap":
        """Choose pivots until no row's k(x, x) is off by more than ``tolerance``.

        The tolerance defaults to 1e-9 of the typical k(x, x). Labels are always exact.
        """
        return factorise(kernel, values, max_rank, tolerance)[0]

    @property
    def rank(self) -> int:
        return len(self.pivots)

    def __call__(self, x: Tensor) -> Tensor:
        """The (n, rank) features of (n, d) rows."""
        if len(x) <= 4096:
            return self._features(x)
        return torch.cat([self._features(x[rows]) for rows in chunks(len(x), self.rank)])

    def _features(self, x: Tensor) -> Tensor:
        similarities = self.kernel.gram(x, self.pivots)
        if self.cholesky is None:
            return similarities
        return torch.linalg.solve_triangular(self.cholesky, similarities.T, upper=False).T

    def pivot_weights(self, coefficients: Tensor) -> Tensor:
        """The weights w for which k(x, pivots) w = φ(x) ``coefficients``."""
        if self.cholesky is None:
            return coefficients
        return torch.linalg.solve_triangular(self.cholesky.T, coefficients, upper=True)


def factorise(
    kernel: Kernel, values: Tensor, max_rank: int, tolerance: float | None
) -> tuple[FeatureMap, Tensor | None]:
    """A feature map, and the features of ``values`` if finding it produced them."""
    if isinstance(kernel, Delta):
        classes = distinct_rows(values)[0]
        if len(classes) > MAX_CLASSES:
            raise ValueError(f"{len(classes)} distinct labels are over the limit of {MAX_CLASSES}")
        return FeatureMap(kernel, classes, None), None
    pool = values
    if len(values) > POOL_ROWS:
        extremes = torch.cat([values.argmin(0), values.argmax(0)]).cpu()
        pool = values[torch.cat([spread_rows(len(values), POOL_ROWS), extremes])]
    pivots, factor = _pivoted_cholesky(kernel, pool, min(max_rank, len(pool)), tolerance)
    feature_map = FeatureMap(kernel, pool[pivots], factor[pivots].tril())
    return feature_map, factor if pool is values else None


def _pivoted_cholesky(
    kernel: Kernel, pool: Tensor, max_rank: int, tolerance: float | None
) -> tuple[Tensor, Tensor]:
    """Add pivots a block at a time, drawn in proportion to the variance left unexplained.

    One pivot at a time would spend most of its time in Python, and always taking the worst row
    would spend a capped rank on outliers (Chen et al., arXiv 2207.06503).
    """
    gram_of, left = kernel.among(pool), kernel.diagonal(pool).clone()
    if not left.isfinite().all() or (left < 0).any():
        raise ValueError(f"{kernel} is not a valid kernel here: k(x, x) is negative or not finite")
    rounding = 1e-12 * left
    floor = rounding.clamp_min(1e-9 * left.median().item() if tolerance is None else tolerance)
    columns = pool.new_empty(max_rank, len(pool))
    pivots = torch.empty(max_rank, dtype=torch.long, device=pool.device)
    generator, rank = seeded(0), 0
    while rank < max_rank and (eligible := int((left > floor).sum())):
        waits = torch.rand(len(pool), generator=generator, dtype=pool.dtype).log().neg()
        priority = torch.where(left > floor, left / waits.to(pool.device), 0)
        block = priority.topk(min(eligible, max_rank - rank, 64 + rank)).indices
        known = columns[:rank, block].T
        gram = torch.addmm(gram_of(block, block), known, known.T, alpha=-1)
        fresh = _independent(gram, floor[block])
        left[block[:1]] = 0  # whatever rounding does, every round makes progress
        if not len(fresh):
            continue
        block, new = block[fresh], slice(rank, rank + len(fresh))
        cross = torch.addmm(gram_of(block, slice(None)), known[fresh], columns[:rank], alpha=-1)
        cholesky = torch.linalg.cholesky(gram[fresh][:, fresh])
        columns[new] = torch.linalg.solve_triangular(cholesky.T, cross.T, upper=True, left=False).T
        left -= columns[new].square().sum(0)
        pivots[new], rank = block, new.stop
    return pivots[:rank], columns[:rank].T


def _independent(gram: Tensor, floor: Tensor) -> Tensor:
    """The rows of a Gram matrix that the rows before them leave a fair share unexplained."""
    variances = gram.diagonal()
    cholesky, failed_at = torch.linalg.cholesky_ex(gram + torch.diag(1e-3 * variances.abs()))
    fresh = cholesky.diagonal().square() > torch.maximum(_FRESH * variances, floor)
    if failed_at:
        fresh[int(failed_at) - 1 :] = False
    return fresh.nonzero()[:, 0]
