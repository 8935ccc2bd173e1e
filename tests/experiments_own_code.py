"""A user's data, penalty, callback and study, which the tests name on the command line."""

import torch
from circe_torch.experiments.data.task import Rows, Task
from lightning.pytorch import Callback
from matplotlib.figure import Figure


def data(seed):
    def rows(n):
        inputs = torch.randn(n, 3)
        return Rows(inputs, (inputs[:, 0] > 0).long(), (inputs[:, 1] > 0).long())

    torch.manual_seed(seed)
    return Task("binary", rows(300), rows(50), rows(100))


class Shrink(torch.nn.Module):
    def forward(self, features, nuisance, *, given):
        return features.square().mean()


class Interrupt(Callback):
    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 7:
            raise KeyboardInterrupt


def study(seed, size):
    figure = Figure(figsize=(2, 1))
    figure.subplots().plot(range(size))
    rows = [{"name": "<b>row</b>", "value": seed + size, "undefined": float("nan")}]
    return rows, {"curve": figure}
