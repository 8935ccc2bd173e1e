import pickle

import numpy as np
import pandas as pd
import pytest

from circe_torch.integrations import dowhy, pgmpy
from circe_torch.testing import split_kci

SKELETON = {frozenset(edge) for edge in ("ab", "bc", "dc")}


@pytest.fixture(scope="module")
def table():
    """a -> b -> c <- d, with links that no correlation shows."""
    a, d, e, f = np.random.default_rng(0).normal(size=(4, 300))
    b = a**2 - 1 + 0.7 * e
    return pd.DataFrame({"a": a, "b": b, "c": np.tanh(b) + np.abs(d) + 0.4 * f, "d": d})


def edges_of(matrix):
    return {frozenset(("abcd"[i], "abcd"[j])) for i, j in zip(*np.nonzero(matrix), strict=True)}


@pytest.mark.parametrize("name", ["circe_kci", "circe_split_kci"])
def test_causal_learn_recovers_the_graph(table, name):
    pytest.importorskip("causallearn")
    from causallearn.search.ConstraintBased.FCI import fci
    from causallearn.search.ConstraintBased.PC import pc
    from causallearn.utils.cit import CIT

    from circe_torch.integrations import causallearn

    causallearn.register()
    found = pc(table.to_numpy(), 1e-4, name, show_progress=False)  # a level below 1 / draws
    assert edges_of(found.G.graph) == SKELETON
    test = CIT(table.to_numpy(), name)
    assert test(0, 2, [1]) > 0.01 > test(3, 2, [1])
    assert test.queries.cache.hits >= 2  # the regression of c on b, and the weights on b
    assert test(0, 2, [1, 3]) == CIT(table.to_numpy(), name)(2, 0, [3, 1])
    graph, _ = fci(table.to_numpy(), name, 0.01, show_progress=False, seed=1)
    assert edges_of(graph.graph) == SKELETON


@pytest.mark.parametrize("variant", ["stable", "parallel"])
def test_pgmpy_recovers_the_graph(table, variant):
    discovery = pytest.importorskip("pgmpy.causal_discovery")
    test = pickle.loads(pickle.dumps(pgmpy.CITest(table)))
    search = discovery.PC(variant=variant, ci_test=test, n_jobs=2, show_progress=False).fit(table)
    assert {frozenset(edge) for edge in search.causal_graph_.edges()} == SKELETON
    assert test("a", "b", []) is False
    assert test.p_value_ < 0.001 < test.effect_size_


@pytest.mark.parametrize("variant", ["stable", "parallel"])
def test_pgmpy_fitted_on_another_table_is_refused(table, variant):
    discovery = pytest.importorskip("pgmpy.causal_discovery")
    search = discovery.PC(variant, pgmpy.CITest(table), n_jobs=2, show_progress=False)
    with pytest.raises(ValueError, match="another table than this CITest"):
        search.fit(table.assign(b=table["b"].to_numpy()[::-1]))
    assert len(search.fit(table[["b", "a"]]).skeleton_.edges()) == 1


def test_pgmpys_fisher_c_rejects_only_the_wrong_graph(table):
    metrics = pytest.importorskip("pgmpy.metrics")
    from pgmpy.base import DAG

    fisher = metrics.FisherC(ci_test=pgmpy.CITest(table), show_progress=False)
    right, wrong = (DAG(list(map(tuple, e.split()))) for e in ("ab bc dc", "ac cb db"))
    assert fisher.evaluate(table, right) > 0.01 > fisher.evaluate(table, wrong)


def test_causal_learn_refuses_missing_values_and_unknown_options(table):
    search = pytest.importorskip("causallearn.search.ConstraintBased.PC")
    from circe_torch.integrations import causallearn

    causallearn.register()
    with pytest.raises(ValueError, match="cannot serve mvpc=True"):
        search.pc(table.mask(table > 2).to_numpy(), 0.05, "circe_kci", mvpc=True)
    with pytest.raises(TypeError, match="no option 'sede'"):
        search.pc(table.to_numpy(), 0.05, "circe_kci", sede=1)


def test_dowhy_finds_violations_only_in_the_wrong_graph(table):
    falsify = pytest.importorskip("dowhy.gcm.falsify")
    from networkx import DiGraph

    def violations(edges):
        test = dowhy.CITest()
        result = falsify.falsify_graph(
            DiGraph(map(tuple, edges)),
            table,
            independence_test=test,
            conditional_independence_test=test,
            significance_ci=0.01,
            n_permutations=2,
            n_jobs=1,
            show_progress_bar=False,
        )
        return result.summary[falsify.FalsifyConst.VALIDATE_LMC][
            falsify.FalsifyConst.GIVEN_VIOLATIONS
        ]

    assert violations(["ab", "bc", "dc"]) == 0
    assert violations(["ac", "cb", "db"]) > 0


def test_dowhy_may_pass_objects_and_strings_in_either_order(table):
    test = pickle.loads(pickle.dumps(dowhy.CITest(split_kci)))
    x, z = table[["c"]].to_numpy(object), table[["b", "d"]].to_numpy(object)
    y = np.where(table["a"] > 0, "new", "old")
    assert test(x, y, z) == test(y, x, z) > 0.01
    assert test(table["a"].to_numpy(object), y) < 0.001
