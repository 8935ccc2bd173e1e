"""The files in a job's folder."""

import json
from pathlib import Path
from typing import Any

from circe_torch.strict_json import without_nan

from .settings import SettingsError

FORMAT_VERSION = 1
"""Of `results.json`."""

RESULTS = "results.json"
SETTINGS = "settings.json"
ERROR = "error.txt"
CHECKPOINT = "last.ckpt"
MODEL = "model.json"
WEIGHTS = "model.safetensors"
TEST_PREDICTIONS = "test_predictions.csv"


def read_results(directory: Path) -> dict[str, Any]:
    """The `results.json` of a finished job."""
    path = directory / RESULTS
    results = json.loads(path.read_bytes())
    if (version := results.get("format_version")) != FORMAT_VERSION:
        raise SettingsError(f"{path} has format version {version}; only {FORMAT_VERSION} is known")
    return results


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace `path` whole or not at all."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(without_nan(content), indent=2) + "\n", encoding="utf-8")
    partial.replace(path)
