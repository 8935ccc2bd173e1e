"""The weight kernel's lengthscale decides both the power and how much regression error shows.

C is standard normal, A = cos C + τ·r_A and B = exp C + τ·r_B. Under the alternative the noises have
correlation sin βC, which averages to zero (He et al., arXiv 2512.14000).
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.kernels import Gaussian, Linear
from circe_torch.testing import IndependenceResult, kci

from .charts import curves, panels, where, with_legend
from .problems import Sample
from .trials import Findings, data_seeds, rate

NOISE = 0.1


def closed_form(lengthscale: float | np.ndarray, frequency: float) -> np.ndarray:
    """The population KCI under the alternative, with linear kernels and the true means."""
    widened = np.square(lengthscale) + 2
    decay = np.exp(-(frequency**2)) * np.expm1(2 * frequency**2 / widened)
    return NOISE**4 / 2 * lengthscale / np.sqrt(widened) * decay


def run(
    seed: int,
    trials: int,
    rows: int,
    regression_rows: Sequence[int],
    frequency: float,
    lengthscales: Sequence[float],
) -> Findings:
    """Rejections and the mean statistic at each lengthscale, with true and with fitted means."""
    table = []
    for hypothesis, fitted in product(("null", "alternative"), (0, *regression_rows)):
        beta = 0 if hypothesis == "null" else frequency
        rngs = map(np.random.default_rng, data_seeds(seed, trials))
        samples = [_residuals(rng, rows, fitted, beta) for rng in rngs]
        means = f"means fitted on {fitted} rows" if fitted else "true means"
        for lengthscale in lengthscales:
            results = [_weighted_test(sample, lengthscale) for sample in samples]
            table.append(
                {"hypothesis": hypothesis, "test": means, "lengthscale": lengthscale}
                | {"statistic": float(np.mean([result.statistic for result in results])) / NOISE**4}
                | {"closed_form": float(closed_form(lengthscale, beta)) / NOISE**4}
                | rate([result.chance_p_value or 1 for result in results])
            )
    figure, axes = panels("The statistic under the alternative", "Power", "False rejections")
    alternative = where(table, hypothesis="alternative")
    curves(axes[0], where(alternative, test="true means"), "lengthscale", "statistic")
    grid = np.geomspace(min(lengthscales), max(lengthscales), 200)
    axes[0].plot(grid, closed_form(grid, frequency) / NOISE**4, "k--", lw=1, label="closed form")
    axes[0].set_ylabel("mean KCI / τ⁴")
    curves(axes[1], alternative, "lengthscale")
    curves(axes[2], where(table, hypothesis="null"), "lengthscale")
    return table, {"weight_lengthscale": with_legend(figure)}


def _draw(rng: np.random.Generator, rows: int, frequency: float) -> Sample:
    c, e, f = rng.normal(size=(3, rows))
    f = np.sin(frequency * c) * e + np.cos(frequency * c) * f
    return Sample(np.cos(c) + NOISE * e, np.exp(c) + NOISE * f, c)


def _residuals(
    rng: np.random.Generator, rows: int, regression_rows: int, frequency: float
) -> Sample:
    """Test rows less their means: the true ones, or plain kernel ridge regression's."""
    a, b, c = _draw(rng, rows, frequency)
    if not regression_rows:
        return Sample(a - np.cos(c), b - np.exp(c), c)
    *fitting, given = _draw(rng, regression_rows, frequency)
    residuals = []
    for old, new in zip(fitting, (a, b), strict=True):
        embedding = ConditionalMeanEmbedding(Linear(1.0), Gaussian()).fit(old, given=given)
        residuals.append(embedding.residual(new, given=c).numpy())
    return Sample(residuals[0], residuals[1], c)


def _weighted_test(residuals: Sample, lengthscale: float) -> IndependenceResult:
    mean_zero = ConditionalMeanEmbedding(Linear(1.0), sampler=torch.zeros_like)
    return kci(
        residuals.features,
        residuals.nuisance,
        given=residuals.given,
        test_share=1,
        draws=199,
        weight_kernel=Gaussian(lengthscale),
        feature_embedding=mean_zero,
        nuisance_embedding=mean_zero,
    )
