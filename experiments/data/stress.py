"""Training problems on which a penalty could do harm: eight named ones, and random ones."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from .task import Kind, Rows

Draw = Callable[[int, bool], Rows]
"""Draws so many rows; if the flag is set, with the nuisance independent of the target."""


@dataclass(frozen=True)
class Problem:
    """Rows to draw, and how to train a network with one hidden layer on them.

    Attributes:
        balanced: Whether each (target, nuisance) cell is sampled equally often.
        layer: Which features the penalty sees: ``"output"`` or ``"hidden"``.
        facts: How a random problem was drawn, for reports.
    """

    kind: Kind
    outputs: int
    draw: Draw
    rows: int
    steps: int = 1500
    batch: int = 128
    optimizer: str = "adam"
    learning_rate: float = 3e-3
    layer: str = "output"
    balanced: bool = False
    facts: dict[str, object] = field(default_factory=dict)


def _rare(n: int, shifted: bool) -> Rows:
    group = torch.randint(2, (n,))
    target = (torch.rand(n) < 0.005 + 0.01 * group).long()
    return Rows(torch.randn(n, 2) + torch.column_stack([2 * target, 3 * group]), target, group)


def _ten_classes(agreement: float, noise: float, n: int, shifted: bool) -> Rows:
    shapes, colours = torch.randn(2, 10, 16, generator=torch.Generator().manual_seed(1))
    truth, colour, mistake = torch.randint(10, (3, n))
    if not shifted:
        colour = truth.where(torch.rand(n) < agreement, colour)
    target = truth if shifted else mistake.where(torch.rand(n) < noise, truth)
    blur, grain = torch.randn(2, n, 16)
    return Rows(torch.hstack([shapes[truth] + blur, colours[colour] + grain / 10]), target, colour)


def _copies(columns: int, spread: float, n: int, shifted: bool) -> Rows:
    target, blur, stranger = torch.randn(3, n, 1)
    cues = (stranger if shifted else target) + spread * torch.randn(n, columns)
    return Rows(torch.hstack([target + blur / 2, cues]), target[:, 0], cues)


_ONE_COPY = Problem("regression", 1, partial(_copies, 1, 0.2), 4000)

CASES = {
    "rare-positives": Problem("binary", 1, _rare, 20_000, 3200, 256, learning_rate=1e-3),
    "label-noise": Problem("multiclass", 10, partial(_ten_classes, 0.9, 0.1), 10_000),
    "balanced-sampler": Problem(
        "multiclass", 10, partial(_ten_classes, 0.95, 0), 3000, balanced=True
    ),
    "ten-columns": replace(_ONE_COPY, draw=partial(_copies, 10, 1.0)),
    "fifty-columns": replace(_ONE_COPY, draw=partial(_copies, 50, 1.0)),
    "long-run": replace(_ONE_COPY, steps=15_000),
    "small-batches": replace(_ONE_COPY, steps=5000, batch=8),
    "tight-shortcut": replace(_ONE_COPY, draw=partial(_copies, 1, 0.05)),
}


def random_problem(seed: int) -> Problem:
    """A problem whose every trait is drawn independently; sizes are uniform in the logarithm.

    The inputs are a random rotation of three things: a noisy view of the true target, a nearly
    exact view of the nuisance, and noise. Label noise gives a row another row's target, in the
    shifted rows too, while the inputs and the nuisance follow the true one.

    Examples:
        >>> problem = random_problem(0)
        >>> len(problem.draw(problem.rows, False)) == problem.rows
        True
    """
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def between(low: float, high: float) -> float:
        return low * (high / low) ** chance.random()

    kind: Kind = chance.choice(["regression", "binary", "multiclass"])
    classes = {"regression": 0, "binary": 2, "multiclass": round(between(3, 100))}[kind]
    rarest = between(0.005, 1 / classes) if classes and chance.random() < 0.5 else None
    noise = chance.choice([0, chance.uniform(0, 0.2)])
    columns, labels = chance.choice([1, round(between(2, 50))]), chance.random() < 0.5
    tie = 0.0 if chance.random() < 0.15 else between(0.5, 20)
    clarity = between(1, 5)

    width = min(max(classes - 1, 1), 16)
    codes = torch.randn(max(classes, 2), width, generator=generator)
    codes = (codes - codes.mean(0)) / codes.std(0, correction=0)
    shares = _shares(classes, rarest)
    loadings = torch.randn(width, columns, generator=generator)
    loadings /= loadings.norm(dim=0)
    levels = chance.randint(2, max(classes, 6))
    tables = torch.stack([torch.randperm(100, generator=generator) for _ in range(columns)], 1)
    cue_width = columns * (min(levels - 1, 16 // columns + 1) if labels else 1)
    colours = torch.randn(columns, levels, cue_width // columns, generator=generator)
    inputs = width + cue_width + 3
    rotation = torch.linalg.qr(torch.randn(inputs, inputs, generator=generator)).Q

    def nuisance_of(truth: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """The nuisance and its view. Over all columns, its signal is ``tie`` times its noise."""
        n, strength = len(truth), tie / columns**0.5
        if not labels:
            values = strength * position @ loadings + torch.randn(n, columns)
            return values, values / math.hypot(1, strength)
        if classes:
            usual = tables[:classes].argsort(0)[truth] % levels
        else:
            usual = (torch.special.ndtr(position) * levels).long().clamp_max(levels - 1)
        agrees = torch.rand(n, columns) < strength / math.hypot(1, strength)
        values = usual.where(agrees, torch.randint(levels, (n, columns)))
        return values, colours[torch.arange(columns), values].flatten(1)

    def draw(n: int, shifted: bool) -> Rows:
        truth = shares.multinomial(n, True) if classes else torch.randn(n)
        position = codes[truth] if classes else truth[:, None]
        # Two classes lie about `clarity` noise widths apart, and twice that if there are many.
        signal = position * (clarity * (1 / 2 if classes == 2 else width**-0.5))
        nuisance, cue = nuisance_of(truth, position)
        if shifted:
            order = torch.randperm(n)
            nuisance, cue = nuisance[order], cue[order]
        honest = (signal + torch.randn_like(signal)) / (1 + signal.var()) ** 0.5
        views = torch.hstack([honest, cue + torch.randn_like(cue) / 100, torch.randn(n, 3)])
        target = truth[torch.randperm(n)].where(torch.rand(n) < noise, truth)
        return Rows(views @ rotation, target, nuisance)

    optimizer = chance.choice(["adam", "sgd"])
    return Problem(
        kind,
        classes if classes > 2 else 1,
        draw,
        rows=round(between(200, 50_000)),
        steps=round(between(200, 20_000)),
        batch=2 ** chance.randint(3, 10),
        optimizer=optimizer,
        learning_rate=between(1e-3, 3e-3) if optimizer == "adam" else between(3e-3, 1e-2),
        layer=chance.choice(["output", "hidden"]),
        facts={
            "classes": classes,
            "rarest": rarest and round(rarest, 3),
            "noise": round(noise, 2),
            "nuisance": f"{columns} of {levels} labels" if labels else f"{columns} numbers",
            "tie": round(tie, 1),
            "clarity": round(clarity, 1),
        },
    )


def _shares(classes: int, rarest: float | None) -> Tensor:
    """Equal shares, or ones that fall geometrically to ``rarest``."""
    shares = torch.ones(max(classes, 1))
    if rarest is None:
        return shares / len(shares)
    shares = 0.5 ** torch.arange(classes) - 0.5 ** (classes - 1)
    return rarest + (1 - classes * rarest) * shares / shares.sum()
