import io
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from circe_torch.kernels import Custom, Gaussian, Laplace, Linear
from circe_torch.testing import SequentialTest
from circe_torch.testing.sequential import strata
from circe_torch.testing.sequential.bets import STRATEGIES, mixture

REFERENCE = Path(__file__).parents[1] / "reference"
PAYOFFS = ["hsic", "coco", "kcc", "tanh", "sine", "rank", "predictive"]


def oracle(name):
    return json.loads((REFERENCE / f"skit_{name}.json").read_text())


def kernels_of(case):
    def kernel(gamma):
        return (
            Laplace(1 / gamma) if "L1" in case.get("kernel", "") else Gaussian((2 * gamma) ** -0.5)
        )

    return {"feature_kernel": kernel(case["gamma_x"]), "nuisance_kernel": kernel(case["gamma_y"])}


def gaussian_stream(rows, slope, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, rows))
    return x, slope * x + noise


def wealth(stream):
    return np.exp(stream.history[1])


def saved(stream):
    file = io.BytesIO()
    torch.save(stream.state_dict(), file)
    return file.getvalue()


@pytest.mark.parametrize("bet", STRATEGIES)
@pytest.mark.parametrize("case", oracle("hsic")["cases"], ids=lambda case: case["name"])
def test_hsic_wealth_matches_the_authors(case, bet):
    stream = SequentialTest(payoff="hsic", bet=bet, **kernels_of(case)).update(case["x"], case["y"])
    np.testing.assert_allclose(wealth(stream), case[f"wealth_{bet}"], rtol=1e-5)
    assert stream.rejected_at == case[f"observations_at_rejection_{bet}"]
    assert stream.p_value == pytest.approx(min(1, 1 / wealth(stream).max()))
    assert stream.result().rejected == stream.rejected


@pytest.mark.parametrize("payoff", ["coco", "kcc"])
def test_canonical_payoffs_are_twice_the_authors_corrected_ones(payoff):
    case = oracle("coco_kcc")
    theirs = np.array(case[payoff]["payoff_corrected"])
    their_wealth = np.exp(mixture(theirs.tolist(), ())[0])
    np.testing.assert_allclose(their_wealth, case[payoff]["wealth_mixture_corrected"], rtol=1e-9)
    stream = SequentialTest(payoff=payoff, bet="mixture", **kernels_of(case))
    stream.update(case["x"], case["y"])
    np.testing.assert_allclose(stream.history[1], mixture((2 * theirs).tolist(), ())[0], atol=1e-7)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_tanh_wealth_matches_the_authors(kernel):
    case = oracle("symmetry")
    kernels = kernels_of(case) if kernel == "rbf" else dict.fromkeys(kernels_of(case), Linear(1.0))
    stream = SequentialTest(payoff="tanh", bet="ons", **kernels).update(case["x"], case["y"])
    np.testing.assert_allclose(wealth(stream), case[kernel]["wealth_ons"], rtol=1e-7)


def test_a_minibatch_pays_the_witness_on_real_pairs_less_crossed_ones():
    x, y = (torch.tensor(column) for column in gaussian_stream(40, 1.0))
    k, m, payoffs = Gaussian(1.0)(x), Gaussian(1.0)(y), []
    for n in range(5, 40, 5):
        centring = torch.eye(n, dtype=torch.float64) - 1 / n
        norm = (k[:n, :n] @ centring @ m[:n, :n] @ centring).trace().sqrt()
        g = k[n : n + 5, :n] @ centring @ m[:n, n : n + 5] / norm
        payoffs.append(float(g.trace() / 5 - (g.sum() - g.trace()) / 20))
    kernels = {"feature_kernel": Gaussian(1.0), "nuisance_kernel": 4 * Gaussian(1.0)}
    stream = SequentialTest(payoff="hsic", bet="mixture", batch_size=5, **kernels).update(x, y)
    np.testing.assert_allclose(stream.history[1], mixture(payoffs, ())[0], atol=1e-10)


@pytest.mark.parametrize("payoff", ["hsic", "coco", "kcc"])
def test_low_rank_witness_earns_what_the_exact_one_does(payoff, monkeypatch):
    x, y = gaussian_stream(1024, 0.6)
    low_rank = SequentialTest(payoff=payoff).update(x, y).log_wealth
    monkeypatch.setattr(strata, "EXACT_ROWS", 2048)
    exact = SequentialTest(payoff=payoff).update(x, y).log_wealth
    assert low_rank != exact
    assert low_rank == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(
    "settings",
    [{"payoff": payoff} for payoff in PAYOFFS]
    + [{"payoff": "hsic", "batch_size": 7, "bet": "mixture"}],
    ids=str,
)
def test_cutting_saving_and_resuming_change_nothing(settings):
    rng = np.random.default_rng(0)
    x, y = gaussian_stream(1500, 0.5)
    features = pd.DataFrame(
        {"x": x, "count": rng.poisson(2, 1500), "text": rng.choice(list("abc"), 1500)}
    )
    given = rng.choice(["common", "rare"], 1500, p=[0.9, 0.1])
    whole = SequentialTest(**settings).update(features, y, given=given)
    pieces = SequentialTest(**settings)
    for rows in np.split(np.arange(1500), [0, 1, 2, 5, 101, 101, 600, 601, 777, 1300]):
        state = torch.load(io.BytesIO(saved(pieces)), weights_only=True)
        pieces = SequentialTest(**settings)
        pieces.load_state_dict(state)
        pieces.update(features.iloc[rows], y[rows], given=given[rows])
    assert np.array_equal(pieces.history, whole.history)
    assert whole.rejected
    assert (pieces.n, pieces.rejected_at) == (1500, whole.rejected_at)


def test_single_values_and_other_units_give_the_same_wealth():
    x, y = gaussian_stream(60, 1.0)
    expected, stream = SequentialTest().update(x, y), SequentialTest()
    for a, b in zip(x.tolist(), torch.tensor(y), strict=True):
        stream.update(a, b)
    assert stream.wealth == expected.wealth
    assert SequentialTest().update(1e-6 * x, y + 1e6).wealth == pytest.approx(expected.wealth)


@pytest.mark.parametrize("payoff", PAYOFFS)
def test_swapping_a_rounds_nuisance_values_negates_the_gain(payoff):
    """This is what makes the bet fair, before and after the witness turns low-rank."""
    x, y = gaussian_stream(602, 0.5)
    stream = SequentialTest(payoff=payoff)
    for n in 100, 600:
        stream.update(x[stream.n : n], y[stream.n : n])
        gains = []
        for order in [n, n + 1], [n + 1, n]:
            copy = SequentialTest(payoff=payoff)
            copy.load_state_dict(stream.state_dict())
            gains.append(copy.update(x[n : n + 2], y[order]).wealth / stream.wealth - 1)
        assert gains[0] != 0
        assert gains[0] == pytest.approx(-gains[1])


def test_false_alarms_are_rare_under_drift_and_ties():
    alarms = 0
    for seed in range(30):
        x, y = gaussian_stream(200, 0, seed)
        drift = np.repeat(np.arange(100), 2) / 10
        alarms += (
            SequentialTest(0.1, payoff="rank").update((x + drift).round(), y + drift > 5).rejected
        )
    assert alarms <= 6


def test_given_monitors_equalised_odds():
    rng = np.random.default_rng(0)
    target = rng.integers(0, 2, 1500)
    group = rng.random(1500) < 0.2 + 0.6 * target
    score = 2 * target + rng.normal(size=1500)
    assert SequentialTest().update(score, group).rejected
    assert not SequentialTest().update(score, group, given=target).rejected
    assert SequentialTest().update(score + group, group, given=target).rejected


@pytest.mark.parametrize("payoff", ["hsic", "kcc", "rank"])
def test_a_constant_start_and_a_jump_do_not_blind_the_test(payoff):
    x, y = gaussian_stream(4000, 1.0)
    stream = SequentialTest(payoff=payoff).update(np.zeros(1100), y[:1100])
    assert (stream.wealth, stream.p_value) == (1, 1)
    assert stream.update(1e4 + x, y).rejected


def test_memory_is_bounded_and_wealth_does_not_overflow():
    x, y = gaussian_stream(50_000, 3.0)
    stream = SequentialTest().update(x[:8192], y[:8192])
    early = len(saved(stream))
    stream.update(x[8192:], y[8192:])
    assert len(saved(stream)) < 1.2 * early
    assert stream.log_wealth > 1000
    assert math.isfinite(stream.wealth)
    assert stream.p_value > 0
    assert stream.history[0][-1] == 50_000
    assert stream.plot().axes[0].lines[0].get_ydata()[-1] == stream.log_wealth / math.log(10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 0}, "alpha"),
        ({"payoff": "mmd"}, "payoff must be one of"),
        ({"bet": "all"}, "bet must be one of"),
        ({"batch_size": 1}, "batch_size"),
        ({"payoff": "rank", "batch_size": 4}, "only for pairs"),
        ({"payoff": "hsic", "feature_kernel": Linear()}, "needs bounded kernels"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        SequentialTest(**settings)


def test_a_refused_update_leaves_no_trace():
    x, y = gaussian_stream(20, 1.0)
    stream = SequentialTest().update(x, y, given=x > 0)
    before = saved(stream)
    for arguments, given, message in [
        ((x, y[:5]), x > 0, "nuisance has 5 rows"),
        ((x, np.where(x > 0, np.nan, y)), x > 0, "nuisance holds NaN"),
        ((np.column_stack([x, x]), y), x > 0, "features has 2 columns"),
        ((x, y), x, "given must hold class labels"),
        ((x, y), None, "given"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.update(*arguments, given=given)
    with pytest.raises(ValueError, match="alpha"):
        stream.load_state_dict(SequentialTest(0.5).update(x, y).state_dict())
    assert saved(stream) == before


def test_a_custom_kernel_resumes():
    x, y = gaussian_stream(300, 1.0)
    settings = {"payoff": "tanh", "feature_kernel": Custom(lambda a, b: (1 + a @ b.T) ** 2)}
    resumed = SequentialTest(**settings)
    resumed.load_state_dict(SequentialTest(**settings).update(x[:99], y[:99]).state_dict())
    assert resumed.update(x[99:], y[99:]).wealth == SequentialTest(**settings).update(x, y).wealth


@pytest.mark.parametrize("rows", [60, 400, 5000])
def test_rows_sorted_by_group_are_said_to_hide_the_gap(rows):
    group = np.arange(rows) >= rows // 2
    noise, other = np.random.default_rng(0).normal(size=(2, rows))
    result = SequentialTest().update(5 * group + noise, group).result()
    assert (result.rejected, result.inconclusive) == (False, True)
    assert "in order of nuisance" in result.verdict
    assert not SequentialTest().update(noise, other > 1).result().inconclusive
