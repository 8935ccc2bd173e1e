"""The dependence contribution kernel, its graphs, and clustering by dependence structure."""

from circe_torch.structure.clustering import cluster
from circe_torch.structure.graphs import (
    dependence_graph,
    distance_covariance,
    hamming_product,
    sign_matrix,
)
from circe_torch.structure.kernel import DependenceFeatures, DependenceKernel, dependence_kernel

__all__ = [
    "DependenceFeatures",
    "DependenceKernel",
    "cluster",
    "dependence_graph",
    "dependence_kernel",
    "distance_covariance",
    "hamming_product",
    "sign_matrix",
]
