"""Speed and memory of the penalties, beside the dense formulas, bare matrix products and fairret.

python scripts/benchmarks/penalties.py [dense] [products] [shapes] [fairret] [scale]
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from measure import duration, in_fresh_process, print_table, seconds
from torch import Tensor, nn

from circe_torch import CIRCE, GCM, HSCIC, HSIC, KCI, AutoWeight, ConditionalMeanEmbedding
from circe_torch.kernels import Gaussian

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import dense

Row = list[object]
BUDGET = 0.2
PENALTIES: dict[str, Callable[[], nn.Module]] = {
    "CIRCE": CIRCE,
    "KCI": KCI,
    "HSIC": HSIC,
    "HSCIC": HSCIC,
    "GCM": GCM,
    "AutoWeight": lambda: AutoWeight(CIRCE()),
}


def draw(rows: int, columns: int = 1, classes: int = 0) -> tuple[Tensor, Tensor]:
    """A nuisance and what is given: numbers, or labels if there are ``classes``."""
    torch.manual_seed(0)
    if classes:
        return torch.randint(2, (rows,)), torch.arange(rows) % classes
    given = torch.randn(rows, columns)
    return given[:, :1] + 0.5 * torch.randn(rows, 1), given


def paper_circe() -> CIRCE:
    return CIRCE(
        feature_kernel=Gaussian(8.0),
        nuisance_kernel=Gaussian(1.0),
        given_kernel=Gaussian(1.0),
        ridge=0.1,
        normalize=False,
    )


def step_time(loss: Callable[[Tensor], Tensor], rows: int, width: int) -> float:
    """Seconds for the value and its gradient."""
    features = torch.randn(rows, width, requires_grad=True)
    return seconds(lambda: torch.autograd.grad(loss(features), features), BUDGET)


def on_batch(penalty: nn.Module, b: Tensor, c: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    return partial(penalty, nuisance=b[:rows], given=c[:rows])


def fit(make: Callable[[], nn.Module], b: Tensor, c: Tensor) -> nn.Module:
    return make().fit(b, given=c)  # type: ignore[operator]


def dense_circe(embedding: dense.Embedding, b: Tensor, c: Tensor, x: Tensor) -> Tensor:
    return dense.unbiased_hsic(dense.gaussian(x, x, 8.0), embedding.pair_weights(b, c))


def compared(job: str, theirs: float, ours: float) -> Row:
    return [job, duration(theirs), duration(ours), f"{theirs / ours:.1f}"]


def against_dense() -> Iterator[Row]:
    for fit_rows, rows in ((5898, 1024), (1000, 256)):
        b, c = draw(fit_rows)
        embedding = dense.Embedding(b, c, 1, 1, 0.1)
        baseline = step_time(partial(dense_circe, embedding, b[:rows], c[:rows]), rows, 64)
        makers = {
            "the paper's settings": paper_circe,
            "defaults": CIRCE,
            "in AutoWeight": PENALTIES["AutoWeight"],
        }
        for name, make in makers.items():
            ours = step_time(on_batch(fit(make, b, c), b, c, rows), rows, 64)
            job = f"CIRCE step, {name}: {fit_rows:,} fitting rows, batch {rows:,}, 64 features"
            yield compared(job, baseline, ours)

    b, c = (x.double() for x in draw(2000))
    scales, ridges = (0.5, 1.0, 2.0, 4.0), (1e-3, 1e-2, 0.1, 1.0, 10.0)
    search = ConditionalMeanEmbedding(Gaussian(1.0), [Gaussian(s) for s in scales], ridges)

    def dense_search() -> None:
        for scale in scales:
            for ridge in ridges:
                dense.Embedding(b.float(), c.float(), 1.0, scale, ridge).leave_one_out_error()

    job = "leave-one-out search: 4 lengthscales × 5 ridges, 2,000 rows"
    yield compared(job, seconds(dense_search), seconds(lambda: search.fit(b, given=c)))


def bare_products(rows: int, width: int, ranks: tuple[int, ...]) -> float:
    """The features' Gram matrix, its product for the gradient, and the other factors' Grams."""
    x, gram = torch.randn(rows, width), torch.empty(rows, rows)
    factors = [torch.randn(rows, rank) for rank in ranks]

    def products() -> None:
        for factor in (*factors, x):
            torch.mm(factor, factor.T, out=gram)
        torch.mm(gram, x)

    return seconds(products, BUDGET)


def against_products() -> Iterator[Row]:
    b, c = draw(5898)
    penalties = {name: fit(make, b, c) for name, make in PENALTIES.items()}
    penalties["CIRCE, the paper's settings"] = fit(paper_circe, b, c)
    for width in (64, 512):
        bare = bare_products(1024, width, ranks=(12, 32))  # those of a scalar nuisance and target
        for name, penalty in penalties.items():
            ours = step_time(on_batch(penalty, b, c, 1024), 1024, width)
            yield [name, width, duration(bare), duration(ours), f"{ours / bare:.2f}"]


def over_shapes() -> Iterator[Row]:
    for label, data, batches in [
        ("1 number", {}, [(32, 1), (256, 1), (256, 2048), (4096, 64)]),
        ("5 numbers", {"columns": 5}, [(256, 64)]),
        ("50 numbers", {"columns": 50}, [(256, 64)]),
        ("2 classes", {"classes": 2}, [(256, 1), (8192, 1)]),
        ("1,000 classes", {"classes": 1000}, [(256, 1000)]),
    ]:
        b, c = draw(8192, **data)
        penalties = [fit(make, b, c) for make in PENALTIES.values()]
        for rows, width in batches:
            times = (step_time(on_batch(penalty, b, c, rows), rows, width) for penalty in penalties)
            yield [label, rows, width, *map(duration, times)]


def against_fairret() -> Iterator[Row]:
    from fairret.loss import NormLoss
    from fairret.statistic import FalsePositiveRate, TruePositiveRate

    b, c = draw(8192, classes=2)
    losses = NormLoss(TruePositiveRate()), NormLoss(FalsePositiveRate())

    def fairret(groups: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        return losses[0](logits, groups, labels) + losses[1](logits, groups, labels)

    for rows in (256, 1024):
        theirs = step_time(partial(fairret, torch.eye(2)[b[:rows]], c[:rows, None] * 1.0), rows, 1)
        for name in ("GCM", "CIRCE", "AutoWeight"):
            ours = step_time(on_batch(fit(PENALTIES[name], b, c), b, c, rows), rows, 1)
            yield compared(f"{name}: one logit, 2 groups, 2 classes, batch {rows:,}", theirs, ours)


def time_fit(make: Callable[[], nn.Module], rows: int) -> float:
    b, c = draw(rows)
    start = time.perf_counter()
    fit(make, b, c)
    return time.perf_counter() - start


def time_large_step(rows: int) -> float:
    b, c = draw(rows)
    return step_time(on_batch(fit(PENALTIES["AutoWeight"], b, c), b, c, rows), rows, 64)


def sprites_overhead() -> float:
    """The share by which `AutoWeight(CIRCE())` lengthens a training step of the sprites network."""
    from circe_torch.experiments.data.synthetic import sprites
    from circe_torch.experiments.models import convnet

    task = sprites(rows=4000, held_out=10)
    images, target, nuisance = task.train[:256]
    penalty = fit(PENALTIES["AutoWeight"], task.train.nuisance, task.train.target)
    network = convnet(task.input_shape, 1)
    optimizer = torch.optim.Adam(network.parameters())

    def step(penalised: bool) -> None:
        output = network(images)[:, 0]
        loss = nn.functional.mse_loss(output, target)
        optimizer.zero_grad()
        (loss + penalty(output, nuisance, given=target) if penalised else loss).backward()
        optimizer.step()

    return seconds(partial(step, True)) / seconds(partial(step, False)) - 1


def at_scale() -> Iterator[Row]:
    for name, make in (("defaults", CIRCE), ("the paper's settings", paper_circe)):
        for rows in (100_000, 1_000_000):
            elapsed, peak = in_fresh_process(time_fit, make, rows)
            yield [f"CIRCE fit, {name}, {rows:,} rows", duration(elapsed), f"{peak:.2f} GB"]
    elapsed, peak = in_fresh_process(time_large_step, 16_384)
    yield ["AutoWeight step, batch 16,384, 64 features", duration(elapsed), f"{peak:.2f} GB"]
    yield ["AutoWeight in a step of the sprites network", f"{sprites_overhead():+.0%}", ""]


TABLES = {
    "dense": (["job", "dense formula", "circe_torch", "times faster"], against_dense),
    "products": (["batch 1,024", "features", "bare products", "step", "ratio"], against_products),
    "shapes": (["given", "batch", "features", *PENALTIES], over_shapes),
    "fairret": (["step", "fairret NormLoss", "circe_torch", "times faster"], against_fairret),
    "scale": (["job", "time", "peak memory of the process"], at_scale),
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        header, rows_of = TABLES[table]
        print_table(header, rows_of())
