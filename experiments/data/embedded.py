"""Real faces and tweets with a shortcut, as a pretrained encoder's embeddings or as pixels.

The files are the user's own: `scripts/benchmarks/embed.py` makes them from the publishers'.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from .embeddings import open_embeddings
from .files import data_directory
from .task import Kind, Rows, Task, check_choice

TILE, TILES = 64, 32
"""A sheet of faces has 32 × 32 tiles of 64 × 64 pixels."""

OLDER = 35
"""The age, in years, from which a face counts as older."""

MIDDLE_AGE, AGE_UNIT = 40, 15
"""As a target, age is counted in units of 15 years from 40."""

_AGREE, _DIFFER = (3200, 168, 168, 3200), (168, 3200, 3200, 168)  # 95% follow the shortcut
_VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Question:
    """What is predicted from a face, and how the rows are skewed.

    Attributes:
        group: Each usable face's combination of target and nuisance; NaN for the others.
        training_rows: For each group.
    """

    kind: Kind
    target: pd.Series
    nuisance: pd.Series
    group: pd.Series
    training_rows: Sequence[int]
    test_rows: int = 500


def _gender(faces: pd.DataFrame) -> Question:
    not_white = (faces["race"] != 0).astype(int)
    return Question("binary", faces["gender"], not_white, 2 * faces["gender"] + not_white, _AGREE)


def _gender_age(faces: pd.DataFrame) -> Question:
    group = (2 * faces["gender"] + (faces["age"] >= OLDER)).where(faces["age"] >= 18)
    return Question("binary", faces["gender"], faces["age"].astype(float), group, _DIFFER)


def _age(faces: pd.DataFrame, nuisance: pd.Series | None = None) -> Question:
    nuisance = faces["gender"] if nuisance is None else nuisance
    group = (2 * (faces["age"] >= OLDER) + (nuisance > 0)).where(faces["age"].between(18, 80))
    return Question("regression", (faces["age"] - MIDDLE_AGE) / AGE_UNIT, nuisance, group, _DIFFER)


def _age_brightness(faces: pd.DataFrame) -> Question:
    brightness = pd.Series(_read_sheets()[: len(faces)].numpy().mean((1, 2, 3)) / 255)
    return _age(faces, brightness - brightness[faces["age"].between(18, 80)].median())


def _age_band(faces: pd.DataFrame) -> Question:
    band, race = (faces["age"] > 27).astype(int) + (faces["age"] > 44), faces["race"].clip(upper=2)
    sizes = [1350 if band + race == 2 else 75 for band in range(3) for race in range(3)]
    group = (3 * band + race).where(faces["age"] >= 18)
    return Question("multiclass", band, race, group, sizes, test_rows=300)


_QUESTIONS = {
    "gender": _gender,
    "gender_age": _gender_age,
    "age": _age,
    "age_brightness": _age_brightness,
    "age_band": _age_band,
}


def faces(question: str = "gender", pixels: bool = False, seed: int = 0) -> Task:
    """UTKFace (Zhang, Song and Qi, 2017), skewed so that the nuisance gives the target away.

    Training and validation rows are skewed alike. The test rows hold every group equally.

    Args:
        question: `gender` with White or not as the nuisance; `gender_age`, the same with age in
            years; `age` with gender; `age_brightness`, with the picture's mean brightness; or
            `age_band`, one of three, with White, Black or other.
        pixels: Whether the inputs are 8-bit images, and not a ResNet-18's embeddings.
    """
    table = pd.read_csv(_prepared("utkface/labels.csv.gz"))
    check_choice("question", question, tuple(_QUESTIONS))
    asked, generator = _QUESTIONS[question](table), np.random.default_rng(seed)
    parts = []
    for index, size in enumerate(asked.training_rows):
        members = np.flatnonzero((asked.group == index) & ~table["duplicate"])
        ends = np.cumsum([asked.test_rows, size, round(_VALIDATION_SHARE * size)])
        parts.append(np.split(generator.permutation(members), ends)[:3])
    test, train, validation = (
        generator.permutation(np.hstack(part)) for part in zip(*parts, strict=True)
    )
    inputs = _read_sheets() if pixels else _standardised("utkface/resnet18.npy", train)
    return _task(asked.kind, inputs, asked.target, asked.nuisance, (train, validation, test))


def tweets(seed: int = 0) -> Task:
    """Whether a tweet is abusive (Davidson et al., 2017), from MiniLM's embedding of it.

    The nuisance is its share of African-American English, as Blodgett, Green and O'Connor's model
    estimates it. All rows follow the natural distribution.
    """
    table = pd.read_csv(_prepared("davidson/tweets.csv.gz"))
    order = np.random.default_rng(seed).permutation(np.flatnonzero(table["p_aae"].notna()))
    split = np.split(order, [15_000, 17_000])
    inputs = _standardised("davidson/minilm.npy", split[0])
    return _task("binary", inputs, (table["class"] != 2).astype(int), table["p_aae"], split)


def _task(
    kind: Kind, inputs: Tensor, target: pd.Series, nuisance: pd.Series, split: Sequence[np.ndarray]
) -> Task:
    columns = [torch.tensor(column.to_numpy()) for column in (target, nuisance)]
    columns = [column.float() if column.is_floating_point() else column for column in columns]
    train, validation, test = (Rows(*(part[rows] for part in (inputs, *columns))) for rows in split)
    return Task(kind, train, validation, test)


def _standardised(path: str, train: np.ndarray) -> Tensor:
    values = torch.from_numpy(np.array(open_embeddings(_prepared(path)), "float32"))
    spread, mean = torch.std_mean(values[train], 0)
    return (values - mean) / (spread + 0.05 * spread.mean())  # some units hardly ever fire


def _read_sheets() -> Tensor:
    """All faces, of shape (n, 3, 64, 64); the last sheet's spare tiles come at the end."""
    with zipfile.ZipFile(_prepared("utkface/sheets_64px.zip")) as archive:
        sheets = [np.asarray(Image.open(archive.open(name))) for name in sorted(archive.namelist())]
    tiles = torch.from_numpy(np.vstack(sheets)).view(-1, TILE, TILES, TILE, 3)
    return tiles.permute(0, 2, 4, 1, 3).flatten(0, 1)


def _prepared(path: str) -> str:
    if not (file := data_directory() / path).exists():
        raise FileNotFoundError(
            f"{file} is missing: make it from the publisher's files with "
            "scripts/benchmarks/embed.py, or set CIRCE_DATA_DIR"
        )
    return str(file)
