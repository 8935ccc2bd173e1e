import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from circe_torch.inputs import as_labels
from circe_torch.structure import (
    DependenceFeatures,
    DependenceKernel,
    cluster,
    dependence_graph,
    dependence_kernel,
    distance_covariance,
    hamming_product,
    sign_matrix,
)
from circe_torch.structure.clustering import kernel_k_means
from circe_torch.structure.graphs import critical_value
from circe_torch.structure.sparse_graphs import grow_graphs

REFERENCE = Path(__file__).parents[1] / "reference"
FORMS = ["features", "code"]


def oracle(name):
    return json.loads((REFERENCE / f"depcon_{name}.json").read_text())


def dense_z(rows, training):
    """Z[i, k, j] straight from the definition, for DataFrames."""

    def distances(a, b):
        a, b = a.to_numpy(), b.to_numpy()
        return 1.0 * (a[:, None] != b) if a.dtype == object else np.abs(a[:, None] - b)

    stack = []
    for name in training:
        new, old = distances(rows[name], training[name]), distances(training[name], training[name])
        stack.append((new - new.mean(1, keepdims=True) - old.mean(0)) / old.mean() + 1)
    return np.stack(stack, -1)


def mixed_table(rows, seed, letters="abc"):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "tied": rng.integers(0, 5, rows),
            "text": rng.choice(list(letters), rows),
            "heavy": rng.standard_cauchy(rows),
            "more_text": rng.choice(["u", "v"], rows),
            "rounded": rng.normal(size=rows).round(1),
        }
    )


def two_structures(rows=300):
    x, noise, other = np.random.default_rng(0).normal(size=(3, rows))
    labels = np.arange(rows) % 2
    return np.column_stack([x, np.where(labels, x, other) + 0.1 * noise, other]), labels


def test_features_and_graph_match_the_derived_oracle():
    expected = oracle("feature_kernel_derived")
    x = expected["x"]
    np.testing.assert_allclose(distance_covariance(x), expected["V"], rtol=1e-9)
    contributions = DependenceFeatures().fit(x).contributions(x)
    np.testing.assert_allclose(contributions, expected["phi"], atol=1e-8)
    np.testing.assert_allclose(dependence_kernel(x), expected["kappa"], atol=1e-9)
    assert np.array_equal(dependence_graph(x), np.array(expected["R"]) > expected["q"])
    assert np.array_equal(dependence_graph(x), contributions.mean(0) > 0)


def test_code_form_matches_the_authors_output():
    expected = oracle("code_kernel")
    for case in expected["cases"]:
        kernel = dependence_kernel(expected["x"], alpha=case["alpha"], form="code")
        np.testing.assert_allclose(kernel, case["kappa"], atol=1e-9)


@pytest.mark.parametrize("rows", [17, 32, 45])
def test_new_rows_with_ties_and_unseen_labels_match_the_definition(rows):
    training, new = mixed_table(rows, rows), mixed_table(9, 0, letters="abz")
    z, q = dense_z(new, training), critical_value(0.05)
    expected = np.einsum("ikj,ikl->ijl", z, z) - q * (1 - np.eye(5))
    contributions = DependenceFeatures().fit(training).contributions(new)
    np.testing.assert_allclose(contributions, expected, atol=1e-8)

    def gamma(a, b, t=q / rows):
        g, h = np.einsum("akj,bkj->ab", a, b), a.sum(-1) @ b.sum(-1).T
        return g**2 - 2 * t * (h - g) + t * np.sqrt(20)

    old = dense_z(training, training)
    expected = gamma(z, old) / np.sqrt(np.outer(gamma(z, z).diagonal(), gamma(old, old).diagonal()))
    kernel = dependence_kernel(new, training, form="code")
    np.testing.assert_allclose(kernel, expected.clip(max=1), atol=1e-9)


@pytest.mark.parametrize("rows", [40, 301, 512, 777])
def test_distance_covariance_matches_the_definition_by_pairs_and_by_sorting(rows):
    table = mixed_table(rows, rows)
    z = dense_z(table, table)
    v = distance_covariance(table)
    expected = np.einsum("ikj,ikl->jl", z, z)
    np.testing.assert_allclose(*(m / np.sqrt(np.outer(*[m.diagonal()] * 2)) for m in (v, expected)))


@pytest.mark.parametrize("form", FORMS)
def test_kernel_ignores_units_containers_and_constant_columns(form):
    x = two_structures(60)[0]
    original, expected = x.copy(), dependence_kernel(x, form=form)
    with_constant = np.column_stack([x[:, :1], np.ones(60), x[:, 1:]])
    for same in (
        x * [1e-6, 1, -1e4] + [0, 1e6, 0],
        with_constant,
        torch.tensor(x),
        dict(zip("abc", x.T, strict=True)),
    ):
        np.testing.assert_allclose(dependence_kernel(same, form=form), expected, atol=1e-7)
    np.testing.assert_allclose(dependence_kernel(x[:1], x, form=form), expected[:1], atol=1e-10)
    assert np.array_equal(x, original)


def test_declared_labels_have_no_order():
    codes = np.random.default_rng(0).integers(0, 4, (50, 2))
    expected = distance_covariance(codes.astype(str))
    np.testing.assert_allclose(distance_covariance(as_labels(codes)), expected)
    np.testing.assert_allclose(
        distance_covariance(pd.DataFrame(codes).astype("category")), expected
    )
    assert not np.allclose(distance_covariance(codes), expected)


def test_graph_is_conservative_and_leaves_constant_columns_alone():
    table = np.random.default_rng(0).normal(size=(200, 21))
    table[:, 20], table[:, 1] = 3, np.abs(table[:, 0])
    graph = dependence_graph(table)
    assert graph[0, 1]
    assert graph[2:, 2:][np.triu_indices(19, 1)].mean() < 0.05
    assert graph[20].nonzero()[0].tolist() == [20]
    assert not distance_covariance(np.ones((5, 2))).any()


@pytest.mark.parametrize("seed", range(10))
def test_sign_matrices_are_isomorphic_to_graphs(seed):
    rng = np.random.default_rng(seed)
    m = rng.integers(2, 9)
    upper = np.triu(rng.random((2, m, m)) < 0.5, 1)
    a, b = upper | upper.transpose(0, 2, 1) | np.eye(m, dtype=bool)
    assert np.array_equal(sign_matrix(hamming_product(a, b)), sign_matrix(a) * sign_matrix(b))
    assert np.array_equal(sign_matrix(a) > 0, a)
    assert np.array_equal(hamming_product(a, np.ones((m, m))), a)
    assert hamming_product(a, a).all()
    disagreements = np.sum(upper[0] != upper[1])
    assert np.mean(sign_matrix(a) * sign_matrix(b)) == pytest.approx(1 - 4 * disagreements / m**2)


def test_kernel_works_in_scikit_learn_estimators():
    x, labels = two_structures()
    models = [
        SVC(kernel=dependence_kernel),
        make_pipeline(DependenceKernel(form="code"), SVC(kernel="precomputed")),
        make_pipeline(DependenceFeatures(), SVC()),
    ]
    for model in models:
        assert cross_val_score(clone(model), x, labels, cv=2).mean() > 0.7
    frame = pd.DataFrame(x, columns=list("abc"))
    assert DependenceFeatures().set_output(transform="pandas").fit_transform(frame).shape == (
        300,
        6,
    )


@pytest.mark.parametrize("form", [*FORMS, "mixture"])
def test_cluster_separates_structures_and_repeats_itself(form):
    rng = np.random.default_rng(0)
    truth = np.arange(150) % 3
    table = rng.normal(size=(150, 6)) + 8 * (np.arange(6) // 2 == truth[:, None])
    labels = cluster(table, 3, form=form)
    assert adjusted_rand_score(truth, labels) > 0.9
    assert np.array_equal(labels, cluster(table, 3, form=form))


def halves(link, seed=0):
    """One link in the first 200 rows, and the same between other columns in the rest."""
    table = np.random.default_rng(seed).normal(size=(400, 4))
    table[:200, 1] = link(table[:200, 0]) + 0.05 * table[:200, 1]
    table[200:, 3] = link(table[200:, 2]) + 0.05 * table[200:, 3]
    return table


@pytest.mark.parametrize("link", [np.square, np.negative, np.abs, np.tanh])
def test_cluster_finds_mechanisms_that_overlap(link):
    assert adjusted_rand_score(np.arange(400) // 200, cluster(halves(link), 2)) > 0.75


def test_discrete_columns_and_outliers_claim_no_cluster():
    table, rng = pd.DataFrame(halves(np.square)), np.random.default_rng(1)
    table.iloc[[3, 250], 0] = -9999
    table["coin"], table["site"] = rng.integers(2, size=400), rng.choice(list("abc"), 400)
    assert adjusted_rand_score(np.arange(400) // 200, cluster(table, 2)) > 0.75


def test_a_grown_graph_is_acyclic_and_its_regressions_are_least_squares():
    x = np.random.default_rng(0).normal(size=(500, 4))
    x[:, 1] += x[:, 0] ** 2
    x[:, 2] += x[:, 1] - x[:, 0]
    terms = np.hstack([x, x**2])
    covariances = np.cov(terms.T, bias=True)[None]
    graphs = grow_graphs(covariances, np.array([500.0]), np.zeros(4))
    weights = graphs.to_residuals[0]
    chosen = np.abs(weights - np.eye(8, 4)) > 1e-12
    assert not np.linalg.matrix_power(chosen[:4] | chosen[4:], 4).any()
    assert (chosen[4, 1], chosen[:, 3].any()) == (True, False)
    assert np.allclose((covariances[0] @ weights)[chosen], 0)
    assert np.allclose((terms @ weights).var(0), graphs.variances[0])


def test_kernel_k_means_leaves_no_cluster_empty():
    assert set(kernel_k_means(np.ones((6, 6)), 3)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dependence_graph(x, alpha=5), "alpha"),
        (lambda x: dependence_graph(np.where(x > 2, np.nan, x)), "table column 2 holds NaN"),
        (lambda x: dependence_kernel(x, form="talk"), "form"),
        (lambda x: dependence_kernel(x[:, 0]), "at least 2"),
        (lambda x: dependence_kernel(x[:, :2], x), "2 columns"),
        (lambda x: dependence_kernel(np.tile(x, (40, 1)), form="code"), "over the limit"),
        (lambda x: cluster(x, 2, form="mixture", alpha=0.1), "alpha"),
        (lambda x: cluster(x[:, 0], 2), "at least 2"),
        (lambda x: cluster(x, 301), "n_clusters"),
        (lambda x: DependenceFeatures().transform(x), "not fitted"),
        (lambda x: hamming_product(np.eye(2), np.eye(3)), "nodes"),
        (lambda x: sign_matrix([[0, 1], [0, 0]]), "symmetric"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(two_structures()[0])
