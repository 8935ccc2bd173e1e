import math

import dense
import numpy as np
import pytest
import torch
from circe_torch.experiments.studies.problems import draw
from sklearn.ensemble import HistGradientBoostingRegressor

from circe_torch import ConditionalMeanEmbedding
from circe_torch.kernels import Gaussian, Laplace, Linear
from circe_torch.testing import gcm, hsic, kci, sensitivity, split_kci, weighted_gcm
from circe_torch.testing.kernel.factors import Factor
from circe_torch.testing.kernel.split import split_rows
from circe_torch.testing.kernel.statistic import BlockSums, Term


@pytest.fixture
def reference(oracle):
    return oracle("split_kci.json")


def as_in_the_paper(run, reference, orders=(slice(None), slice(None)), **settings):
    fit, batch = ({k: np.array(v) for k, v in reference[rows].items()} for rows in ("fit", "batch"))
    return run(
        batch["features"],
        batch["nuisance"],
        given=batch["given"],
        test_share=1.0,
        weight_kernel=Gaussian(1.2),
        feature_embedding=ConditionalMeanEmbedding(Gaussian(1.5), Gaussian(1.2), 0.1),
        nuisance_embedding=ConditionalMeanEmbedding(Gaussian(0.8), Gaussian(1.2), 0.1),
        extra_features=(fit["features"][orders[0]], fit["given"][orders[0]]),
        extra_nuisance=(fit["nuisance"][orders[1]], fit["given"][orders[1]]),
        **settings,
    )


def test_kci_matches_the_authors(reference):
    expected = reference["kci"]
    assert as_in_the_paper(kci, reference).statistic == pytest.approx(expected["u_statistic"], 1e-5)
    gamma = as_in_the_paper(kci, reference, null="gamma")
    assert gamma.statistic == pytest.approx(expected["centered_biased"], 1e-5)
    assert gamma.chance_p_value == pytest.approx(expected["gamma_p_value"], 1e-5)


def test_split_kci_matches_the_authors(reference):
    expected = reference["split_kci"]
    in_turn = [np.ravel(expected[halves], "F") for halves in ("feature_halves", "nuisance_halves")]
    result = as_in_the_paper(split_kci, reference, in_turn)
    assert result.statistic == pytest.approx(expected["u_statistic"], 1e-5)


def test_hoeffding_follows_its_formula_and_refuses_unbounded_kernels(reference):
    result = as_in_the_paper(kci, reference, null="hoeffding")
    exponent = 2 * 16 * reference["kci"]["u_statistic"] ** 2 / 64
    assert -math.log(result.chance_p_value) == pytest.approx(exponent, 1e-4)
    a, b, c = draw("square", 60, False)
    with pytest.raises(ValueError, match="bounded kernels"):
        kci(a, b, given=c, null="hoeffding", weight_kernel=Linear())


def test_the_statistic_converges_to_its_closed_form(normal):
    tau, beta, scale = 0.7, 1.5, 0.8
    c, e, f = normal(3, 60_000)
    a, b = c.cos() + tau * e, c + tau * (e * (beta * c).sin() + f * (beta * c).cos())
    known = [
        ConditionalMeanEmbedding(Linear(1.0), sampler=mean) for mean in (torch.cos, torch.clone)
    ]
    result = split_kci(
        a,
        b,
        given=c,
        weight_kernel=Gaussian(scale),
        feature_embedding=known[0],
        nuisance_embedding=known[1],
    )
    spread = scale**2 + 2
    closed_form = (
        tau**4 / 2 * scale / spread**0.5 * math.exp(-(beta**2)) * math.expm1(2 * beta**2 / spread)
    )
    assert result.statistic == pytest.approx(closed_form, 0.05)


@pytest.mark.parametrize("widths", [(1, 2, 3), (5, 2, 1), (30, 30, 30)])
def test_block_sums_equal_the_dense_sums(widths, normal):
    groups = (normal(300).abs() * 20).long().unique(return_inverse=True)[1]
    split = split_rows(normal(300), groups, seed=0)
    factors = [Factor("", normal(300, width), normal(width).sign()) for width in widths]
    summands = math.prod((factor.features * factor.signs) @ factor.features.T for factor in factors)
    members = torch.nn.functional.one_hot(split.blocks).double()
    assert torch.allclose(
        BlockSums(split).pair_sums(Term(*factors)), members.T @ summands @ members
    )


def test_the_permutation_statistic_is_the_u_statistic(normal):
    a, b, c = normal(90, 1), torch.arange(90) % 2, (torch.arange(90) // 7 % 3).double()[:, None]
    a = (a > 0).double()
    residuals = [
        2 * (x - torch.stack([x[c[:, 0] == k].mean() for k in c[:, 0]]))
        for x in (a[:, 0], b.double())
    ]
    grams = [r.outer(r) / r.var(correction=0) / 1.3 for r in residuals]
    expected = dense.u_statistic(grams[0] * grams[1], dense.gaussian(c, c, 1.0))
    result = kci(a, b, given=c, weight_kernel=Gaussian(1.0))
    assert result.settings["null"] == "permutation"
    assert result.statistic == pytest.approx(expected.item(), 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"test_share": 0.5},
        {"null": "gamma"},
        {"weight_kernel": "tuned"},
        {"weight_kernel": Laplace()},
        {
            "feature_embedding": [
                ConditionalMeanEmbedding(given_kernel=k) for k in (Gaussian(), Laplace())
            ]
        },
        {
            "nuisance_embedding": ConditionalMeanEmbedding(
                Linear(), regressor=HistGradientBoostingRegressor(max_iter=30)
            )
        },
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_option_tells_dependence_from_none(settings, normal):
    c, e, f = normal(3, 400)
    assert split_kci(c.sin() + e, c + f + e, given=c, **settings).p_value < 0.01
    assert split_kci(c.sin() + e, c + f, given=c, **settings).p_value > 0.05


def test_the_papers_rule_tests_fewer_rows_when_regressions_are_poor(normal):
    c, e, f = normal(3, 150)
    stiff = ConditionalMeanEmbedding(Linear(), Gaussian(5.0), 10.0)
    settings = {
        "given": c,
        "test_share": "auto",
        "feature_embedding": stiff,
        "nuisance_embedding": stiff,
    }
    assert split_kci(e, f, **settings).settings["rows_tested"] == 75
    assert split_kci(c**2 + 0.1 * e, c**2 + 0.1 * f, **settings).settings["rows_tested"] == 15


def test_signal_that_both_regressions_miss_is_not_called_dependence(normal):
    c, (e, f) = normal(3000, 4), normal(2, 3000)
    a, b = (2 * c.amax(1) + 0.3 * noise for noise in (e, f))
    result = split_kci(a, b, given=c)
    assert not result.rejected
    assert not gcm(a, b, given=c).rejected


def test_large_groups_are_not_mistaken_for_a_poor_regression(normal):
    for _ in range(5):
        places = torch.arange(4000) // 40
        c, e, f = normal(3, 100)[:, places]
        a = c + e + 0.3 * normal(4000)
        assert kci(a, c + e + f, given=c, groups=places).p_value < 0.005


def test_extra_rows_join_the_regressions():
    (a, b, c), more = draw("interaction", 60, False), draw("interaction", 500, False, seed=1)
    extras = {"extra_features": (more[0], more[2]), "extra_nuisance": (more[1], more[2])}
    result = split_kci(a, b, given=c, **extras)
    assert result.settings["features"]["regression_rows"] == [280, 280]
    assert result.regression_quality["features"] == pytest.approx(0.83, abs=0.06)


def test_weights_see_a_covariance_that_cancels():
    a, b, c = draw("oscillating", 800, True)
    assert not gcm(a, b, given=c).rejected
    assert weighted_gcm(a, b, given=c).rejected
    assert weighted_gcm(a, b, given=c, weights="estimated").rejected
    assert split_kci(a, b, given=c).rejected


def test_gcm_is_the_studentised_covariance(normal):
    e, f = normal(2, 100)
    products = (e - e.mean()) * (f + e - (f + e).mean())
    expected = products.sum() / (products.square().sum() * (1 + 1 / 99)).sqrt()
    assert gcm(e, f + e).statistic == pytest.approx(expected.item(), 1e-6)


def test_wide_features_and_many_classes(normal):
    classes, e, f = torch.arange(3000) % 1000, normal(3000), normal(3000)
    means = normal(1000, 300)[classes]
    features = means + normal(3000, 300) + e[:, None]
    for run in (split_kci, kci):
        assert run(features, means[:, 0] + f, given=classes).p_value > 0.01
        assert run(features, means[:, 0] + f + e, given=classes).rejected
    assert hsic(means[:, 0] + e, classes).rejected


def test_the_effect_size_is_the_squared_partial_correlation(normal):
    c, e, f = normal(3, 5000)
    result = split_kci(c + e, c.sin() + 0.6 * e + 0.8 * f, given=c)
    assert result.effect_size == pytest.approx(0.36, abs=0.03)
    assert result.regression_quality["features"] == pytest.approx(0.5, abs=0.03)


def test_the_profile_shows_where_the_dependence_sits(normal):
    c, e, f = normal(3, 1000)
    result = kci(e, f + e * (c > 0.7), given={"$noise$": normal(1000), r"$\age$": c})
    assert result.profile.column == r"$\age$"
    assert result.profile.effect_sizes[-1] > 0.3 > 0.1 > max(result.profile.effect_sizes[:5])
    result.plot().draw_without_rendering()


def test_the_verdict_claims_no_proof(normal):
    text = str(
        split_kci({"score": normal(100)}, {"age": normal(100)}, given={"label": normal(100)})
    )
    assert "score and age are independent, once label is accounted for" in text
    assert "does not prove" in " ".join(text.split())


def test_sensitivity_tells_a_firm_verdict_from_a_borderline_one(normal):
    e, f = normal(2, 200)
    assert sensitivity(e, f + e, seeds=2).stable
    f = f - e * (e @ f) / (e @ e)
    assert "not stable" in str(sensitivity(e, f + 0.21 * e, given=normal(200), seeds=4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"null": "normal"}, "null must be one of"),
        ({"null": "permutation"}, "needs class labels"),
        ({"test_share": 1.5}, "test_share must be"),
        ({"test_share": 1.0}, "would have 0 rows"),
        ({"weight_kernel": "best"}, "weight_kernel must be"),
        ({"draws": 0}, "draws must be"),
        ({"extra_features": ([1.0], [[1.0, 2.0]])}, "in extra_features: given has 2 columns"),
    ],
)
def test_bad_settings_are_named(settings, message):
    a, b, c = draw("square", 60, False)
    with pytest.raises(ValueError, match=message):
        kci(a, b, given=c, **settings)
