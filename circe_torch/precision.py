"""Which floating-point type to compute in, whatever the caller's global settings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Fit or test with no gradients or autocast, and the usual default device and dtype."""
    # Random draws are made on the CPU. Setting a device slows every call, so only if need be.
    on_cpu = torch.get_default_device().type == "cpu"
    with (
        nullcontext() if on_cpu else torch.device("cpu"),
        _default_float32(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextmanager
def _default_float32() -> Iterator[None]:
    """Lightning's "64-true" and "bf16-true" change the default around everything that they run."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on Apple's GPUs, which lack it."""
    return torch.float32 if device.type == "mps" else torch.float64


def fastest_float(device: torch.device) -> torch.dtype:
    """float32, or float64 where float32 products are set to round (to TF32 or bfloat16)."""
    return widest_float(device) if _products_round(device.type == "cuda") else torch.float32


def _products_round(on_cuda: bool) -> bool:
    backend = torch.backends.cuda if on_cuda else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:  # before PyTorch 2.9
        precision = torch.get_float32_matmul_precision()
    return precision not in ("none", "ieee", "highest")


# What torch.compiler.assume_constant_result does, without its import of the whole compiler.
_products_round._dynamo_marked_constant = True  # type: ignore[attr-defined]
