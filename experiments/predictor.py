"""A table job's model, kept with its preprocessing, and applied to new rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from circe_torch.state import evaluating
from circe_torch.tables import Table

from . import models
from .data.embeddings import embedding_frame, embedding_names
from .data.preprocessing import Preprocessing
from .folder import MODEL, RESULTS, WEIGHTS, write_json

FORMAT_VERSION = 2
"""Of `model.json`."""

Builder = Callable[..., nn.Module]

_BUILT_IN = {f"{models.__name__}.mlp": models.mlp}
_BATCH_ROWS = 4096  # the activations of a batch stay in the processor's cache
_BOOLEANS = {"true": 1.0, "false": 0.0}


class Predictor:
    """Scores rows of the kind that a job was trained on.

    Args:
        network: Maps the preprocessed inputs to values or logits.
        preprocessing: As fitted on the job's training rows.
        model: The job's `model` settings, which built the network.

    Attributes:
        unseen: For each column, the counts of the scored categories that training never saw.
        blank: For each column of numbers that was never blank in training, its blank scored rows:
            how many, and the first.
    """

    def __init__(
        self, network: nn.Module, preprocessing: Preprocessing, model: Mapping[str, Any]
    ) -> None:
        self.network, self.preprocessing, self.model = network, preprocessing, model
        self.unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self.blank: dict[str, tuple[int, Any]] = {}
        numbers = preprocessing.numbers
        self.embedding_width = sum(name in numbers for name in embedding_names(len(numbers)))
        embedded = set(embedding_names(self.embedding_width))
        self.columns = [n for n in [*numbers, *preprocessing.categories] if n not in embedded]

    def save(self, job: Path) -> None:
        """Write the weights, and the rest as JSON."""
        weights = self.network.state_dict().items()
        save_file({k: v.cpu().contiguous().clone() for k, v in weights}, job / WEIGHTS)
        about = {"model": self.model, "preprocessing": asdict(self.preprocessing)}
        write_json(job / MODEL, {"format_version": FORMAT_VERSION, **about})

    @classmethod
    def load(cls, job: str | PathLike[str], network: Builder | None = None) -> Self:
        """Open a job's folder. Nothing in it is unpickled, and nothing that it names is imported.

        Args:
            job: The folder that `circe-run` printed.
            network: The function that the job had as `model._target_`, if it was your own.
        """
        job = Path(job)
        if not (job / MODEL).is_file():
            raise ValueError(f"{job} holds no {MODEL}: {_why_no_model(job)}")
        try:
            stored = json.loads((job / MODEL).read_bytes())
            if (version := stored["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"it has format {version}; only {FORMAT_VERSION} is known")
            preprocessing = Preprocessing.from_dict(stored["preprocessing"])
            weights, options = load_file(job / WEIGHTS), dict(stored["model"])
            name = options.pop("_target_")
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise ValueError(f"{job} holds a model that cannot be read: {error}") from error
        if (build := network or _BUILT_IN.get(name)) is None:
            raise ValueError(
                f"this job's network was built by {name}, which is not run unasked: "
                "name that function in the network option"
            )
        classes = len(preprocessing.target.classes or ())
        with torch.random.fork_rng(devices=[]):
            built = build((preprocessing.width,), classes if classes > 2 else 1, **options)
        try:
            built.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"{job / WEIGHTS} does not fit the network: {error}") from error
        return cls(built, preprocessing, stored["model"])

    def score(self, table: Table, embeddings: np.ndarray | None = None) -> pd.DataFrame:
        """The columns to add to `table`, whose own are found by name, in any order."""
        columns = {name: self._read(table, name, own) for name, own in self._find(table).items()}
        if (width := 0 if embeddings is None else embeddings.shape[1]) != self.embedding_width:
            raise ValueError(
                f"the model takes embeddings of {self.embedding_width} columns, but the "
                f"embeddings option gives {width}"
            )
        if embeddings is not None:
            columns |= embedding_frame(embeddings, table.cells.index).items()
        with np.errstate(over="ignore"):  # its row is named below
            inputs, unseen = self.preprocessing.encode(columns, len(table))
        for name, counts in unseen.items():
            self.unseen[name] += counts
        return self.score_inputs(torch.from_numpy(inputs), table.cells.index)

    def score_inputs(self, inputs: Tensor, rows: pd.Index) -> pd.DataFrame:
        """The same for inputs that are preprocessed already."""
        like = next(self.network.parameters(), inputs)
        with evaluating(self.network), torch.no_grad():
            parts = [self.network(part.to(like)).cpu() for part in inputs.split(_BATCH_ROWS)]
        output = torch.cat(parts).reshape(len(inputs), -1).double().numpy()
        if len(faulty := np.flatnonzero(~np.isfinite(output).all(1))):
            raise ValueError(f"row {rows[faulty[0]]} holds a number too large for the model")
        return self.preprocessing.target.decode(output).set_axis(rows)

    def notes(self) -> list[str]:
        """A line for each column in which the scored rows held something new to the model."""
        blanks = [
            f"column {name!r} was never blank in training, but is in {count:,} rows, such as row "
            f"{row}; they get the training median"
            for name, (count, row) in self.blank.items()
        ]
        return blanks + [
            f"column {name!r} has categories that training never saw in {counts.total():,} rows, "
            f"such as {', '.join(repr(value[:40]) for value, _ in counts.most_common(3))}; they "
            f"count as {'rare' if self.preprocessing.categories[name].rare else 'no category'}"
            for name, counts in self.unseen.items()
        ]

    def _find(self, table: Table) -> dict[str, str]:
        """The table's own spelling of each input's name."""
        found = {name: table.find(name) for name in self.columns}
        if missing := [name for name, own in found.items() if own is None]:
            raise ValueError(
                f"{table.source} lacks {len(missing)} of the model's {len(found)} input columns: "
                f"{', '.join(map(repr, missing[:10]))}{', ...' * (len(missing) > 10)}"
            )
        # Of the inputs `age` and `Age`, one must not stand in for the other.
        if twins := [n for n, own in found.items() if own != n and own in found]:
            raise ValueError(f"{table.source} lacks the model's input column {twins[0]!r}")
        return {name: str(own) for name, own in found.items()}

    def _read(self, table: Table, name: str, own: str) -> pd.Series:
        """A column as the kind that it was in training, whatever these rows look like."""
        if name in self.preprocessing.categories:
            return table.column(own, labels=True)
        try:
            column = table.column(own)
        except ValueError as error:  # here a column's kind is the model's, not the user's choice
            raise ValueError(str(error).partition(", or name the column")[0]) from error
        if isinstance(column.dtype, pd.CategoricalDtype):
            column, words = column.astype(object).str.lower().map(_BOOLEANS), column
            if len(strays := words[column.isna() & words.notna()]):
                row = pd.to_numeric(strays.astype(object), errors="coerce").isna().idxmax()
                raise ValueError(
                    f"{table.source}: column {own!r} held numbers in training, but has "
                    f"{words[row][:60]!r} in row {row}"
                )
        dates = self.preprocessing.numbers[name].dates
        if dates != column.attrs.get("dates", False) and column.notna().any():
            held, holds = ("dates", "numbers") if dates else ("numbers", "dates")
            raise ValueError(f"{table.source}: column {own!r} held {held} in training, not {holds}")
        if self.preprocessing.numbers[name].complete and (blank := column.isna()).any():
            count, row = self.blank.get(name, (0, blank.idxmax()))
            self.blank[name] = count + int(blank.sum()), row
        return column


def _why_no_model(job: Path) -> str:
    if not job.is_dir():
        return "there is no such folder"
    if (job / RESULTS).exists():
        return "only jobs on a table keep one, and those of version 0.1.0 must be run again"
    if inner := sorted(job.glob(f"*/{MODEL}")):
        return f"name one of the jobs inside it, such as {inner[0].parent}"
    return "it is not the folder of a finished job"
