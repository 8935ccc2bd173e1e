"""Kernels, their data-driven lengthscales and their low-rank feature maps."""

from circe_torch.kernels.base import Constant, Custom, Kernel, OnFeatures, Product, Sum
from circe_torch.kernels.feature_map import FeatureMap
from circe_torch.kernels.standard import (
    Delta,
    Gaussian,
    Laplace,
    Linear,
    Matern,
    Stationary,
    default_kernel,
    fit_kernel,
)

__all__ = [
    "Constant",
    "Custom",
    "Delta",
    "FeatureMap",
    "Gaussian",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "OnFeatures",
    "Product",
    "Stationary",
    "Sum",
    "default_kernel",
    "fit_kernel",
]
