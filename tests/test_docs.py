"""Every `python` and `shell` example in the manual runs, and so does each in the docstrings."""

import doctest
import importlib
import importlib.util
import itertools
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from page_inputs import INPUTS

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```(python|shell)\n(.*?)^```", re.MULTILINE | re.DOTALL)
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
    examples = EXAMPLE.findall(page.read_text())
    for host in ("causallearn", "pgmpy", "dowhy", "transformers"):
        if any(f"from {host}" in code for _, code in examples):
            pytest.importorskip(host)
    monkeypatch.chdir(tmp_path)
    if page.name in INPUTS:
        INPUTS[page.name]()
    torch.manual_seed(0)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    names = {"__name__": "__main__"}
    for language, code in examples:
        if language == "shell":
            subprocess.run(["bash", "-ec", code], check=True)
        else:
            exec(compile(code, page.name, "exec"), names)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_examples_assert_their_results(page):
    blocks = [code for language, code in EXAMPLE.findall(page.read_text()) if language == "python"]
    asserts = [bool(re.search(r"^\s*assert ", code, re.MULTILINE)) for code in blocks]
    # A block may only prepare for the next.
    assert all(map(any, itertools.pairwise([*asserts, False])))


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_docstrings(source):
    parts = [
        part for part in source.with_suffix("").parts if part not in ("circe_torch", "__init__")
    ]
    torch.manual_seed(0)
    outcome = doctest.testmod(importlib.import_module(".".join(["circe_torch", *parts])))
    assert outcome.attempted
    assert not outcome.failed
