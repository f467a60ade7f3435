"""Write a tensor as Python source."""

import base64
import math

import torch
from torch import Tensor

from npu_kit.dtypes import bits_of

READ_SAVED = """
with open({path!r}, "rb") as file:  # a safetensors file
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    data = bytearray(file.read())


def saved(name, dtype):
    start, end = header[name]["data_offsets"]
    return torch.frombuffer(data[start:end], dtype=dtype).reshape(header[name]["shape"])

"""
WRITTEN_OUT = 512  # elements: more are given as bytes
PERIOD = 31  # a longer tensor that repeats itself after at most this many values is written as those values


def from_saved(key: str, x: Tensor) -> str:
    """Return an expression that reads the tensor from a saved call. It needs `READ_SAVED`."""
    return f"saved({key!r}, {x.dtype})" if x.numel() else literal(x)


def period_of(x: Tensor) -> int:
    """Return after how many elements the tensor repeats itself, or its size if it does not do so soon."""
    bits = bits_of(x.detach().reshape(-1).contiguous())
    return next((n for n in range(1, PERIOD + 1) if len(bits) > 2 * n and torch.equal(bits[n:], bits[:-n])), len(bits))


def literal(x: Tensor) -> str:
    """Return an expression that gives the tensor, bit for bit."""
    flat, period = x.detach().reshape(-1).contiguous(), period_of(x)
    if period > WRITTEN_OUT:
        encoded = base64.b64encode(bits_of(flat).numpy().tobytes())
        source = f"torch.frombuffer(bytearray(base64.b64decode({encoded!r})), dtype={x.dtype})"
    else:  # nine digits bring back any float32
        numbers = (repr(float(f"{v:.9g}")) if x.is_floating_point() else repr(v) for v in flat[:period].tolist())
        source = f"torch.tensor([{', '.join(numbers)}], dtype={x.dtype})"
    if period < len(flat):
        source += f".repeat({math.ceil(len(flat) / period)})[:{len(flat)}]"
    return source if x.dim() == 1 else f"{source}.reshape({list(x.shape)})"
