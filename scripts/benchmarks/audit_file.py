"""Time `circe-audit` as a user runs it, from the file to the verdict; and `gaps` beside fairlearn.

Usage: audit_file.py [--large]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measure import duration, in_fresh_process, print_table

from circe_torch.cli.main import PASSED, UNDECIDED

ONE_SCORE = "--features score --nuisance group --given outcome"
EMBEDDING = "--features emb_* --nuisance group age --given risk --report report.html"
GATE = "--features score --nuisance site --given outcome --groups patient"
GATE += " --threshold 0.5 --tolerance 0.05"


def write_table(path: Path, rows: int) -> None:
    """A score and a 32-column embedding, both slightly shifted for one of four groups."""
    rng = np.random.default_rng(0)
    group = rng.choice(["north", "east", "south", "west"], rows)
    risk = rng.normal(size=rows) + 0.5 * (group == "east")
    shift = 0.2 * (group == "north")
    columns = {
        "group": group,
        "age": rng.integers(18, 90, rows),
        "risk": risk,
        "outcome": (risk > 0).astype(int),
        "score": risk + shift + rng.normal(size=rows),
    }
    columns |= {f"emb_{i}": np.tanh(risk) + shift + rng.normal(size=rows) for i in range(32)}
    pd.DataFrame(columns).to_csv(path, index=False, float_format="%.6g")


def write_visits(path: Path, rows: int) -> None:
    """Patients with three visits on average, named as text, at 20 sites."""
    rng = np.random.default_rng(0)
    patient, outcome = rng.integers(rows // 3, size=rows), rng.integers(2, size=rows)
    columns = {"patient": np.char.add("P", patient.astype(str)), "site": 101 + patient % 20}
    columns |= {"outcome": outcome, "score": outcome + rng.normal(size=rows)}
    pd.DataFrame(columns).to_csv(path, index=False, float_format="%.6g")


def measure(arguments: list[str], folder: Path) -> tuple[float, float, float]:
    """The wall time, CPU time and peak memory in GB of a new Python process."""
    command, start = [sys.executable, *arguments], time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (PASSED, UNDECIDED):
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024e-9


def timings(folder: Path, large: bool) -> Iterator[list[str]]:
    def row(name: str, rows: str, runs: Sequence[tuple[float, float, float]]) -> list[str]:
        wall, cpu, memory = np.median(runs, axis=0)
        return [name, rows, duration(wall), duration(cpu), f"{memory:.2f} GB"]

    def audit(question: str) -> tuple[float, float, float]:
        return measure(["-m", "circe_torch.cli.main", "table.csv", *question.split()], folder)

    write_table(folder / "table.csv", 1_000)
    in_turn = [(measure(["-c", "import torch"], folder), audit(ONE_SCORE)) for _ in range(3)]
    alone, small = zip(*in_turn, strict=True)
    yield row("`import torch` alone", "", alone)
    yield row("one score of 37 columns, a binary outcome", "1,000", small)
    embedding = "32 features, two nuisances, a numeric outcome, with the report"
    for name, write, question, rows in (
        (embedding, write_table, EMBEDDING, 1_000),
        *[(embedding, write_table, EMBEDDING, 100_000)] * large,
        ("the gate on 20 sites, with `--groups`", write_visits, GATE, 1_000_000),
    ):
        in_fresh_process(write, folder / "table.csv", rows)  # children inherit our peak memory
        yield row(name, f"{rows:,}", [audit(question)])


def beside_fairlearn(draws: int = 5) -> Iterator[tuple[str, ...]]:
    """CPU time of four rates with intervals. fairlearn's 1,000 draws are scaled up from `draws`."""
    from fairlearn import metrics
    from gaps import simulate
    from sklearn.metrics import precision_score

    from circe_torch.testing import gaps

    def timed(job: Callable[[], Any]) -> tuple[Any, float]:
        start = time.process_time()
        return job(), time.process_time() - start

    names = ("selection_rate", "true_positive_rate", "false_positive_rate")
    functions = {name: getattr(metrics, name) for name in names} | {"precision": precision_score}
    for count in (2, 10):
        rates = np.linspace([0.1, 0.7], [0.2, 0.8], count).T
        rows = np.full(count, 100_000 // count)
        table = simulate(np.random.default_rng(0), rates, rows, "plain")
        frame = partial(
            metrics.MetricFrame,
            metrics=functions,
            y_true=table["given"],
            y_pred=(table["scores"] >= 0).astype(int),
            sensitive_features=table["nuisance"],
        )
        theirs, once = timed(frame)
        _, few = timed(partial(frame, n_boot=draws, ci_quantiles=[0.025, 0.975]))
        bootstrap = once + (few - once) * 1000 / draws
        ours = gaps(**table).by_group[list(functions)]
        _, seconds = timed(lambda: gaps(**table).table)  # noqa: B023
        error = np.abs(ours.to_numpy() - theirs.by_group.to_numpy()).max()
        times = map(duration, (seconds, once, bootstrap))
        yield str(count), *times, f"{bootstrap / seconds:,.0f}", f"{error:.0e}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        header = ["`circe-audit` on a CSV file", "rows", "wall time", "CPU time", "memory"]
        print_table(header, timings(Path(folder), "--large" in sys.argv))
    header = ["groups in 100,000 rows", "`gaps`, with intervals", "fairlearn, without"]
    header += [
        "with 1,000 draws (scaled up from 5)",
        "times faster",
        "largest difference in a rate",
    ]
    print_table(header, beside_fairlearn())
