"""Lightning modules that train with a penalty, and a callback that audits the result."""

from circe_torch.lightning.callback import AuditCallback
from circe_torch.lightning.casting import keep_labels_exact
from circe_torch.lightning.labels import sample_labels
from circe_torch.lightning.modules import DomainShiftModule, FairnessModule, PenalizedModule
from circe_torch.lightning.streams import read_streams_ahead

__all__ = [
    "AuditCallback",
    "DomainShiftModule",
    "FairnessModule",
    "PenalizedModule",
    "keep_labels_exact",
    "read_streams_ahead",
    "sample_labels",
]
