"""How well p-values tell a protein network's independent triples from its dependent ones."""

from collections.abc import Sequence

import numpy as np

from circe_torch.testing import RegressionCache

from ..data.observational import sachs
from .charts import bars, panels, with_legend
from .post_nonlinear import roc_auc
from .problems import Sample
from .trials import Findings, named_tests

Triple = tuple[str, str, tuple[str, ...]]

GRAPHS = {
    # Each cause with its effects: the consensus network and the reconstruction in Sachs et al.
    # (Science, 2005), and that of Mooij and Heskes (UAI, 2013), as listed by Gamella's gnies-paper.
    "consensus": {
        "raf": "mek",
        "mek": "erk",
        "plc": "pip2 pkc",
        "pip2": "pkc",
        "pip3": "plc pip2 akt",
        "pkc": "raf mek jnk p38",
        "pka": "raf mek erk akt jnk p38",
    },
    "Sachs et al.": {
        "raf": "mek",
        "mek": "erk",
        "erk": "akt",
        "plc": "pip2 pip3",
        "pip3": "pip2",
        "pkc": "raf mek pka jnk p38",
        "pka": "raf mek erk akt jnk p38",
    },
    "Mooij and Heskes": {
        "mek": "raf erk",
        "pip2": "plc",
        "pip3": "pip2",
        "pkc": "raf mek plc pip2 akt pka jnk p38",
        "akt": "erk",
        "pka": "mek akt jnk p38",
    },
}
NODES = ("raf", "mek", "plc", "pip2", "pip3", "erk", "akt", "pka", "pkc", "p38", "jnk")


def edges(graph: str) -> list[tuple[str, str]]:
    return [
        (cause, effect) for cause, effects in GRAPHS[graph].items() for effect in effects.split()
    ]


def independent_triples(graph: str) -> list[Triple]:
    """Each node, with each node outside its Markov blanket, given that blanket."""
    triples, arrows = [], edges(graph)
    for node in NODES:
        family = {node} | {effect for cause, effect in arrows if cause == node}
        blanket = (family | {cause for cause, effect in arrows if effect in family}) - {node}
        outside = sorted(set(NODES) - blanket - {node})
        triples += [(node, other, tuple(sorted(blanket))) for other in outside]
    return triples


def dependent_triples(graph: str, per_edge: int, seed: int) -> list[Triple]:
    """The ends of each edge, given three random other nodes: the same ones in every graph."""
    triples = []
    for first, second in map(sorted, edges(graph)):
        rng = np.random.default_rng([seed, NODES.index(first), NODES.index(second)])
        others = [node for node in NODES if node not in (first, second)]
        for _ in range(per_edge):
            triples.append(
                (first, second, tuple(sorted(rng.choice(others, 3, replace=False).tolist())))
            )
    return triples


def run(seed: int, independent: int, per_edge: int, tests: Sequence[str]) -> Findings:
    """The ROC AUC of each test on each graph, on the 853 cells without intervention."""
    cells, named, rng = sachs(pooled=False), named_tests(tests), np.random.default_rng(seed)
    table, found = [], dict[tuple[str, Triple], float]()

    def p_value(test: str, triple: Triple) -> float:
        if (test, triple) not in found:
            x, y, given = triple
            sample = Sample(cells[x].to_numpy(), cells[y].to_numpy(), cells[list(given)].to_numpy())
            found[test, triple] = named[test](sample)
        return found[test, triple]

    with RegressionCache().active():
        for graph in GRAPHS:
            candidates = independent_triples(graph)
            nulls = [candidates[i] for i in sorted(rng.permutation(len(candidates))[:independent])]
            alternatives = dependent_triples(graph, per_edge, seed)
            counts = {"independent": len(nulls), "dependent": len(alternatives)}
            for test in named:
                area = roc_auc(*([p_value(test, t) for t in own] for own in (nulls, alternatives)))
                table.append({"graph": graph, "test": test, "ROC_AUC": area} | counts)
    figure, (axes,) = panels("Sachs flow cytometry", width=7)
    bars(axes, table, "graph", "ROC_AUC")
    axes.axhline(0.5, color="black", linestyle=":", linewidth=1, label="chance")
    axes.set_ylim(0, 1)
    return table, {"sachs": with_legend(figure)}
