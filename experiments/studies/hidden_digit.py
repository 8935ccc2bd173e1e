"""A true null that no test can tell from an alternative (Shah and Peters, arXiv 1804.07203).

B is a coin flip, A depends on B, and C is uniform. Write B into a late binary digit of C. Then C
determines B, so A and B are independent given C; yet C has barely moved. A test must reject this
null about as often as it rejects the alternative in which the digit is a separate coin flip.
"""

from collections.abc import Sequence

import numpy as np

from .charts import curves, panels, where, with_legend
from .problems import Sample
from .trials import Findings, data_seeds, named_tests, rejection_rows

LAST_DIGIT = 40


def hide(seed: int, rows: int, digit: int | None) -> Sample:
    """Write the nuisance into the given binary digit of ``given``, or into none."""
    rng = np.random.default_rng(seed)
    coin, c = rng.integers(0, 2, rows), rng.random(rows)
    if digit is not None:
        c += (coin - np.floor(c * 2**digit) % 2) / 2**digit
    return Sample(coin + rng.normal(size=rows), coin, c)


def run(seed: int, trials: int, rows: int, digits: Sequence[int], tests: Sequence[str]) -> Findings:
    """Rejections of the null at each depth, and of the alternative (shown as digit 0)."""
    if not all(1 <= digit <= LAST_DIGIT for digit in digits):
        raise ValueError(f"digits must be from 1 to {LAST_DIGIT}, got {digits}")
    table, named = [], named_tests(tests)
    for digit in *digits, None:
        samples = (hide(own, rows, digit) for own in data_seeds(seed, trials))
        hypothesis = "null" if digit else "alternative"
        table += rejection_rows(named, samples, hypothesis=hypothesis, digit=digit or 0)
    figure, (axes,) = panels("False rejections approach the power (dashed)", width=6.2)
    curves(axes, where(table, hypothesis="null"), "digit")
    for number, row in enumerate(where(table, hypothesis="alternative")):
        axes.axhline(row["rejected"], color=f"C{number}", linestyle="--", linewidth=1)
    axes.set_xlabel("the binary digit of the given variable that holds the nuisance")
    return table, {"hidden_digit": with_legend(figure)}
