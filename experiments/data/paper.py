"""The image tasks of Pogodin et al. (2023), arXiv:2212.08645, from the user's own copies.

Both plant the shortcut by choosing images, with replacement, whose factors happen to agree.
"""

import functools
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .files import own_copy
from .task import Rows, Task, check_shortcut, pool_shift_task, split_indices

POSITIONS = 32
POSES = 9
WIDEST_AZIMUTH = 130
YALE_NAME = re.compile(r"yaleB(\d+)_P(\d\d)A([+-]\d{3})E([+-]\d\d)\.pgm")


def dsprites(
    path: str = "dsprites/dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz",
    shortcut: str = "linear",
    noise: float = 4.0,
    oracle: bool = False,
    seed: int = 0,
) -> Task:
    """Predict a sprite's vertical step y from an image moved vertically by `noise` pixels.

    The horizontal step lies within a standard normal draw of y (`linear`) or at y/2 ± y²/64
    (`cone`), and is itself the nuisance; or it is y + ξ², the nuisance ξ being ±√k for k in 0..3
    (`tricky`). The data is by Matthey, Higgins, Hassabis and Lerchner (2017).
    """
    check_shortcut(shortcut)
    with np.load(own_copy(path, "dSprites")) as archive:
        images = torch.from_numpy(archive["imgs"])
        across, down = torch.from_numpy(archive["latents_classes"][:, 4:]).T.float() + 1
    gap = across - down
    chance = {
        "linear": torch.special.ndtr(-gap.abs()),
        "tricky": ((gap >= 0) & (gap <= 3)).float(),
        "cone": _on_cone(across, down, POSITIONS),
    }[shortcut]
    generator = torch.Generator().manual_seed(seed)

    def draw(pool: Tensor, shifted: bool) -> Rows:
        chosen = _choose(pool, chance, shifted, generator)
        sign = 2 * torch.randint(2, pool.shape, generator=generator) - 1
        # Off the shortcut the gap may be anything; its remainder keeps the nuisance's range.
        nuisance = sign * (gap[chosen] % 4).sqrt() if shortcut == "tricky" else across[chosen]
        offsets = (noise * torch.randn(pool.shape, generator=generator)).round().long()
        inputs = _move_down(images, chosen, offsets).mul_(255)[:, None]
        return Rows(inputs, _standardise(down[chosen] - 1, POSITIONS), nuisance)

    return pool_shift_task("regression", draw, split_indices(len(images), generator), oracle)


def yale_b(
    path: str = "ExtendedYaleB",
    noise: float = 2.0,
    size: int = 224,
    oracle: bool = False,
    seed: int = 0,
) -> Task:
    """Predict a face's pose, with the light's azimuth as the nuisance, tied to it by the cone.

    The image shown is of a pose about `noise` steps away, under the same light. No person is in
    two splits. The data is by Georghiades, Belhumeur and Kriegman (2001).
    """
    folder = own_copy(path, "The Extended Yale Face Database B")
    matches = ((YALE_NAME.fullmatch(file.name), file) for file in sorted(folder.rglob("*.pgm")))
    files = {tuple(map(int, match.groups())): file for match, file in matches if match}
    if len({person for person, *_ in files}) < 4:
        raise ValueError(
            f"{folder} must hold files named like yaleB11_P00A+005E-10.pgm for at least 4 people"
        )
    factors = torch.tensor(list(files))
    person, pose, azimuth, _ = factors.T
    if len(pose.unique()) < 2:
        raise ValueError(
            f"{folder} holds one pose only, as the cropped Yale B does, so there is nothing to "
            "predict: this task needs the full Extended Yale B, with nine"
        )
    chance = _on_cone(POSES * (azimuth / WIDEST_AZIMUTH + 1) / 2, pose, POSES)
    generator = torch.Generator().manual_seed(seed)

    @functools.cache
    def read(file: Path) -> Tensor:
        with Image.open(file) as image:
            return torch.from_numpy(np.array(image.resize((size, size))))

    def draw(pool: Tensor, shifted: bool) -> Rows:
        chosen = _choose(pool, chance, shifted, generator)
        shown = factors[chosen]
        shown[:, 1] += (noise * torch.randn(pool.shape, generator=generator)).round().long()
        images = [
            read(files.get(tuple(moved), files[tuple(true)]))
            for moved, true in zip(shown.tolist(), factors[chosen].tolist(), strict=True)
        ]
        target = _standardise(pose[chosen], POSES)
        return Rows(torch.stack(images)[:, None], target, azimuth[chosen].float())

    people = person.unique()
    held = max(1, len(people) // 10)
    people = people[torch.randperm(len(people), generator=generator)]
    groups = people[3 * held :], people[:held], people[held : 3 * held]
    pools = [torch.isin(person, group).nonzero()[:, 0] for group in groups]
    return pool_shift_task("regression", draw, pools, oracle)


def _standardise(step: Tensor, steps: int) -> Tensor:
    """Scale by the whole grid, so that an oracle, whose rows differ, has the same units."""
    return (step - (steps - 1) / 2) / ((steps**2 - 1) / 12) ** 0.5


def _on_cone(value: Tensor, target: Tensor, steps: int) -> Tensor:
    """Count the branches of y/2 ± y²/(2·steps) that pass within one step of each value."""
    width = target**2 / (2 * steps)
    branches = torch.stack([target / 2 + width, target / 2 - width])
    return ((value - branches).abs() < 1).sum(0).float()


def _choose(pool: Tensor, chance: Tensor, shifted: bool, generator: torch.Generator) -> Tensor:
    weights = torch.ones(len(pool)) if shifted else chance[pool]
    return pool[torch.multinomial(weights, len(pool), replacement=True, generator=generator)]


def _move_down(images: Tensor, chosen: Tensor, offsets: Tensor) -> Tensor:
    height = images.shape[1]
    source = torch.arange(height) - offsets[:, None]
    moved = images[chosen[:, None], source.clamp(0, height - 1)]
    return moved.mul_(((source >= 0) & (source < height))[..., None])
