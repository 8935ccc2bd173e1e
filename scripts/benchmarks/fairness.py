"""Accuracy against fairness on Adult and on Communities and Crime, beside fairret and fairlearn.

    python scripts/benchmarks/fairness.py adult|communities [--seeds 0 1 2 3 4]

Every method trains the same 64-unit network for the same number of steps, with Adam at 1e-3.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from circe_torch.experiments.data.fairness import adult, communities
from circe_torch.experiments.data.task import Task
from circe_torch.experiments.models import mlp
from loop import LEARNING_RATE, Regulariser, error, fitted, predict, train
from measure import print_table
from torch import Tensor, nn

from circe_torch import CIRCE, AutoWeight, metrics

Method = Callable[[nn.Module, Task, int], object]
"""Trains a network in place on a task, for a number of steps."""


def plain(network: nn.Module, task: Task, steps: int) -> None:
    train(network, task, None, steps)


def penalised(penalty: nn.Module, task: Task, weight: float = 1.0) -> Regulariser:
    """Like the peers, and like `FairnessModule`, it sees a classifier's probabilities."""
    regulariser = fitted(penalty, task, weight)
    if task.kind != "binary":
        return regulariser
    return lambda logits, *labels: regulariser(logits.sigmoid(), *labels)


def automatic(tolerance: float, network: nn.Module, task: Task, steps: int) -> None:
    train(network, task, penalised(AutoWeight(CIRCE(), tolerance=tolerance), task), steps)


def on_logits(network: nn.Module, task: Task, steps: int) -> None:
    train(network, task, fitted(AutoWeight(CIRCE()), task), steps)


def fixed(weight: float, network: nn.Module, task: Task, steps: int) -> None:
    train(network, task, penalised(CIRCE(), task, weight), steps)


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


def adult_scores(network: nn.Module, task: Task) -> list[float]:
    rows, decisions = task.test, predict(network, task, task.test)
    gap = metrics.odds_gap(decisions, rows.nuisance, given=rows.target)
    return [100 * (1 - error(decisions, rows.target)), 100 * gap]


def communities_scores(network: nn.Module, task: Task) -> list[float]:
    """The error, and a measure of dependence that no method trained on."""
    rows, predictions = task.test, predict(network, task, task.test)
    explained = metrics.nuisance_r2(predictions, rows.nuisance, given=rows.target)
    return [error(predictions, rows.target), explained]


def sweep(label: str, method: Callable[..., None], values: Sequence[float]) -> dict[str, Method]:
    return {f"{label} {value}": partial(method, value) for value in values}


def methods(data: str) -> dict[str, Method]:
    common: dict[str, Method] = {"plain": plain, "`AutoWeight(CIRCE())`": partial(automatic, 0.0)}
    if data == "adult":
        return {
            **common,
            **sweep("the same, tolerance", automatic, [0.02, 0.05, 0.1]),
            "the default, on logits": on_logits,
            **sweep("CIRCE, weight", fixed, [0.3, 1, 3, 10, 30]),
            **sweep("fairret, weight", fairret, [0.03, 0.1, 0.3, 1, 3]),
            **sweep("fairlearn, alpha", fairlearn, [0.1, 0.3, 1, 3]),
        }
    return {
        **common,
        **sweep("the same, tolerance", automatic, [0.1, 0.2]),
        **sweep("CIRCE, weight", fixed, [0.3, 1, 3]),
        **sweep("fairlearn, alpha", fairlearn, [0.1, 0.3, 1, 3]),
    }


BENCHMARKS = {
    "adult": (adult, 1000, adult_scores, ["accuracy, %", "odds gap, points"], ".1f"),
    "communities": (communities, 500, communities_scores, ["test MSE", "nuisance R²"], ".3f"),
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=BENCHMARKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    arguments = parser.parse_args()
    header = ["method", *BENCHMARKS[arguments.data][3]]
    print_table(header, results(arguments.data, arguments.seeds))


if __name__ == "__main__":
    main()
