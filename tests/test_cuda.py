"""On a GPU everything gives the CPU's results, and a penalty step never waits for the host."""

import copy
import io
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from circe_torch.experiments.studies.problems import draw as draw_problem
from lightning_setups import network, shortcut_loader, trainer
from penalty_cases import PENALTIES, assert_same, step
from sklearn.linear_model import Ridge

from circe_torch import ConditionalMeanEmbedding, FairnessModule, metrics, structure, testing
from circe_torch.kernels import Gaussian, Laplace, Matern
from circe_torch.lightning import AuditCallback

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
every_penalty = pytest.mark.parametrize("name", PENALTIES)


def batch(kind, rows=300):
    """Features, a nuisance that they depend on, and given."""
    numbers = torch.randn(rows, 8, generator=torch.Generator().manual_seed(0))
    b, c = numbers[:, :1] + numbers[:, 1:2], numbers[:, 1:2]
    b, c = {
        "numbers": (b, c),
        "labels": ((b > 0).long(), (c > 0).long()),
        "many classes": ((b > 0).long(), torch.arange(rows) % 40),
        "mixed": (torch.cat([b, numbers[:, 2:3] > 0], 1), torch.cat([c, numbers[:, 3:5] > 0], 1)),
        "nothing given": (b, None),
    }[kind]
    return numbers[:, 5:] + b[:, :1], b, c


def on_gpu(*values):
    return [None if value is None else torch.as_tensor(value).cuda() for value in values]


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@every_penalty
@pytest.mark.parametrize("kind", ["numbers", "labels", "many classes", "mixed", "nothing given"])
def test_a_step_agrees_with_the_cpu_and_never_waits(name, kind):
    a, b, c = batch(kind)
    fitted_here = PENALTIES[name]().fit(b, given=c)
    expected = step(fitted_here, a, b, c)
    a, b, c = on_gpu(a, b, c)
    assert_same(step(fitted_here, a, b, c), expected)
    fitted_there = PENALTIES[name]().fit(b, given=c)
    assert_same(step(fitted_there, a, b, c), expected, 0.02)
    with never_waiting():
        for _ in range(2):
            assert step(fitted_there.train(), a, b, c)[0].is_cuda


@pytest.mark.parametrize("name", ["CIRCE", "KCI", "HSCIC"])
@pytest.mark.parametrize("kernel", [Gaussian(1.0), Laplace([1.0]), Matern()], ids=repr)
def test_a_step_with_chosen_kernels_never_waits(name, kernel):
    a, b, c = batch("numbers")
    settings = {"nuisance_kernel": kernel, "given_kernel": kernel, "ridge": 0.1, "normalize": False}
    penalty = PENALTIES[name](feature_kernel=Gaussian([1.0, 2.0, 3.0]), **settings).fit(b, given=c)
    expected = step(penalty, a, b, c)
    a, b, c = on_gpu(a, b, c)
    assert_same(step(penalty, a, b, c), expected)
    with never_waiting():
        step(penalty, a, b, c)


@every_penalty
@pytest.mark.parametrize(
    "setting",
    [
        tf32,
        partial(torch.autocast, "cuda", torch.float16),
        partial(torch.autocast, "cuda", torch.bfloat16),
        partial(torch.device, "cuda"),
    ],
    ids=["tf32", "float16", "bfloat16", "default device"],
)
def test_global_settings_do_not_change_a_penalty(name, setting):
    a, b, c = on_gpu(*batch("numbers"))
    expected = step(PENALTIES[name]().fit(b, given=c), a, b, c)
    with setting():
        value = PENALTIES[name]().fit(b, given=c)(a.requires_grad_(), b, given=c)
    assert_same((value, *torch.autograd.grad(value, a)), expected)


@every_penalty
def test_a_state_saved_on_the_gpu_loads_on_the_cpu(name):
    a, b, c = on_gpu(*batch("numbers"))
    penalty, file, blank = PENALTIES[name]().fit(b, given=c), io.BytesIO(), PENALTIES[name]()
    torch.save(penalty.state_dict(), file)
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    assert_same(step(blank, a.cpu(), b.cpu(), c.cpu()), step(penalty, a, b, c))


@pytest.mark.parametrize("name", ["CIRCE", "AutoWeight"])
def test_a_step_traces_as_one_graph(name):
    a, b, c = on_gpu(*batch("numbers"))
    penalty = PENALTIES[name]().fit(b, given=c).train()
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(penalty), backend="aot_eager", fullgraph=True)
    for _ in range(3):
        assert_same(step(compiled, a, b, c), step(penalty, a, b, c))


def test_auto_weight_adapts_inside_a_cuda_graph():
    a, b, c = on_gpu(*batch("numbers"))
    eager, graphed = (PENALTIES["AutoWeight"]().fit(b, given=c).train() for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    step(graphed, a, b, c)
    with torch.cuda.graph(graph):
        replayed = step(graphed, a, b, c)
    for _ in range(30):
        graph.replay()
    expected = [step(eager, a, b, c) for _ in range(31)][-1]
    assert_same((*replayed, graphed.weight), (*expected, eager.weight))


TESTS = {
    "split_kci": testing.split_kci,
    "kci": testing.kci,
    "gcm": testing.gcm,
    "weighted_gcm": testing.weighted_gcm,
    "estimated weights": partial(testing.weighted_gcm, weights="estimated"),
    "groups": partial(testing.split_kci, groups=np.arange(300) // 3),
    "tuned weight": partial(testing.split_kci, weight_kernel="tuned"),
    "gamma": partial(testing.kci, null="gamma"),
    "regressor": partial(
        testing.kci, nuisance_embedding=ConditionalMeanEmbedding(regressor=Ridge())
    ),
    "hsic": lambda a, b, given: testing.hsic(a, b),
}


@pytest.mark.parametrize("name", TESTS)
@pytest.mark.parametrize("problem", ["interaction", "features", "classifier", "wages"])
def test_a_test_agrees_with_the_cpu(name, problem):
    a, b, c = sample = draw_problem(problem, 300, dependent=False)
    expected = TESTS[name](a, b, given=c)
    a, b, c = on_gpu(*sample)
    assert TESTS[name](a, b, given=c).p_value == pytest.approx(expected.p_value, abs=0.03)


@pytest.mark.parametrize("name", ["split_kci", "kci", "weighted_gcm"])
@pytest.mark.parametrize("setting", [tf32, partial(torch.device, "cuda")], ids=["tf32", "device"])
def test_global_settings_do_not_change_a_test(name, setting):
    a, b, c = on_gpu(*draw_problem("interaction", 600, dependent=False))
    expected = TESTS[name](a, b, given=c).statistic
    with setting():
        assert TESTS[name](a, b, given=c).statistic == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "measure",
    [
        lambda a, b, c: testing.ccit(a, b, given=c).settings["accuracy"],
        lambda a, b, c: testing.SequentialTest().update(a, b, given=c).wealth,
        lambda a, b, c: testing.SequentialTest(payoff="kcc").update(a, b).wealth,
        lambda a, b, c: structure.dependence_kernel(a).mean(),
        lambda a, b, c: metrics.odds_gap(a[:, 0] > 0, b, given=c),
        lambda a, b, c: metrics.nuisance_r2(a[:, 0], b, given=c),
    ],
    ids=["ccit", "sequential", "kcc", "structure", "odds_gap", "nuisance_r2"],
)
def test_the_other_methods_agree_with_the_cpu(measure):
    data = batch("labels", rows=1500)
    assert measure(*on_gpu(*data)) == pytest.approx(measure(*data), rel=0.01)


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_lightning_trains_and_audits(task, precision):
    weights = []
    for options in ({}, {"accelerator": "cuda", "devices": 1, "precision": precision}):
        module, auditor = FairnessModule(network(), task=task), AuditCallback()
        runner = trainer(max_epochs=3, callbacks=[auditor], **options)
        runner.fit(module, shortcut_loader(task))
        runner.test(module, shortcut_loader(task, seed=1), verbose=False)
        assert auditor.result.rejected
        weights.append(module.penalty.weight)
    assert_same(weights[1:], weights[:1], 0.05)


def test_audit_follows_the_model():
    model, loader = network(), shortcut_loader()
    expected = testing.audit(model, loader).statistic
    found = testing.audit(copy.deepcopy(model).cuda(), loader).statistic
    assert found == pytest.approx(expected, rel=0.01)
