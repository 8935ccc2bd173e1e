"""What a released version stored still opens, and means the same."""

import pytest
import torch
from circe_torch.experiments import job
from circe_torch.experiments.summary import describe_job
from lightning_setups import shortcut_loader, trainer
from stored_cases import CASES, STORED, use
from torch import nn

from circe_torch import FairnessModule

every_version = pytest.mark.parametrize("version", [1])


@every_version
@pytest.mark.parametrize("name", CASES)
def test_a_state_dict_goes_on_as_it_would_have(version, name):
    saved = torch.load(STORED / f"v{version}/states.pt", weights_only=True)[name]
    make, nuisance, given = CASES[name]
    module = make()
    module.load_state_dict(saved["state"])
    assert use(module, nuisance, given) == pytest.approx(saved["next"], rel=1e-5)


@every_version
def test_a_checkpoint_loads_and_resumes(version):
    path = STORED / f"v{version}/lightning.ckpt"
    module = FairnessModule.load_from_checkpoint(path, network=nn.Linear(2, 1), weights_only=True)
    assert module.penalty.is_fitted
    runner = trainer(max_epochs=2)
    runner.fit(module, shortcut_loader("binary"), ckpt_path=path)
    assert runner.global_step == 8


@pytest.mark.parametrize("version", range(1, job.FORMAT_VERSION + 1))
def test_results_are_read_and_described(version):
    results = job.read_results(STORED / f"v{version}")
    assert f"{results['metrics']['shifted/mse']:.3f}" in describe_job(results)
