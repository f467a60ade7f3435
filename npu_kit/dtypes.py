"""The floating-point formats that are judged, and their names."""

from collections.abc import Sequence
from typing import Any

import torch

from npu_kit.errors import unknown

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(given: object) -> str:
    """Return the canonical name of a dtype given as `fp16`, `Half`, `torch.float16`, `np.float16` or the like."""
    word = str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    name = _ALIASES.get(word, word)
    if name not in DTYPES:
        raise unknown("dtype", given, DTYPES)
    return name


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the same memory as integers, so that NaN equals NaN and -0 differs from 0."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether two lists hold the same tensors, bit for bit. Items that are not tensors are ignored."""
    return len(first) == len(second) and all(
        a.dtype == b.dtype and torch.equal(bits_of(a.contiguous()), bits_of(b.contiguous()))
        for a, b in zip(first, second, strict=True)
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    )


def keep_bits(tensor: torch.Tensor, bits: int, *, truncate: bool = False) -> torch.Tensor:
    """Cut float64 values to `bits` mantissa bits: to nearest with ties away from zero, or toward zero."""
    dropped = 52 - bits
    cut = (bits_of(tensor) + (0 if truncate else 1 << (dropped - 1))) & -(1 << dropped)
    return torch.where(tensor.isfinite(), cut.view(torch.float64), tensor)


def flush_subnormals(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Replace each value that is subnormal in `dtype` by a zero of the same sign."""
    return torch.where(tensor.abs() < torch.finfo(dtype).tiny, tensor * 0, tensor)
