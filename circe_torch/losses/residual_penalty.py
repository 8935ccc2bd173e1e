"""The steps that CIRCE, KCI, HSIC and GCM share, each of which changes one or two of them."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.inputs import Variable, varying_columns
from circe_torch.kernels import Kernel, Stationary
from circe_torch.kernels.grams import product
from circe_torch.losses.base import Measurement, Penalty, PenaltyFit, mean_over_layers
from circe_torch.losses.conditioning import MOMENT_COLUMNS, Classes, GivenRows, fit_conditioning
from circe_torch.losses.features import moment_features, standardise
from circe_torch.losses.nuisance import NuisanceRows, Residuals, fit_residuals
from circe_torch.losses.pairs import PairWeights, centre, linear_pair_sum, pair_sum
from circe_torch.sampling import chunks, subsample
from circe_torch.state import record

_CHOSEN = ("nuisance_kernel", "given_kernel", "ridge")


@record
class NuisanceFit:
    """The nuisance's residuals, and two facts about the fitting rows that `AutoWeight` needs."""

    residuals: Residuals
    moment_scale: float
    rows: int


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
        b, c = subsample(nuisance.values, 1024), subsample(given.values, 1024)
        sample = residuals(b, c, b.dtype)
        if not sample.leading().shape[1] and not nuisance.is_constant:
            warnings.warn(
                "given determines the nuisance, so any features are independent of the nuisance "
                "given it, and the penalty is zero",
                stacklevel=5,
            )
        terms = self._moment_terms(sample, conditioning(c, c.dtype))
        size = float(linear_pair_sum(terms, terms).clamp_min(0).sqrt()) / len(terms)
        return NuisanceFit(residuals, size**-0.5 if size else 0.0, len(nuisance)), conditioning

    def _fit_residuals(
        self,
        embedding: ConditionalMeanEmbedding,
        nuisance: Variable,
        given: Variable,
        like: Residuals | None,
    ) -> Residuals:
        return fit_residuals(embedding, nuisance, given, like)

    def _measure(
        self, layers: list[Tensor], fit: PenaltyFit, nuisance: Tensor, given: Tensor, steering: bool
    ) -> Measurement:
        dtype = layers[0].dtype
        with torch.no_grad():
            b, c = fit.nuisance.residuals(nuisance, given, dtype), fit.given(given, dtype)
        flags: list[Tensor | bool] = [True] * len(layers)
        if self._standardises:
            scaled = [standardise(x, c.residual if self.normalize else None) for x in layers]
            varied = varying_columns(nuisance).any()  # false in a batch of a single group
            layers, flags = [x.values for x in scaled], [x.varies & varied for x in scaled]
        sums = self._sums(layers, b, c, with_norms=self.normalize or steering)
        terms = None
        if steering and self.normalize:
            terms = self._moment_terms(b, c)
            terms = (terms - terms.mean(0)).mul_(fit.nuisance.moment_scale / len(given))
        parts = []
        for x, varies, (total, norm) in zip(layers, flags, sums, strict=True):
            alignment = None if norm is None else total * torch.where(norm > 0, varies / norm, 0)
            value = alignment if self.normalize else total * varies / self._pair_count(len(x))
            moments = None if terms is None else moment_features(x, self._waves(fit)).T @ terms
            assert value is not None
            parts.append(Measurement(value, alignment, moments))
        return mean_over_layers(parts)

    def _sums(
        self, layers: list[Tensor], b: NuisanceRows, c: GivenRows, with_norms: bool
    ) -> list[tuple[Tensor, Tensor | None]]:
        """For each layer, the sum over pairs and the product of its two matrices' norms."""
        with torch.no_grad():
            gram = product(b.gram(), c.gram()) if self._weighs_pairs else b.gram()
            weights = PairWeights(gram, layers[0])
            size = self._centre(weights, c, layers[0], with_norms)
        sums = [pair_sum(x, self._kernel_for(x), weights, with_norms) for x in layers]
        return [(total, None if norm is None else norm * size) for total, norm in sums]

    def _centre(self, weights: PairWeights, c: GivenRows, like: Tensor, with_norm: bool) -> Tensor:
        """Centre the weights in this penalty's way, and return the norm that they had."""
        row_sums, norm = weights.times(torch.ones_like(like[:, :1]))
        centre(weights, row_sums)
        return norm

    def _pair_count(self, n: int) -> int:
        return n * (n - 3)

    def _waves(self, fit: PenaltyFit) -> int:
        if self.feature_kernel is not None:
            return 0
        # A classifier's scores get thresholded, so their distributions must match in detail.
        return 3 if isinstance(fit.given, Classes) else 1

    def _moment_terms(self, b: NuisanceRows, c: GivenRows) -> Tensor:
        return c.interact(b.leading()) if self._weighs_pairs else b.leading()[:, :MOMENT_COLUMNS]

    def extra_repr(self) -> str:
        if not self.is_fitted:
            return super().extra_repr()
        chosen = {name: getattr(self, f"{name}_") for name in _CHOSEN}
        settings = [f"{name}={value}" for name, value in chosen.items() if value is not None]
        return ", ".join([super().extra_repr(), *settings])
