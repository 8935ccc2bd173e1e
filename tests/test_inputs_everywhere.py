"""The same rows mean the same through every way in, and no option is silently ignored."""

import json

import pandas as pd
import polars as pl
import pytest
import torch

from circe_torch import CIRCE, GCM, HSCIC, KCI, AutoWeight, as_numbers
from circe_torch.cli.main import main
from circe_torch.kernels import Delta, Gaussian
from circe_torch.testing import kci, split_kci

PENALTIES = pytest.mark.parametrize("make", [CIRCE, GCM, HSCIC])


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@PENALTIES
def test_whole_number_ages_give_one_penalty_from_any_start_and_in_any_dtype(make):
    ages, target = torch.randint(81, (1000,)), torch.randint(2, (1000,))
    free = target + torch.randn(1000)

    def values(b):
        penalty = make().fit(b, given=target)
        return [penalty(a, b, given=target).item() for a in (free, free + ages / 20)]

    without, with_age = values(ages)
    assert values(ages + 18) == pytest.approx([without, with_age], rel=1e-3)
    assert values(ages.float()) == pytest.approx([without, with_age], rel=1e-3)
    assert with_age > 3 * abs(without)
    assert with_age > 0.5 * values(as_numbers(ages))[1]


@PENALTIES
@pytest.mark.parametrize("sites", [20, 300])
def test_a_penalty_sees_site_codes_that_look_like_amounts(make, sites):
    site, target = torch.randint(sites, (1500,)), torch.randint(2, (1500,))
    free, codes = target + 0.5 * torch.randn(1500), site + 101
    penalty = make().fit(codes, given=target)
    without, with_site = (penalty(a, codes, given=target) for a in (free, free + 2 * (site % 2)))
    assert with_site > 1.5 * without if make is HSCIC else with_site > 10 * without.abs()


def test_codes_that_given_determines_add_nothing():
    site, age = torch.arange(1500) % 300, torch.randn(1500)
    nuisance = {"site": site, "age": age}
    assert CIRCE().fit(nuisance, given=site)(age, nuisance, given=site) > 0.3


def test_a_penalty_matches_a_frames_columns_by_name():
    x, y = torch.randn(2, 200)
    frame = pl.DataFrame({"x": x.numpy(), "y": 100 * y.numpy()})
    penalty = CIRCE().fit(frame)
    assert penalty(x, frame[["y", "x"]]) == penalty(x, frame)


@pytest.mark.parametrize("ridge", [0.1, 30.0])
def test_hscic_honours_its_ridge_with_classes(ridge):
    a, b = torch.randn(2, 60, 1, dtype=torch.float64)
    c, kernel = (torch.arange(60) % 4).clamp_max(2), Gaussian(1.0)
    penalty = HSCIC(feature_kernel=kernel, nuisance_kernel=kernel, ridge=ridge).fit(b, given=c)
    a = (a - a.mean()) / a.std(correction=0)
    given = Delta()(c) + 1e7  # so large a constant is a free intercept
    w = torch.linalg.solve(given + ridge * torch.eye(60), given)
    aw, bw = kernel(a) @ w, kernel(b) @ w
    rows = (w * ((kernel(a) * kernel(b)) @ w - 2 * aw * bw)).sum(0)
    rows += (w * aw).sum(0) * (w * bw).sum(0)
    assert penalty(a, b, given=c).item() == pytest.approx(rows.mean().item(), rel=1e-4)


def test_kci_honours_its_ridge_with_classes():
    c, b = torch.arange(60) % 3, torch.randn(60)
    weak, strong = (KCI(ridge=ridge).fit(b, given=c) for ridge in (0.01, 100.0))
    assert (weak.ridge_, strong.ridge_) == (0.01, 100.0)
    assert weak(b, b, given=c) != strong(b, b, given=c)


@pytest.mark.parametrize("effect", [lambda b: b.float(), lambda b: (b % 2).float()])
def test_training_removes_a_whole_number_shortcut_whether_amount_or_code(effect):
    codes = torch.randint(20, (4000,))
    cue = (effect(codes) - effect(codes).mean()) / effect(codes).std()
    target = cue + 0.5 * torch.randn(4000)
    inputs, model = torch.stack([target + 0.5 * torch.randn(4000), cue], 1), torch.nn.Linear(2, 1)
    penalty = AutoWeight(CIRCE()).fit(codes + 101, given=target)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    weights = []
    for rows in torch.randint(4000, (400, 128)):
        output = model(inputs[rows])[:, 0]
        loss = (output - target[rows]).square().mean()
        optimizer.zero_grad()
        (loss + penalty(output, codes[rows] + 101, given=target[rows])).backward()
        optimizer.step()
        weights.append(model.weight[0].tolist())
    honest, shortcut = torch.tensor(weights[200:]).mean(0)  # without the penalty, 0.5 each
    assert honest > 0.7 > 0.1 > abs(shortcut)


def test_a_refit_keeps_new_text_labels_apart():
    penalty = CIRCE().fit(["a", "b"] * 20).refit(["c", "d", "a", "a"] * 10)
    assert penalty.fitted().schema.encode(["d", "c"]).flatten().tolist() == [3, 2]


def test_an_unfitted_feature_kernel_is_used():
    a, b = torch.randn(2, 100)
    chosen, fitted, default = (
        CIRCE(feature_kernel=kernel, normalize=False).fit(b)(a + b, b).item()
        for kernel in (Gaussian(), Gaussian().fit((a + b)[:, None]), None)
    )
    assert chosen == pytest.approx(fitted)
    assert chosen != pytest.approx(default, rel=0.1)


def test_hospital_codes_give_one_answer_from_a_file_and_from_arrays(tmp_path, capsys):
    hospital, outcome = torch.randint(101, 121, (400,)), torch.randint(2, (400,))
    score = (outcome + 0.7 * (hospital % 2) + torch.randn(400)).double()
    frame = pd.DataFrame({"score": score, "hospital": hospital, "outcome": outcome})
    frame.to_csv(tmp_path / "scores.csv", index=False)
    question = "--features score --nuisance hospital --given outcome --json"
    main([str(tmp_path / "scores.csv"), *question.split()])
    from_file = json.loads(capsys.readouterr().out)
    from_arrays = split_kci(score, hospital, given=outcome)
    assert from_arrays.rejected
    assert from_file["p_value"] == from_arrays.p_value
    assert from_file["statistic"] == pytest.approx(from_arrays.statistic)


@pytest.mark.parametrize("test", [split_kci, kci])
@pytest.mark.parametrize("option", [{"test_share": 0.5}, {"weight_kernel": "tuned"}], ids=str)
def test_a_split_is_honoured_with_classes(test, option):
    a, b = torch.randn(2, 200)
    assert test(a, b, given=torch.arange(200) % 2, **option).settings["rows_tested"] == 100
