"""Accuracy against fairness on four public tables, beside fairret and fairlearn.

    python scripts/benchmarks/fairness.py [adult compas communities law_school] [--seeds 8000 8005]

Every method trains the same 64-unit network for the same number of steps, with Adam at 1e-3.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from circe_torch.experiments.data.fairness import adult, communities, compas, law_school
from circe_torch.experiments.data.task import Task
from circe_torch.experiments.models import mlp
from lightning.pytorch import Trainer
from loop import LEARNING_RATE, error, predict, train
from measure import print_table
from real import seed_parser
from torch import Tensor, nn
from torch.utils.data import DataLoader

from circe_torch import CIRCE, AutoWeight, FairnessModule, metrics
from circe_torch.tasks import find_task

Method = Callable[[nn.Module, Task, int], object]
"""Trains a network in place on a task, for a number of steps."""


def plain(network: nn.Module, task: Task, steps: int) -> None:
    train(network, task, None, steps)


def automatic(tolerance: float, network: nn.Module, task: Task, steps: int) -> None:
    penalty = AutoWeight(CIRCE(), tolerance=tolerance)
    module = FairnessModule(network, penalty, task=task.kind, learning_rate=LEARNING_RATE)
    Trainer(max_steps=steps, accelerator="cpu", barebones=True).fit(
        module,
        DataLoader(task.train, 256, shuffle=True, collate_fn=tuple, drop_last=True),
        DataLoader(task.validation, 4096, collate_fn=tuple),
    )


def fairret(weight: float, network: nn.Module, task: Task, steps: int) -> None:
    from fairret.loss import NormLoss
    from fairret.statistic import FalsePositiveRate, TruePositiveRate

    losses = NormLoss(TruePositiveRate()), NormLoss(FalsePositiveRate())

    def regulariser(logits: Tensor, nuisance: Tensor, target: Tensor) -> Tensor:
        groups, labels = torch.eye(2)[nuisance], target[:, None].float()
        return weight * torch.stack([loss(logits, groups, labels) for loss in losses]).sum()

    train(network, task, regulariser, steps)


def fairlearn(weight: float, network: nn.Module, task: Task, steps: int) -> None:
    from fairlearn.adversarial import AdversarialFairnessClassifier, AdversarialFairnessRegressor

    binary = task.kind == "binary"
    estimator = (AdversarialFairnessClassifier if binary else AdversarialFairnessRegressor)(
        backend="torch",
        predictor_model=nn.Sequential(network, nn.Sigmoid()) if binary else network,
        adversary_model=[32, "leaky_relu"],
        constraints="equalized_odds",
        learning_rate=LEARNING_RATE,
        alpha=weight,
        epochs=round(steps / -(-len(task.train) // 256)),
        batch_size=256,
        shuffle=True,
        random_state=int(torch.randint(2**31, ())),
    )
    inputs, target, nuisance = (column.numpy() for column in task.train[:])
    estimator.fit(inputs, target, sensitive_features=nuisance)


def classifier_scores(network: nn.Module, task: Task) -> list[float]:
    rows, decisions = task.test, predict(network, task, task.test)
    scores = find_task(task.kind).score(network(rows.inputs).detach(), rows.target)
    gap = metrics.odds_gap(decisions, rows.nuisance, given=rows.target)
    return [100 * scores["accuracy"], 100 * scores["balanced_accuracy"], 100 * gap]


def regression_scores(network: nn.Module, task: Task) -> list[float]:
    """The error, and a measure of dependence that no method trained on."""
    rows, predictions = task.test, predict(network, task, task.test)
    explained = metrics.nuisance_r2(predictions, rows.nuisance, given=rows.target)
    return [error(predictions, rows.target), explained]


def sweep(label: str, method: Callable[..., None], values: Sequence[float]) -> dict[str, Method]:
    return {f"{label} {value}": partial(method, value) for value in values}


def methods(data: str) -> dict[str, Method]:
    found: dict[str, Method] = {"plain": plain, "default": partial(automatic, 0.0)}
    found |= sweep("tolerance", automatic, [0.05, 0.15])
    if data == "adult":
        found |= sweep("fairret, weight", fairret, [0.3, 1])
    if data in ("adult", "communities"):
        found |= sweep("fairlearn, alpha", fairlearn, [0.3, 1])
    return found


CLASSIFIER = classifier_scores, ["accuracy, %", "balanced accuracy, %", "odds gap, points"], ".1f"
REGRESSION = regression_scores, ["test MSE", "nuisance R²"], ".3f"
BENCHMARKS = {
    "adult": (adult, 1000, *CLASSIFIER),
    "compas": (compas, 500, *CLASSIFIER),
    "communities": (communities, 200, *REGRESSION),
    "law_school": (law_school, 500, *REGRESSION),
}


def results(data: str, seeds: Sequence[int]) -> Iterator[list[str]]:
    load, steps, score, _, style = BENCHMARKS[data]
    tasks = [load(seed) for seed in seeds]
    for name, method in methods(data).items():
        scores = []
        for seed, task in zip(seeds, tasks, strict=True):
            torch.manual_seed(seed)
            network = mlp(task.input_shape, task.outputs, hidden=[64])
            method(network, task, steps)
            scores.append(score(network, task))
        yield [name, *(f"{value:{style}}" for value in torch.tensor(scores).mean(0))]


def main() -> None:
    arguments = seed_parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for data in arguments.tasks or BENCHMARKS:
        print_table([f"`{data}`", *BENCHMARKS[data][3]], results(data, range(*arguments.seeds)))


if __name__ == "__main__":
    main()
