"""Time `circe-audit` as a user runs it: a new process, from the file to the verdict."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import duration, print_table, seconds

ONE_SCORE = "--features score --nuisance group --given outcome"
EMBEDDING = "--features emb_* --nuisance group age --given risk --report report.html"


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


def timings(folder: Path) -> Iterator[tuple[str, str, str]]:
    def time_command(arguments: str) -> str:
        command = [sys.executable, "-m", "circe_torch.cli.main", *arguments.split()]
        run = partial(subprocess.run, command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return duration(seconds(run))

    yield "`--help`", "", time_command("--help")
    for rows in (1_000, 100_000):
        write_table(folder / "table.csv", rows)
        for name, question in (
            ("one score, one nuisance, a binary outcome", ONE_SCORE),
            ("32 features, two nuisances, a continuous outcome, with the report", EMBEDDING),
        ):
            yield name, f"{rows:,}", time_command(f"table.csv {question}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_table(["audit of a 37-column CSV file", "rows", "time"], timings(Path(folder)))
