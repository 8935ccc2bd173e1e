"""The files that some pages' examples read, put into the working directory before they run."""

import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def tweets_and_a_tiny_model():
    """Stand-ins, since the real run takes minutes. A folder of a model's name is loaded as it."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("datasets")
    rng, rows = np.random.default_rng(0), 4000
    abusive = rng.random(rows) < 0.5
    share = rng.beta(1 + abusive, 2)
    rude = np.where(rng.random(rows) < 0.01 + 0.98 * abusive, "rude", "lovely")
    tweets = [
        f"what a {word} {'yall' if p > 0.4 else 'day'}" for word, p in zip(rude, share, strict=True)
    ]
    table = pd.DataFrame({"class": np.where(abusive, 1, 2), "p_aae": share, "tweet": tweets})
    table.to_csv("tweets.csv", index=False)

    folder = Path("sentence-transformers/all-MiniLM-L6-v2")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(tweets).split()))]
    sizes = {"hidden_size": 128, "intermediate_size": 8, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=len(words),
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.05,
        **sizes,
    )
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))


def adult():
    folder = Path(os.environ.get("CIRCE_DATA_DIR", "absent"), "adult")
    for name in "adult.data", "adult.test":
        if not (copy := next(folder.glob(f"{name}*"), None)):
            pytest.skip(f"CIRCE_DATA_DIR holds no adult/{name}")
        content = copy.read_bytes()
        Path(name).write_bytes(gzip.decompress(content) if copy.suffix == ".gz" else content)


INPUTS = {"fine-tune.md": tweets_and_a_tiny_model, "fair-table-model.md": adult}
