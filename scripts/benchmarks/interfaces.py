"""What each way in costs beyond the work itself: imports, Lightning and the commands."""

import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import lightning
import torch
from circe_torch.experiments.models import mlp
from measure import duration, print_table, seconds

from circe_torch import CIRCE, GCM, AutoWeight, DomainShiftModule

STEPS = 100
IMPORT = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def start_up() -> Iterator[list[str]]:
    for statement in ("from circe_torch import CIRCE", "import circe_torch.testing"):
        taken = min(
            float(subprocess.check_output([sys.executable, "-c", IMPORT.format(statement)]))
            for _ in range(2)
        )
        yield [f"`{statement}`, after torch", duration(taken)]
    commands = [
        "circe-run --help",
        "circe-audit --help",
        "circe-run experiment=tabular method=circe",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for command in commands:
            name, *arguments = command.split()
            line = [str(Path(sys.executable).with_name(name)), *arguments]
            run = partial(subprocess.run, line, cwd=folder, check=True, capture_output=True)
            yield [f"`{command}`", duration(seconds(run))]


def steps(batch: int) -> Iterator[list[object]]:
    target, noise = torch.randn(2, batch)
    nuisance = target + noise
    batches = [(torch.randn(batch, 6) + nuisance[:, None], target, nuisance)] * STEPS

    def plain(penalty: AutoWeight | None) -> None:
        network = mlp((6,), 1)
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        for inputs, y, z in batches:
            output = network(inputs)[:, 0]
            loss = (output - y).square().mean()
            optimizer.zero_grad()
            (loss if penalty is None else loss + penalty(output, z, given=y)).backward()
            optimizer.step()

    def in_lightning(penalty: AutoWeight | None) -> None:
        weight = float(penalty is not None)
        module = DomainShiftModule(mlp((6,), 1), penalty, task="regression", weight=weight)
        lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(
            module, iter(batches)
        )

    for kind in (None, CIRCE, GCM):
        penalty = None if kind is None else AutoWeight(kind()).fit(nuisance, given=target)
        times = (seconds(partial(loop, penalty), 0.8) / STEPS for loop in (plain, in_lightning))
        yield [batch, "none" if kind is None else kind.__name__, *map(duration, times)]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print_table(["start-up", "time"], start_up())
    header = ["batch", "penalty", "step in a plain loop", "step in Lightning"]
    print_table(header, (row for batch in (32, 1024) for row in steps(batch)))
