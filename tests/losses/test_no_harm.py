"""Short, seeded versions of the problems on which a penalty can ruin a model."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
from circe_torch.experiments.data.stress import CASES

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
        ("fifty-columns", {"steps": 1000}, 0.8),
        ("tight-shortcut", {"steps": 1000}, 0.55),
        ("small-batches", {"steps": 2000}, 0.45),
        ("long-run", {"steps": 2500, "learning_rate": 1e-2}, 0.45),
        ("long-run", {"steps": 300}, 0.4),
        ("long-run", {"steps": 800, "optimizer": "sgd"}, 0.4),
        ("ten-columns", {"steps": 800, "layer": "hidden"}, 0.5),
    ],
)
def test_a_shortcut_is_dropped(name, changes, most):
    """Plain training's shifted squared error is above 1 on all of these, and the best is 0.2."""
    assert score(name, **changes) < most
