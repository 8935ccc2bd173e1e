"""The default recipe beside its rivals, on real faces, tweets and digits.

    python scripts/benchmarks/real.py [TASK ...] [--methods NAME ...] [--seeds 8000 8005]

All methods get the same network, rows and steps. The rivals also get the groups that the test rows
are scored by, and stop at their best step on the validation rows. Test rows choose nothing.
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from circe_torch.experiments import baselines
from circe_torch.experiments.data import embedded
from circe_torch.experiments.data.digits import coloured_digits
from circe_torch.experiments.data.task import Task
from circe_torch.experiments.models import convnet, mlp
from lightning.pytorch import Callback, Trainer
from measure import print_table
from torch import Tensor, nn
from torch.utils.data import DataLoader

from circe_torch import DomainShiftModule, metrics
from circe_torch.batches import Batch
from circe_torch.inputs import class_codes
from circe_torch.lightning import PenalizedModule
from circe_torch.tasks import find_task

HEAD = partial(mlp, hidden=[64])
PATIENCE = 250
VALIDATIONS = 40  # at most, and at most one for each epoch


class PretrainedResNet(nn.Module):
    """timm's `resnet18.a1_in1k` on 8-bit images; `--weights` names a local copy."""

    weights: str | None = None

    def __init__(self, shape: Sequence[int], outputs: int) -> None:
        import timm

        super().__init__()
        local = {"file": self.weights} if self.weights else None
        self.network = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=local, num_classes=outputs
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images / 255 - 0.45) / 0.225)  # ImageNet's mean and spread


@dataclass(frozen=True)
class Setting:
    """A task, how it is trained, and where its numbers are cut into groups."""

    load: Callable[..., Task]
    cuts: dict[str, float] = field(default_factory=dict)
    network: Callable[..., nn.Module] = HEAD
    steps: int = 1000
    batch: int = 256
    learning_rate: float = 1e-3


OLDER = embedded.OLDER - 0.5
OLDER_TARGET = {"target_cut": (OLDER - embedded.MIDDLE_AGE) / embedded.AGE_UNIT}
EMBEDDED = {
    "gender": Setting(partial(embedded.faces, "gender")),
    "gender_age": Setting(partial(embedded.faces, "gender_age"), {"nuisance_cut": OLDER}),
    "age": Setting(partial(embedded.faces, "age"), OLDER_TARGET),
    "dialect": Setting(embedded.tweets, {"nuisance_cut": 0.4}),
    "age_band": Setting(partial(embedded.faces, "age_band")),
    "age_brightness": Setting(
        partial(embedded.faces, "age_brightness"), OLDER_TARGET | {"nuisance_cut": 0}
    ),
}
SETTINGS = EMBEDDED | {
    "digits": Setting(partial(coloured_digits, "sklearn"), {}, convnet, learning_rate=3e-3),
    "mnist": Setting(partial(coloured_digits, "mnist"), {}, convnet, learning_rate=3e-3),
    "pixels": Setting(partial(embedded.faces, "gender", True), {}, PretrainedResNet, 500, 64),
}


class DistanceCorrelation(baselines.GroupMethod):
    """Penalises the distance correlation of output and nuisance within each class of the target."""

    def training_loss(self, batch: Batch) -> Tensor:
        output = self.network(batch.inputs)
        classes = batch.target
        if not self.task.classifies:
            classes = classes.argsort().argsort() * 4 // len(classes)  # its quarters
        members = (classes[:, None] == classes).float()
        means = members / members.sum(1)

        def centred(distances: Tensor) -> Tensor:
            distances = distances * members
            rows = (distances * means).sum(1)
            return (distances - rows - rows[:, None] + (means @ rows)[:, None]) * members

        z = batch.nuisance.reshape(len(output), -1)
        apart = torch.cdist(z, z, 1) if z.is_floating_point() else (z != z.T).float()
        a, b = centred(torch.cdist(output, output, 1)), centred(apart)
        correlation = (a * b * means).sum() / (
            (a * a * means).sum() * (b * b * means).sum() + 1e-12
        ).sqrt()
        return self.task_losses(output, batch.target).mean() + self.hparams["weight"] * correlation


RIVALS: dict[str, tuple[Callable[..., baselines.GroupMethod], Sequence[float]]] = {
    "balanced": (baselines.BalancedSampling, [0]),
    "subsample": (baselines.Subsampling, [0]),
    "group_dro": (baselines.GroupDRO, [0.01]),
    "dfr": (baselines.DFR, [0]),
    "dcor": (DistanceCorrelation, [1, 5]),
}
"""Each with its weights, of which the validation rows pick one."""


class Patience(Callback):
    """Ends a rival's run once its best step lies `PATIENCE` steps back."""

    best, since = None, 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.recipe.best is not self.best or self.best is None:
            self.best, self.since = module.recipe.best, trainer.global_step
        trainer.should_stop = trainer.global_step >= self.since + PATIENCE


def train(setting: Setting, seed: int, method: str) -> tuple[Task, nn.Module]:
    task = setting.load(seed=seed, **({"oracle": True} if method == "oracle" else {}))

    def fit(build: Callable[..., PenalizedModule], validates: bool = False) -> Any:
        torch.manual_seed(seed)
        module = build(
            setting.network(task.input_shape, task.outputs), learning_rate=setting.learning_rate
        )
        epochs = setting.steps * setting.batch // len(task.train)
        trainer = Trainer(
            max_steps=setting.steps,
            check_val_every_n_epoch=max(1, epochs // VALIDATIONS),
            callbacks=Patience() if method in RIVALS else None,
            devices=1,
            barebones=True,
        )
        batches = DataLoader(task.train, setting.batch, True, collate_fn=tuple, drop_last=True)
        trainer.fit(
            module,
            batches,
            DataLoader(task.validation, 2048, collate_fn=tuple) if validates else None,
        )
        return module

    if method not in RIVALS:
        build = partial(DomainShiftModule, task=task.kind, weight=float(method == "default"))
        return task, fit(build, validates=method == "default").network
    rival, weights = RIVALS[method]
    modules = [fit(partial(rival, task=task, weight=weight, **setting.cuts)) for weight in weights]
    return task, min(modules, key=lambda module: (module.recipe.best or {}).get("loss", 0)).network


def score(setting: Setting, task: Task, model: Callable[[Tensor], Tensor]) -> dict[str, float]:
    """On the test rows: percent for classes, and years for ages."""
    rows, kind = task.shifted or task.test, find_task(task.kind)
    with torch.no_grad():
        output = torch.cat([model(inputs) for inputs in rows.inputs.split(1024)]).cpu()
    cells = baselines.Groups(task, **setting.cuts).cells(rows)
    codes = cells.unique(dim=0, return_inverse=True)[1]
    if not kind.classifies:
        error = embedded.AGE_UNIT * (output[:, 0] - rows.target)
        bias = (codes.bincount(error) / codes.bincount()).view(2, 2)
        worst = (codes.bincount(error.abs()) / codes.bincount()).max()
        found = {"MAE": error.abs().mean(), "worst group": worst, "gap": bias.diff().abs().mean()}
        return {name: value.item() for name, value in found.items()}
    decisions, scores = kind.predictions(output), kind.score(output, rows.target)
    if task.shifted:
        return {"accuracy": 100 * scores["accuracy"]}
    group = class_codes(cells[:, 1:])
    return {
        "worst group": 100 - 100 * metrics.worst_group_error(decisions != rows.target, codes),
        "gap": 100 * metrics.odds_gap(decisions, group, given=rows.target),
        "AUC": 100 * scores["auc"],
        "balanced accuracy": 100 * scores["balanced_accuracy"],
    }


def report(name: str, runs: Iterator[tuple[str, list[dict[str, float]]]]) -> None:
    """Print each method's means over seeds, with their standard errors."""
    first = next(runs)

    def row(method: str, scores: list[dict[str, float]]) -> list[str]:
        values = torch.tensor([list(each.values()) for each in scores])
        errors = values.std(0) / len(values) ** 0.5
        return [
            method,
            *(f"{m:.1f} ± {e:.1f}" for m, e in zip(values.mean(0), errors, strict=True)),
        ]

    print_table(
        [f"`{name}`", *first[1][0]], (row(*run) for each in ([first], runs) for run in each)
    )


def seed_parser(description: str | None) -> argparse.ArgumentParser:
    """Options for tasks and seeds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=[8000, 8005], help="the first, and one past the last"
    )
    return parser


def main() -> None:
    parser = seed_parser(__doc__)
    parser.add_argument("--methods", nargs="+", default=["plain", *RIVALS, "default"])
    parser.add_argument("--weights", help="a file of the ResNet's weights, in place of the hub's")
    arguments = parser.parse_args()
    PretrainedResNet.weights = arguments.weights
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    def runs(setting: Setting) -> Iterator[tuple[str, list[dict[str, float]]]]:
        for method in arguments.methods:
            trained = (train(setting, seed, method) for seed in range(*arguments.seeds))
            yield method, [score(setting, task, network.eval()) for task, network in trained]

    for name in arguments.tasks or EMBEDDED:
        report(name, runs(SETTINGS[name]))


if __name__ == "__main__":
    main()
