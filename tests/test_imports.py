"""Imports point one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

LAYERS = [
    "checks precision report sampling strict_json",
    "state",
    "inputs",
    "kernels",
    "embedding",
    "losses structure testing metrics batches streams tasks",
    "invariance tables",
    "lightning integrations",
    "cli experiments",
]


def sources():
    for folder in "circe_torch", "experiments":
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield ("circe_torch", *parts[folder == "circe_torch" :]), path


def import_graph():
    """Each module's imports from the package, even those inside functions or for types only."""
    files = {".".join(parts).removesuffix(".__init__"): (parts, path) for parts, path in sources()}
    graph = {}
    for name, (parts, path) in files.items():
        graph[name] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = ".".join([*parts[: -node.level], *filter(None, [node.module])])
                named = (f"{base}.{alias.name}" for alias in node.names)
                graph[name] |= {module if module in files else base for module in named}
        graph[name] &= files.keys()
    graph["circe_torch"] = set()  # it imports each name on first use
    return graph


def test_there_is_no_import_circle():
    graph = import_graph()
    assert "circe_torch.inputs.kinds" in graph["circe_torch.inputs.schema"]
    graphlib.TopologicalSorter(graph).prepare()  # its error names the circle


def test_no_layer_imports_a_higher_one():
    height = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
    upward = [
        (module, imported)
        for module, imports in import_graph().items()
        for imported in imports - {"circe_torch"}
        if height[imported.split(".")[1]] > height[module.split(".")[1]]
    ]
    assert not upward


def test_the_penalties_and_tests_load_no_heavy_library():
    heavy = "lightning hydra wandb pandas matplotlib sklearn scipy narwhals"
    code = "import sys, circe_torch.losses, circe_torch.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(heavy.split()) & set(loaded)
