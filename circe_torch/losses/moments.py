"""The functions φ of the standardised features u whose moments with the probes are held at zero.

They are u itself, and then curves, which catch a dependence of the spread or the shape: sines and
cosines for narrow features, or a user's kernel at fixed points. Each row of the batch is a column.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from circe_torch.kernels import Kernel, Linear
from circe_torch.sampling import fixed_normals
from circe_torch.state import record

_CURVED_COLUMNS = 4  # of wider features only the linear moments are kept
_FREQUENCIES, _AMPLITUDE = (0.85, 1.7, 2.55), 1.2  # weaker curves let a long run bend at the edges
_LANDMARKS = 16

PullBack = Callable[[Tensor], Tensor]
"""Multiplies an (F, n) pull on φ(u) by φ′(u)ᵀ, which gives (d, n)."""


@record
class Straight:
    """φ(u) = u."""

    count: int

    def __call__(self, u: Tensor, kernel: Kernel | None) -> tuple[Tensor, PullBack]:
        return u, lambda pull: pull

    def trusted(self, phi: Tensor, trust: Tensor) -> Tensor:
        """Each of the (F, n) features times the (d, n) trust in its column."""
        return (phi.view(-1, *trust.shape) * trust).flatten(0, 1)

    def strongest(self, shares: Tensor, width: int) -> Tensor:
        """Of a value for each feature: its mean over the columns, for the strongest kind."""
        return shares.view(-1, width).mean(1).max()


@record
class Waves(Straight):
    """φ(u) = [u, α (sin(f u + phase) − its mean for a normal u), ...], each of shape (H, 1, 1)."""

    frequencies: Tensor
    phases: Tensor
    means: Tensor

    def __call__(self, u: Tensor, kernel: Kernel | None) -> tuple[Tensor, PullBack]:
        angles = torch.addcmul(self.phases, self.frequencies, u)
        curves = torch.add(self.means, angles.sin(), alpha=_AMPLITUDE).flatten(0, 1)
        slopes = angles.cos_().mul_(self.frequencies)

        def pull_back(pull: Tensor) -> Tensor:
            curved = slopes.mul_(pull[len(u) :].view_as(slopes)).sum(0)
            return torch.add(pull[: len(u)], curved, alpha=_AMPLITUDE)

        return torch.cat([u, curves]), pull_back


@record
class Landmarks(Straight):
    """φ(u) = [u, k(point, u) − its mean over the points, ...], with the row's mean trust."""

    points: Tensor

    def __call__(self, u: Tensor, kernel: Kernel | None) -> tuple[Tensor, PullBack]:
        assert kernel is not None
        fitted, points = kernel.fit(self.points), self.points
        means = fitted.gram(points, points).mean(1, keepdim=True)
        curves, vjp = torch.func.vjp(lambda v: fitted.gram(points, v.T) - means, u)[:2]
        return torch.cat([u, curves]), lambda pull: pull[: len(u)] + vjp(pull[len(u) :])[0]

    def trusted(self, phi: Tensor, trust: Tensor) -> Tensor:
        return phi * torch.cat([trust, trust.mean(0).expand(len(self.points), -1)])

    def strongest(self, shares: Tensor, width: int) -> Tensor:
        return shares[:width].mean().maximum(shares[width:].mean())


def choose_features(x: Tensor, kernel: Kernel | None) -> Straight:
    """φ for (n, d) features, and the user's ``kernel`` on them if there is one."""
    width = x.shape[1]
    if kernel is not None and not isinstance(kernel, Linear):
        return Landmarks(width + _LANDMARKS, fixed_normals(_LANDMARKS, width, x))
    if kernel is not None or width > _CURVED_COLUMNS:
        return Straight(width)
    frequencies = x.new_tensor(_FREQUENCIES).repeat_interleave(2)[:, None, None]
    phases = x.new_tensor([0, math.pi / 2] * len(_FREQUENCIES))[:, None, None]
    means = phases.sin() * (-frequencies.square() / 2).exp()
    return Waves(width * (1 + len(phases)), frequencies, phases, -_AMPLITUDE * means)
