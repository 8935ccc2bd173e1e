"""Two real processes give the gradient of one."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from circe_torch import CIRCE, GCM, HSCIC, HSIC, KCI, AutoWeight
from circe_torch.state.records import leaves

SPLITS = [(32, 32), (50, 14), (12, 0), (2, 1), (3, 3)]
PENALTIES = [CIRCE, KCI, HSIC, HSCIC, GCM, lambda: AutoWeight(CIRCE())]


def gradients(rank=None, parallel=False):
    """The value and the network's gradient for each penalty and split, one call after another."""
    torch.manual_seed(0)
    x = torch.randn(64, 3, dtype=torch.float64)
    b, c = x[:, 0] + x[:, 1], (x[:, 0] > 0).long()
    network = nn.Linear(3, 2, dtype=torch.float64)
    model = nn.parallel.DistributedDataParallel(network) if parallel else network
    results = []
    for make in PENALTIES:
        for given in (c, None):
            penalty = make().fit(b, given=given)
            for first, second in SPLITS:
                rows = {
                    None: slice(first + second),
                    0: slice(first),
                    1: slice(first, first + second),
                }[rank]
                network.zero_grad()
                output = model(x[rows])
                value = penalty(
                    [output, output[:, 0].tanh()], b[rows], given=None if given is None else c[rows]
                )
                # As a mean over equal batches would be, once DDP has averaged over the ranks.
                task = output.square().sum() * (2 if rank is not None else 1) / 64
                (task + value).backward()
                results.append((value.detach(), network.weight.grad.clone()))
    return results, [x for x in leaves(penalty.fitted()) if isinstance(x, torch.Tensor)]


def work(rank, ranks, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(f"{folder}/store", ranks),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=120),
    )
    torch.save(gradients(rank if ranks > 1 else None, parallel=True), f"{folder}/{rank}.pt")
    if rank == 0:  # validation on one rank must not wait for the others
        with torch.no_grad():
            HSIC().fit(torch.arange(20.0)).eval()(torch.randn(20), torch.arange(20.0))
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_agree_with_one_process(ranks, tmp_path):
    command = [sys.executable, __file__]
    workers = [subprocess.Popen([*command, str(r), str(ranks), tmp_path]) for r in range(ranks)]
    expected = gradients()
    assert [worker.wait() for worker in workers] == [0] * ranks
    assert sum(gradient.norm() > 1e-6 for _, gradient in expected[0]) > 40
    for rank in range(ranks):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


if __name__ == "__main__":
    work(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
