"""Time `circe-audit` as a user runs it: a new process, from the file to the verdict."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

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


def measure(arguments: list[str], folder: Path, runs: int) -> list[str]:
    """The median wall time, CPU time and peak memory of a new Python process."""
    figures = []
    for _ in range(runs):
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (PASSED, UNDECIDED):
            raise subprocess.CalledProcessError(process.returncode, arguments)
        cpu = usage.ru_utime + usage.ru_stime
        figures.append((time.perf_counter() - start, cpu, usage.ru_maxrss * 1024 / 1e9))
    wall, cpu, memory = np.median(figures, axis=0)
    return [duration(wall), duration(cpu), f"{memory:.2f} GB"]


def timings(folder: Path) -> Iterator[list[str]]:
    command = ["-m", "circe_torch.cli.main"]
    yield ["`import torch` alone", "", *measure(["-c", "import torch"], folder, 5)]
    for name, write, question, sizes in (
        ("one score of 37 columns, a binary outcome", write_table, ONE_SCORE, (1_000, 100_000)),
        ("32 features, a numeric outcome, the report", write_table, EMBEDDING, (1_000, 100_000)),
        ("the gate on 20 sites, with `--groups`", write_visits, GATE, (30_000, 1_000_000)),
    ):
        for rows in sizes:
            in_fresh_process(
                write, folder / "table.csv", rows
            )  # a child inherits its parent's peak
            arguments = [*command, "table.csv", *question.split()]
            runs = 5 if (question, rows) == (ONE_SCORE, 1_000) else 1
            yield [name, f"{rows:,}", *measure(arguments, folder, runs)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        header = ["audit of a CSV file", "rows", "wall time", "CPU time", "memory"]
        print_table(header, timings(Path(folder)))
