"""Speed and memory of ccit, the sequential test and the dependence contribution kernel.

The published recipes are written out plainly here as baselines. dcor needs the `benchmarks` extra.
"""

import io
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
import torch
from measure import duration, in_fresh_process, print_table, seconds

from circe_torch.structure import cluster, dependence_kernel, distance_covariance
from circe_torch.testing import SequentialTest, ccit

MILLION = 1_000_000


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
    columns, table = normal(22, 1000), normal(2000, 10)
    z = columns[2:].T
    x, y = np.cos(z.mean(1) * 4 + 0.5 * columns[:2])
    a, b = normal(2, 4000)
    dcor_matrix(table[:50])  # compiles
    jobs: dict[tuple[str, str], tuple[Callable[[], object], Callable[[], object]]] = {
        ("`ccit`, 1,000 rows, 20 given columns", "the published search, same library"): (
            partial(ccit, x, y, given=z),
            partial(tuned_classifier_fits, x, y, z),
        ),
        ("`SequentialTest`, 4,000 rows", "exact witness, NumPy"): (
            lambda: SequentialTest().update(a, b),
            partial(exact_payoffs, a, b),
        ),
        ("`distance_covariance`, 2,000 × 10", "dcor"): (
            partial(distance_covariance, table),
            partial(dcor_matrix, table),
        ),
    }
    for form in "features", "code":
        jobs[f'`dependence_kernel`, 2,000 × 10, form="{form}"', "dense formula"] = (
            partial(dependence_kernel, table, form=form),
            partial(dense_kernel, table, form),
        )
    for (job, baseline), (ours, theirs) in jobs.items():
        ours()
        own, other = seconds(ours), seconds(theirs)
        yield [job, duration(own), baseline, duration(other), f"{other / own:.1f}×"]


def long_stream() -> Iterator[list[str]]:
    """A million independent rows in updates of 1,000, and then dependent ones until the alarm."""
    stream, rng = SequentialTest(), np.random.default_rng(0)
    for stop in 10_000, 100_000, MILLION:
        start, before = time.perf_counter(), stream.n
        while stream.n < stop:
            stream.update(*rng.normal(size=(2, 1000)))
        per_row = (time.perf_counter() - start) / (stop - before)
        state = io.BytesIO()
        torch.save(stream.state_dict(), state)
        size = f"{state.tell() / 1e3:.0f} kB"
        yield [f"{stop:,}", f"{per_row * 1e6:.1f} µs", size, f"p = {stream.p_value:.2f}"]
    while not stream.rejected and stream.n < 2 * MILLION:
        x, noise = rng.normal(size=(2, 1000))
        stream.update(x, x / 2 + noise)
    yield ["then y = x/2 + noise", "", "", f"rejected at row {stream.rejected_at}"]


def cluster_seconds(rows: int) -> float:
    table, start = normal(rows, 10), time.perf_counter()
    cluster(table, 6)
    return time.perf_counter() - start


def main() -> None:
    print_table(["job", "circe_torch", "baseline", "its time", "ratio"], comparisons())
    print_table(["rows streamed", "time per row", "saved state", "verdict"], long_stream())
    elapsed, peak = in_fresh_process(cluster_seconds, 20_000)
    row = ["`cluster`, 20,000 × 10", duration(elapsed), f"{peak:.2f} GB"]
    print_table(["job", "time", "peak memory, imports included"], [row])


if __name__ == "__main__":
    main()
