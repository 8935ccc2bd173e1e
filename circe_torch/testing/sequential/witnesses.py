"""Witnesses: functions g(x, y), fitted to the past, that are large where x and y go together.

A round of b rows pays meanᵢ g(xᵢ, yᵢ) − mean_{i≠j} g(xᵢ, yⱼ). Under independence its mean
is zero for any g, so an approximate witness can cost power but never validity.

Every witness is immutable and has three methods. `encode` does the kernel work for a block of
rows; from its result `payoffs` scores the block's rounds, and `learn` returns the next witness.
"""

from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.kernels import FeatureMap, Kernel
from circe_torch.state import record

Pair = tuple[Tensor, Tensor]
Kernels = tuple[Kernel, Kernel]

NEGLIGIBLE = 1e-12
"""A squared covariance this small, against the terms that it came from, is rounding error."""
KCC_RIDGE, CHOLESKY_TOLERANCE = 0.1, 1e-3
"""As in the published COCO and KCC witnesses."""
MAX_RANK = 128
"""Features for each variable, which bounds the time and memory of a row."""


@record
class GramWitness:
    """The exact HSIC witness of all past rows, updated after each round in linear time.

    g(x, y) = meanⱼ k(x, xⱼ) l(y, yⱼ) − meanⱼ k(x, xⱼ) meanⱼ l(y, yⱼ), over its norm if
    ``normalised``. That norm needs only the two Gram matrices' row sums and Σ K∘L.
    """

    kernels: Kernels
    rows: Pair
    row_sums: Pair
    product_sum: float
    normalised: bool

    @staticmethod
    def fit(kernels: Kernels, rows: Pair, normalised: bool) -> "GramWitness":
        k, m = (kernel(own) for kernel, own in zip(kernels, rows, strict=True))
        return GramWitness(kernels, rows, (k.sum(1), m.sum(1)), float((k * m).sum()), normalised)

    def encode(self, x: Tensor, y: Tensor) -> tuple[Pair, Pair]:
        rows = torch.cat([self.rows[0], x]), torch.cat([self.rows[1], y])
        return rows, (self.kernels[0].gram(x, rows[0]), self.kernels[1].gram(y, rows[1]))

    def payoffs(self, encoded: tuple[Pair, Pair], batch: int) -> Tensor:
        """Each round's payoff under the witness of the n rows before it, the block's included."""
        (p, q), old = encoded[1], len(self.rows[0])
        n = torch.arange(old, p.shape[1], batch, dtype=p.dtype, device=p.device)
        past = (torch.arange(p.shape[1], device=p.device) < n[:, None]).to(p.dtype)

        def before_each_round(start: Tensor, gains: Tensor) -> Tensor:
            steps = gains.unflatten(0, (-1, batch)).sum(1)
            return torch.cat([start[None], steps[:-1]]).cumsum(0)

        r, c = (
            before_each_round(torch.cat([sums, gram[:, :old].sum(1)]), gram) * past
            for sums, gram in zip(self.row_sums, (p, q), strict=True)
        )
        products = p * q
        gains = 2 * products.tril(old - 1).sum(1) + products.diagonal(old)
        leading = before_each_round(p.new_tensor(self.product_sum), gains) / n**2
        square_norm = leading - 2 * (r * c).sum(1) / n**3 + r.sum(1) * c.sum(1) / n**4
        past = past.repeat_interleave(batch, 0)
        centred = (p - (p * past).sum(1, keepdim=True) / past.sum(1, keepdim=True)) * past
        statistic = round_covariances(centred, q, batch) / n
        statistic = statistic / square_norm.sqrt() if self.normalised else statistic
        return torch.where(square_norm > NEGLIGIBLE * leading, statistic, 0)

    def learn(self, encoded: tuple[Pair, Pair]) -> "GramWitness":
        (rows, (p, q)), (r, c), n = encoded, self.row_sums, len(self.rows[0])
        row_sums = (
            torch.cat([r + p[:, :n].sum(0), p.sum(1)]),
            torch.cat([c + q[:, :n].sum(0), q.sum(1)]),
        )
        products = p * q
        product_sum = self.product_sum + float(products.sum() + products[:, :n].sum())
        return GramWitness(self.kernels, rows, row_sums, product_sum, self.normalised)


@record
class CanonicalWitness:
    """g(x)h(y), with g and h the leading COCO or KCC functions of all past rows."""

    kernels: Kernels
    rows: Pair
    weights: Pair

    @staticmethod
    def fit(kernels: Kernels, rows: Pair, payoff: str) -> "CanonicalWitness":
        grams = [kernel(own) for kernel, own in zip(kernels, rows, strict=True)]
        factors = [_greedy_cholesky(gram) for gram in grams]
        centred = [factor - factor.mean(0) for factor in factors]
        joint = torch.cat(centred, 1)
        directions = _leading_pair(joint.T @ joint / len(joint), centred[0].shape[1], payoff)
        weights = []
        for gram, factor, features, direction in zip(
            grams, factors, centred, directions, strict=True
        ):
            own = direction @ torch.linalg.pinv(features, atol=1e-8)
            # What the factor leaves out of the Gram matrix can add this much to the norm.
            left_out = (gram.trace() - factor.square().sum()).clamp_min(0)
            weights.append(own / (1 + left_out * own @ own).sqrt())
        return CanonicalWitness(kernels, rows, (weights[0], weights[1]))

    def encode(self, x: Tensor, y: Tensor) -> Pair:
        return self.kernels[0].gram(x, self.rows[0]), self.kernels[1].gram(y, self.rows[1])

    def payoffs(self, encoded: Pair, batch: int) -> Tensor:
        g, h = (gram @ own[:, None] for gram, own in zip(encoded, self.weights, strict=True))
        return round_covariances(g, h, batch)

    def learn(self, encoded: Pair) -> "CanonicalWitness":
        return self


@record
class LowRankWitness:
    """φ(x)ᵀWψ(y), with W from the running covariance of features of bounded rank.

    The features are projections of the kernels' own, so the payoff keeps its bound.
    """

    maps: tuple[FeatureMap, FeatureMap]
    scatter: Tensor  # the summed outer products of [φ, ψ], centred
    count: int
    payoff: str

    @staticmethod
    def fit(kernels: Kernels, rows: Pair, payoff: str) -> "LowRankWitness":
        phi, psi = (
            FeatureMap.fit(kernel, own, max_rank=MAX_RANK)
            for kernel, own in zip(kernels, rows, strict=True)
        )
        scatter = _scatter((phi(rows[0]), psi(rows[1])))
        return LowRankWitness((phi, psi), scatter, len(rows[0]), payoff)

    def rebased(self, kernels: Kernels, rows: Pair) -> "LowRankWitness":
        """Change to features that suit the latest ``rows``, and carry over what was learned.

        Otherwise a stream that drifts would leave the region that the features cover.
        """
        fresh, changes = LowRankWitness.fit(kernels, rows, self.payoff), []
        before = self.encode(*rows)
        for old, new in zip(before, fresh.encode(*rows), strict=True):
            ridge = 1e-6 * max(float(old.square().sum()), float(new.square().sum()), NEGLIGIBLE)
            old = old - old.mean(0)
            gram = old.T @ old + ridge * _identity(old.shape[1], old)
            changes.append(torch.linalg.solve(gram, old.T @ new))
        change = torch.block_diag(*changes)
        earlier = change.T @ (self.scatter - _scatter(before)) @ change
        return replace(fresh, scatter=fresh.scatter + earlier, count=self.count)

    def encode(self, x: Tensor, y: Tensor) -> Pair:
        return self.maps[0](x), self.maps[1](y)

    def payoffs(self, encoded: Pair, batch: int) -> Tensor:
        (phi, psi), rank = encoded, self.maps[0].rank
        covariance = self.scatter / self.count
        if self.payoff in ("coco", "kcc"):
            u, v = _leading_pair(covariance, rank, self.payoff)
            return round_covariances(phi @ u[:, None], psi @ v[:, None], batch)
        cross = covariance[:rank, rank:]
        if self.payoff == "hsic":
            cross = cross / cross.norm().clamp_min(NEGLIGIBLE**0.5)
        return round_covariances(phi @ cross, psi, batch)

    def learn(self, encoded: Pair) -> "LowRankWitness":
        # Centring block by block keeps a drift common to x and y out of the covariance.
        scatter = self.scatter + _scatter(encoded)
        return LowRankWitness(self.maps, scatter, self.count + len(encoded[0]), self.payoff)


def round_covariances(a: Tensor, b: Tensor, batch: int) -> Tensor:
    """meanᵢ aᵢ·bᵢ − mean_{i≠j} aᵢ·bⱼ within each round of ``batch`` rows."""
    a, b = a.unflatten(0, (-1, batch)), b.unflatten(0, (-1, batch))
    return ((a - a.mean(1, keepdim=True)) * (b - b.mean(1, keepdim=True))).sum((1, 2)) / (batch - 1)


def _scatter(features: Pair) -> Tensor:
    joint = torch.cat(features, 1)
    joint = joint - joint.mean(0)
    return joint.T @ joint


def _leading_pair(covariance: Tensor, rank: int, payoff: str) -> Pair:
    """Unit vectors of the largest covariance (COCO) or regularised correlation (KCC)."""
    cross = covariance[:rank, rank:]
    if cross.square().sum() <= NEGLIGIBLE:
        return cross.new_zeros(rank), cross.new_zeros(cross.shape[1])
    roots = _identity(len(covariance), covariance)
    if payoff == "kcc":
        separate = torch.block_diag(covariance[:rank, :rank], covariance[rank:, rank:])
        cholesky = torch.linalg.cholesky(separate + KCC_RIDGE * roots)
        roots = torch.linalg.solve_triangular(cholesky, roots, upper=False)
    left, right = roots[:rank, :rank], roots[rank:, rank:]
    us, _, vs = torch.linalg.svd(left @ cross @ right.T, full_matrices=False)
    u, v = us[:, 0] @ left, vs[0] @ right
    return u / u.norm(), v / v.norm()


def _greedy_cholesky(gram: Tensor) -> Tensor:
    """The factor G, its rows in their own order, with trace(K − GGᵀ) below the tolerance.

    The published witness is defined by this pivot rule, which is not `FeatureMap`'s.
    """
    left, columns = gram.diagonal().clone(), gram.new_zeros(min(len(gram), MAX_RANK), len(gram))
    for rank, column in enumerate(columns):
        if left.sum() <= CHOLESKY_TOLERANCE * len(gram):
            return columns[:rank].T
        pivot = int(left.argmax())
        column += (gram[pivot] - columns[:rank, pivot] @ columns[:rank]) / left[pivot].sqrt()
        left -= column.square()
    return columns.T


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)
