"""Short, seeded versions of the problems on which a penalty can ruin a model."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from circe_torch.experiments.data.stress import CASES, random_problem

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts" / "benchmarks"))
import harm

pytestmark = pytest.mark.filterwarnings("ignore:the features still depend")


def score(name, method="loop", **changes):
    return harm.score(replace(CASES[name], **changes), 0, method)


def test_rare_positives_keep_their_ranking():
    assert score("rare-positives", steps=800, learning_rate=5e-3) > 0.88


def test_label_noise_does_not_invert_the_shortcut():
    assert score("label-noise", steps=800) > 0.9


def test_a_balanced_sampler_loses_nothing():
    assert (
        score("balanced-sampler", steps=600) > score("balanced-sampler", "plain", steps=600) - 0.02
    )


@pytest.mark.parametrize(
    ("name", "changes", "most"),
    [
        ("ten-columns", {"steps": 700}, 0.35),
        ("fifty-columns", {"steps": 1000}, 0.55),
        ("tight-shortcut", {"steps": 1000}, 0.55),
        ("small-batches", {"steps": 2000}, 0.45),
        ("long-run", {"steps": 2500, "learning_rate": 1e-2}, 0.45),
        ("long-run", {"steps": 300}, 0.4),
        ("long-run", {"steps": 800, "optimizer": "sgd"}, 0.4),
        ("long-run", {"steps": 800, "layer": "hidden"}, 0.55),
    ],
)
def test_a_shortcut_is_dropped(name, changes, most):
    """Plain training's shifted squared error is above 1 on all of these, and the best is 0.2."""
    assert score(name, **changes) < most


def test_a_strong_push_traps_no_rows_in_the_troughs_of_its_sines():
    assert harm.score(replace(CASES["tight-shortcut"], steps=1000), 3, "loop") < 0.6


def test_random_problems_have_classes_as_rare_as_they_say():
    problems = map(random_problem, range(100))
    binary = [each for each in problems if each.kind == "binary" and each.facts["rarest"]]
    assert min(each.facts["rarest"] for each in binary) < 0.01
    torch.manual_seed(0)
    for problem in binary[:5]:
        share = problem.draw(20_000, False).target.float().mean().item()
        assert share == pytest.approx(problem.facts["rarest"], abs=0.01)
