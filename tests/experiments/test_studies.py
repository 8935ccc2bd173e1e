"""Each study at a small size, checked for the effect that it exists to show."""

import os
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
from circe_torch.experiments.studies import (
    car_insurance,
    clustering,
    hidden_digit,
    level_power,
    post_nonlinear,
    regression_bias,
    sachs,
    sequential,
    weight_lengthscale,
)
from circe_torch.experiments.studies.trials import data_seeds, named_tests


def table(findings, *index):
    rows, figures = findings
    assert all(figure.legends for figure in figures.values())
    return pd.DataFrame(rows).set_index(list(index))


def needs(folder):
    present = (Path(os.environ.get("CIRCE_DATA_DIR", "")) / folder).is_dir()
    return pytest.mark.skipif(not present, reason=f"no {folder} under CIRCE_DATA_DIR")


def test_power_exceeds_the_level():
    rates = table(level_power.against_rows(0, 4, [300], ["gcm"], ["circle"]), "hypothesis").rejected
    assert rates["null"] <= 0.25 < rates["alternative"]


def test_every_problem_gets_a_row():
    findings = level_power.by_problem(0, 1, 1, 150, ["gcm"], ["square", "extreme"])
    rates = table(findings, "hypothesis", "problem").rejected
    assert len(rates) == 4
    assert rates["alternative", "extreme"] == 1


def test_circe_rejects_true_nulls_where_split_kci_does_not():
    rates = table(regression_bias.run(0, 5, "circle", [100], [200], 100, 200), "test").rejected
    assert rates["SplitKCI"] <= 0.2
    assert rates["CIRCE"] >= 0.8


def test_the_statistic_follows_the_closed_form():
    findings = weight_lengthscale.run(0, 4, 1500, [100], 2.0, [0.3, 1.0])
    true = table(findings, "hypothesis", "test").sort_index().loc["alternative", "true means"]
    np.testing.assert_allclose(true.statistic, true.closed_form, rtol=0.2)


def test_a_hidden_digit_determines_the_nuisance_and_fools_the_test():
    _, coin, given = hidden_digit.hide(0, 100, 30)
    assert np.array_equal(np.floor(given * 2**30) % 2, coin)
    assert np.abs(given - hidden_digit.hide(0, 100, None).given).max() <= 2**-30
    rates = table(hidden_digit.run(0, 3, 200, [1, 30], ["gcm"]), "digit").rejected
    assert rates[1] < rates[30] == rates[0] == 1


def test_post_nonlinear_alternatives_get_the_smaller_p_values():
    assert table(post_nonlinear.run(0, 2, 200, [2], ["kci"]), "test").AUC_package["kci"] == 1


@pytest.mark.parametrize("graph", sachs.GRAPHS)
def test_sachs_triples_agree_with_d_separation(graph):
    dag = networkx.DiGraph(sachs.edges(graph))
    for x, y, given in sachs.independent_triples(graph):
        assert networkx.is_d_separator(dag, x, y, set(given))
    for x, y, given in sachs.dependent_triples(graph, 2, seed=0):
        assert not networkx.is_d_separator(dag, x, y, set(given))


@needs("sachs")
def test_sachs_scores_a_peer_above_chance():
    pytest.importorskip("causallearn")
    assert table(sachs.run(0, 30, 1, ["causallearn_fisherz"]), "graph").ROC_AUC.mean() > 0.55


def test_car_insurance_shuffles_within_companies_and_tests_by_zip_code(monkeypatch):
    rng = np.random.default_rng(0)
    risk, minority = rng.random(600), rng.random(600) < 0.5
    zips = pd.DataFrame({"zipcode": range(600), "state_risk": risk, "minority": minority})
    premium = 100 * risk + 20 * minority + 40 * rng.random(600)
    quotes = pd.concat(
        zips.assign(companies_name=base, combined_premium=base + premium) for base in (300, 500)
    )
    for null in car_insurance.simulated_nulls(quotes, range(1)):
        assert np.ptp(null.features) < 160
        assert np.corrcoef(null.features, null.given)[0, 1] > 0.7
    monkeypatch.setattr(car_insurance, "car_insurance", lambda state: quotes)
    found = table(car_insurance.run(0, 2, ["ca"], ["gcm"]), "state").loc["CA"]
    assert found.p_value < 0.01
    assert found.rejected <= 0.25


def test_sequential_stopping_time_is_the_published_one():
    found = table(sequential.gaussian(0, 20, 2000, [0.5], ["paper"]), "kernels").loc["paper"]
    assert found.rejected == 1
    assert found.mean_rows_used == pytest.approx(230, rel=0.2)


def test_sequential_finds_the_sphere_and_leaves_nulls_alone():
    assert table(sequential.spherical(0, 2, 3000, [3], ["hsic"]), "payoff").rejected.all()
    assert table(sequential.false_alarms(0, 2, 600), "test").rejected.mean() <= 0.2


def test_the_kernel_beats_k_means_when_cluster_means_are_equal():
    scores = table(clustering.run(0, 2), "data", "method").adjusted_Rand_index
    assert scores["zero-mean", "cluster"] > scores["zero-mean", "k-means"] + 0.1


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="tests must be one of"):
        named_tests(["kcit"])
    with pytest.raises(ValueError, match="trials"):
        data_seeds(0, 0)
