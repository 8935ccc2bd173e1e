"""Lightning modules that train with a penalty, and a callback that audits the result."""

from circe_torch.lightning.callback import AuditCallback
from circe_torch.lightning.modules import DomainShiftModule, FairnessModule, PenalizedModule
from circe_torch.lightning.precision import keep_labels_exact
from circe_torch.lightning.sampling import sample_labels

__all__ = [
    "AuditCallback",
    "DomainShiftModule",
    "FairnessModule",
    "PenalizedModule",
    "keep_labels_exact",
    "sample_labels",
]
