"""A user's data and penalty, which the tests name on the command line."""

import torch
from circe_torch.experiments.data.task import Rows, Task


def data(seed):
    def rows(n):
        inputs = torch.randn(n, 3)
        return Rows(inputs, (inputs[:, 0] > 0).long(), (inputs[:, 1] > 0).long())

    torch.manual_seed(seed)
    return Task("binary", rows(300), rows(50), rows(100))


class Shrink(torch.nn.Module):
    def forward(self, features, nuisance, *, given):
        return features.square().mean()
