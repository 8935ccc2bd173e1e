"""Two real gloo processes under Lightning's DDP, against one process with the global batch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning_setups import network, shortcut_loader, trainer
from torch import nn

from circe_torch import CIRCE, AuditCallback, AutoWeight, FairnessModule


def train_and_test(devices, checkpoint, **options):
    # A fit depends slightly on the order of its rows, which a distributed sampler changes.
    _, target, nuisance = shortcut_loader("binary").dataset.tensors
    penalty, callback = AutoWeight(CIRCE()).fit(nuisance, given=target), AuditCallback()
    module = FairnessModule(network(), penalty, task="binary", learning_rate=0.01)
    run = trainer(devices=devices, max_epochs=2, callbacks=callback, **options)
    data = shortcut_loader("binary").dataset
    sampler = None
    if devices > 1:  # Lightning's own would shuffle
        sampler = torch.utils.data.DistributedSampler(data, devices, run.global_rank, shuffle=False)
    run.fit(module, torch.utils.data.DataLoader(data, 64 // devices, sampler=sampler))
    run.save_checkpoint(checkpoint)
    [metrics] = run.test(module, shortcut_loader("binary", rows=101, seed=1), verbose=False)
    return {
        "rank": run.global_rank,
        "weights": torch.nn.utils.parameters_to_vector(module.parameters()).detach(),
        "penalty_weight": float(module.penalty.weight),
        "metrics": {name: value for name, value in metrics.items() if name.startswith("test/")},
        "audited_rows": callback.result.n,
    }


def finished_weights(devices, **options):
    """With the offset, the best step and the correction, which pool the rows of all ranks."""
    steps = dict.fromkeys(["offset", "keep_best", "correct"], True)
    module = FairnessModule(network(), nn.Identity(), task="binary", learning_rate=0.01, **steps)
    module.penalty = CIRCE()
    run, data = trainer(devices=devices, max_epochs=3, **options), shortcut_loader("binary").dataset
    sampler = torch.utils.data.DistributedSampler(data, devices, run.global_rank, shuffle=False)
    batches = torch.utils.data.DataLoader(data, 64 // devices, sampler=sampler)
    run.fit(module, batches, shortcut_loader("binary", rows=301, seed=1))
    assert not torch.equal(module.network[3].weight, module.recipe.best["weights"]["3.weight"])
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


def audited_rows(**options):
    loader, callback = shortcut_loader("binary", rows=101, shuffle=True), AuditCallback()
    module = FairnessModule(network(), task="binary")
    trainer(callbacks=callback, **options).test(module, loader, verbose=False)
    return callback.result.n


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_equal_one(tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, __file__, str(tmp_path)]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=300)
    single = train_and_test(1, tmp_path / "single.ckpt")
    for rank in range(2):
        outcome = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(outcome["weights"], single["weights"], atol=1e-4, rtol=0)
        assert outcome["penalty_weight"] == pytest.approx(single["penalty_weight"], rel=1e-3)
        assert outcome["metrics"] == pytest.approx(single["metrics"], abs=1e-3)
        assert outcome["audited_rows"] == 101  # the sampler pads to 102
        assert outcome["unsharded_rows"] == [101] * (3 - rank)
    assert torch.equal(*(torch.load(tmp_path / f"{rank}.pt")["finished"] for rank in range(2)))
    assert len(torch.load(tmp_path / "both.ckpt")["random_states"]) == 2


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    outcome = train_and_test(2, folder / "both.ckpt", strategy="ddp")
    outcome["finished"] = finished_weights(2, strategy="ddp")
    outcome["unsharded_rows"] = [
        audited_rows(devices=2, strategy="ddp", use_distributed_sampler=False),
        audited_rows(devices=1),
    ]
    if outcome["rank"] == 0:  # alone, as Lightning advises
        outcome["unsharded_rows"].append(audited_rows(devices=1))
    torch.save(outcome, folder / f"{outcome['rank']}.pt")
    torch.distributed.barrier()
