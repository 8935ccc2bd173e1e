"""Embeddings that lie beside a table, in an `.npy` file with a row for each of its rows."""

from os import PathLike
from typing import Any

import numpy as np
import pandas as pd


def open_embeddings(path: str | PathLike[str]) -> np.ndarray:
    """The file's (n, d) array, mapped and not yet read."""
    try:
        return check_embeddings(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is not an .npy file of embeddings: {error}") from error


def check_embeddings(array: Any) -> np.ndarray:
    """`array`, if it has a row of numbers for each case."""
    array = np.asarray(array)
    if array.ndim != 2 or array.dtype.kind not in "iuf" or not array.size:
        raise ValueError(
            f"embeddings must be (rows, width) numbers, got {array.dtype}{array.shape}"
        )
    return array


def embedding_names(width: int) -> list[str]:
    """What the embedding's columns are called among the inputs."""
    return [f"embedding[{position}]" for position in range(width)]


def embedding_frame(array: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """These rows as named columns."""
    values = np.asfortranarray(array, "float32")
    if len(faulty := np.flatnonzero(~np.isfinite(values).all(1))):
        raise ValueError(f"the embedding of the table's row {index[faulty[0]]} is not finite")
    return pd.DataFrame(values, index, embedding_names(values.shape[1]), copy=False)
