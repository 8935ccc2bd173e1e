"""The same rows mean the same through every way in, and no option is silently ignored."""

import polars as pl
import pytest
import torch

from circe_torch import CIRCE, GCM, HSCIC, KCI, as_numbers
from circe_torch.kernels import Delta, Gaussian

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
