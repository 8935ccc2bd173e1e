"""What the regressions add to a term under the hypothesis: some of it known, some only bounded."""

from typing import NamedTuple

from circe_torch.embedding.ridge import class_sums
from circe_torch.testing.kernel.factors import Residuals
from circe_torch.testing.kernel.split import Split
from circe_torch.testing.kernel.statistic import Term


class Bias(NamedTuple):
    """The null distribution of a term's sum T is that of shift + widening · (the bootstrap's T).

    Attributes:
        shift: What the regressions' sampling errors add on average.
        widening: The factor by which the bootstrap understates the spread.
        bound: The most that missed signal can add to the term's mean over pairs of rows.
    """

    shift: float
    widening: float
    bound: float


def bias_of(term: Term, split: Split) -> Bias:
    """The bias of a term on the tested rows.

    *Sampling error.* A fit correlates the residuals of neighbouring rows. When both variables'
    fits do, the sum gains Σᵢⱼ Kᵢⱼ corr_A,ij corr_B,ij Hᵢᵢ ≤ Σᵢ Hᵢᵢ √(overlap_A,i overlap_B,i), and
    spreads out in proportion. Across halves nothing correlates, so there it only spreads.

    *Missed signal.* If the residuals hold functions δ_A and δ_B of ``given``, the term's mean is
    ‖E δ_A ⊗ δ_B ⊗ w‖², which Cauchy-Schwarz bounds by about E‖δ_A‖² E‖δ_B‖² E‖w‖².
    """
    a, b, diagonal = term.a, term.b, term.diagonal()
    noise = max(0.0, (diagonal @ (a.overlap * b.overlap).sqrt()).item())
    effects = _design_effect(a, split), _design_effect(b, split)
    noise, total = noise * effects[0] * effects[1], diagonal.sum().item() * min(effects)
    widening = 1 + (noise / total if total > 0 else 0)
    bound = a.missed * b.missed
    for factor in (a, b, term.weight):
        bound *= max(0.0, factor.diagonal.mean().item())
    shift = noise if len(split.parts) == 1 else 0.0
    return Bias(shift, widening * max(1, variance_shortfall(a, b)), bound)


def variance_shortfall(a: Residuals, b: Residuals) -> float:
    """How far the products' observed variance falls short of what their factors' would give.

    When two rare events happen never to coincide, the products look far steadier than they are,
    and a bootstrap that believed them would reject.
    """
    first, second = a.features.norm(dim=1).square(), b.features.norm(dim=1).square()
    by_a = a.spread @ second * first.sum() / a.spread.sum()
    by_b = b.spread @ first * second.sum() / b.spread.sum()
    ratio = ((by_a + by_b) / (2 * first @ second)).nan_to_num(1, 1)
    return ratio.item() / 1.1  # a tenth may be chance


def _design_effect(residuals: Residuals, split: Split) -> float:
    """By how much the likeness of a group's rows inflates the variance of their sum."""
    if split.groups is None:
        return 1.0
    sums = class_sums(residuals.features, split.groups[split.tested], int(split.groups.max()) + 1)
    return max(1.0, (sums.norm() / residuals.features.norm()).item() ** 2)
