"""Speed of ccit, the sequential test and the dependence contribution kernel.

The published recipes are written out plainly here as baselines. dcor needs the `benchmarks` extra.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
from measure import duration, print_table, seconds

from circe_torch.structure import (
    DependenceFeatures,
    cluster,
    dependence_kernel,
    distance_covariance,
)
from circe_torch.testing import SequentialTest, ccit

BUDGET = 0.3
"""Seconds for which each job is repeated."""


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)


def tuned_classifier_fits(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> None:
    """The published five-fold search over depth, then over trees, and the two final fits."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import cross_val_score

    rows = 2 * len(x) // 3
    full = np.vstack([np.column_stack([x, own, z])[:rows] for own in (y, np.roll(y, 1))])
    is_real = np.repeat([1, 0], rows)
    model = partial(HistGradientBoostingClassifier, learning_rate=0.02, early_stopping=False)
    for depth, trees in (6, 100), (10, 100), (13, 100), (6, 100), (6, 200), (6, 300):
        cross_val_score(model(max_depth=depth, max_iter=trees), full, is_real, scoring="roc_auc")
    for inputs in full, full[:, 1:]:
        model(max_depth=6, max_iter=100).fit(inputs, is_real)


def exact_payoffs(x: np.ndarray, y: np.ndarray) -> list[float]:
    """The HSIC payoffs of the exact witness, by the linear-time update."""
    sums, products, payoffs = np.zeros((2, len(x))), 0.0, []
    for n in range(0, len(x), 2):
        p, q = grams = [np.exp(-((v[n : n + 2, None] - v[: n + 2]) ** 2) / 4) for v in (x, y)]
        if n:
            (r, c), a, b = sums[:, :n], (p[0] - p[1])[:n], (q[0] - q[1])[:n]
            norm = np.sqrt(products / n**2 - 2 * r @ c / n**3 + r.sum() * c.sum() / n**4)
            payoffs.append((a @ b / n - a.mean() * b.mean()) / (2 * norm))
        products += np.vdot(p, q) + np.vdot(p[:, :n], q[:, :n])
        for own, gram in zip(sums, grams, strict=True):
            own[:n] += gram[:, :n].sum(0)
            own[n : n + 2] = gram.sum(1)
    return payoffs


def dense_kernel(table: np.ndarray, form: str) -> np.ndarray:
    """Either kernel from the n×n×m array of centred distances."""
    n, m = table.shape
    z = np.abs(table.T[:, :, None] - table.T[:, None])
    means = z.mean(1, keepdims=True)
    z = (z - means - means.transpose(0, 2, 1)) / means.mean(2, keepdims=True) + 1
    if form == "features":
        phi = (z.transpose(1, 0, 2) @ z.transpose(1, 2, 0) - 3.8415 * (1 - np.eye(m))).reshape(
            n, -1
        )
        gamma = phi @ phi.T
    else:
        g, s, t = sum(own @ own.T for own in z), z.sum(0), 3.8415 / n
        gamma = g**2 - 2 * t * (s @ s.T - g) + t * np.sqrt(m * (m - 1))
    return gamma / np.sqrt(np.outer(gamma.diagonal(), gamma.diagonal()))


def dcor_matrix(table: np.ndarray) -> None:
    import dcor

    for x, y in combinations_with_replacement(np.ascontiguousarray(table.T), 2):
        dcor.distance_covariance_sqr(x, y, method="mergesort")


def comparisons() -> Iterator[list[str]]:
    columns = normal(22, 1000)
    z = columns[2:].T
    x, y = np.cos(z.mean(1) * 4 + 0.5 * columns[:2])
    jobs: dict[tuple[str, str], tuple[Callable[[], object], Callable[[], object]]] = {
        ("`ccit`, 1,000 rows, 20 given columns", "the published search, same library"): (
            partial(ccit, x, y, given=z),
            partial(tuned_classifier_fits, x, y, z),
        )
    }
    for rows in 500, 4000, 10_000:
        jobs[f"`SequentialTest`, {rows:,} rows", "the exact witness, in NumPy"] = (
            partial(lambda a, b: SequentialTest().update(a, b), *normal(2, rows)),
            partial(exact_payoffs, *normal(2, rows)),
        )
    for rows, width in (100, 2), (100, 10), (300, 50), (2000, 2), (2000, 10), (100_000, 2):
        jobs[f"`distance_covariance`, {rows:,} × {width}", "dcor"] = (
            partial(distance_covariance, normal(rows, width)),
            partial(dcor_matrix, normal(rows, width)),
        )
    for form in "features", "code":
        jobs[f'`dependence_kernel`, 1,500 × 10, form="{form}"', "the dense formula"] = (
            partial(dependence_kernel, normal(1500, 10), form=form),
            partial(dense_kernel, normal(1500, 10), form),
        )
    dcor_matrix(normal(50, 2))  # compiles
    for (job, peer), (ours, theirs) in jobs.items():
        ours()
        own, other = seconds(ours, BUDGET), seconds(theirs, BUDGET)
        yield [job, peer, duration(other), duration(own), f"{other / own:.1f}"]


def growth() -> Iterator[list[str]]:
    """What ten times the rows cost."""
    jobs: dict[str, tuple[int, Callable[[np.ndarray], object]]] = {
        "`ccit`, 8 given columns": (1000, lambda t: ccit(t[:, 0], t[:, 1], given=t[:, 2:])),
        "`SequentialTest`": (20_000, lambda t: SequentialTest().update(t[:, 0], t[:, 1])),
        "`distance_covariance`, 10 columns": (10_000, distance_covariance),
        "`DependenceFeatures`, 10 columns": (3000, DependenceFeatures().fit_transform),
        "`cluster`, 10 columns, 6 clusters": (10_000, partial(cluster, n_clusters=6)),
    }
    for name, (rows, job) in jobs.items():
        small, large = (seconds(partial(job, normal(n, 10)), BUDGET) for n in (rows, 10 * rows))
        yield [name, f"{rows:,}", duration(small), duration(large), f"{large / small:.1f}"]


def main() -> None:
    print_table(["job", "peer", "its time", "circe_torch", "times faster"], comparisons())
    print_table(["job", "rows", "time", "with ten times the rows", "ratio"], growth())


if __name__ == "__main__":
    main()
