"""Gathering the global batch, so that a penalty sees pairs of rows across ranks."""

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    """The number of ranks; 1 outside distributed training."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather_rows(matrices: list[Tensor]) -> list[Tensor]:
    """Each matrix with the rows of every rank, in rank order. The row counts may differ.

    Every rank goes on to compute the same penalty, but differentiates it in its own rows only.
    DDP then averages over the ranks, so those rows' gradients are scaled up by their number.
    """
    ranks, rank = dist.get_world_size(), dist.get_rank()
    count = torch.tensor([len(matrices[0])], device=matrices[0].device)
    counts = torch.cat(_all_gather(count)).tolist()
    gathered = []
    for matrix in matrices:
        if not matrix.shape[1]:
            gathered.append(matrix.new_empty(sum(counts), 0))
            continue
        local = matrix.detach()
        padded = torch.nn.functional.pad(local, (0, 0, 0, max(counts) - len(local)))
        parts = [part[:rows] for part, rows in zip(_all_gather(padded), counts, strict=True)]
        parts[rank] = local + ranks * (matrix - local)
        gathered.append(torch.cat(parts))
    return gathered


def global_products(products: Tensor) -> Tensor:
    """Sums of products of two gradients over the global batch, from those over each rank's rows."""
    if (ranks := world_size()) == 1:
        return products
    dist.all_reduce(products)
    return products / ranks**2


def _all_gather(tensor: Tensor) -> list[Tensor]:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts
