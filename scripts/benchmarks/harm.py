"""Whether the default penalty ever leaves a model worse than plain training would.

    python scripts/benchmarks/harm.py cases [NAME ...] [--through loop] [--seeds 8005 8010]
    python scripts/benchmarks/harm.py random [--seeds 8000 8200]

Each run trains a network with one hidden layer, and is scored on rows in which the nuisance says
nothing of the target. Those rows choose nothing. The oracle is trained on rows like them.
"""

import argparse
import logging
import warnings
from collections.abc import Iterator, Sequence
from statistics import mean, median

import torch
from circe_torch.experiments.data.stress import CASES, Problem, random_problem
from circe_torch.experiments.data.task import Rows
from measure import print_table
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from circe_torch import CIRCE, AutoWeight, as_labels
from circe_torch.tasks import find_task

HIDDEN, TEST_ROWS = 32, 20_000
MODULES = ("DomainShiftModule", "FairnessModule")
TARGETS = {
    "rare-positives": "AUC ≥ 0.90",
    "label-noise": "accuracy ≥ 0.90",
    "balanced-sampler": "accuracy ≥ plain",
    "ten-columns": "MSE ≤ 0.30",
    "fifty-columns": "MSE ≤ 0.45",
    "long-run": "MSE ≤ 0.28",
    "small-batches": "MSE ≤ 0.28",
    "tight-shortcut": "MSE ≤ 0.45",
}
HARM = 1.1
CLEARLY_BEHIND = 1.25  # plain training's loss, over the oracle's


def run(problem: Problem, seed: int, method: str) -> tuple[Tensor, Tensor]:
    """The trained network's output on shifted rows, and their target."""
    torch.manual_seed(seed)
    shifted = problem.draw(TEST_ROWS, True)
    rows = problem.draw(problem.rows, method == "oracle")
    network = nn.Sequential(
        nn.Linear(rows.inputs.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, problem.outputs)
    )
    weights = torch.ones(len(rows))
    if problem.balanced:
        cells = rows.target * (rows.nuisance.max() + 1) + rows.nuisance
        weights = 1 / cells.bincount()[cells]
    batches = weights.multinomial(problem.steps * problem.batch, True).view(problem.steps, -1)
    if method in MODULES:
        train_module(problem, network, rows, batches, method)
    else:
        train_in_a_loop(problem, network, rows, batches, penalised=method == "loop")
    with torch.no_grad():
        return network(shifted.inputs), shifted.target


def train_in_a_loop(
    problem: Problem, network: nn.Sequential, rows: Rows, batches: Tensor, penalised: bool
) -> None:
    task, penalty = find_task(problem.kind), AutoWeight(CIRCE())
    if penalised:
        _, target, nuisance = rows[batches.flatten()[:20_000] if problem.balanced else slice(None)]
        labels = not nuisance.is_floating_point()
        penalty.fit(as_labels(nuisance) if labels else nuisance, given=task.given(target))
    optimizer: torch.optim.Optimizer = (
        torch.optim.Adam(network.parameters(), problem.learning_rate, fused=True)
        if problem.optimizer == "adam"
        else torch.optim.SGD(network.parameters(), problem.learning_rate, 0.9, fused=True)
    )
    for batch in batches:
        inputs, target, nuisance = rows[batch]
        hidden = network[0](inputs).relu()
        output = network[2](hidden)
        loss = task.losses(output, target).mean()
        if penalised:
            features = hidden if problem.layer == "hidden" else output
            loss = loss + penalty(features, nuisance, given=target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def train_module(
    problem: Problem, network: nn.Module, rows: Rows, batches: Tensor, name: str
) -> None:
    import lightning

    import circe_torch

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = getattr(circe_torch, name)(
        network, task=problem.kind, learning_rate=problem.learning_rate
    )
    seen = Rows(*rows[batches.flatten()]) if problem.balanced else rows
    loader = torch.utils.data.DataLoader(
        seen, problem.batch, shuffle=True, drop_last=True, collate_fn=lambda batch: batch
    )
    lightning.Trainer(max_steps=problem.steps, accelerator="cpu", barebones=True).fit(
        module, loader
    )


def score(problem: Problem, seed: int, method: str) -> float:
    """The AUC, accuracy or squared error on shifted rows."""
    output, target = run(problem, seed, method)
    if problem.kind == "binary":
        return float(roc_auc_score(target, output[:, 0]))
    if problem.kind == "multiclass":
        return (output.argmax(1) == target).float().mean().item()
    return (output[:, 0] - target).square().mean().item()


def case_rows(names: Sequence[str], methods: Sequence[str], seeds: range) -> Iterator[list[str]]:
    for name in names:
        scores = ([score(CASES[name], seed, method) for seed in seeds] for method in methods)
        cells = (f"{mean(each):.3f} ({min(each):.2f} to {max(each):.2f})" for each in scores)
        yield [name, TARGETS[name], *cells]


def shifted_loss(problem: Problem, seed: int, method: str) -> float:
    loss = find_task(problem.kind).losses(*run(problem, seed, method)).mean()
    return loss.nan_to_num(torch.inf, torch.inf).item()


def report_random(seeds: range) -> None:
    runs: list[tuple[int, Problem, float, float, float]] = []

    def each_run() -> Iterator[list[object]]:
        for seed in seeds:
            problem = random_problem(seed)
            plain, ours, oracle = (
                shifted_loss(problem, seed, way) for way in ("plain", "loop", "oracle")
            )
            runs.append((seed, problem, plain, ours, oracle))
            yield describe(*runs[-1])

    header = ["seed", "problem", "plain", "penalised", "oracle", "penalised / plain"]
    print_table(header, each_run())
    worst = sorted(runs, key=lambda run: run[2] / run[3])[:10]
    print_table(header, (describe(*run) for run in worst))
    harmed = sum(ours > HARM * plain for *_, plain, ours, _ in runs)
    closed = [
        (plain - ours) / (plain - oracle)
        for *_, plain, ours, oracle in runs
        if plain > CLEARLY_BEHIND * oracle
    ]
    print(f"\n{harmed} of {len(runs)} runs are more than {HARM - 1:.0%} above plain training.")
    print(f"Of {len(closed)} clear gaps, the median run closes {median(closed):.0%}.")


def describe(seed: int, problem: Problem, plain: float, ours: float, oracle: float) -> list[object]:
    facts = ", ".join(f"{name} {value}" for name, value in problem.facts.items() if value)
    budget = f"{problem.rows:,} rows, {problem.steps:,} steps of {problem.batch}"
    words = f"{problem.kind}, {facts}; {budget}, {problem.optimizer}, {problem.layer}"
    return [seed, words, *(f"{loss:.3g}" for loss in (plain, ours, oracle)), f"{ours / plain:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["cases", "random"])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--through", nargs="+", default=["plain", "loop", *MODULES])
    parser.add_argument("--seeds", nargs=2, type=int, help="the first, and one past the last")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.study == "random":
        report_random(range(*(arguments.seeds or (8000, 8200))))
    else:
        seeds, methods = range(*(arguments.seeds or (8005, 8010))), arguments.through
        rows = case_rows(arguments.names or list(CASES), methods, seeds)
        print_table(["case", "target", *methods], rows)


if __name__ == "__main__":
    main()
