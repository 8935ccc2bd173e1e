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

_MAJORITY, _MINORITY, _TEST = 3200, 168, 500  # training and test rows of a group: 95% agree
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
    test_rows: int = _TEST


def _questions(faces: pd.DataFrame) -> dict[str, Question]:
    female, not_white = faces["gender"], (faces["race"] != 0).astype(int)
    years = faces["age"].astype(float)
    older, age = (years >= OLDER).astype(int), (years - MIDDLE_AGE) / AGE_UNIT
    agree = _MAJORITY, _MINORITY, _MINORITY, _MAJORITY
    differ = _MINORITY, _MAJORITY, _MAJORITY, _MINORITY
    return {
        "gender": Question("binary", female, not_white, 2 * female + not_white, agree),
        "gender_age": Question(
            "binary", female, years, (2 * female + older).where(years >= 18), differ
        ),
        "age": Question(
            "regression", age, female, (2 * older + female).where(years.between(18, 80)), differ
        ),
    }


def faces(question: str = "gender", pixels: bool = False, seed: int = 0) -> Task:
    """UTKFace (Zhang, Song and Qi, 2017), skewed so that the nuisance gives the target away.

    Training and validation rows are skewed alike. The test rows hold every group equally.

    Args:
        question: `gender` with White or not as the nuisance; `gender_age`, the same with age in
            years; or `age` with gender.
        pixels: Whether the inputs are 8-bit images, and not a ResNet-18's embeddings.
    """
    table = pd.read_csv(_prepared("utkface/labels.csv.gz"))
    questions = _questions(table)
    check_choice("question", question, tuple(questions))
    asked, generator = questions[question], np.random.default_rng(seed)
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
