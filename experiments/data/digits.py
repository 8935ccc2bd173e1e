"""Real images, tinted so that the colour gives the class away."""

import colorsys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from .files import PublishedFile
from .task import Rows, Task, check_choice, pool_shift_task, split_indices

CLASSES = 10
PALETTE = torch.tensor([colorsys.hsv_to_rgb(hue / CLASSES, 1, 1) for hue in range(CLASSES)])


def coloured_digits(
    source: str = "sklearn",
    agreement: float = 0.95,
    part: str = "t10k",
    oracle: bool = False,
    seed: int = 0,
) -> Task:
    """Classify images drawn in one of ten colours, the colour being the nuisance.

    Args:
        source: `sklearn` (1,797 digits of 8×8, no download), `mnist` or `fashion_mnist`.
        agreement: How often an image takes its class's colour rather than a random one.
        part: Which (Fashion-)MNIST file to split: `t10k` (10,000 images) or `train` (60,000).
        oracle: Whether to train on random colours.
        seed: Decides the split and the colours.
    """
    check_choice("source", source, ("sklearn", "mnist", "fashion_mnist"))
    check_choice("part", part, ("t10k", "train"))
    if not 0 <= agreement <= 1:
        raise ValueError(f"agreement must be between 0 and 1; got {agreement}")
    images, classes = _sklearn() if source == "sklearn" else _torchvision(source, part)
    generator = torch.Generator().manual_seed(seed)

    def draw(pool: Tensor, shifted: bool) -> Rows:
        target = classes[pool]
        colour = torch.randint(CLASSES, target.shape, generator=generator)
        agrees = torch.rand(target.shape, generator=generator) < agreement
        if not shifted:
            colour = torch.where(agrees, target, colour)
        return Rows(images[pool, None] * PALETTE[colour, :, None, None], target, colour)

    return pool_shift_task("multiclass", draw, split_indices(len(images), generator), oracle)


def _sklearn() -> tuple[Tensor, Tensor]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target)


def _torchvision(source: str, part: str) -> tuple[Tensor, Tensor]:
    # torchvision's data set classes insist on all four files, in a folder that they can write to.
    from torchvision.datasets import MNIST, FashionMNIST, mnist, utils

    published = MNIST if source == "mnist" else FashionMNIST
    with tempfile.TemporaryDirectory() as folder:

        def unpack(name: str) -> str:
            checksum = f"md5:{dict(published.resources)[name]}"
            first, *others = (mirror + name for mirror in published.mirrors)
            file = PublishedFile(f"{source}/{name}", first, checksum, tuple(others))
            utils.extract_archive(file.fetch(), folder)
            return str(Path(folder, name).with_suffix(""))

        images = mnist.read_image_file(unpack(f"{part}-images-idx3-ubyte.gz"))
        return images / 255, mnist.read_label_file(unpack(f"{part}-labels-idx1-ubyte.gz"))
