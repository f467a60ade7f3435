"""Ascend's fused kernels in the catalogue's conventions, which are torch's.

Each needs only `torch` and `torch_npu`, since its source is copied into reproducers.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from npu_kit.ascend import npu_inference_kernels


def npu_gelu(x: torch.Tensor, approximate: str) -> torch.Tensor:
    return torch_npu.npu_gelu(x, approximate=approximate)


def npu_fast_gelu(x: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_fast_gelu(x)


def npu_silu(x: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_silu(x)


def npu_mish(x: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_mish(x)


def npu_swiglu(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch_npu.npu_swiglu(x, dim)


def npu_geglu(x: torch.Tensor, dim: int, approximate: str) -> torch.Tensor:
    return torch_npu.npu_geglu(x, dim, 1 if approximate == "tanh" else 0)[0]


def npu_lstm_cell(
    x: torch.Tensor,
    w_ih: torch.Tensor,
    w_hh: torch.Tensor,
    h: torch.Tensor,
    c: torch.Tensor,
    b_ih: torch.Tensor | None,
    b_hh: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    biases = [bias for bias in (b_ih, b_hh) if bias is not None]
    if len(biases) == 1:  # it takes both or neither
        biases.append(torch.zeros_like(biases[0]))
    return tuple(torch_npu.npu_lstm_cell(x, w_ih, w_hh, h, c, *biases)[1:3])


def npu_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch_npu.npu_linear(x, weight, bias)


def npu_rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return torch_npu.npu_rms_norm(x, x.new_ones(x.shape[-1]) if weight is None else weight, eps)[0]


def npu_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.no_grad():  # it has no backward pass
        y, _, summed = torch_npu.npu_add_rms_norm(
            x, residual, x.new_ones(x.shape[-1]) if weight is None else weight, eps
        )
    return y, summed


def npu_dynamic_quant(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(torch_npu.npu_dynamic_quant(x))


def npu_rotary_mul(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mode: str) -> torch.Tensor:
    cos, sin = (table[(None,) * (x.dim() - table.dim())] for table in (cos, sin))
    if mode == "half":  # releases from before the interleave mode have no such parameter
        return torch_npu.npu_rotary_mul(x, cos, sin)
    return torch_npu.npu_rotary_mul(x, cos, sin, rotary_mode=mode)


def npu_fusion_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    hidden, has_empty_rows = None, False
    if is_causal or attn_mask is not None:  # without a mask, no sparse_mode makes it causal
        visible = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool)
        visible = visible.tril() if is_causal else visible
        visible = visible if attn_mask is None else visible & attn_mask.cpu()
        if visible.shape[1] > 1:  # a mask for each head must also be one for each batch
            visible = visible.expand(len(q), -1, -1, -1)
        hidden, has_empty_rows = (~visible).contiguous().to(q.device), not visible.any(-1).all()
    return torch_npu.npu_fusion_attention(
        q,
        k,
        v,
        q.shape[1],
        "BNSD",
        atten_mask=hidden,  # True hides a key, the opposite of torch's
        scale=q.shape[3] ** -0.5 if scale is None else scale,  # its own default is 1
        inner_precise=2 if has_empty_rows else 0,
    )[0]


_KERNELS: tuple[Callable[..., Any], ...] = (
    *(npu_gelu, npu_fast_gelu, npu_silu, npu_mish, npu_swiglu, npu_geglu, npu_lstm_cell, npu_linear),
    *(npu_rms_norm, npu_add_rms_norm, npu_dynamic_quant, npu_rotary_mul, npu_fusion_attention),
)
NPU_KERNELS = {kernel.__name__: kernel for kernel in (*_KERNELS, *npu_inference_kernels.KERNELS)}
