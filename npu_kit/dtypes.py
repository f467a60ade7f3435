"""The floating-point formats that are judged, and their names."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch

from npu_kit.errors import BadInput, unknown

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


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """Return numpy's dtype for torch's. bfloat16 and float8 need the package ml_dtypes."""
    name = dtype_name(dtype)
    return np.dtype(name if hasattr(np, f"{name}_") or hasattr(np, name) else getattr(import_module("ml_dtypes"), name))


def torch_dtype(dtype: Any) -> torch.dtype:
    """Return torch's dtype for numpy's or ml_dtypes'. Raise `BadInput` if torch has none."""
    if not isinstance(found := getattr(torch, np.dtype(dtype).name, None), torch.dtype) or "int4" in str(found):
        raise BadInput(f"torch has no dtype {np.dtype(dtype).name}. Convert the array to a dtype that it has.")
    return found


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor as an array. For a tensor on the CPU, both share their memory."""
    tensor = tensor.detach().cpu()
    return tensor.numpy() if tensor.is_complex() else bits_of(tensor).numpy().view(numpy_dtype(tensor.dtype))


def to_tensor(array: np.ndarray | np.generic) -> torch.Tensor:
    """Return a copy of an array as a tensor."""
    dtype, copy = torch_dtype(array.dtype), np.array(array, array.dtype.newbyteorder("="), order="C")
    is_extra = array.dtype.type.__module__ == "ml_dtypes"
    return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(dtype) if is_extra else torch.from_numpy(copy)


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
