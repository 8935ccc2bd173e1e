"""How often the interval of `gaps` covers the true largest gap, and how the gate decides.

Usage: gaps.py [coverage] [gate] [--runs N] [--seed N]
"""

import argparse
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from measure import print_table
from scipy.special import ndtr, ndtri

from circe_torch.testing import gaps

DESIGNS = ("plain", "repeated subjects", "weights", "both", "every threshold")
VARIANTS = ("no outcome", "crossed cells", "three classes", "numeric outcome")
SUBJECT_SHARE = 0.7  # of the variance of a row's latent score
OUTCOME_SHARE = 0.7  # likewise, of a numeric outcome
SHIFT = 0.5  # of that outcome in every other group, in standard deviations
Table = dict[str, Any]


def simulate(
    rng: np.random.Generator, rates: np.ndarray, rows: np.ndarray, design: str, base: float = 0.5
) -> Table:
    """Arguments of `gaps`, where `rates[y, g]` is group g's selection rate at outcome y.

    Subjects have 3 rows on average. Weights undo a sampling that favours low scores, so that the
    unweighted rates are wrong; they are also spread log-normally.
    """
    group = np.repeat(np.arange(len(rows)), rows)
    subject = np.arange(len(group))
    if design in ("repeated subjects", "both"):
        subject = np.cumsum((rng.random(len(group)) < 1 / 3) | (np.diff(group, prepend=-1) > 0)) - 1
    own, noise, spread = rng.normal(size=(3, len(group)))
    tilt = 0.5 if design in ("weights", "both") else 0
    latent = SUBJECT_SHARE**0.5 * (own[subject] - tilt) + (1 - SUBJECT_SHARE) ** 0.5 * noise
    outcome = (rng.random(len(group))[subject] < base).astype(int)
    outcome[[0, -1]] = 0, 1  # the smallest table has both outcomes
    table = {"scores": latent + ndtri(rates[outcome, group]), "nuisance": group, "given": outcome}
    if tilt:
        table["weights"] = np.exp(tilt * (own[subject] - tilt) + 0.7 * spread)
    if design in ("repeated subjects", "both"):
        table["groups"] = subject
    if design == "no outcome":
        table |= {"scores": latent + ndtri(rates[1, group]), "given": None}
    if design == "crossed cells":
        table["nuisance"] = np.column_stack(np.divmod(group, 2))
    if design == "three classes":  # the rate is that of mistaking a class for the next
        classes, wrong = rng.integers(3, size=len(group)), latent + ndtri(rates[1, group]) > 0
        return {"scores": np.eye(3)[(classes + wrong) % 3], "nuisance": group, "given": classes}
    if design == "numeric outcome":
        table["given"] = own + SHIFT * (group % 2)
        latent = OUTCOME_SHARE**0.5 * table["given"] + (1 - OUTCOME_SHARE) ** 0.5 * noise
        table["scores"] = latent + ndtri(rates[1, group])
    return table if design == "every threshold" else table | {"threshold": 0}


def true_gap(rates: np.ndarray, design: str) -> float:
    """Two unit normals that lie d apart differ by at most 2 Φ(d / 2) − 1."""
    if design == "every threshold":
        return float(2 * ndtr(np.ptp(ndtri(rates), axis=1).max() / 2) - 1)
    if design == "numeric outcome":  # each group's rate over each quarter of all rows' outcomes
        normal = ndtri((np.arange(10_000) + 0.5) / 10_000)
        quarters = np.sort(np.concatenate([normal, normal + SHIFT])).reshape(4, -1, 1)
        mean = OUTCOME_SHARE**0.5 * quarters + ndtri(rates[1])
        rates = ndtr(mean / (1 - OUTCOME_SHARE) ** 0.5).mean(1)
    return float(np.ptp(rates, axis=1).max())


def coverage(runs: int, seed: int) -> Iterator[tuple[str, ...]]:
    """Each cell is a fair model, or one in which the last group's rates are higher."""
    models = [(0.01, 0), (0.01, 0.1), (0.1, 0.05), (0.5, 0), (0.5, 0.1)]
    for number, design in enumerate(DESIGNS + VARIANTS):
        sizes = [(2, 20), (2, 200), (2, 2000), (10, 50), (50, 20)]
        sizes = sizes if design in DESIGNS else [(2, 1000), (10, 50)]
        covered, passed = [], []
        for cell, ((count, rows), (rate, harm)) in enumerate(product(sizes, models)):
            rng = np.random.default_rng([seed, number, cell])
            rates = np.array([[rate / 2 + 0.005] * count, [rate] * count])
            rates[:, -1] += harm
            truth = true_gap(rates, design)
            results = [
                gaps(**simulate(rng, rates, np.full(count, rows), design), tolerance=truth or None)
                for _ in range(runs)
            ]
            name = f"{count} groups of {rows}, rate {rate:.0%}, gap {harm:.0%}"
            covered.append((np.mean([r.lower <= truth <= r.upper for r in results]), name))
            passed.append(np.mean([r.decision == "within" for r in results]))
        worst, name = min(covered)
        mean = np.mean([share for share, _ in covered])
        yield (
            design,
            str(len(covered)),
            f"{mean:.1%}",
            f"{worst:.1%} ({name})",
            f"{max(passed):.1%}",
        )


def gate(runs: int, seed: int) -> Iterator[tuple[str, ...]]:
    """Two groups, 30,000 rows and a tolerance of 0.05; rates of 20% and 70% in the first group."""
    cases = [(0, 0.5, 0.5), (0, 0.3, 0.3), (0.015, 0.5, 0.5), (0.0501, 0.5, 0.5), (0.15, 0.02, 0.1)]
    designs = [*product(["plain"], cases), *product(DESIGNS[1:], [cases[0], cases[3]])]
    for cell, (design, (gap, minority, base)) in enumerate(designs):
        rng = np.random.default_rng([seed, cell])
        rates = np.array([[0.2, 0.2], [0.7, 0.7 - gap]])
        if design == "every threshold":
            rates[1] = 0.5 + gap / 2, 0.5 - gap / 2
        rows = np.round(30_000 * np.array([1 - minority, minority])).astype(int)
        results = [
            gaps(**simulate(rng, rates, rows, design, base), tolerance=0.05) for _ in range(runs)
        ]
        textbook = 2 * 1.96 * np.sqrt((rates[1] * (1 - rates[1]) / (base * rows)).sum())
        width = np.mean([r.upper - r.lower for r in results]) / textbook
        shares = [
            np.mean([r.decision == decision for r in results])
            for decision in ("within", "undecided", "exceeds")
        ]
        yield (
            f"{design}; {minority:.0%} in one group, {base:.0%} positive",
            f"{100 * gap:g}",
            *(f"{share:.1%}" for share in shares),
            f"{np.mean([r.lower <= gap <= r.upper for r in results]):.1%}",
            f"{width:.2f}" if design == "plain" else "",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["coverage", "gate"])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=7001)
    options = parser.parse_args()
    if "coverage" in options.parts:
        header = ["design", "cells", "mean coverage", "worst cell", "most passes at the tolerance"]
        print_table(header, coverage(options.runs, options.seed))
    if "gate" in options.parts:
        header = ["30,000 rows", "true gap", "within", "undecided", "exceeds", "coverage", "width"]
        print_table(header, gate(options.runs, options.seed))
