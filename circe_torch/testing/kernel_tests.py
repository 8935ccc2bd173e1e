"""SplitKCI, KCI and HSIC."""

from dataclasses import replace

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.inputs import Data
from circe_torch.testing.kernel.arguments import Embeddings, Inputs, Null, Options, Share, Weight
from circe_torch.testing.kernel.pipeline import run
from circe_torch.testing.result import IndependenceResult


def split_kci(
    features: Data,
    nuisance: Data,
    *,
    given: Data = None,
    groups: Data = None,
    alpha: float = 0.05,
    seed: int = 0,
    draws: int | None = None,
    null: Null = "wild_bootstrap",
    test_share: Share = None,
    weight_kernel: Weight = None,
    feature_embedding: Embeddings = None,
    nuisance_embedding: Embeddings = None,
    extra_features: tuple[Data, Data] | None = None,
    extra_nuisance: tuple[Data, Data] | None = None,
) -> IndependenceResult:
    """Test whether ``features`` and ``nuisance`` are independent given ``given``, by SplitKCI.

    The statistic is the mean over pairs of rows of R_A ∘ K_C ∘ R_B: the inner products of the two
    variables' residuals, weighted by how alike ``given`` is. The two residuals in a pair come
    from regressions on disjoint halves of the rows, so their sampling errors cannot add up to a
    false signal (Pogodin et al., arXiv 2402.13196). The null distribution allows for signal that
    both regressions may have missed; if that alone could explain the statistic, the result is
    ``inconclusive``.

    Args:
        features: (n, ...) what the model computes.
        nuisance: (n, ...) what it must not depend on.
        given: (n, ...) what is controlled for. ``None`` asks the unconditional question.
        groups: (n,) each row's person or place, if one has several rows.
        alpha: The level: the share of true hypotheses that may be rejected.
        seed: Decides the split and the draws.
        draws: The number of draws from the null distribution; p is at least 1 / (draws + 1).
            By default 999, or more if ``alpha`` is below 0.005.
        null: ``"wild_bootstrap"``; or, on held-out rows and with one kernel on each variable,
            ``"gamma"`` or ``"hoeffding"``.
        test_share: By default every row is tested, by cross-fitting. A share holds that many
            rows out of the regressions and tests only them, as the paper does, and ``"auto"``
            finds the share by the paper's rule.
        weight_kernel: K_C. By default several scales are combined; ``"tuned"`` picks the most
            powerful one on rows that are not tested.
        feature_embedding: A `ConditionalMeanEmbedding` whose kernel, or whose regression
            (``given_kernel``, ``ridge``, ``regressor`` or ``sampler``), replaces the default one
            for ``features``; or a pair, one for each half. Only its settings are used.
        nuisance_embedding: The same for ``nuisance``.
        extra_features: More ``(features, given)`` rows for the regressions, dealt to the halves
            in turn.
        extra_nuisance: More ``(nuisance, given)`` rows.

    Example:
        >>> import torch
        >>> c, e, f = torch.randn(3, 400, generator=torch.Generator().manual_seed(0))
        >>> split_kci(c.sin() + e, c**2 + f, given=c).rejected
        False
        >>> split_kci(c.sin() + e, c**2 + f + e, given=c).rejected
        True
    """
    embeddings, extras = (feature_embedding, nuisance_embedding), (extra_features, extra_nuisance)
    options = Options(True, null, test_share, weight_kernel, embeddings, extras)
    options.check_draws(draws)
    inputs = Inputs.read(features, nuisance, given, groups, alpha, seed, draws)
    return run("SplitKCI", inputs, options)


def kci(
    features: Data,
    nuisance: Data,
    *,
    given: Data = None,
    groups: Data = None,
    alpha: float = 0.05,
    seed: int = 0,
    draws: int | None = None,
    null: Null | None = None,
    test_share: Share = None,
    weight_kernel: Weight = None,
    feature_embedding: ConditionalMeanEmbedding | None = None,
    nuisance_embedding: ConditionalMeanEmbedding | None = None,
    extra_features: tuple[Data, Data] | None = None,
    extra_nuisance: tuple[Data, Data] | None = None,
) -> IndependenceResult:
    """Test conditional independence by KCI, with one regression on all the rows.

    It has the statistic and the arguments of `split_kci`, and a little more power. The bias that
    fitting and testing on the same rows brings is computed and subtracted (after Zhang et al.,
    arXiv 1202.3775). When ``given`` holds class labels, ``null="permutation"`` is exact; it is
    the default for up to 2,000 independent rows.

    Example:
        >>> import torch
        >>> c, e, f = torch.randn(3, 400, generator=torch.Generator().manual_seed(0))
        >>> kci(c + e, c + f * e, given=c).rejected
        True
    """
    embeddings, extras = (feature_embedding, nuisance_embedding), (extra_features, extra_nuisance)
    options = Options(False, null, test_share, weight_kernel, embeddings, extras)
    options.check_draws(draws)
    return run("KCI", Inputs.read(features, nuisance, given, groups, alpha, seed, draws), options)


def hsic(
    features: Data,
    nuisance: Data,
    *,
    groups: Data = None,
    alpha: float = 0.05,
    seed: int = 0,
    draws: int | None = None,
    null: Null | None = None,
) -> IndependenceResult:
    """Test whether ``features`` and ``nuisance`` are independent, controlling for nothing.

    This is `kci` with no ``given``: the Hilbert-Schmidt independence criterion (Gretton et al.,
    NeurIPS 2007), calibrated by permutation for up to 2,000 independent rows.

    Example:
        >>> hsic(range(25), range(25), draws=100).p_value == 1 / 101
        True
    """
    result = kci(features, nuisance, groups=groups, alpha=alpha, seed=seed, draws=draws, null=null)
    return replace(result, method="HSIC")
