"""Approximate nearest neighbours in n log n time."""

import torch
from torch import Tensor

from circe_torch.precision import fastest_float
from circe_torch.sampling import fixed_normals

LEAF_ROWS = 128


def nearest_neighbours(points: Tensor, count: int, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Pairs (i, j) in which j is among the ``count`` nearest rows to i, outside i's group.

    The rows are halved along their widest coordinate until the parts are small, and each part is
    searched exactly. Under 1% of the rows may be left without neighbours.
    """
    # Without the jitter, all the rows of a tie would pick the same few neighbours.
    points = (points + 2e-3 * fixed_normals(len(points), 1, points)).to(
        fastest_float(points.device)
    )
    leaves = torch.arange(len(points), device=points.device)[None]
    while leaves.shape[1] > 2 * LEAF_ROWS:
        leaves = leaves[:, : leaves.shape[1] // 2 * 2]
        widest = points[leaves[:, :: leaves.shape[1] // 64]].var(1).argmax(1, keepdim=True)
        order = points[leaves, widest].argsort(stable=True)
        leaves = leaves.gather(1, order).view(2 * len(leaves), -1)
    count, found = min(count, leaves.shape[1] - 1), []
    for batch in leaves.split(16):
        local = points[batch] - points[batch[:, :1]]
        # Each row's own squared norm is left out: it does not change that row's ranking.
        distances = torch.baddbmm(local.square().sum(2)[:, None], local, local.mT, alpha=-2)
        distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        if groups is not None:
            distances[groups[batch][:, :, None] == groups[batch][:, None]] = torch.inf
        found.append(batch.gather(1, distances.topk(count, largest=False).indices.flatten(1)))
    first, second = leaves.flatten().repeat_interleave(count), torch.cat(found).flatten()
    if groups is None:
        return first, second
    apart = groups[first] != groups[second]
    return first[apart], second[apart]
