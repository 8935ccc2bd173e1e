"""The penalties that compare the features with the nuisance's residuals."""

from collections.abc import Sequence

from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.inputs import Variable
from circe_torch.kernels import Kernel, Linear
from circe_torch.losses.conditioning import GivenRows
from circe_torch.losses.nuisance import NuisanceRows, Residuals, fit_linear_residuals
from circe_torch.losses.pairs import PairWeights, linear_pair_sum, project_out
from circe_torch.losses.residual_penalty import ResidualPenalty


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
        >>> import torch
        >>> target, noise, other = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))
        >>> nuisance = target + 0.2 * noise
        >>> penalty = CIRCE().fit(nuisance, given=target)
        >>> bool(penalty(nuisance, nuisance, given=target) > 0.3)
        True
        >>> bool(penalty(target + other, nuisance, given=target).abs() < 0.01)
        True
    """

    _stored_settings = (*ResidualPenalty._stored_settings, "centered")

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
        >>> import torch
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
        >>> import torch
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
        >>> import torch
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
        self, layers: list[Tensor], b: NuisanceRows, c: GivenRows, known: Tensor | None
    ) -> list[tuple[Tensor, Tensor | None]]:
        e = b.leading() if known is None else b.leading() * known
        if not self.normalize:
            basis = c.smoother(self.ridge_, intercept=self.given_kernel is None)
            layers = [x - basis @ (basis.T @ x) for x in layers]

        def norm(x: Tensor) -> Tensor:
            return linear_pair_sum(x.detach(), x.detach()).clamp_min(0).sqrt()

        return [
            (linear_pair_sum(x, e), norm(x) * norm(e) if self.normalize else None) for x in layers
        ]

    def _pair_count(self, n: int) -> int:
        return n * (n - 1)

    @property
    def _standardises(self) -> bool:
        return self.normalize

    @property
    def moment_kernel(self) -> Kernel:
        return Linear()
