"""Every Python example in the manual and in the docstrings runs."""

import doctest
import importlib
import importlib.util
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(page.read_text())
]
SOURCES = [
    path.relative_to(ROOT)
    for folder in ("circe_torch", "experiments")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    for host in ("causallearn", "pgmpy", "dowhy"):
        if f"from {host}" in code:
            pytest.importorskip(host)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_docstrings(source):
    parts = [
        part for part in source.with_suffix("").parts if part not in ("circe_torch", "__init__")
    ]
    torch.manual_seed(0)
    outcome = doctest.testmod(importlib.import_module(".".join(["circe_torch", *parts])))
    assert outcome.attempted
    assert not outcome.failed
