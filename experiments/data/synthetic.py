"""Domain-shift tasks drawn in code, after Pogodin et al. (2023), arXiv:2212.08645."""

from collections.abc import Callable

import torch
from torch import Tensor

from .task import Rows, Task, check_shortcut, draw_shift_task

CANVAS = 32
NORMS: list[Callable[[Tensor, Tensor], Tensor]] = [torch.add, torch.hypot, torch.maximum]


def tabular(
    shortcut: str = "linear",
    rows: int = 20_000,
    held_out: int = 5_000,
    oracle: bool = False,
    seed: int = 0,
) -> Task:
    """Predict y ~ N(0, 1) from a noisy copy of it, a shortcut and four columns of noise.

    With ξ ~ N(0, 1), the shortcut is y + 0.2ξ (`linear`) or y + ξ(0.05 + 0.075|y + 2|) (`cone`),
    and is itself the nuisance; or it is y + 0.15ξ² and the nuisance is ξ (`tricky`).

    Examples:
        >>> tabular("cone", rows=100).train.inputs.shape
        torch.Size([100, 6])
    """
    check_shortcut(shortcut)
    generator = torch.Generator().manual_seed(seed)

    def draw(n: int, shifted: bool) -> Rows:
        target, noise, blur = torch.randn(3, n, generator=generator)
        cue = {
            "linear": target + 0.2 * noise,
            "tricky": target + 0.15 * noise**2,
            "cone": target + noise * (0.05 + 0.075 * (target + 2).abs()),
        }[shortcut]
        cue, nuisance = _shift(cue, noise if shortcut == "tricky" else cue, shifted, generator)
        filler = torch.randn(n, 4, generator=generator)
        return Rows(torch.column_stack([target + 0.5 * blur, cue, filler]), target, nuisance)

    return draw_shift_task(draw, rows, held_out, oracle)


def sprites(
    shortcut: str = "linear",
    rows: int = 20_000,
    held_out: int = 2_000,
    oracle: bool = False,
    seed: int = 0,
) -> Task:
    """Predict the height y ~ U(0, 1) of a shape whose horizontal position gives it away.

    The shape is drawn at height y + 0.13·noise. With ξ ~ N(0, 1), its horizontal position is
    y + 0.04ξ (`linear`) or (y ± y²) / 2 (`cone`), and is itself the nuisance; or it is y + 0.03ξ²
    and the nuisance is ξ (`tricky`).

    Examples:
        >>> sprites(rows=100, held_out=10).train.inputs.shape
        torch.Size([100, 1, 32, 32])
    """
    check_shortcut(shortcut)
    generator = torch.Generator().manual_seed(seed)

    def draw(n: int, shifted: bool) -> Rows:
        target = torch.rand(n, generator=generator)
        noise, blur = torch.randn(2, n, generator=generator)
        across = {
            "linear": target + 0.04 * noise,
            "tricky": target + 0.03 * noise**2,
            "cone": (target + noise.sign() * target**2) / 2,
        }[shortcut]
        nuisance = noise if shortcut == "tricky" else across
        across, nuisance = _shift(across, nuisance, shifted, generator)
        return Rows(_render(across, target + 0.13 * blur, generator), target, nuisance)

    return draw_shift_task(draw, rows, held_out, oracle)


def _shift(
    cue: Tensor, nuisance: Tensor, shifted: bool, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    # Drawn either way, so that an oracle is tested on the same rows as every other method.
    order = torch.randperm(len(cue), generator=generator)
    return (cue[order], nuisance[order]) if shifted else (cue, nuisance)


def _render(across: Tensor, down: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a diamond, disc or square at each position, [0, 1] being the canvas's middle half."""
    n = len(across)
    pixels = torch.arange(CANVAS) + 0.5
    dx = (pixels - CANVAS * (0.25 + across[:, None] / 2)).abs()[:, None, :]
    dy = (pixels - CANVAS * (0.25 + down[:, None] / 2)).abs()[:, :, None]
    shape = torch.randint(3, (n,), generator=generator)
    radius = 2.5 + 1.5 * torch.rand(n, 1, 1, generator=generator)
    distance = torch.empty(n, CANVAS, CANVAS)
    for index, norm in enumerate(NORMS):
        chosen = shape == index
        distance[chosen] = norm(dx[chosen], dy[chosen])
    # An edge one pixel wide keeps positions between pixels visible.
    return distance.neg_().add_(radius + 0.5).clamp_(0, 1)[:, None]
