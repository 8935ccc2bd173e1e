import json
import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def keep_wandb_local(tmp_path_factory):
    """W&B writes under the user's home even offline."""
    folder = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, os.fspath(folder))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.delenv("WANDB_MODE", raising=False)
        yield


@pytest.fixture(scope="session")
def oracle():
    """Reads a file of outputs of the papers' own code."""
    return lambda name: json.loads((Path(__file__).parent / "reference" / name).read_text())


@pytest.fixture
def normal():
    """Draws seeded float64 standard normals of a shape."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator, dtype=torch.float64)
