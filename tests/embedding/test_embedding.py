import io

import dense
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

from circe_torch import ConditionalMeanEmbedding
from circe_torch.kernels import Custom, Gaussian, Linear
from circe_torch.state import NotFittedError


def reloaded(fitted, blank):
    file = io.BytesIO()
    torch.save(fitted.state_dict(), file)
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return blank


def test_leave_one_out_errors_match_the_authors(oracle):
    reference = oracle("circe.json")
    rows, (ridges, errors) = reference["fit"], reference["leave_one_out_error"].values()

    def fit(ridge):
        embedding = ConditionalMeanEmbedding(Gaussian(0.8), Gaussian(1.2), ridge)
        return embedding.fit(rows["nuisance"], given=rows["given"])

    assert [fit(ridge).leave_one_out_error_ for ridge in ridges] == pytest.approx(errors, 1e-7)
    assert fit(ridges).ridge_ == 1.0


def test_the_search_picks_what_the_dense_formula_would(normal):
    c = normal(200, 1)
    b, scales = (3 * c).sin() + 0.3 * normal(200, 1), [0.03, 0.4, 3.0]
    errors = [dense.Embedding(b, c, 1.0, scale, 0.1).leave_one_out_error() for scale in scales]
    embedding = ConditionalMeanEmbedding(Gaussian(1.0), [Gaussian(s) for s in scales], 0.1)
    assert embedding.fit(b, given=c).given_kernel_.lengthscale == 0.4
    assert embedding.leave_one_out_error_ == pytest.approx(min(errors).item(), 1e-6)


def test_values_far_from_the_fitting_rows_match_the_dense_formula(normal):
    c, b, batch_c, batch_b = normal(100, 2), normal(100, 1), normal(30, 2), 5 * normal(30, 1)
    embedding = ConditionalMeanEmbedding(Gaussian(0.8), Gaussian(1.2), 0.1).fit(b, given=c)
    expected = dense.Embedding(b, c, 0.8, 1.2, 0.1).residual_gram(batch_b, batch_c)
    assert torch.allclose(embedding.residual_gram(batch_b, given=batch_c), expected, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"given_kernel": Gaussian()},
        {"regressor": HistGradientBoostingRegressor(max_iter=40)},
        {"sampler": lambda c: c[:, 0].sin() + 0.3 * torch.randn(len(c))},
    ],
    ids=["default", "gaussian", "regressor", "sampler"],
)
def test_each_estimator_finds_the_conditional_mean(settings, normal):
    c, later = normal(2000, 2), normal(200, 2)
    embedding = ConditionalMeanEmbedding(Linear(1.0), **settings)
    embedding.fit(c[:, 0].sin() + 0.3 * normal(2000), given=c)
    assert embedding.residual(later[:, 0].sin(), given=later).square().mean() < 0.015


def test_labels_give_class_means_and_an_unseen_one_the_overall_mean():
    embedding = ConditionalMeanEmbedding(Linear(1.0)).fit([1.0, 3, 10, 14], given=list("aabb"))
    residual = embedding.residual([2.0, 12, 7, 8], given=list("abzz"))
    assert residual.abs().flatten().tolist() == pytest.approx([0, 0, 0, 1])


def test_class_indices_that_look_like_counts_are_still_resolved(normal):
    classes = (normal(6000).abs() * 12).long()
    means = normal(100)[classes]
    embedding = ConditionalMeanEmbedding(Linear(1.0)).fit(means + 0.3 * normal(6000), given=classes)
    assert embedding.residual(means, given=classes).square().mean() < 0.01


def test_state_loads_into_a_blank_module_and_survives_half(normal):
    given = {"site": list("abc") * 40, "age": normal(120)}
    b = normal(120, 2)
    fitted = ConditionalMeanEmbedding().fit(b, given=given)
    blank = reloaded(fitted, ConditionalMeanEmbedding()).half()
    assert torch.equal(blank.residual(b, given=given), fitted.residual(b, given=given))


def test_a_users_kernel_comes_from_the_blank_module(normal):
    b, c = normal(50), normal(50)
    fitted = ConditionalMeanEmbedding(Custom(lambda x, y: x @ y.T)).fit(b, given=c)
    blank = reloaded(fitted, ConditionalMeanEmbedding(Custom(lambda x, y: x @ y.T)))
    assert torch.equal(blank(c), fitted(c))
    with pytest.raises(ValueError, match="same kernels"):
        reloaded(fitted, ConditionalMeanEmbedding())


def test_misuse_is_named():
    with pytest.raises(NotFittedError, match=r"\.fit\("):
        ConditionalMeanEmbedding().residual([1.0], given=[1.0])
    with pytest.raises(ValueError, match="ridge must be positive"):
        ConditionalMeanEmbedding(ridge=0)
    with pytest.raises(ValueError, match="only one of"):
        ConditionalMeanEmbedding(ridge=1, regressor=LinearRegression())


def test_labels_that_are_new_at_a_refit_keep_their_identity():
    embedding = ConditionalMeanEmbedding(Linear(1.0)).fit([1.0, 3, 10, 14], given=list("aabb"))
    embedding.refit([1.0, 3, 10, 14], given=list("ccdd"))
    assert embedding.residual([12.0, 2], given=["d", "c"]).abs().max() < 1e-9
