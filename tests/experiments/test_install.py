"""The installed package works away from the checkout. No dependency is reinstalled."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ("circe_torch", "configs", "experiments")
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what the build reads, so that it writes nothing into the checkout."""
    copy = tmp_path / "source"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(requirement, home):
    """Make an environment that sees this one's packages, but not its editable circe_torch."""
    venv.create(home)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(home / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement)
    assert {path.name for path in packages.iterdir() if "." not in path.name} == {"circe_torch"}
    code = "import circe_torch.configs as configs; print(configs.__file__)"
    assert call(home / "bin/python", "-c", code, cwd=home).startswith(str(packages))
    return home / "bin/circe-run"


def test_a_wheel_runs_a_sweep_and_its_report(source, tmp_path):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    command = install(next(tmp_path.glob("*.whl")), tmp_path / "environment")
    small = "data.rows=256", "data.held_out=100", "trainer.max_steps=2"
    call(command, "-m", *small, "hydra.sweep.dir=out", cwd=tmp_path)
    assert json.loads((tmp_path / "out/0/results.json").read_text())["experiment"] == "sprites"
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_the_command_and_its_configs(source, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Add"]):
        call("git", *step, cwd=source)
    command = install(f"git+{source.as_uri()}", tmp_path / "environment")
    assert "fairness.adult" in call(command, "experiment=adult", "--cfg", "job", cwd=tmp_path)
