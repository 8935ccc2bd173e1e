"""Differentiable penalties on dependence, and a weight for them that needs no tuning."""

from circe_torch.losses.auto_weight import AutoWeight
from circe_torch.losses.base import Penalty
from circe_torch.losses.hscic import HSCIC
from circe_torch.losses.penalties import CIRCE, GCM, HSIC, KCI

__all__ = ["CIRCE", "GCM", "HSCIC", "HSIC", "KCI", "AutoWeight", "Penalty"]
