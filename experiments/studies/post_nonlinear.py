"""The post-nonlinear benchmark of Sen et al. (2017), as the conditioning variable widens."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from sklearn.metrics import roc_auc_score

from .charts import curves, panels, with_legend
from .problems import Sample
from .trials import Findings, data_seeds, named_tests, p_values, rate

ALTERNATIVES = ("poster", "package")


def post_nonlinear_sample(
    rng: Generator,
    rows: int,
    columns: int,
    hypothesis: str,
    noise: float = 0.5,
    same_weights: bool = False,
) -> Sample:
    """Cosines of noisy projections of Z.

    The alternative on the authors' poster adds a multiple of X inside Y's cosine. The one in their
    package also frees X from Z, which makes it far easier.
    """
    z, (e, f) = rng.normal(1, size=(rows, columns)), rng.normal(size=(2, rows))
    a, b = (weights / np.linalg.norm(weights) for weights in rng.random((2, columns)))
    x = np.cos(e) if hypothesis == "package" else np.cos(z @ a + noise * e)
    strength = {"null": 0, "poster": rng.uniform(0, 2), "package": 2}[hypothesis]
    return Sample(x, np.cos(z @ (a if same_weights else b) + strength * x + noise * f), z)


def roc_auc(independent: Sequence[float], dependent: Sequence[float]) -> float:
    """The chance that a dependent case gets a smaller p-value than an independent one."""
    is_independent = np.arange(len(independent) + len(dependent)) < len(independent)
    return float(roc_auc_score(is_independent, [*independent, *dependent]))


def run(
    seed: int, trials: int, rows: int, columns: Sequence[int], tests: Sequence[str]
) -> Findings:
    """The level, and the ROC AUC against each alternative, with ``trials`` data sets of each."""
    table, named = [], named_tests(tests)
    for width in columns:
        found = {}
        for number, hypothesis in enumerate(("null", *ALTERNATIVES)):
            rngs = (np.random.default_rng([own, number]) for own in data_seeds(seed, trials))
            samples = (post_nonlinear_sample(rng, rows, width, hypothesis) for rng in rngs)
            found[hypothesis] = p_values(named, samples)
        for test, null in found["null"].items():
            areas = {f"AUC_{name}": roc_auc(null, found[name][test]) for name in ALTERNATIVES}
            table.append({"columns": width, "test": test} | areas | rate(null))
    figure, axes = panels(
        "False rejections", "The poster's alternative", "The package's alternative"
    )
    curves(axes[0], table, "columns")
    for panel, name in zip(axes[1:], ALTERNATIVES, strict=True):
        curves(panel, table, "columns", f"AUC_{name}")
        panel.set(ylabel="ROC AUC", ylim=(0.3, 1.02))
    return table, {"post_nonlinear": with_legend(figure)}
