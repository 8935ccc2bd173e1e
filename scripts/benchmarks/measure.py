"""Timing and table helpers for the benchmarks."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def seconds(job: Callable[[], object], budget: float = 1.0) -> float:
    """The median wall time of ``job``, repeated for about ``budget`` seconds.

    The first call is a warm-up, unless it uses up the budget by itself.
    """
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def in_fresh_process(job: Callable[..., object], *arguments: object) -> tuple[Any, float]:
    """What a module-level ``job`` returns, and the peak memory of its whole process in GB."""
    # A spawned child would inherit this process's peak; a fork server's child does not.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_peak, job, arguments).result()


def _with_peak(job: Callable[..., object], arguments: Sequence[object]) -> tuple[Any, float]:
    return job(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def duration(value: float) -> str:
    """Seconds, to three digits, in a readable unit."""
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print("\n|", " | ".join(header), "|")
    print("|" + "---|" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
