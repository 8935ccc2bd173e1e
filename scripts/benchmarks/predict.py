"""Time `circe-predict` on files, and a step of `InvariantTrainer` beside one of `Trainer`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measure import duration, in_fresh_process, print_table

# MiniLM-L6's sizes. The time of a step does not depend on the weights, so none are downloaded.
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
TINY = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 1000}


def score_file(folder: Path) -> float:
    """The seconds that the command takes, imports included."""
    start = time.perf_counter()
    from circe_torch.cli.predict import main

    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    main([str(folder / "job"), str(folder / "new.csv"), "--output", str(folder / "scored.csv")])
    return time.perf_counter() - start


def scoring_times(folder: Path) -> Iterator[tuple[str, str, str]]:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(10_000, 16)).round(4)).add_prefix("number_")
    for name in "sex", "job", "region", "repaid":
        table[name] = rng.choice(["a", "b"] if name == "repaid" else list("abcdef"), len(table))
    table[:500].to_csv(folder / "train.csv", index=False)
    job = "experiment=table data.path=train.csv data.target=repaid data.nuisance=sex method=erm"
    job += " trainer.max_steps=2 wandb.mode=disabled hydra.run.dir=job"
    subprocess.run(["circe-run", *job.split()], cwd=folder, check=True, capture_output=True)
    header, lines = table.to_csv(index=False).split("\n", 1)
    for repeats in 1, 100:
        (folder / "new.csv").write_text(f"{header}\n{lines * repeats}")
        taken, memory = in_fresh_process(score_file, folder)
        yield f"{repeats * len(table):,}", duration(taken), f"{memory:.2f} GB"


def step_times(sizes: dict[str, Any], steps: int, **arguments: Any) -> list[float]:
    """The median seconds of a whole step without and with the penalty, which take turns."""
    import transformers

    from circe_torch.integrations.transformers import InvariantTrainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ticks.append(time.perf_counter())

    rng = np.random.default_rng(0)
    rows = [
        {"input_ids": rng.integers(1000, size=40).tolist(), "label": y, "share": y + rng.normal()}
        for y in rng.integers(2, size=4000).tolist()
    ]
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    kinds = [(transformers.Trainer, {}), (InvariantTrainer, {"nuisance": "share"})]
    times: list[list[float]] = [[], []]
    for turn in 0, 1, 1, 0:
        ticks: list[float] = []
        settings: dict[str, Any] = {
            "max_steps": steps,
            "per_device_train_batch_size": 16,
            "save_strategy": "no",
        }
        settings |= {"report_to": "none", "disable_tqdm": True, **arguments}
        with tempfile.TemporaryDirectory() as folder:
            kind, options = kinds[turn]
            args = transformers.TrainingArguments(folder, **settings)
            trainer = kind(model, args, train_dataset=rows, callbacks=[Clock()], **options)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        times[turn] += np.diff(ticks).tolist()
    return [statistics.median(taken) for taken in times]


def step_rows() -> Iterator[tuple[str, ...]]:
    import torch

    gpu = torch.cuda.is_available()
    for name, sizes, steps in ("MiniLM-L6", MINILM, 150 if gpu else 6), ("a tiny one", TINY, 100):
        plain, ours = step_times(sizes, steps, dataloader_pin_memory=gpu)
        where = torch.cuda.get_device_name() if gpu else "CPU"
        yield name, where, duration(plain), duration(ours), f"{ours / plain - 1:+.1%}"


if __name__ == "__main__":
    if "--steps-only" not in sys.argv:
        with tempfile.TemporaryDirectory() as folder:
            header = ["rows of 20 columns, scored by `circe-predict`", "time", "peak memory"]
            print_table(header, scoring_times(Path(folder)))
    header = ["a BERT's step on 16 rows of 40 tokens", "on", "`Trainer`", "`InvariantTrainer`"]
    print_table([*header, "added"], step_rows())
