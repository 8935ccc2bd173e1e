"""Make the face and tweet tasks' files, in the data directory, from your copies of the publishers'.

    python scripts/benchmarks/embed.py faces FOLDER     # UTKFace's age_gender_race_date.jpg files
    python scripts/benchmarks/embed.py tweets FILE      # labeled_data.csv, with a column p_aae

It downloads the encoder from the Hugging Face hub, and needs timm or transformers.
"""

import argparse
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from circe_torch.experiments.data.embedded import TILE, TILES
from circe_torch.experiments.data.files import data_directory
from PIL import Image

ENCODER_PIXELS, TOKENS, BATCH = 96, 64, 256
FACE_NAME = re.compile(r"(\d+)_([01])_([0-4])_\d+")


@torch.no_grad()
def faces(source: Path, folder: Path) -> None:
    """Write labels, embeddings and sheets. A picture that came before is marked a duplicate."""
    import timm

    named = [(path, FACE_NAME.match(path.name)) for path in sorted(source.glob("*.jpg"))]
    labelled = {path: [*map(int, match.groups())] for path, match in named if match}
    if not labelled:
        raise SystemExit(f"{source} has no files named age_gender_race_date.jpg")

    def pixels(size: int) -> np.ndarray:
        images = (Image.open(path).convert("RGB").resize((size, size)) for path in labelled)
        return np.stack([np.asarray(image) for image in images])

    tiles = pixels(TILE)
    labels = pd.DataFrame(labelled.values(), columns=["age", "gender", "race"])
    labels["duplicate"] = pd.Series([tile.tobytes() for tile in tiles]).duplicated()
    labels.to_csv(folder / "labels.csv.gz", index=False)

    encoder: Any = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, spread = (torch.tensor(encoder.pretrained_cfg[name]) for name in ("mean", "std"))
    batches = torch.from_numpy(pixels(ENCODER_PIXELS)).split(BATCH)
    embedded = [encoder(((x / 255 - mean) / spread).permute(0, 3, 1, 2)) for x in batches]
    np.save(folder / "resnet18.npy", torch.cat(embedded).half().numpy())

    tiles = np.pad(tiles, [(0, -len(tiles) % TILES**2), (0, 0), (0, 0), (0, 0)])
    sheets = tiles.reshape(-1, TILES, TILES, TILE, TILE, 3).swapaxes(2, 3)
    with zipfile.ZipFile(folder / "sheets_64px.zip", "w") as archive:
        for index, sheet in enumerate(sheets.reshape(-1, TILES * TILE, TILES * TILE, 3)):
            with archive.open(f"sheet_{index:02}.jpg", "w") as file:
                Image.fromarray(sheet).save(file, "JPEG")


@torch.no_grad()
def tweets(source: Path, folder: Path) -> None:
    """Write the labels, and each tweet's mean token embedding at unit length."""
    from transformers import AutoModel, AutoTokenizer

    table = pd.read_csv(source, usecols=["class", "p_aae", "tweet"])
    table.to_csv(folder / "tweets.csv.gz", index=False)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenize, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    sums = []
    for start in range(0, len(table), BATCH):
        texts = table["tweet"][start : start + BATCH].tolist()
        tokens = tokenize(
            texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
        )
        states = encoder(**tokens).last_hidden_state
        sums.append((states * tokens["attention_mask"][..., None]).sum(1))
    np.save(folder / "minilm.npy", torch.nn.functional.normalize(torch.cat(sums)).half().numpy())


def main() -> None:
    makers = {"faces": (faces, "utkface"), "tweets": (tweets, "davidson")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=makers)
    parser.add_argument("source", type=Path)
    arguments = parser.parse_args()
    make, name = makers[arguments.data]
    folder = data_directory() / name
    if taken := next(folder.glob("*.npy"), None):
        parser.error(f"{taken} is there already: move it away to make it again")
    folder.mkdir(parents=True, exist_ok=True)
    make(arguments.source, folder)


if __name__ == "__main__":
    main()
