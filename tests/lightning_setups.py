"""Small data sets, networks and trainers for the Lightning tests."""

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def shortcut_data(task="regression", rows=256, seed=0, shifted=False):
    """A noisy view of the target, and a nuisance that tracks it more closely unless shifted."""
    signal, noise, wobble, other = torch.randn(
        4, rows, generator=torch.Generator().manual_seed(seed)
    )
    nuisance = (other if shifted else signal) + 0.3 * wobble
    inputs = torch.stack([signal + 0.5 * noise, nuisance], dim=1)
    target = {
        "regression": signal,
        "binary": (signal > 0).long(),
        "multiclass": torch.bucketize(signal, torch.tensor([-0.5, 0.5])),
    }[task]
    return TensorDataset(inputs, target, nuisance)


def shortcut_loader(task="regression", rows=256, seed=0, shifted=False, **options):
    return DataLoader(shortcut_data(task, rows, seed, shifted), **{"batch_size": 64} | options)


def network(outputs=1, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(2, 8), nn.ReLU(inplace=True), nn.Dropout(dropout), nn.Linear(8, outputs)
    )


def trainer(**options):
    quiet = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**quiet | options)
