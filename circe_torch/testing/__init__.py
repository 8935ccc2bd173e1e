"""Tests of independence, and of independence given a third variable."""

from circe_torch.testing.audit import audit
from circe_torch.testing.cache import RegressionCache
from circe_torch.testing.ccit import ccit
from circe_torch.testing.covariance_tests import gcm, weighted_gcm
from circe_torch.testing.gaps import Gap, Gaps, gaps
from circe_torch.testing.kernel_tests import hsic, kci, split_kci
from circe_torch.testing.result import IndependenceResult
from circe_torch.testing.sequential import SequentialTest
from circe_torch.testing.stability import Sensitivity, sensitivity

__all__ = [
    "Gap",
    "Gaps",
    "IndependenceResult",
    "RegressionCache",
    "Sensitivity",
    "SequentialTest",
    "audit",
    "ccit",
    "gaps",
    "gcm",
    "hsic",
    "kci",
    "sensitivity",
    "split_kci",
    "weighted_gcm",
]
