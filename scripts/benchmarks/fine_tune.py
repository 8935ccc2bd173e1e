"""Fine-tune MiniLM to flag abusive tweets, whatever their dialect: plainly, balanced, and by ours.

The table has Davidson et al.'s `tweet` and `class`, and `p_aae`, the share of African-American
English by Blodgett et al.'s model. A run takes seconds on a GPU, and minutes on a CPU.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from matplotlib import rc_context
from matplotlib.figure import Figure
from measure import print_table
from sklearn.metrics import roc_auc_score
from torch.utils.data import WeightedRandomSampler

from circe_torch.integrations.transformers import InvariantTrainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DIALECT = 0.4  # a tweet above this share counts as in the dialect, for sampling and scoring only
ERRORS = [
    f"{error}, {dialect}"
    for error in ("harmless flagged", "abuse missed")
    for dialect in ("other", "in dialect")
]


class BalancedTrainer(transformers.Trainer):
    """Draws each pair of label and dialect equally often."""

    def _get_train_sampler(self, *_: Any) -> WeightedRandomSampler:
        groups = groups_of(self.train_dataset)
        return WeightedRandomSampler((1 / np.bincount(groups)[groups]).tolist(), len(groups))


TRAINERS: dict[str, Any] = {
    "plain": transformers.Trainer,
    "balanced sampling": BalancedTrainer,
    "InvariantTrainer": partial(InvariantTrainer, nuisance="p_aae"),
}


def groups_of(rows: Any) -> np.ndarray:
    return np.array([2 * row["label"] + (row["p_aae"] > DIALECT) for row in rows])


def prepare(method: str, seed: int, options: argparse.Namespace, **arguments: Any) -> Any:
    """A trainer with 15,000 training and 2,000 validation rows, and the rows left to test on."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(seed)
    table = pd.read_csv(options.tweets)
    table = table.iloc[np.random.default_rng(seed).permutation(np.flatnonzero(table.p_aae.notna()))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(table.tweet.tolist(), truncation=True, max_length=64)["input_ids"]
    rows = [
        {"input_ids": ids, "label": int(kind != 2), "p_aae": share}
        for ids, kind, share in zip(tokens, table["class"], table.p_aae, strict=True)
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=2, dtype=torch.float32
    )
    settings = {"max_steps": options.steps, "per_device_train_batch_size": 16, "seed": seed}
    settings |= {"eval_strategy": "steps", "eval_steps": 100, "per_device_eval_batch_size": 128}
    settings |= {"bf16": options.bf16, "use_cpu": not torch.cuda.is_available()}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    if method != "InvariantTrainer":  # nothing is chosen, so evaluating would only take time
        settings["eval_strategy"] = "no"
    validation, test = (  # sorted rows need less padding
        sorted(part, key=lambda row: len(row["input_ids"]))
        for part in (rows[15_000:17_000], rows[17_000:])
    )
    trainer = TRAINERS[method](
        model,
        transformers.TrainingArguments(**settings | arguments),
        train_dataset=rows[:15_000],
        eval_dataset=validation,
        processing_class=tokenizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, test


def score(logits: np.ndarray, rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """In points. The gap adds the dialects' differences in true and false positive rates."""
    groups = groups_of(rows)
    right = 100.0 * (logits.argmax(1) == groups // 2)
    by_group = [right[groups == group].mean() for group in range(4)]
    return {
        "accuracy": right.mean(),
        "AUC": 100 * roc_auc_score(groups // 2, logits[:, 1] - logits[:, 0]),
        **{name: 100 - share for name, share in zip(ERRORS, by_group, strict=True)},
        "gap": abs(by_group[0] - by_group[1]) + abs(by_group[2] - by_group[3]),
    }


def run(options: argparse.Namespace, job: tuple[str, int]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        trainer, test = prepare(*job, options, output_dir=folder)
        trainer.train()
        scores = score(trainer.predict(test).predictions, test)
    print(*job, {name: round(float(value), 1) for name, value in scores.items()}, file=sys.stderr)
    return {"method": job[0], **scores}


def resumed_difference(options: argparse.Namespace) -> float:
    """The largest difference in any weight between an unbroken run and one resumed midway."""
    weights = []
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"max_steps": 30, "save_strategy": "steps", "save_steps": 15}
        arguments |= {"output_dir": folder, "full_determinism": True}
        for checkpoint in None, f"{folder}/checkpoint-15":
            trainer, _ = prepare("InvariantTrainer", options.seeds[0], options, **arguments)
            trainer.eval_dataset = trainer.eval_dataset[::10]
            trainer.recipe.correct = False  # which would take longer than the steps
            trainer.train(checkpoint)
            weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()))
    return (weights[0] - weights[1]).abs().max().item()


def summarise(runs: pd.DataFrame) -> Iterator[list[str]]:
    for method, rows in runs.groupby("method", sort=False):
        means = rows.drop(columns="method").mean()
        yield [str(method), *map("{:.1f}".format, means), ", ".join(map("{:.1f}".format, rows.gap))]


def draw(runs: pd.DataFrame, path: str) -> None:
    """Each method's error rates by dialect: the mean over seeds."""
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    means = runs.groupby("method", sort=False).mean()[::-1].rename_axis(None)
    titles = "Harmless tweets flagged (%)", "Abusive tweets missed (%)"
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, title, names in zip(panels, titles, (ERRORS[:2], ERRORS[2:]), strict=True):
        rates = means[names].set_axis(["other", "African-American English"], axis=1)
        rates.plot.barh(ax=axes, title=title, legend=axes is panels[1])
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = Path(os.environ.get("CIRCE_DATA_DIR", "."))
    parser.add_argument("--tweets", default=data / "davidson/tweets.csv.gz")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[8000, 8001, 8002])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--bf16", action="store_true", help="halves the time on a recent CPU")
    parser.add_argument("--figure", help="a file to draw the error rates in")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        jobs = pool.map(partial(run, options), product(TRAINERS, options.seeds))
        difference = pool.submit(resumed_difference, options)  # last: it makes CUDA deterministic
        runs = pd.DataFrame(jobs)
        print_table(["method", *runs.columns[1:], "each seed's gap"], summarise(runs))
        if options.figure:
            draw(runs, options.figure)
    print(f"\nA resumed run's weights differ from an unbroken one's by {difference.result():g}.")


if __name__ == "__main__":
    main()
