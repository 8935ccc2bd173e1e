"""Penalty steps and tests on a CUDA device.

python scripts/benchmarks/gpu.py [steps] [compiled] [resnet] [tests]
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from circe_torch.experiments.studies import problems
from measure import duration, print_table, seconds
from penalties import PENALTIES, Row, dense, dense_circe, draw, fit, on_batch
from torch import Tensor, nn
from torchvision.models import resnet18

from circe_torch.testing import split_kci

FIT_ROWS = 5898


def finished(job: Callable[[], object]) -> float:
    """Seconds until the device has done the job."""

    def run() -> None:
        job()
        torch.cuda.synchronize()

    run()
    return seconds(run, 0.3)


def step_time(loss: Callable[[Tensor], Tensor], rows: int, width: int) -> float:
    features = torch.randn(rows, width, device="cuda", requires_grad=True)
    return finished(lambda: torch.autograd.grad(loss(features), features))


def steps() -> Iterator[Row]:
    b, c = (x.cuda() for x in draw(16_384))
    fitting = b[:FIT_ROWS], c[:FIT_ROWS]
    penalties = [fit(make, *fitting) for make in PENALTIES.values()]
    embedding = dense.Embedding(*fitting, 1, 1, 0.1)
    for rows, width in (256, 1), (1024, 64), (4096, 2048), (16_384, 64):
        losses = [on_batch(penalty, b, c, rows) for penalty in penalties]
        losses.append(partial(dense_circe, embedding, b[:rows], c[:rows]))
        yield [rows, width, *(duration(step_time(loss, rows, width)) for loss in losses)]


def compiled() -> Iterator[Row]:
    b, c = (x.cuda() for x in draw(FIT_ROWS))
    for name in "CIRCE", "AutoWeight":
        penalty = fit(PENALTIES[name], b, c)
        eager = step_time(on_batch(penalty, b, c, 1024), 1024, 64)
        penalty.compile(mode="reduce-overhead")
        loss = on_batch(penalty, b, c, 1024)
        step_time(loss, 1024, 64)
        yield [name, duration(eager), duration(step_time(loss, 1024, 64))]


def resnet() -> Iterator[Row]:
    b, c = (x.cuda() for x in draw(FIT_ROWS))
    penalty, network = fit(PENALTIES["AutoWeight"], b, c), resnet18(num_classes=1).cuda()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def train(images: Tensor, penalised: bool) -> None:
        nuisance, target = b[: len(images)], c[: len(images)]
        for _ in range(10):  # so that the host can run ahead of the device, as in training
            output = network(images)
            loss = nn.functional.mse_loss(output, target)
            optimizer.zero_grad()
            (loss + penalty(output, nuisance, given=target) if penalised else loss).backward()
            optimizer.step()

    for rows, side in (1024, 64), (256, 224):
        images = torch.randn(rows, 3, side, side, device="cuda")
        plain, both = (finished(partial(train, images, flag)) / 10 for flag in (False, True))
        yield [rows, side, duration(plain), duration(both), f"{both / plain - 1:+.0%}"]


def tests() -> Iterator[Row]:
    for rows in 400, 10_000, 100_000, 1_000_000:
        a, b, c = (torch.from_numpy(x).cuda() for x in problems.draw("interaction", rows, False))
        torch.cuda.reset_peak_memory_stats()
        taken = finished(partial(split_kci, a, b, given=c))
        yield [rows, duration(taken), f"{torch.cuda.max_memory_allocated() / 1e9:.2f} GB"]


TABLES = {
    "steps": (["batch", "features", *PENALTIES, "dense CIRCE"], steps),
    "compiled": (["batch 1,024, 64 features", "eager", "compiled, with CUDA graphs"], compiled),
    "resnet": (["batch", "pixels", "ResNet-18 step", "with AutoWeight", "added"], resnet),
    "tests": (["rows", "split_kci", "peak device memory"], tests),
}

if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for table in sys.argv[1:] or TABLES:
        header, rows_of = TABLES[table]
        print_table(header, rows_of())
