"""The penalties, and small batches to try them on."""

import torch

from circe_torch import CIRCE, GCM, HSCIC, HSIC, KCI, AutoWeight

ROWS = 192
PENALTIES = {
    "CIRCE": CIRCE,
    "KCI": KCI,
    "HSIC": HSIC,
    "HSCIC": HSCIC,
    "GCM": GCM,
    "AutoWeight": lambda **settings: AutoWeight(CIRCE(**settings)).eval(),
}


def draw(rows=ROWS, labels=False, dtype=torch.float32):
    """Features that depend on the nuisance, features that do not, the nuisance, and given."""
    c, noise, *blur = torch.randn(6, rows, generator=torch.Generator().manual_seed(1), dtype=dtype)
    b = c + noise
    if labels:
        b, c = (b > 0).long(), (c > 0).long()
    free = c[:, None] + torch.stack(blur[:2], 1)
    return c[:, None] + 4 * b[:, None] + torch.stack(blur[2:], 1), free, b, c


def step(penalty, features, nuisance, given):
    features = features.detach().requires_grad_()
    value = penalty(features, nuisance, given=given)
    assert value.shape == ()
    return value.detach(), torch.autograd.grad(value, features)[0]


def assert_same(actual, expected, tolerance=1e-3):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.to(theirs) - theirs).norm() <= tolerance * theirs.norm()
