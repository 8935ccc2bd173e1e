"""Every penalty survives checkpoints, low precision, compilation and refitting."""

import copy
import io
import pickle

import pytest
import torch
from penalty_cases import PENALTIES, assert_same, draw, step
from torch import nn

from circe_torch import CIRCE, GCM
from circe_torch.kernels import Gaussian, OnFeatures


def test_fitting_is_repeatable_and_leaves_the_random_state(make):
    a, _, b, c = draw()
    state = torch.get_rng_state()
    first, second = (make().fit(b, given=c)(a, b, given=c) for _ in range(2))
    assert first == second
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_dtype_is_the_features(make, default, dtype):
    a, _, b, c = draw(64, labels=True, dtype=dtype)
    try:
        torch.set_default_dtype(default)
        assert make().train().fit(b, given=c)(a, b, given=c).dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_state_survives_a_checkpoint_a_copy_and_a_pickle(make, case):
    penalty, a, _, b, c = case
    file, blank = io.BytesIO(), make()
    torch.save(penalty.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    blank.load_state_dict(state)
    for twin in (blank, copy.deepcopy(penalty), pickle.loads(pickle.dumps(penalty))):
        assert twin.is_fitted
        assert_same(step(twin, a, b, c), step(penalty, a, b, c), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision(case, dtype):
    penalty, a, _, b, c = case
    expected = step(penalty, a, b, c)
    with torch.autocast("cpu", dtype):
        assert_same([penalty(a, b, given=c)], expected[:1], 1e-5)
    cast = copy.deepcopy(penalty).to(dtype)
    b, c = (x.to(dtype) if x.is_floating_point() else x for x in (b, c))
    try:
        torch.set_default_dtype(dtype)
        assert_same(step(cast, a.to(dtype), b, c), expected, 0.03)
    finally:
        torch.set_default_dtype(torch.float32)


def test_rounded_matrix_products_change_nothing(case):
    penalty, a, _, b, c = case
    expected = step(penalty, a, b, c)
    try:
        torch.set_float32_matmul_precision("medium")
        value, gradient = step(penalty, a, b, c)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (value.device, value.dtype) == (a.device, a.dtype)
    assert_same((value, gradient), expected)


def test_gradcheck(make):
    a, _, b, c = draw(12, dtype=torch.float64)
    penalty = make(normalize=False).fit(b, given=c)
    assert torch.autograd.gradcheck(
        lambda x: penalty(x, b, given=c), a.requires_grad_(), atol=1e-9, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "labels"),
    [("AutoWeight", False), ("KCI", True), ("HSIC", True), ("HSCIC", False), ("GCM", True)],
)
def test_compile_traces_one_graph(name, labels):
    a, _, b, c = draw(48, labels)
    penalty = PENALTIES[name]().fit(b, given=c).train()
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(penalty), backend="aot_eager", fullgraph=True)
    for _ in range(3):
        assert_same(step(compiled, a, b, c), step(penalty, a, b, c))


def test_a_step_follows_the_device_and_reads_no_value_back(case):
    """A meta tensor has no values, so whatever would wait for an accelerator fails on it."""
    penalty, *data = case
    a, _, b, c = (x.to("meta") for x in data)
    assert all(x.is_meta for x in step(copy.deepcopy(penalty).train(), a, b, c))


@pytest.mark.parametrize("side", ["nuisance_kernel", "given_kernel"])
def test_refit_catches_up_with_a_learned_kernel(make, side):
    if make is GCM and side == "nuisance_kernel":
        pytest.skip("GCM has no kernel on the nuisance")
    a, _, b, c = draw()
    network = nn.Sequential(nn.Linear(1, 3), nn.Tanh())
    # A fresh fit would tune an unset kernel on `given` again, which `refit` does not.
    settings = {
        "given_kernel": Gaussian(1.0),
        side: OnFeatures(network, Gaussian(1.0)),
        "ridge": 0.1,
    }
    penalty = make(**settings).fit(b, given=c)
    before = penalty(a, b, given=c)
    with torch.no_grad():
        network[0].weight.mul_(5)
    assert penalty(a, b, given=c) == before
    after = penalty.refit(b, given=c)(a, b, given=c)
    assert after != before
    assert_same([after], [make(**settings).fit(b, given=c)(a, b, given=c)], 0.05)


def test_a_state_brings_its_settings_and_fits_no_other_penalty():
    a, _, b, c = draw()
    paper = CIRCE(feature_kernel=Gaussian(2.0), normalize=False, centered=False).fit(b, given=c)
    blank = CIRCE()
    blank.load_state_dict(paper.state_dict())
    assert blank(a, b, given=c) == paper(a, b, given=c)
    with pytest.raises(ValueError, match="is of a CIRCE, but is being loaded into a GCM"):
        GCM().load_state_dict(paper.state_dict())


def test_a_run_of_tiny_batches_is_reported():
    a, _, b, c = draw()
    penalty = CIRCE().fit(b, given=c)
    for _ in range(49):
        penalty(a[:2], b[:2], given=c[:2])
    with pytest.warns(UserWarning, match="batches of 2 rows are too small"):
        penalty(a[:2], b[:2], given=c[:2])
