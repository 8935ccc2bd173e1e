"""The default kernel of the regression on the conditioning variable."""

from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding.design import Coordinates, Design
from circe_torch.kernels import Kernel
from circe_torch.kernels.scales import squared_distances
from circe_torch.kernels.standard import LOWEST_EXPONENT, format_numbers
from circe_torch.state import record

FINE = 8
"""The fine Gaussian is the coarse one to this power: about a third of its lengthscale."""


@record
class RegressionKernel(Kernel):
    """Constant + linear + a rough function of each column + Gaussians at two scales.

    The Gaussians have a lengthscale for each column. Every weight is a variance in units of the
    noise's, so a ridge of 1 gives the Gaussian-process posterior mean.
    """

    design: Design
    waves: int
    linear: Tensor
    additive: Tensor  # a weight for each numeric column, then for each label column
    precisions: Tensor  # 1/ℓ² for each smooth coordinate, then for each label column
    coarse: Tensor
    fine: Tensor
    isotropic: float = 0.0  # a broad Gaussian on all columns, for what tuning did not see

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        u = self.design(x)
        v = u if y is x else self.design(y)
        features = self.explicit_features(u)
        gram = features @ (features if v is u else self.explicit_features(v)).T
        gaussian = self.gaussian(u, v)
        gram.addcmul_(gaussian, self.coarse)
        gram.addcmul_(gaussian.square_().square_().square_(), self.fine)
        for column, weight in enumerate(self.additive[u.ranks.shape[1] :]):
            gram += weight * (u.labels[:, column, None] == v.labels[:, column])
        if self.isotropic:
            even = torch.full_like(self.precisions, 1 / len(self.precisions))
            gram.add_(replace(self, precisions=even).gaussian(u, v), alpha=self.isotropic)
        return gram

    def explicit_features(self, u: Coordinates) -> Tensor:
        """The features of the constant, linear and one-column terms."""
        columns = u.ranks.shape[1]
        waves = u.waves(self.waves) * self.additive[:columns, None].sqrt()
        constant = (1 + self.linear).sqrt().expand(len(waves), 1)
        return torch.cat([constant, u.linear * self.linear.sqrt(), waves.flatten(1)], 1)

    def gaussian(self, u: Coordinates, v: Coordinates) -> Tensor:
        """The coarse Gaussian, with unit variance."""
        columns = u.smooth.shape[1]
        stretch = (self.precisions[:columns] / 2).sqrt()
        exponent = squared_distances(u.smooth * stretch, v.smooth * stretch)
        for column, precision in enumerate(self.precisions[columns:]):
            exponent += precision * (u.labels[:, column, None] != v.labels[:, column])
        return exponent.neg_().clamp_min_(LOWEST_EXPONENT).exp_()

    def stretched(self, factor: float) -> "RegressionKernel":
        """A copy with every lengthscale multiplied by ``factor``."""
        return replace(self, precisions=self.precisions / factor**2)

    @property
    def lengthscale(self) -> Tensor:
        """The coarse Gaussian's lengthscale for each numeric column, in its own units."""
        return self.design.scale * self.precisions[: len(self.design.scale)].rsqrt()

    def __repr__(self) -> str:
        return f"RegressionKernel({format_numbers(self.lengthscale)})"
