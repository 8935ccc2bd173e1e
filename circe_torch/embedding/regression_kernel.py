"""The default kernel of the regression on the conditioning variable."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding.design import Coordinates, Design
from circe_torch.inputs import class_codes
from circe_torch.kernels import Kernel
from circe_torch.kernels.grams import gaussian_gram
from circe_torch.kernels.standard import format_numbers
from circe_torch.state import record

_NEGLIGIBLE = 2.0**-40  # anything smaller would make slow denormals


@record
class RegressionKernel(Kernel):
    """Constant + linear + a rough function of each column + a Gaussian on all of them.

    The Gaussian has a lengthscale for each column. Every weight is a variance in units of the
    noise's, so a ridge of 1 gives the Gaussian-process posterior mean.
    """

    design: Design
    waves: int
    linear: Tensor
    additive: Tensor  # a weight for each numeric column, then for each label column
    precisions: Tensor  # 1/ℓ² for each smooth coordinate, then for each label column
    smooth: Tensor
    reserve: float = 0.0  # of a narrower and of an isotropic Gaussian, for what tuning did not see
    rough: float = 0.0  # of `rough_gram`, for kinks and edges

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
        gaussian = _gaussian(u, v, self.precisions)
        gram.addcmul_(gaussian, self.smooth)
        for column, weight in enumerate(self.additive[u.ranks.shape[1] :]):
            gram += weight * (u.labels[:, column, None] == v.labels[:, column])
        if self.rough:
            gram.add_(rough_gram(gaussian), alpha=self.rough)
        if self.reserve:
            gram.add_(gaussian.square_().square_(), alpha=self.reserve)
            even = torch.full_like(self.precisions, 1 / len(self.precisions))
            gram.add_(_gaussian(u, v, even), alpha=self.reserve)
        return gram

    def diagonal(self, x: Tensor) -> Tensor:
        u = self.design(x)
        gaussians = self.smooth + self.rough + 2 * self.reserve
        same_labels = self.additive[u.ranks.shape[1] :].sum()
        return self.explicit_features(u).square().sum(1) + gaussians + same_labels

    def locate(self, x: Tensor) -> Tensor:
        """Points that lie close together when the regression expects similar outputs."""
        u = self.design(x)
        columns, coordinates = u.ranks.shape[1], u.smooth.shape[1]
        relevance = self.smooth * self.precisions[:coordinates] + 1e-3
        relevance[:columns] += self.additive[:columns]
        # Every column keeps a say, since tuning may have missed one.
        stretch = (relevance / relevance.mean()).sqrt().add(0.05).sqrt()
        return torch.cat([u.smooth * stretch, 10.0 * class_codes(u.labels)[:, None]], 1)

    def explicit_features(self, u: Coordinates) -> Tensor:
        """The features of the constant, linear and one-column terms."""
        columns = u.ranks.shape[1]
        waves = u.waves(self.waves) * self.additive[:columns, None].sqrt()
        constant = (1 + self.linear).sqrt().expand(len(waves), 1)
        return torch.cat([constant, u.linear * self.linear.sqrt(), waves.flatten(1)], 1)

    def gaussian(self, u: Coordinates) -> Tensor:
        """The Gaussian's Gram matrix, with unit variance."""
        return _gaussian(u, u, self.precisions)

    def stretched(self, factor: float) -> "RegressionKernel":
        """A copy with every lengthscale multiplied by ``factor``."""
        return replace(self, precisions=self.precisions / factor**2)

    @property
    def lengthscale(self) -> Tensor:
        """The lengthscale for each numeric column, in its own units."""
        return self.design.scale * self.precisions[: len(self.design.scale)].rsqrt()

    def __repr__(self) -> str:
        return f"RegressionKernel({format_numbers(self.lengthscale)})"


def rough_gram(gaussian: Tensor) -> Tensor:
    """Gaussians of a half and a quarter of the lengthscale, in a mixture of unit variance."""
    half = gaussian.square().square_()
    return half.lerp_(half.square().square_(), 1 / 3)


def _gaussian(u: Coordinates, v: Coordinates, precisions: Tensor) -> Tensor:
    columns = u.smooth.shape[1]
    precisions = precisions.to(u.smooth)
    stretch = precisions[:columns].sqrt()
    gram = gaussian_gram(u.smooth * stretch, None if v is u else v.smooth * stretch)
    for column, precision in enumerate(precisions[columns:]):
        differ = u.labels[:, column, None] != v.labels[:, column]
        gram = torch.where(differ, gram * (-precision).exp(), gram).clamp_min_(_NEGLIGIBLE)
    return gram
