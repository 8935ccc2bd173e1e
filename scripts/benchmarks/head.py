"""`InvariantHead` beside linear rivals, concept-erasure and fairlearn.

    python scripts/benchmarks/head.py                  # speed
    python scripts/benchmarks/head.py large            # 100,000 rows of 768 features
    python scripts/benchmarks/head.py embeddings       # accuracy and gap on faces and tweets
    python scripts/benchmarks/head.py mixed boosting   # a linear shortcut; Adult

The rivals choose their ridge on the validation rows, then refit on those and the training rows.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from circe_torch.experiments.baselines import Groups, Subsampling
from circe_torch.experiments.data.fairness import adult
from circe_torch.experiments.data.task import Rows, Task
from measure import duration, in_fresh_process, print_table, seconds
from real import EMBEDDED, report, score, seed_parser
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.model_selection import cross_val_predict
from torch import Tensor, nn

from circe_torch import InvariantHead, metrics
from circe_torch.tasks import find_task

Model = Callable[[Tensor], Tensor]
RIDGES = np.logspace(0, 4, 5)


def joined(task: Task) -> Rows:
    return Rows(*map(torch.cat, zip(task.train[:], task.validation[:], strict=True)))


def ours(task: Task, cuts: dict[str, float]) -> Model:
    inputs, target, nuisance = joined(task)[:]
    return InvariantHead(task=task.kind).fit(inputs, nuisance, given=target)


def rival(way: str, task: Task, cuts: dict[str, float]) -> Model:
    """Ridge or logistic regression, after whatever `way` does to the rows."""
    groups = Groups(task, **cuts)

    def prepare(rows: Rows) -> Callable[[float], Model]:
        erase: Model = nn.Identity()
        weights = groups.weights(rows) if "weights" in way else torch.ones(len(rows))
        if way == "subsampling":
            within = Task(task.kind, rows, rows, rows)
            weights = Subsampling(nn.Identity(), within, **cuts).chances().float()
        if "LEACE" in way:
            erase = eraser(rows, "given" in way, task.kind != "regression")
        inputs, target = erase(rows.inputs)[weights > 0], rows.target[weights > 0]

        def fit(ridge: float) -> Model:
            classifier = LogisticRegression(C=1 / ridge, max_iter=200)
            model = Ridge(ridge) if task.kind == "regression" else classifier
            model.fit(inputs, target, weights[weights > 0].numpy())
            predict = getattr(model, "decision_function", model.predict)
            return lambda x: torch.tensor(predict(erase(x))).reshape(len(x), -1)

        return fit

    def loss(model: Model) -> Tensor:
        losses = find_task(task.kind).losses(model(task.validation.inputs), task.validation.target)
        return (losses if way == "plain" else losses * groups.weights(task.validation)).mean()

    fit = prepare(task.train)
    return prepare(joined(task))(min(RIDGES, key=lambda ridge: loss(fit(ridge)).item()))


def eraser(rows: Rows, conditional: bool, classes: bool) -> Model:
    """LEACE of the nuisance, or of what a regression on the target leaves of it."""
    from concept_erasure import LeaceEraser

    def columns(values: Tensor, labels: bool) -> Tensor:
        return nn.functional.one_hot(values).float() if labels else values.reshape(len(values), -1)

    concept = columns(rows.nuisance, not rows.nuisance.is_floating_point())
    if conditional:
        given = columns(rows.target, classes)
        given = given if classes else torch.column_stack([given**power for power in range(4)])
        concept = concept - given @ torch.linalg.lstsq(given, concept).solution
    return LeaceEraser.fit(rows.inputs, concept)


WAYS = "plain", "group weights", "subsampling", "LEACE", "LEACE given the target"
METHODS: dict[str, Any] = {**{way: partial(rival, way) for way in WAYS}, "`InvariantHead`": ours}


def embeddings(seeds: range) -> None:
    def runs(name: str) -> Iterator[tuple[str, list[dict[str, float]]]]:
        setting = EMBEDDED[name]
        tasks = [setting.load(seed=seed) for seed in seeds]
        for method, fit in METHODS.items():
            torch.manual_seed(seeds[0])
            yield method, [score(setting, task, fit(task, setting.cuts)) for task in tasks]

    for name in "gender", "gender_age", "age", "dialect":
        report(name, runs(name))


def mixed(seeds: range) -> None:
    """A noisy view of the target and a close one, the nuisance, rotated into 64 features."""

    def errors(seed: int) -> list[float]:
        torch.manual_seed(seed)
        rotation = torch.linalg.qr(torch.randn(64, 64)).Q

        def draw(shifted: bool, n: int = 20_000) -> Rows:
            target, blur, noise, other = torch.randn(4, n)
            cue = (other if shifted else target) + 0.2 * noise
            inputs = torch.column_stack([target + 0.5 * blur, cue, torch.randn(n, 62)])
            return Rows(inputs @ rotation, target, cue)

        test, train, oracle = draw(True), draw(False), draw(True)
        head = InvariantHead(task="regression").fit(
            train.inputs, train.nuisance, given=train.target
        )
        plain, best = (Ridge().fit(*rows[:][:2]).predict(test.inputs) for rows in (train, oracle))
        outputs = torch.tensor(plain), head(test.inputs)[:, 0], torch.tensor(best)
        return [(output - test.target).square().mean().item() for output in outputs]

    plain, head, oracle = np.mean([errors(seed) for seed in seeds], 0)
    row = [
        f"{plain:.3f}",
        f"{head:.3f}",
        f"{oracle:.3f}",
        f"{(plain - head) / (plain - oracle):.1%}",
    ]
    print_table(["shifted MSE: plain", "`InvariantHead`", "oracle", "gap closed"], [row])


def boosting(seeds: range) -> None:
    """Gradient boosting on Adult: as it is, corrected, and under fairlearn's reduction."""
    from fairlearn.reductions import EqualizedOdds, ExponentiatedGradient

    def plain(booster: Any, rows: Rows) -> Model:
        return booster.fit(rows.inputs, rows.target).predict

    def corrected(booster: Any, rows: Rows, tolerance: float = 0.0) -> Model:
        inputs, target, nuisance = rows[:]
        scores = cross_val_predict(
            booster, inputs.numpy(), target.numpy(), cv=2, method="decision_function"
        )
        head = InvariantHead(task="binary", tolerance=tolerance)
        head.fit(inputs, nuisance, given=target, scores=scores)
        booster.fit(inputs, target)
        return lambda x: head(x, booster.decision_function(x))[:, 0] > 0

    def reduction(booster: Any, rows: Rows) -> Model:
        inputs, target, nuisance = (column.numpy() for column in rows[:])
        model = ExponentiatedGradient(booster, EqualizedOdds())
        model.fit(inputs, target, sensitive_features=nuisance)
        return lambda x: model.predict(x.numpy(), random_state=0)

    def measure(fit: Callable[..., Model], seed: int) -> dict[str, float]:
        task, start = adult(seed), time.process_time()
        model = fit(HistGradientBoostingClassifier(random_state=seed), joined(task))
        spent, (inputs, target, nuisance) = time.process_time() - start, task.test[:]
        decisions = torch.as_tensor(model(inputs)).long()
        return {
            "accuracy": 100 * (decisions == target).float().mean().item(),
            "gap": 100 * metrics.odds_gap(decisions, nuisance, given=target),
            "CPU seconds": spent,
        }

    fits: dict[str, Any] = {"plain": plain, "`InvariantHead`": corrected}
    runs = [(name, fit, seeds) for name, fit in fits.items()]
    runs.append(("`ExponentiatedGradient`, 2 seeds", reduction, seeds[:2]))  # a minute or two each
    report("adult", ((name, [measure(fit, seed) for seed in each]) for name, fit, each in runs))


def shortcut_rows(n: int, d: int) -> Rows:
    torch.manual_seed(0)
    target, inputs = torch.randint(2, (n,)), torch.randn(n, d)
    nuisance = target.where(torch.rand(n) < 0.9, 1 - target)
    inputs[:, :8] += 0.5 * target[:, None]
    inputs[:, 8:16] += nuisance[:, None]
    return Rows(inputs, target, nuisance)


def fit_head(rows: Rows) -> None:
    InvariantHead(task="binary").fit(rows.inputs, rows.nuisance, given=rows.target)


def fit_leace(rows: Rows) -> None:
    """As the head does, it chooses its ridge by five-fold cross-validation."""
    erased = eraser(rows, conditional=True, classes=True)(rows.inputs)
    LogisticRegressionCV(scoring="neg_log_loss").fit(erased, rows.target)


def speed(seeds: range) -> None:
    def row(n: int, d: int) -> list[str]:
        rows = shortcut_rows(n, d)
        head, leace = (seconds(partial(fit, rows)) for fit in (fit_head, fit_leace))
        return [f"{n:,} × {d}", duration(head), duration(leace), f"{leace / head:.1f}"]

    peer = "concept-erasure, then `LogisticRegressionCV`"
    header = ["rows × features", "`InvariantHead.fit`", peer, "times faster"]
    print_table(header, (row(*size) for size in [(1000, 64), (8000, 512), (20_000, 768)]))


def time_large() -> float:
    rows, start = shortcut_rows(100_000, 768), time.process_time()
    fit_head(rows)
    return time.process_time() - start


def large(seeds: range) -> None:
    spent, peak = in_fresh_process(time_large)
    header = ["rows × features", "`InvariantHead.fit`, CPU time", "the process's peak memory"]
    print_table(header, [["100,000 × 768", duration(spent), f"{peak:.2f} GB"]])


def main() -> None:
    warnings.simplefilter("ignore")
    arguments = seed_parser(__doc__).parse_args()
    studies = {study.__name__: study for study in (speed, large, embeddings, mixed, boosting)}
    for name in arguments.tasks or ["speed"]:
        studies[name](range(*arguments.seeds))


if __name__ == "__main__":
    main()
