"""What every penalty promises, whatever it is given."""

import numpy as np
import pandas as pd
import pytest
import torch
from penalty_cases import ROWS, assert_same, draw, step

from circe_torch import GCM, HSCIC, as_labels, as_numbers
from circe_torch.kernels import Laplace, Linear, Matern
from circe_torch.state import NotFittedError


def assert_finite(result):
    assert all(part.isfinite().all() for part in result)


def assert_tells_apart(penalty, tied, free, b, c):
    assert penalty(tied, b, given=c) > 3 * penalty(free, b, given=c).abs()


def test_dependence_is_found_and_its_gradient_removes_it(case):
    penalty, tied, free, b, c = case
    assert_tells_apart(penalty, tied, free, b, c)
    value, gradient = step(penalty, tied, b, c)
    assert penalty(tied - gradient / gradient.norm(), b, given=c) < value


def test_rescaling_the_features_is_no_escape(case):
    penalty, tied, _, b, c = case
    units = torch.tensor([1e-6, 1e4])
    value, gradient = step(penalty, tied * units, b, c)
    assert_same((value, gradient * units), step(penalty, tied, b, c))


def test_the_order_of_the_rows_is_immaterial(case):
    penalty, tied, _, b, c = case
    order = torch.randperm(ROWS)
    value, gradient = step(penalty, tied, b, c)
    assert_same(step(penalty, tied[order], b[order], c[order]), (value, gradient[order]))


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1, 1e9), (1e-6, 0), (1e5, -3)])
def test_units_change_nothing(make, scale, offset):
    a, _, b, c = draw(dtype=torch.float64)
    expected = make().fit(b, given=c)(a, b, given=c)
    a, b, c = (x * scale + offset for x in (a, b, c))
    assert_same([make().fit(b, given=c)(a, b, given=c)], [expected])


def test_constant_columns_are_ignored(make):
    a, _, b, c = draw()
    expected = step(make().fit(b, given=c), a, b, c)
    a, b, c = (torch.column_stack([x, torch.full((ROWS,), 0.1)]) for x in (a, b, c))
    value, gradient = step(make().fit(b, given=c), a, b, c)
    assert_same((value, gradient[:, :2]), expected, 0.02)
    assert not gradient[:, 2].any()


def test_constant_features_have_no_penalty(case):
    penalty, tied, _, b, c = case
    value, gradient = step(penalty, torch.full_like(tied, 0.3), b, c)
    assert value == 0
    assert gradient.isfinite().all()


@pytest.mark.parametrize("constant", [0.3, 7])
def test_a_constant_nuisance_has_no_penalty(make, constant):
    a, _, _, c = draw()
    b = torch.full((ROWS,), constant)
    value, gradient = step(make().fit(b, given=c), a, b, c)
    assert value.abs() < 1e-6
    assert gradient.abs().max() < 1e-6


@pytest.mark.parametrize("given", [torch.full((ROWS,), 0.5), torch.empty(ROWS, 0)])
def test_an_empty_or_constant_given_is_no_given(make, given):
    a, _, b, _ = draw()
    assert_same(step(make().fit(b, given=given), a, b, given), step(make().fit(b), a, b, None))


@pytest.mark.parametrize("wild", ["features", "nuisance", "given"])
def test_outliers_do_not_hide_dependence(make, wild):
    tied, free, b, c = draw()
    for x in {"features": (tied, free), "nuisance": [b], "given": [c]}[wild]:
        x[3], x[50], x[77] = 1e6, -1e3, 1e9
    penalty = make().fit(b, given=c)
    assert_finite(step(penalty, tied, b, c))
    assert_tells_apart(penalty, tied, free, b, c)


@pytest.mark.parametrize(("zeros", "ones"), [(50, 200), (99, 1)])
def test_mostly_tied_values(make, zeros, ones):
    lopsided = torch.tensor([0.0] * zeros + [1.0] * ones)
    other, a = torch.randn(2, zeros + ones)
    for b, c in ((lopsided, other), (as_numbers(lopsided), other), (other, as_numbers(lopsided))):
        penalty = make().fit(b, given=c)
        assert_finite(step(penalty, a, b, c) + step(penalty, lopsided, b, c))


@pytest.mark.parametrize("kernel", [None, Laplace(), Matern(nu=0.5), Matern(), Linear()], ids=repr)
def test_every_row_twice(make, kernel):
    a, _, b, c = (torch.cat([x, x]) for x in draw(32))
    names = ["given_kernel"] + ([] if make is GCM else ["feature_kernel", "nuisance_kernel"])
    assert_finite(step(make(**dict.fromkeys(names, kernel)).fit(b, given=c), a, b, c))


@pytest.mark.parametrize("rows", range(7))
def test_tiny_batches_stay_on_the_graph(case, rows):
    penalty, tied, _, b, c = case
    value, gradient = step(penalty, tied[:rows], b[:rows], c[:rows])
    assert_finite((value, gradient))
    assert rows >= 4 or value == 0


def test_a_batch_may_lack_a_group_or_a_cell(make):
    a, _, b, c = draw(labels=True)
    penalty = make().fit(b, given=c)
    for kept in (b == 0, c == 1, (b == 0) | (c == 0), (b == 0) & (c == 0)):
        assert_finite(step(penalty, a[kept], b[kept], c[kept]))
    assert penalty(a[kept], b[kept], given=c[kept]).abs() < 1e-4


def test_what_fit_never_saw_leaves_the_value_sensible(case):
    penalty, tied, _, b, c = case
    expected = penalty(tied, b, given=c)
    for position in range(2):
        variables = [b.clone(), c.clone()]
        variables[position][:2] = 9
        result = step(penalty, tied, *variables)
        assert_finite(result)
        assert 0.3 * expected < result[0] < 2 * expected


def test_an_unseen_word_is_not_taken_for_a_known_one(make):
    a, _, b, c = draw(labels=True)
    words = np.array(["no", "yes", "maybe"])
    later = torch.where(torch.arange(ROWS) < 30, 2, b)
    by_word = step(make().fit(words[b], given=c), a, words[later], c)
    assert_same(by_word, step(make().fit(b, given=c), a, later, c))


def test_labels_in_any_form(make):
    b, c = torch.randint(4, (2, ROWS))
    a, words = torch.randn(ROWS, 2) + b[:, None], np.array(["d", "a", "c", "b"])
    expected = step(make().fit(b, given=c), a, b, c)
    forms = [
        lambda x: words[x],
        lambda x: tuple(words[x]),
        lambda x: x[:, None],
        lambda x: pd.Series(words[x], dtype="category"),
        lambda x: torch.tensor([70, -2, 5, 11])[x],
    ]
    for form in forms:
        assert_same(step(make().fit(form(b), given=form(c)), a, form(b), form(c)), expected)


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.DataFrame])
def test_numbers_in_any_container(make, form):
    tied, _, b, c = draw(64, dtype=torch.float64)
    tensors = [tied[:, 0], b, c]
    originals = [x.clone() for x in tensors]
    expected = make().fit(b, given=c)(tensors[0], b, given=c)
    a, b, c = (form(x.tolist()) for x in tensors)
    assert_same([make().fit(b, given=c)(a, b, given=c)], [expected], 1e-9)
    assert all(map(torch.equal, tensors, originals))


def test_mixed_columns(make):
    rows = 600
    site, sex = torch.randint(3, (2, rows))
    y, age = torch.randn(2, rows)
    b = pd.DataFrame({"age": age + y, "sex": np.array(["f", "m", "x"])[sex]})
    c = pd.DataFrame({"y": y, "site": np.array(["p", "q", "r"])[site]})
    penalty, free = make().fit(b, given=c), y + site + torch.randn(rows)
    for cause in (age, 2.0 * (sex == 1)):
        assert penalty(free + 2 * cause, b, given=c) > 2 * penalty(free, b, given=c).abs()


@pytest.mark.parametrize("many", ["given", "nuisance"])
def test_a_thousand_classes(make, many):
    classes, group = torch.arange(12_000) % 1000, torch.randint(2, (12_000,))
    b, c = (group, classes) if many == "given" else (classes, group)
    penalty = make().fit(b, given=c)
    rows = (torch.arange(100)[:, None] * 10 + torch.arange(5) * 1000).flatten()
    b, c = b[rows], c[rows]
    free = torch.randn(1000, 32)[c] + 0.3 * torch.randn(500, 32)
    tied = free + 2 * torch.randn(1000, 32)[b]
    assert penalty(tied, b, given=c) > 2 * penalty(free, b, given=c).abs()


def test_whole_numbers_are_numbers_unless_declared(make):
    age = torch.randint(18, 70, (ROWS,))
    assert "nuisance: numbers" in repr(make().fit(age))
    assert "nuisance: labels" in repr(make().fit(as_labels(age)))
    assert_tells_apart(make().fit(age), age + torch.randn(ROWS), torch.randn(ROWS), age, None)


def test_layers_are_averaged(case):
    penalty, tied, free, b, c = case
    image = torch.cat([free, tied], 1).view(ROWS, 1, 2, 2)
    expected = (penalty(tied, b, given=c) + penalty(image.flatten(1), b, given=c)) / 2
    for layers in ([tied, image], (tied, image), {"head": tied, "body": image}):
        assert_same([penalty(layers, b, given=c)], [expected])


@pytest.mark.parametrize(
    ("nuisance", "given", "message"),
    [
        ([1.0, 2, 3, float("inf"), 5], range(5), "nuisance holds infinity in row 3"),
        ([1.0, 2, None, float("nan"), 5], range(5), "nuisance is known in 3 of its 5 rows"),
        (range(5), [1.0, 2, float("inf"), 4, 5], "given holds infinity in row 2"),
        (range(5), range(6), "given has 6 rows, but nuisance has 5"),
        ([], [], "nuisance has no rows"),
        ([1, 2], [1, 2], "nuisance has 2 rows: too few"),
    ],
)
def test_fit_names_what_is_wrong(make, nuisance, given, message):
    with pytest.raises(ValueError, match=message):
        make().fit(nuisance, given=given)


def test_a_step_names_what_is_wrong(case):
    penalty, a, _, b, c = case
    for features, nuisance, given, message in [
        (a, a, c, "nuisance has 2 columns, but fit saw 1.*call fit again"),
        (a, b, a, "given has 2 columns, but fit saw 1"),
        (a, b, None, "given is None, but fit saw one"),
        (a, b[1:], c, "nuisance has 191 rows, but features has 192"),
        (a, b, c[1:], "given has 191 rows, but features has 192"),
        ([a, a[1:]], b, c, "features has layers of 192 and 191 rows"),
        (a.sum(), b, c, r"features must be real and of shape \(n,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            penalty(features, nuisance, given=given)


def test_a_step_before_fit_says_what_to_call(make):
    a, _, b, c = draw()
    assert not make().is_fitted
    if make is HSCIC:
        assert_same(step(make(), a, b, c), step(make().fit(b, given=c), a, b, c))
    else:
        with pytest.raises(NotFittedError, match=r"call its \.fit"):
            make()(a, b, given=c)


def test_a_nan_in_the_features_propagates(case):
    penalty, tied, _, b, c = case
    assert penalty(tied.index_fill(0, torch.tensor(5), torch.nan), b, given=c).isnan()
