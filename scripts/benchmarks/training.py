"""How much of the gap between plain training and an oracle `AutoWeight(CIRCE())` closes.

    python scripts/benchmarks/training.py [TASK ...] [--seeds 8000 8001] [--device cuda]

The oracle is the same network, trained where the shortcut is useless. Shifted rows choose nothing.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import nan
from statistics import mean

import torch
from circe_torch.experiments.data.synthetic import sprites, tabular
from circe_torch.experiments.data.task import Kind, Rows, Task
from circe_torch.experiments.models import convnet, mlp
from loop import error, fitted, predict, train
from measure import print_table
from torch import Tensor, nn

from circe_torch import CIRCE, AutoWeight

Draw = Callable[[int], tuple[Tensor, Tensor, Tensor, Tensor]]
"""Draws rows of the honest inputs, the shortcut, the target and the nuisance."""


def two_nuisances(n: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    y, blur, first, second = torch.randn(4, n)
    cues = torch.column_stack([y + 0.3 * first, 0.3 * second - y.tanh()])
    return y + 0.5 * blur, cues, y, cues


def skewed(n: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The nuisance is recorded as the exponential of the shortcut, and the noise is not normal."""
    y, blur = 3.5 * torch.rand(n) - 1.75, torch.empty(n).exponential_() - 1
    cue = y + 0.25 * torch.randn(n)
    return y + 0.5 * blur, cue, y, cue.exp()


def site(n: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A label as the nuisance of a regression: which of six sites took the case."""
    y, blur, noise = torch.randn(3, n)
    label = torch.bucketize(y + 0.3 * noise, torch.linspace(-1.2, 1.2, 5))
    return y + 0.6 * blur, nn.functional.one_hot(label, 6).float(), y, label


def coloured(classes: int, n: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Nine rows in ten have their class's colour, and the rest a random one."""
    y, other = torch.randint(classes, (2, n))
    colour = torch.where(torch.rand(n) < 0.9, y, other)
    shape = 2 * torch.eye(classes)[y] + torch.randn(n, classes)
    return shape, torch.eye(classes)[colour], y, colour


def brightness(classes: int, n: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A number as the nuisance of a classifier: it all but equals the class."""
    y = torch.randint(classes, (n,))
    cue = y + 0.25 * torch.randn(n)
    return 1.5 * torch.eye(classes)[y] + torch.randn(n, classes), cue, y, cue


def drawn(draw: Draw, kind: Kind, oracle: bool, seed: int) -> Task:
    """A task whose shifted rows have the shortcut and the nuisance shuffled."""

    def rows(n: int, shifted: bool) -> Rows:
        honest, cue, target, nuisance = draw(n)
        shuffled = torch.randperm(n)
        order = shuffled if shifted else slice(None)
        inputs = torch.column_stack([honest, cue[order], torch.randn(n, 4)])
        return Rows(inputs, target, nuisance[order])

    torch.manual_seed(seed)
    test = rows(5000, oracle)
    return Task(kind, rows(20_000, oracle), test, test, rows(5000, True))


def in_dollars(oracle: bool, seed: int) -> Task:
    """The linear task, with its loss a million times larger and its nuisance tiny and offset."""
    task = tabular(oracle=oracle, seed=seed)
    assert task.shifted is not None
    train_rows, shifted = (
        Rows(rows.inputs, Dollars()(rows.target), 1e-3 * rows.nuisance.double() + 2000)
        for rows in (task.train, task.shifted)
    )
    return replace(task, train=train_rows, shifted=shifted)


class Dollars(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 1000 * x + 50_000


def unseen_nuisance(oracle: bool, seed: int) -> Task:
    """No shortcut: the nuisance follows the target, but no input reveals it."""
    task = tabular(oracle=True, seed=seed)
    nuisance = tabular(seed=seed).train.nuisance
    return replace(task, train=replace(task.train, nuisance=nuisance))


@dataclass(frozen=True)
class Setting:
    task: Callable[..., Task]
    network: Callable[..., nn.Module] = mlp
    batch: int = 256
    has_shortcut: bool = True
    known: float = 1.0  # the share of training rows whose nuisance is known


SHORTCUTS = ("linear", "tricky", "cone")
SETTINGS = {
    **{name: Setting(partial(tabular, name)) for name in SHORTCUTS},
    **{f"{name}-tenth-known": Setting(partial(tabular, name), known=0.1) for name in SHORTCUTS},
    **{f"sprites-{name}": Setting(partial(sprites, name), convnet) for name in SHORTCUTS},
    "batch-64": Setting(tabular, batch=64),
    "other-units": Setting(in_dollars, lambda *shape: nn.Sequential(mlp(*shape), Dollars())),
    "two-nuisances": Setting(partial(drawn, two_nuisances, "regression")),
    "skewed": Setting(partial(drawn, skewed, "regression")),
    "site": Setting(partial(drawn, site, "regression")),
    "two-classes": Setting(partial(drawn, partial(coloured, 2), "binary")),
    "five-classes": Setting(partial(drawn, partial(coloured, 5), "multiclass")),
    "two-brightnesses": Setting(partial(drawn, partial(brightness, 2), "binary")),
    "three-brightnesses": Setting(partial(drawn, partial(brightness, 3), "multiclass")),
    "useless-input": Setting(
        lambda oracle, seed: tabular(oracle=True, seed=seed), has_shortcut=False
    ),
    "unseen-nuisance": Setting(unseen_nuisance, has_shortcut=False),
}


def shifted_error(setting: Setting, seed: int, method: str, device: str) -> float:
    task = setting.task(oracle=method == "oracle", seed=seed)
    assert task.shifted is not None
    nuisance = task.train.nuisance
    if setting.known < 1:  # the rows are in no order
        nuisance = nuisance.where(torch.arange(len(nuisance)) < setting.known * len(nuisance), nan)
    rows = replace(task.train, nuisance=nuisance)
    train_rows, shifted = (Rows(*(x.to(device) for x in part[:])) for part in (rows, task.shifted))
    task = replace(task, train=train_rows)
    regulariser = fitted(AutoWeight(CIRCE()), task) if method == "circe" else None
    torch.manual_seed(seed)
    network = setting.network(task.input_shape, task.outputs).to(device)
    train(network, task, regulariser, steps=1500, batch=setting.batch)
    return error(predict(network, task, shifted), shifted.target)


def results(names: Sequence[str], seeds: Sequence[int], device: str) -> Iterator[list[str]]:
    for name in names:
        setting = SETTINGS[name]
        plain, ours = (
            [shifted_error(setting, seed, method, device) for seed in seeds]
            for method in ("plain", "circe")
        )
        each = ", ".join(f"{value:.3g}" for value in ours)
        if setting.has_shortcut:
            oracle = mean(shifted_error(setting, seed, "oracle", device) for seed in seeds)
            closed = (mean(plain) - mean(ours)) / (mean(plain) - oracle)
            outcome = [f"{oracle:.3g}", f"{closed:.1%} closed"]
        else:
            outcome = ["", f"{mean(ours) / mean(plain) - 1:+.1%} in error"]
        yield [name, f"{mean(plain):.3g}", f"{mean(ours):.3g} ({each})", *outcome]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(SETTINGS)}; all by default")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(8000, 8005))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(SETTINGS):
        parser.error(f"no such task: {', '.join(sorted(unknown))}")
    header = ["task", "plain", "`AutoWeight(CIRCE())` (each seed)", "oracle", "result"]
    print_table(
        header, results(arguments.tasks or list(SETTINGS), arguments.seeds, arguments.device)
    )


if __name__ == "__main__":
    main()
