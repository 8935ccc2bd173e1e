"""HSCIC: the conditional dependence at each row of the batch, averaged."""

import math

import torch
from torch import Tensor

from circe_torch.embedding.regression import kernel_on
from circe_torch.inputs import Data, Variable, read_known
from circe_torch.kernels import Delta, Kernel, fit_kernel
from circe_torch.kernels.grams import inner_products, product
from circe_torch.kernels.standard import kernel_gram
from circe_torch.losses.base import Batch, Penalty, PenaltyFit
from circe_torch.losses.conditioning import fit_conditioning
from circe_torch.losses.distributed import world_size
from circe_torch.losses.features import standardise
from circe_torch.losses.pairs import PairWeights, pair_sum
from circe_torch.precision import full_precision
from circe_torch.sampling import chunks
from circe_torch.state import move


class HSCIC(Penalty):
    """Penalise the dependence between features and nuisance near each value of ``given``.

    With w the kernel ridge regression weights of a row of the batch, the mean over rows of
    wᵀ(A∘B)w − 2wᵀ(Aw∘Bw) + (wᵀAw)(wᵀBw), for the Gram matrices A of the features and B of the
    nuisance. It is never negative, and stays above zero under independence, so it takes a fixed
    weight and not `AutoWeight`. Quinzan et al., arXiv 2207.09768.

    It works without `fit`, by choosing scales from each batch. Fitting makes a step much faster,
    and is needed on several devices.

    Args:
        feature_kernel: By default a Gaussian on the standardised features.
        nuisance_kernel: By default a Gaussian on numbers, or the delta kernel on labels.
        given_kernel: Likewise.
        ridge: The regression's λ.
        normalize: Standardise the features, and give the regression an intercept. False gives the
            paper's estimator.

    Example:
        >>> target, noise, other = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))
        >>> penalty = HSCIC().fit(noise, given=target)
        >>> bool(penalty(noise, noise, given=target) > 5 * penalty(other, noise, given=target))
        True
    """

    _stored_settings = (*Penalty._stored_settings, "ridge")

    def __init__(
        self,
        *,
        feature_kernel: Kernel | None = None,
        nuisance_kernel: Kernel | None = None,
        given_kernel: Kernel | None = None,
        ridge: float = 0.1,
        normalize: bool = True,
    ) -> None:
        super().__init__(feature_kernel, normalize)
        if not 0 < ridge < math.inf:
            raise ValueError(f"ridge must be positive, got {ridge}")
        self.nuisance_kernel = nuisance_kernel
        self.given_kernel = given_kernel
        self.ridge = float(ridge)

    def _fit(
        self, nuisance: Variable, given: Variable, like: PenaltyFit | None
    ) -> tuple[Kernel, object]:
        given_kernel = fit_kernel(kernel_on(given, self.given_kernel), given)
        kernel = fit_kernel(self.nuisance_kernel, nuisance.read_either_as("number"))
        if self.nuisance_kernel is None and (either := nuisance.schema.either):
            # Whole numbers that may be codes are read both ways.
            kernel = 0.5 * sum((Delta().on(j) * (1 / len(either)) for j in either), kernel)
        return kernel, fit_conditioning(given, given_kernel)

    def _fit_for_batch(self, nuisance: Data, given: Data, device: torch.device) -> PenaltyFit:
        if self.is_fitted or world_size() > 1:
            return self.fitted(device)
        variables = read_known(nuisance, given)
        with full_precision():
            return move(self._fit_known(*variables, None), device)

    def _measure(self, fit: PenaltyFit, batch: Batch, known: Tensor | None) -> list[Tensor]:
        with torch.no_grad():
            given = fit.given(batch.given, batch.layers[0].dtype)
            basis = given.smoother(self.ridge, self.normalize)
            basis = basis if known is None else basis * known
            weights = _pair_weights(fit.nuisance, batch.nuisance, basis)
        values = []
        for x in batch.layers:
            x, varies = standardise(x) if self._standardises else (x, True)
            total, _ = pair_sum(x, self._kernel_for(x), weights, with_norm=False)
            values.append(total * varies / len(x))
        return values


def _pair_weights(kernel: Kernel, nuisance: Tensor, basis: Tensor) -> PairWeights:
    """The matrix L for which n·HSCIC = Σ A∘L, when the regression weights are W = basis·basisᵀ.

    L = B∘W² − 2(W∘BW)W + W diag(q) W, symmetrised, with q the diagonal of WBW.
    """
    gram, everything = kernel_gram(kernel, nuisance, basis.dtype), slice(None)
    pieces = list(chunks(len(basis), len(basis)))
    smoothed = torch.cat([gram(rows, everything) @ basis for rows in pieces])
    cross = torch.cat(
        [(basis[rows] @ basis.T).mul_(smoothed[rows] @ basis.T) @ basis for rows in pieces]
    )
    q = ((basis @ (basis.T @ smoothed)) * basis).sum(1, keepdim=True)
    effects = torch.addmm(cross, basis, basis.T @ (q * basis), alpha=-0.5)
    squared = basis @ (basis.T @ basis)
    weights = PairWeights(product(gram, inner_products(squared, basis)), basis)
    weights.subtract(basis, effects)
    own = kernel.diagonal(nuisance).to(basis.dtype)[:, None]
    weights.diagonal = (basis * (own * squared - 2 * effects)).sum(1)
    return weights
