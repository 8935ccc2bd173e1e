"""The default kernel of the regression on the conditioning variable."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding.design import Coordinates, Design
from circe_torch.kernels import Kernel
from circe_torch.kernels.grams import gaussian_gram
from circe_torch.kernels.standard import format_numbers
from circe_torch.state import record

_NEGLIGIBLE = 2.0**-40  # anything smaller would make slow denormals


@record
class RegressionKernel(Kernel):
    """A sum of terms, each weighted by its variance in units of the noise's.

        k = 1 + linear · (1 + x·x′) + Σⱼ additiveⱼ · kⱼ + smooth · g
            + isotropic · exp(−‖x − x′‖² / d)

    kⱼ is a cosine series in the rank of column j, or [same label]. g is a Gaussian with a precision
    for each coordinate. The last term is for signal that is spread too thinly over the d columns to
    single any out. A ridge of 1 gives the Gaussian-process posterior mean.
    """

    design: Design
    waves: int
    linear: Tensor
    additive: Tensor  # a weight for each numeric column, then for each label column
    precisions: Tensor  # 1/ℓ² for each smooth coordinate, then for each label column
    smooth: Tensor
    isotropic: float = 0.0

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        u = self.design(x)
        v = u if y is x else self.design(y)
        return self._gram(u, v, self.explicit_features(u) @ self.explicit_features(v).T)

    def among(self, values: Tensor) -> Callable[[Tensor, Tensor | slice], Tensor]:
        u = self.design(values)
        features = self.explicit_features(u)
        return lambda i, j: self._gram(u.at(i), u.at(j), features[i] @ features[j].T)

    def _gram(self, u: Coordinates, v: Coordinates, gram: Tensor) -> Tensor:
        """Add the other terms to the ``gram`` of the explicit features."""
        gram.add_(gaussian(u, v, self.precisions), alpha=float(self.smooth))
        for column, weight in enumerate(self.additive[u.ranks.shape[1] :]):
            gram += weight * (u.labels[:, column, None] == v.labels[:, column])
        if self.isotropic:
            gram.add_(isotropic(u, v), alpha=self.isotropic)
        return gram

    def diagonal(self, x: Tensor) -> Tensor:
        u = self.design(x)
        gaussians = self.smooth + self.isotropic
        same_labels = self.additive[u.ranks.shape[1] :].sum()
        return self.explicit_features(u).square().sum(1) + gaussians + same_labels

    def explicit_features(self, u: Coordinates) -> Tensor:
        """The features of the constant, linear and one-column terms."""
        columns = u.ranks.shape[1]
        waves = u.waves(self.waves) * self.additive[:columns, None].sqrt()
        constant = (1 + self.linear).sqrt().expand(len(waves), 1)
        return torch.cat([constant, u.linear * self.linear.sqrt(), waves.flatten(1)], 1)

    def stretched(self, factor: float) -> "RegressionKernel":
        """A copy with every lengthscale multiplied by ``factor``."""
        return replace(self, precisions=self.precisions / factor**2)

    @property
    def lengthscale(self) -> Tensor:
        """The lengthscale for each numeric column, in its own units."""
        return self.design.scale * self.precisions[: len(self.design.scale)].rsqrt()

    def __repr__(self) -> str:
        return f"RegressionKernel({format_numbers(self.lengthscale)})"


def isotropic(u: Coordinates, v: Coordinates) -> Tensor:
    """exp(−‖x − x′‖² / d) on the d numeric columns, whose variance is spread over all degrees."""
    columns = u.ranks.shape[1]
    x, y = (w.smooth[:, :columns] * (2 / max(columns, 1)) ** 0.5 for w in (u, v))
    return gaussian_gram(x, y)


def gaussian(u: Coordinates, v: Coordinates, precisions: Tensor) -> Tensor:
    """exp(−Σ precision · (x − x′)²/2 − Σ precision · [labels differ])."""
    columns = u.smooth.shape[1]
    precisions = precisions.to(u.smooth)
    stretch = precisions[:columns].sqrt()
    gram = gaussian_gram(u.smooth * stretch, None if v is u else v.smooth * stretch)
    for column, precision in enumerate(precisions[columns:]):
        differ = u.labels[:, column, None] != v.labels[:, column]
        gram = torch.where(differ, gram * (-precision).exp(), gram).clamp_min_(_NEGLIGIBLE)
    return gram
