import sys

import pytest
from circe_torch.experiments.run import main

SMALL = ["experiment=tabular", "data.rows=512", "data.held_out=100", "trainer.max_steps=12"]


@pytest.fixture
def circe_run(tmp_path, monkeypatch):
    """Run the command in this process, writing to `tmp_path / folder`, which it returns."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*arguments, folder="out", small=True):
        key = "sweep" if "-m" in arguments else "run"
        command = [*(SMALL if small else []), *arguments, f"hydra.{key}.dir={tmp_path / folder}"]
        command.sort(key=lambda argument: not argument.startswith("-"))
        monkeypatch.setattr(sys, "argv", ["circe-run", *command])
        main()
        return tmp_path / folder

    return run
