"""Each part of the kernel tests' defaults, on a problem that goes wrong without it."""

import numpy as np
import pytest
from circe_torch.experiments.studies.problems import draw

from circe_torch.testing import kci


def periodic_link(rng):
    x, e, f = rng.normal(size=(3, 400))
    return x, np.sin(5 * x) + 1.2 * e, x + 0.8 * f


def sign_changes_along_one_of_many_columns(rng):
    c, (e, f) = rng.normal(size=(400, 8)), rng.normal(size=(2, 400))
    return e, f + 0.9 * np.sin(3 * c[:, 0]) * e, c


def linked_where_the_noise_is_small(rng):
    c, e, f = rng.normal(size=(3, 400))
    spread = np.where(c > -0.3, 6, 1)
    return spread * e, spread * f + 0.6 * e * (c <= -0.3), c


def linked_by_spread(rng):
    c, e, f = rng.normal(size=(3, 400))
    return 3 * c + e, 3 * c + e * f, c


DEPENDENT = {
    "the raw factor": periodic_link,
    "a weight for each column": sign_changes_along_one_of_many_columns,
    "evening the spread": linked_where_the_noise_is_small,
    "the nonlinear factor": linked_by_spread,
}


@pytest.mark.parametrize("needs", DEPENDENT)
def test_dependence_is_found_that_needs(needs):
    samples = (DEPENDENT[needs](np.random.default_rng(seed)) for seed in range(4))
    assert all(kci(a, b, given=c).rejected for a, b, c in samples)


def fine_ripple(rng):
    c = rng.uniform(size=(3000, 2))
    return *(0.6 * np.sin(40 * c[:, 0]) * np.sin(40 * c[:, 1]) + rng.normal(size=(2, 3000))), c


def kinks(rng):
    return draw("maximum-4d", 400, False, rng.integers(1000))


INDEPENDENT = {
    "the margin": kinks,
    "the neighbours' evidence": fine_ripple,
}


@pytest.mark.parametrize("needs", INDEPENDENT)
def test_no_alarm_is_raised_by_a_function_that_needs(needs):
    samples = (INDEPENDENT[needs](np.random.default_rng(seed)) for seed in range(8))
    results = [kci(a, b, given=c) for a, b, c in samples]
    assert sum(result.rejected for result in results) <= 1
    assert sum(result.inconclusive for result in results) >= 2
    assert all("More rows would help" in r.verdict for r in results if r.inconclusive)


def test_a_curve_among_many_columns_leaves_room_for_others_that_cannot_be_seen():
    rng = np.random.default_rng(0)
    c, (e, f) = rng.normal(size=(400, 18)), rng.normal(size=(2, 400))

    def bound(features, given):
        return kci(features, f, given=given).settings["features"]["missed_share"]

    assert bound(c[:, 0] ** 2 + e, c) > 0.15
    assert bound(c[:, 0] ** 2 + e, c[:, :2]) < 0.02
    assert bound(c[:, 0] + e, c) < 0.1
