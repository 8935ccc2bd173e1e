"""What a released version stored still opens, and means the same."""

import pandas as pd
import pytest
import torch
from circe_torch.experiments import job
from circe_torch.experiments.summary import describe_job
from lightning_setups import shortcut_loader, trainer
from stored_cases import CASES, FRAME, SINCE_FORMAT_2, STORED, readings
from torch import nn

from circe_torch import CIRCE, AutoWeight, FairnessModule, predict
from circe_torch.state import FORMAT_VERSION

every_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in CASES if name not in SINCE_FORMAT_2] + [(2, name) for name in CASES],
)
def test_a_state_dict_goes_on_as_it_would_have(version, name):
    saved = torch.load(STORED / f"v{version}/states.pt", weights_only=True)[name]
    make, nuisance, given = CASES[name]
    module = make()
    module.load_state_dict(saved["state"])
    if (version, name) == (1, "auto_weight"):
        assert_keeps_weight_and_fit(module, saved["state"], nuisance, given)
    else:
        assert readings(module, nuisance, given) == pytest.approx(saved["next"], rel=1e-5)
    if isinstance(module, AutoWeight):
        features = torch.randn(640, dtype=torch.float64, requires_grad=True)
        module.train()(features, nuisance, given=given).backward()
        assert 0 < features.grad.norm() < torch.inf


def assert_keeps_weight_and_fit(module, state, nuisance, given):
    """AutoWeight pushes otherwise than in format 1, so only its weight and its fit carry over."""
    weight = state["_extra_state"]["fitted"]["items"]["dict"]["log_weight"].exp()
    features = nuisance + (3 * given).sin()
    refitted = CIRCE().fit(nuisance[:30], given=given[:30])(features, nuisance, given=given)
    value = module.eval()(features, nuisance, given=given)
    assert value.item() == pytest.approx((weight * refitted).item(), 0.05)
    for _ in range(10):
        module.train()(features, nuisance, given=given)
    assert module.dependence > 0.5


@every_version
def test_a_checkpoint_loads_and_resumes(version):
    path = STORED / f"v{version}/lightning.ckpt"
    module = FairnessModule.load_from_checkpoint(path, network=nn.Linear(2, 1), weights_only=True)
    assert module.penalty.is_fitted
    runner = trainer(max_epochs=2)
    runner.fit(module, shortcut_loader("binary"), ckpt_path=path)
    assert runner.global_step == 8


@pytest.mark.parametrize(("version", "metric"), [(1, "shifted/mse"), (2, "test/accuracy")])
def test_results_are_read_and_described(version, metric):
    results = job.read_results(STORED / f"v{version}")
    assert f"{results['metrics'][metric]:.3f}" in describe_job(results)


def test_a_jobs_model_scores_as_it_did():
    expected = pd.read_csv(STORED / "v2/scored.csv")
    scored = predict(STORED / "v2", FRAME[:20])
    pd.testing.assert_frame_equal(scored, expected, check_dtype=False, atol=1e-5)
