"""torch's own kernel for each op. Each needs only `torch`, since its source is copied into reproducers."""

from collections.abc import Callable
from typing import Any

import torch


def relu(x: torch.Tensor, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    if out is not None:
        return torch.ops.aten.relu.out(x, out=out)
    return torch.relu_(x) if inplace else torch.relu(x)


def gelu(x: torch.Tensor, approximate: str, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    if out is not None:
        return torch.nn.functional.gelu(x, approximate=approximate, out=out)  # type: ignore[call-arg]
    return (torch.ops.aten.gelu_ if inplace else torch.nn.functional.gelu)(x, approximate=approximate)


def silu(x: torch.Tensor, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    return torch.nn.functional.silu(x, inplace) if out is None else torch.ops.aten.silu.out(x, out=out)


def mish(x: torch.Tensor, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    return torch.nn.functional.mish(x, inplace) if out is None else torch.ops.aten.mish.out(x, out=out)


def sigmoid(x: torch.Tensor, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    return x.sigmoid_() if inplace else torch.sigmoid(x, out=out)


def tanh(x: torch.Tensor, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    return x.tanh_() if inplace else torch.tanh(x, out=out)


def exp(x: torch.Tensor, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    return x.exp_() if inplace else torch.exp(x, out=out)


def log(x: torch.Tensor, out: torch.Tensor | None = None, inplace: bool = False) -> torch.Tensor:
    return x.log_() if inplace else torch.log(x, out=out)


def softplus(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nn.functional.softplus(x) if out is None else torch.ops.aten.softplus.out(x, out=out)


def fast_gelu(x: torch.Tensor) -> torch.Tensor:
    wide = x.float()  # torch has no such op, so this is what a fused kernel does
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


def glu(x: torch.Tensor, dim: int, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nn.functional.glu(x, dim) if out is None else torch.ops.aten.glu.out(x, dim, out=out)


def swiglu(x: torch.Tensor, dim: int) -> torch.Tensor:
    a, b = x.tensor_split(2, dim)
    return torch.nn.functional.silu(a) * b


def geglu(x: torch.Tensor, dim: int, approximate: str) -> torch.Tensor:
    a, b = x.tensor_split(2, dim)
    return a * torch.nn.functional.gelu(b, approximate=approximate)


def lstm_cell(
    x: torch.Tensor, w_ih: torch.Tensor, w_hh: torch.Tensor, h: torch.Tensor, c: torch.Tensor, *biases: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    return torch.lstm_cell(x, (h, c), w_ih.t(), w_hh.t(), *biases)


def gru(
    x: torch.Tensor,
    h0: torch.Tensor,
    *weights: torch.Tensor,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    bias: bool,
) -> tuple[torch.Tensor, ...]:
    return torch.gru(x, h0, weights, bias, num_layers, 0.0, x.requires_grad, bidirectional, batch_first)


def lstm(
    x: torch.Tensor, *rest: torch.Tensor, num_layers: int, bidirectional: bool, batch_first: bool, bias: bool
) -> tuple[torch.Tensor, ...]:
    return torch.lstm(x, rest[:2], rest[2:], bias, num_layers, 0.0, x.requires_grad, bidirectional, batch_first)


def softmax(x: torch.Tensor, dim: int, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.softmax(x, dim, out=out)


def log_softmax(x: torch.Tensor, dim: int, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.log_softmax(x, dim, out=out)


def sum_along(x: torch.Tensor, dim: int, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.sum(x, dim, out=out)


def mean(x: torch.Tensor, dim: int, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.mean(x, dim, out=out)


def layer_norm(x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, [x.shape[-1]], weight, eps)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    summed = x + residual
    return torch.nn.functional.rms_norm(summed, [x.shape[-1]], weight, eps), summed


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.matmul(a, b, out=out)


def conv2d(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **geometry: int) -> torch.Tensor:
    return torch.nn.functional.conv2d(x, weight, bias, **geometry)


def rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "half":
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    if is_causal and attn_mask is not None:  # torch takes one or the other
        attn_mask, is_causal = attn_mask.expand(*q.shape[:3], k.shape[2]).tril(), False
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def cross_entropy(logits: torch.Tensor, target: torch.Tensor, reduction: str, ignore_index: int) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits, target, reduction=reduction, ignore_index=ignore_index)


def dynamic_quant(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.float().abs().amax(-1) / 127
    return (x.float() / scale[..., None]).round().nan_to_num().clamp(-128, 127).to(torch.int8), scale


_KERNELS: tuple[Callable[..., Any], ...] = (
    *(relu, gelu, silu, mish, sigmoid, tanh, exp, log, softplus, fast_gelu, glu, swiglu, geglu, lstm_cell, gru, lstm),
    *(softmax, log_softmax, mean, layer_norm, rms_norm, add_rms_norm, linear, matmul, conv2d, rotary, attention),
    *(cross_entropy, dynamic_quant),
)
TORCH_KERNELS: dict[str, Callable[..., Any]] = {kernel.__name__: kernel for kernel in _KERNELS} | {"sum": sum_along}
