import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV

from circe_torch import InvariantHead, metrics, trade_off
from circe_torch.invariance import linear
from circe_torch.tasks import find_task


def numbers(n=4000, shifted=False, seed=0):
    """Without the second feature, the least squared error is 0.2."""
    target, blur, noise, other = torch.randn(4, n, generator=torch.Generator().manual_seed(seed))
    cue = (other if shifted else target) + 0.2 * noise
    return torch.stack([target + 0.5 * blur, cue], 1), cue, target


def classes(k=2, n=4000, agreement=0.9, noise=0.0, clarity=2.0, seed=0):
    torch.manual_seed(seed)
    truth, other, mistake = torch.randint(k, (3, n))
    colour = truth.where(torch.rand(n) < agreement, other)
    features = torch.hstack(
        [clarity * torch.eye(k)[truth] + torch.randn(n, k), torch.eye(k)[colour]]
    )
    return features, colour, mistake.where(torch.rand(n) < noise, truth)


def fitted(task, rows, **options):
    features, nuisance, target = rows
    return InvariantHead(task=task, **options).fit(features, nuisance, given=target)


def shifted_loss(head, rows):
    return find_task(head.task).losses(head(rows[0]), rows[2]).mean()


def test_ridge_regression_is_scikit_learns_leave_one_out():
    torch.manual_seed(0)
    inputs = torch.randn(60, 20).double()
    targets = inputs[:, :1] + torch.randn(60, 1)
    components = linear.principal_components(inputs)
    model, held_out = linear.ridge_regression(components, targets)
    alphas = (linear._RIDGES * components.variances.sum()).numpy()
    oracle = RidgeCV(alphas, store_cv_results=True).fit(inputs, targets[:, 0])
    assert model.weight[:, 0].numpy() == pytest.approx(oracle.coef_, abs=1e-5)
    assert (held_out - targets).square().mean() == pytest.approx(-oracle.best_score_, rel=1e-5)


def test_with_nothing_to_remove_the_head_is_logistic_regression():
    features, colour, target = classes(agreement=0)
    oracle = LogisticRegression().fit(features, target).decision_function(features)
    logits = fitted("binary", (features, colour, target))(features)[:, 0]
    assert np.corrcoef(logits, oracle)[0, 1] > 0.995
    assert logits.std() == pytest.approx(oracle.std(), rel=0.1)


def test_a_shortcut_mixed_into_64_features_is_removed():
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(64, 64)).Q
    train, test = (
        (torch.hstack([x, torch.randn(len(x), 62)]) @ rotation, z, y)
        for x, z, y in (numbers(), numbers(shifted=True, seed=1))
    )
    assert shifted_loss(fitted("regression", train, tolerance=1), test) > 1.3
    assert shifted_loss(fitted("regression", train), test) < 0.26


@pytest.mark.parametrize(("task", "k"), [("binary", 2), ("multiclass", 2), ("multiclass", 5)])
def test_a_classifier_matches_one_that_never_saw_the_shortcut(task, k):
    test = classes(k, agreement=0, seed=1)
    oracle = shifted_loss(fitted(task, classes(k, agreement=0)), test)
    assert shifted_loss(fitted(task, classes(k), tolerance=1), test) > 1.5 * oracle
    assert shifted_loss(fitted(task, classes(k)), test) < 1.1 * oracle


def test_wrong_labels_do_not_turn_the_shortcut_round():
    head = fitted("multiclass", classes(10, noise=0.1, clarity=5))
    features, _, target = classes(10, agreement=0, clarity=5, seed=1)
    assert (head(features).argmax(1) == target).float().mean() > 0.93


def test_a_nuisance_may_be_known_for_a_tenth_of_the_rows():
    features, cue, target = numbers(20_000)
    head = fitted(
        "regression", (features, cue.where(torch.arange(20_000) % 10 == 0, torch.nan), target)
    )
    assert shifted_loss(head, numbers(shifted=True, seed=1)) < 0.3


def test_another_models_scores_are_corrected():
    def scores(features):
        return 2 * features[:, :2].diff() + 3 * features[:, 2:].diff()

    features, colour, target = classes(agreement=0.5)
    head = InvariantHead(task="binary").fit(features, colour, given=target, scores=scores(features))
    features, colour, target = classes(n=20_000, agreement=0.5, seed=1)
    outputs = scores(features), head(features, scores(features))
    before, after = (metrics.odds_gap(each > 0, colour, given=target) for each in outputs)
    assert before > 0.4
    assert after < 0.05
    with pytest.raises(ValueError, match="pass them here too"):
        head(features)


def test_demographic_parity():
    features, colour, target = classes(agreement=0.4)
    head = fitted("binary", (features, colour, target), conditional=False)
    assert metrics.parity_gap(target, colour) > 0.35
    assert metrics.parity_gap(head(features) > 0, colour) < 0.08


def test_a_frame_with_text_survives_a_state_dict():
    features, colour, target = classes(n=500)
    names = np.array(["red", "blue"])[colour]
    frame = pd.DataFrame({"size": features[:, :2].diff()[:, 0], "colour": names})
    head, blank = fitted("binary", (frame, names, target)), InvariantHead(task="regression")
    blank.load_state_dict(head.state_dict())
    assert torch.equal(blank(frame[["colour", "size"]]), head(frame))
    assert blank.task == "binary"


def test_a_head_with_only_the_shortcut_says_that_it_has_collapsed():
    features, cue, target = numbers()
    with pytest.warns(UserWarning, match="no better than a constant"):
        fitted("regression", (features[:, 1:], cue, target))


def test_the_trade_off_runs_from_invariant_to_plain():
    features, colour, target = classes(agreement=0.6, clarity=1)
    curve = trade_off(features, colour, given=target, task="binary", tolerances=[1, 0.2, 0])
    assert curve.table["gap"].is_monotonic_increasing
    assert curve.table["accuracy"].is_monotonic_increasing
    assert curve.table["gap"][0] < 0.08 < 0.5 < curve.table["gap"][1]
    assert curve.plot().axes[0].lines[0].get_xdata() == pytest.approx(curve.table["gap"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.ones(99, 2)}, "features has 99 rows, but given has 100"),
        ({"features": torch.full((100, 2), torch.nan)}, "features"),
        ({"given": torch.ones(100)}, "given is constant"),
        ({"given": torch.arange(100) % 3}, "0 or 1"),
        ({"given": None}, "conditional=False"),
        ({"scores": torch.linspace(0, 1, 100)}, "pass logits"),
        ({"nuisance": torch.full((100,), torch.nan)}, "known in 0 of its 100 rows"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("features", "nuisance", "given"), classes(n=100), strict=True))
    with pytest.raises(ValueError, match=message):
        InvariantHead(task="binary").fit(**arguments | change)
