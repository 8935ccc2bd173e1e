"""Make a PyTorch model ignore what it should not use, and test whether it does."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from circe_torch.embedding import ConditionalMeanEmbedding
    from circe_torch.experiments.scoring import predict, predict_file
    from circe_torch.inputs import as_labels, as_numbers
    from circe_torch.invariance import InvariantHead, Recipe, trade_off
    from circe_torch.lightning import AuditCallback, DomainShiftModule, FairnessModule
    from circe_torch.losses import CIRCE, GCM, HSCIC, HSIC, KCI, AutoWeight

__version__ = "0.2.0"

__all__ = [
    "CIRCE",
    "GCM",
    "HSCIC",
    "HSIC",
    "KCI",
    "AuditCallback",
    "AutoWeight",
    "ConditionalMeanEmbedding",
    "DomainShiftModule",
    "FairnessModule",
    "InvariantHead",
    "Recipe",
    "as_labels",
    "as_numbers",
    "predict",
    "predict_file",
    "trade_off",
]

_HOMES = {
    "embedding": ("ConditionalMeanEmbedding",),
    "experiments.scoring": ("predict", "predict_file"),
    "inputs": ("as_labels", "as_numbers"),
    "invariance": ("InvariantHead", "Recipe", "trade_off"),
    "lightning": ("AuditCallback", "DomainShiftModule", "FairnessModule"),
    "losses": ("CIRCE", "GCM", "HSCIC", "HSIC", "KCI", "AutoWeight"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the commands answer ``--help`` without loading torch."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
