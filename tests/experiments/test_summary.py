import pytest
from circe_torch.experiments.figures import trade_off
from circe_torch.experiments.summary import compare, describe_job


def job(method, seed, shifted, weight=None, shortcut="linear", layer=None, p_value=0.5):
    return {
        "experiment": "task",
        "method": method,
        "seed": seed,
        "weight": weight,
        "selection": "last step",
        "metrics": {"test/mse": 2 - shifted, "shifted/mse": shifted},
        "audit": {"p_value": p_value, "rejected": p_value < 0.05, "effect_size": 0.1},
        "settings": {
            "seed": seed,
            "data": {"seed": seed, "shortcut": shortcut},
            "method": {"name": method, "weight": weight, "layer": layer, "tolerance": 0},
        },
    }


def test_seeds_are_averaged_and_the_gap_uses_shared_seeds():
    jobs = [
        *(job("erm", 0, 1.0), job("erm", 1, 1.4), job("erm", 2, 9.0)),
        *(job("circe", 0, 0.2, "auto", p_value=0.01), job("circe", 1, 0.4, "auto")),
        *(job("oracle", 0, 0.1), job("oracle", 1, 0.3)),
    ]
    (comparison,) = compare(jobs)
    row = comparison.table().set_index("method").loc["circe"]
    assert row["shifted/mse"] == "0.300 ± 0.141"
    assert row["gap closed"] == "90%"
    assert row["audit"] == "dependent in 1 of 2"


def test_jobs_with_other_settings_are_never_pooled():
    jobs = [
        *(job("circe", 0, 0.2, 1), job("circe", 0, 0.3, 1, layer="2"), job("circe", 0, 0.4, 10)),
        job("erm", 0, 0.5, shortcut="cone"),
    ]
    linear, cone = compare(jobs)
    assert (linear.title, cone.title) == ("task data.shortcut=linear", "task data.shortcut=cone")
    assert list(linear.table()["shifted/mse"]) == ["0.200", "0.300", "0.400"]


def test_a_repeated_job_counts_once():
    (comparison,) = compare([job("erm", 0, 1.0), job("erm", 0, 1.0)])
    assert list(comparison.table()["seeds"]) == [1]


def test_a_curve_runs_through_the_weights_in_order():
    (comparison,) = compare([job("gcm", 0, 1 / weight, weight) for weight in (10, 2, 100)])
    (curve,) = trade_off(comparison).axes[0].lines
    assert curve.get_ydata() == pytest.approx([0.5, 0.1, 0.01])


@pytest.mark.parametrize(("r2", "warned"), [(0.0, True), (0.5, False)])
def test_a_model_that_is_no_better_than_a_constant_is_called_so(r2, warned):
    results = job("adversarial", 0, 1.0, 1)
    results["metrics"]["test/r2"], results["audit"]["verdict"] = r2, "No dependence found."
    assert ("no better than a constant" in describe_job(results)) == warned
