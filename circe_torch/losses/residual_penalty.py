"""The steps that CIRCE, KCI, HSIC and GCM share, each of which changes one or two of them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.inputs import Variable, centre_and_scale, varying_columns
from circe_torch.kernels import Kernel, Linear, Stationary
from circe_torch.kernels.grams import inner_products, product
from circe_torch.losses.base import Batch, Penalty, PenaltyFit
from circe_torch.losses.conditioning import GivenRows, fit_conditioning
from circe_torch.losses.features import standardise
from circe_torch.losses.nuisance import NuisanceRows, Residuals, fit_residuals
from circe_torch.losses.nuisance_fit import NuisanceFit, ProbePlan, with_probes
from circe_torch.losses.pairs import PairWeights, centre, pair_sum
from circe_torch.losses.probes import fit_probes
from circe_torch.sampling import chunks

_CHOSEN = ("nuisance_kernel", "given_kernel", "ridge")


class ResidualPenalty(Penalty):
    """A sum over pairs of rows of three factors: features, ``given``, the nuisance's residuals."""

    _weighs_pairs = True

    def __init__(
        self,
        *,
        feature_kernel: Kernel | None = None,
        nuisance_kernel: Kernel | None = None,
        given_kernel: Kernel | Sequence[Kernel] | None = None,
        ridge: float | Sequence[float] | None = None,
        normalize: bool = True,
    ) -> None:
        super().__init__(feature_kernel, normalize)
        embedding = ConditionalMeanEmbedding(nuisance_kernel, given_kernel, ridge)  # checks them
        self.nuisance_kernel = nuisance_kernel
        self.given_kernel = embedding.given_kernel
        self.ridge = ridge

    @property
    def nuisance_kernel_(self) -> Kernel | None:
        """The fitted kernel on the nuisance; by default it sees the numbers' scaled residuals."""
        return getattr(self.fitted().nuisance.residuals.features, "kernel", None)

    @property
    def given_kernel_(self) -> Kernel:
        """The fitted kernel of the regression on ``given``."""
        return self.fitted().nuisance.residuals.regression.kernel

    @property
    def ridge_(self) -> float:
        """The ridge of that regression; 0 for class means."""
        return self.fitted().nuisance.residuals.regression.ridge

    def _fit(
        self, nuisance: Variable, given: Variable, like: PenaltyFit | None
    ) -> tuple[NuisanceFit, object]:
        ridge, earlier = self.ridge, like.nuisance.residuals if like else None
        if like and not isinstance(self.given_kernel, Stationary | list | None):
            # Such a kernel may hold a network, so it is fitted afresh and only the ridge is kept.
            ridge, earlier = self.ridge_ or None, None
        embedding = ConditionalMeanEmbedding(self.nuisance_kernel, self.given_kernel, ridge)
        residuals = self._fit_residuals(embedding, nuisance, given, earlier)
        kernel = None if self.given_kernel is None else residuals.regression.kernel

        def spread() -> Tensor:
            b, c = nuisance.values, given.values
            parts = (residuals(b[rows], c[rows], b.dtype) for rows in chunks(len(b), 512))
            return torch.cat([part.leading().square().sum(1) for part in parts])

        conditioning = fit_conditioning(given, kernel, spread)
        fit = NuisanceFit(residuals, len(nuisance))
        if not given.schema.labels and given.schema.width:  # a squared error's has these units
            fit = replace(fit, gradient=float(centre_and_scale(given.values)[1].norm()))
        curved = not isinstance(self.moment_kernel, Linear)
        plan = ProbePlan(self.nuisance_kernel is None, curved, self._weighs_pairs)
        return with_probes(fit, plan, conditioning, embedding, nuisance, given), conditioning

    def probed(self, batch: Batch) -> PenaltyFit:
        """The fit, with probes: a state of format 1 has none, and gets them from ``batch``."""
        fit = self.fitted(batch.nuisance.device)
        if fit.nuisance.probes is None:
            known = batch.nuisance.isfinite().all(1)
            b, c = batch.nuisance[known], batch.given[known]
            components, none = fit.nuisance.probe_inputs(b, c)
            basis, strengths = fit.given.basis(c), c.new_empty(0)
            probes = fit_probes(components, none, strengths, basis, fit.given, self._weighs_pairs)
            self.store(fit := replace(fit, nuisance=replace(fit.nuisance, probes=probes)))
        return fit

    @property
    def moment_kernel(self) -> Kernel | None:
        """The kernel whose features of the model's features `AutoWeight` uses; None for its own."""
        return self.feature_kernel

    def _fit_residuals(
        self,
        embedding: ConditionalMeanEmbedding,
        nuisance: Variable,
        given: Variable,
        like: Residuals | None,
    ) -> Residuals:
        return fit_residuals(embedding, nuisance, given, like)

    def _measure(self, fit: PenaltyFit, batch: Batch, known: Tensor | None) -> list[Tensor]:
        layers, nuisance, given = batch
        dtype = layers[0].dtype
        with torch.no_grad():
            b, c = fit.nuisance.residuals(nuisance, given, dtype), fit.given(given, dtype)
        flags: list[Tensor | bool] = [True] * len(layers)
        if self._standardises:
            scaled = [standardise(x, c.residual if self.normalize else None) for x in layers]
            varied = varying_columns(nuisance).any()  # false in a batch of a single group
            layers, flags = [x.values for x in scaled], [x.varies & varied for x in scaled]
        return [
            total * varies / self._pair_count(len(given))
            if norm is None
            else total * torch.where(norm > 0, varies / norm, 0)
            for varies, (total, norm) in zip(flags, self._sums(layers, b, c, known), strict=True)
        ]

    def _sums(
        self, layers: list[Tensor], b: NuisanceRows, c: GivenRows, known: Tensor | None
    ) -> list[tuple[Tensor, Tensor | None]]:
        """For each layer the sum over pairs, and to normalise it, its two matrices' norms."""
        with torch.no_grad():
            gram = product(b.gram(), c.gram()) if self._weighs_pairs else b.gram()
            gram = gram if known is None else product(gram, inner_products(known, known))
            weights = PairWeights(gram, layers[0])
            size = self._centre(weights, c, layers[0], self.normalize)
        sums = [pair_sum(x, self._kernel_for(x), weights, self.normalize) for x in layers]
        return [(total, None if norm is None else norm * size) for total, norm in sums]

    def _centre(self, weights: PairWeights, c: GivenRows, like: Tensor, with_norm: bool) -> Tensor:
        """Centre the weights in this penalty's way, and return the norm that they had."""
        row_sums, norm = weights.times(torch.ones_like(like[:, :1]))
        centre(weights, row_sums)
        return norm

    def _pair_count(self, n: int) -> int:
        return n * (n - 3)

    def extra_repr(self) -> str:
        if not self.is_fitted:
            return super().extra_repr()
        chosen = {name: getattr(self, f"{name}_") for name in _CHOSEN}
        settings = [f"{name}={value}" for name, value in chosen.items() if value is not None]
        return ", ".join([super().extra_repr(), *settings])
