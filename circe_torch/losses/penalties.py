"""The penalties that compare the features with the nuisance's residuals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.inputs import Variable, varying_columns
from circe_torch.kernels import Kernel, Stationary
from circe_torch.losses.base import Measurement, Penalty, PenaltyFit, mean_over_layers
from circe_torch.losses.conditioning import MOMENT_COLUMNS, Classes, GivenRows, fit_conditioning
from circe_torch.losses.features import moment_features, standardise
from circe_torch.losses.grams import product
from circe_torch.losses.nuisance import NuisanceRows, Residuals, fit_linear_residuals, fit_residuals
from circe_torch.losses.pairs import PairWeights, centre, linear_pair_sum, pair_sum, project_out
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
        ridge, earlier = self.ridge, like and like.nuisance.residuals
        if like and not isinstance(self.given_kernel, Stationary | list | None):
            # Such a kernel may hold a network, so it is fitted afresh and only the ridge is kept.
            ridge, earlier = self.ridge_ or None, None
        embedding = ConditionalMeanEmbedding(self.nuisance_kernel, self.given_kernel, ridge)
        residuals = self._fit_residuals(embedding, nuisance, given, earlier)
        kernel = None if self.given_kernel is None else residuals.regression.kernel  # type: ignore[attr-defined]

        def spread(b: Tensor, c: Tensor) -> Tensor:
            parts = (residuals(b[rows], c[rows], b.dtype) for rows in chunks(len(b), 512))
            return torch.cat([part.leading().square().sum(1) for part in parts])

        conditioning = fit_conditioning(
            given, kernel, lambda: spread(nuisance.values, given.values)
        )
        b, c = subsample(nuisance.values, 1024), subsample(given.values, 1024)
        terms = self._moment_terms(residuals(b, c, b.dtype), conditioning(c, c.dtype))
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


class CIRCE(ResidualPenalty):
    """Penalise any dependence of the features on the nuisance that ``given`` does not explain.

    The mean over pairs i ≠ j of k(aᵢ, aⱼ)·k(cᵢ, cⱼ)·⟨eᵢ, eⱼ⟩, for features a, ``given`` c and the
    nuisance's residual e = ψ(b) − E[ψ(b) | c]. It averages zero when a ⊥ b | c, so on one batch
    it can be negative. Pogodin et al., "Efficient Conditionally Invariant Representation
    Learning", arXiv 2212.08645.

    Args:
        feature_kernel: By default a Gaussian on the standardised features.
        nuisance_kernel: By default a Gaussian on what a regression leaves of the nuisance's
            numbers, or the delta kernel on labels, with its spectrum evened out.
        given_kernel: One kernel for the regression and for the pairs, or a list to choose from
            by leave-one-out error. By default each job gets a kernel that suits it.
        ridge: The regression's λ, or a list to choose from.
        normalize: Regress the features on ``given`` within the batch, standardise them, and
            divide the sum by its factors' norms. The value then lies between −1 and 1, and no
            rescaling of the features changes it. False gives the paper's estimator.
        centered: Centre the features' kernel, which lowers the variance.

    Example:
        >>> target, noise, other = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))
        >>> nuisance = target + 0.2 * noise
        >>> penalty = CIRCE().fit(nuisance, given=target)
        >>> bool(penalty(nuisance, nuisance, given=target) > 0.3)
        True
        >>> bool(penalty(target + other, nuisance, given=target).abs() < 0.01)
        True
    """

    def __init__(
        self,
        *,
        feature_kernel: Kernel | None = None,
        nuisance_kernel: Kernel | None = None,
        given_kernel: Kernel | Sequence[Kernel] | None = None,
        ridge: float | Sequence[float] | None = None,
        normalize: bool = True,
        centered: bool = True,
    ) -> None:
        super().__init__(
            feature_kernel=feature_kernel,
            nuisance_kernel=nuisance_kernel,
            given_kernel=given_kernel,
            ridge=ridge,
            normalize=normalize,
        )
        self.centered = centered

    def _centre(self, weights: PairWeights, c: GivenRows, like: Tensor, with_norm: bool) -> Tensor:
        if self.centered:
            return super()._centre(weights, c, like, with_norm)
        return weights.times(like[:, :0])[1] if with_norm else like.new_ones(())

    def _pair_count(self, n: int) -> int:
        return n * (n - 3) if self.centered else n * (n - 1)


class KCI(ResidualPenalty):
    """`CIRCE` with the features' kernel also regressed on ``given``, within the batch.

    The mean over pairs i ≠ j of ⟨dᵢ, dⱼ⟩·k(cᵢ, cⱼ)·⟨eᵢ, eⱼ⟩, where d is the features' residual. An
    error in the nuisance's regression then matters only times the error in the features'. Zhang
    et al., arXiv 1202.3775. The arguments are those of `CIRCE`.

    Example:
        >>> target, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
        >>> penalty = KCI().fit(target + noise, given=target)
        >>> bool(penalty(noise.abs(), target + noise, given=target) > 0.1)
        True
    """

    def _centre(self, weights: PairWeights, c: GivenRows, like: Tensor, with_norm: bool) -> Tensor:
        basis = c.smoother(self.ridge_, intercept=self.given_kernel is None)
        projected, norm = weights.times(basis)
        project_out(weights, basis, projected)
        return norm

    def _pair_count(self, n: int) -> int:
        return n * (n - 1)


class HSIC(ResidualPenalty):
    """Penalise any dependence of the features on the nuisance, as for demographic parity.

    The unbiased estimate of ‖Cov(φ(a), ψ(b))‖² (Song et al., JMLR 2012). With ``given``, ψ(b) is
    replaced by its residual; unlike `CIRCE` this misses dependence whose sign changes with
    ``given``. The arguments are those of `CIRCE`.

    Example:
        >>> group = torch.arange(200) % 2
        >>> bool(HSIC().fit(group)(group + torch.linspace(0, 1, 200), group) > 0.5)
        True
    """

    _weighs_pairs = False


class GCM(ResidualPenalty):
    """Penalise the covariance of the features with the nuisance that ``given`` does not explain.

    The mean over pairs i ≠ j of (dᵢ·dⱼ)(eᵢ·eⱼ), for the residuals d of the features and e of the
    nuisance: an unbiased ‖E[deᵀ]‖², in time linear in the batch. It is blind to dependence that
    has no linear part. After Shah and Peters, arXiv 1804.07203.

    Args:
        given_kernel: The regression's kernel, or a list to choose from.
        ridge: The regression's λ, or a list to choose from.
        normalize: As for `CIRCE`.

    Example:
        >>> target, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
        >>> penalty = GCM().fit(target + noise, given=target)
        >>> round(penalty(noise, target + noise, given=target).item(), 1)
        1.0
    """

    _weighs_pairs = False

    def __init__(
        self,
        *,
        given_kernel: Kernel | Sequence[Kernel] | None = None,
        ridge: float | Sequence[float] | None = None,
        normalize: bool = True,
    ) -> None:
        super().__init__(given_kernel=given_kernel, ridge=ridge, normalize=normalize)

    def _fit_residuals(
        self,
        embedding: ConditionalMeanEmbedding,
        nuisance: Variable,
        given: Variable,
        like: Residuals | None,
    ) -> Residuals:
        return fit_linear_residuals(embedding, nuisance, given, like, scaled=self.normalize)

    def _sums(
        self, layers: list[Tensor], b: NuisanceRows, c: GivenRows, with_norms: bool
    ) -> list[tuple[Tensor, Tensor | None]]:
        e = b.leading()
        if not self.normalize:
            basis = c.smoother(self.ridge_, intercept=self.given_kernel is None)
            layers = [x - basis @ (basis.T @ x) for x in layers]

        def norm(x: Tensor) -> Tensor:
            return linear_pair_sum(x.detach(), x.detach()).clamp_min(0).sqrt()

        return [(linear_pair_sum(x, e), norm(x) * norm(e) if with_norms else None) for x in layers]

    def _pair_count(self, n: int) -> int:
        return n * (n - 1)

    @property
    def _standardises(self) -> bool:
        return self.normalize

    def _waves(self, fit: PenaltyFit) -> int:
        return 0
