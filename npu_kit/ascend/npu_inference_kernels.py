"""Ascend's quantised, mixture-of-experts, paged and optimizer kernels, in the catalogue's conventions.

Each needs only `torch` and `torch_npu`, since its source is copied into reproducers. What follows `__` in a name tells
one use of a kernel from another.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu


def npu_quant_matmul(x: Any, weight: Any, x_scale: Any, weight_scale: Any, bias: Any, group_size: int) -> torch.Tensor:
    return torch_npu.npu_quant_matmul(
        x,
        weight.t(),
        weight_scale[:, 0].float().expand(len(weight)).contiguous(),
        pertoken_scale=x_scale[:, 0].float().expand(len(x)).contiguous(),  # without it, the scale is cut to 19 bits
        bias=None if bias is None else bias.float(),
        output_dtype=weight_scale.dtype,  # its own default is int8
    )


def npu_weight_quant_batchmatmul(
    x: Any, weight: Any, scale: Any, offset: Any, bias: Any, group_size: int
) -> torch.Tensor:
    scale, offset = (t if t is None else t.expand(len(weight), -1).t().contiguous() for t in (scale, offset))
    if bias is not None:
        bias = bias.to(torch.float32 if x.dtype is torch.bfloat16 else x.dtype)
    size = group_size if len(scale) > 1 else 0
    return torch_npu.npu_weight_quant_batchmatmul(x, weight.t(), scale, offset, bias=bias, antiquant_group_size=size)


def npu_grouped_matmul(x: Any, weight: Any, groups: Any, groups_are: str) -> torch.Tensor:
    kind = int(groups_are == "counts" and len(groups) > 1)  # a single count must be given as a running total
    with torch.no_grad():  # it has no backward pass
        return torch_npu.npu_grouped_matmul(
            [x.contiguous()], [weight], group_list=groups.long(), split_item=2, group_type=0, group_list_type=kind
        )[0]


def npu_dynamic_mx_quant(x: Any, element: str, block_size: int) -> tuple[torch.Tensor, ...]:
    kind = {"e5m2": 291, "e4m3": 292, "e2m1": 296}[element]
    y, scale = torch_npu.npu_dynamic_mx_quant(x, axis=-1, round_mode="rint", dst_type=kind, block_size=block_size)
    return y, scale.flatten(-2)[..., : -(-x.shape[-1] // block_size)]  # the scales come in pairs


def npu_dynamic_quant__groups(x: Any, element: str, group_size: int) -> tuple[torch.Tensor, ...]:
    y, scale = torch_npu.npu_dynamic_quant(x.reshape(-1, group_size))
    return y.view(x.shape), scale.view(*x.shape[:-1], x.shape[-1] // group_size)


def npu_dequant_swiglu_quant(
    x: Any, weight_scale: Any, token_scale: Any, activate_left: bool
) -> tuple[torch.Tensor, ...]:
    y, scale = torch_npu.npu_dequant_swiglu_quant(
        x,
        weight_scale=weight_scale.float()[None],
        activation_scale=token_scale[:, None],
        activate_left=activate_left,
        quant_mode=1,
    )
    return y, scale


def npu_moe_gating_top_k(logits: Any, bias: Any, k: int, scores: str, renormalise: bool) -> tuple[torch.Tensor, ...]:
    return tuple(torch_npu.npu_moe_gating_top_k(logits, k, bias=bias, norm_type=int(scores == "sigmoid"))[:2])


def npu_moe_init_routing_v2(x: Any, experts: Any, num_experts: int) -> tuple[torch.Tensor, ...]:
    with torch.no_grad():  # it has no backward pass
        return tuple(
            torch_npu.npu_moe_init_routing_v2(
                x,
                experts.int(),
                expert_num=num_experts,
                expert_tokens_num_type=1,
                expert_tokens_num_flag=True,
                active_expert_range=[0, num_experts],
            )[:3]
        )


def npu_moe_token_unpermute(rows: Any, places: Any, weights: Any) -> torch.Tensor:
    return torch_npu.npu_moe_token_unpermute(rows, places.int(), weights)


def npu_fused_infer_attention_score(
    q: Any, k_cache: Any, v_cache: Any, block_table: Any, lengths: Any, scale: float | None
) -> torch.Tensor:
    return torch_npu.npu_fused_infer_attention_score(
        q[:, :, None].contiguous(),
        k_cache.flatten(2).contiguous(),
        v_cache.flatten(2).contiguous(),
        actual_seq_lengths_kv=lengths.tolist(),
        block_table=block_table.int(),
        num_heads=q.shape[1],
        scale=q.shape[2] ** -0.5 if scale is None else scale,  # its own default is 1
        input_layout="BNSD",
        num_key_value_heads=k_cache.shape[2],
        block_size=k_cache.shape[1],
    )[0][:, :, 0]


def npu_fusion_attention__tnd(
    q: Any, k: Any, v: Any, starts: Any, is_causal: bool, window: int | None, scale: float | None
) -> torch.Tensor:
    ends = sorted(set(starts.tolist()) - {0})  # without the leading 0, and without empty sequences
    masking: dict[str, Any] = {"sparse_mode": 3} if is_causal else {}
    if window:
        masking = {"sparse_mode": 4, "pre_tockens": window - 1, "next_tockens": 0 if is_causal else window - 1}
    if masking:  # these modes take one fixed triangle
        masking["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(q.device)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    return torch_npu.npu_fusion_attention(
        q, k, v, q.shape[1], "TND", scale=scale, actual_seq_qlen=ends, actual_seq_kvlen=ends, **masking
    )[0]


def npu_apply_adam_w(
    param: Any,
    grad: Any,
    mean: Any,
    square: Any,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
) -> None:
    powers = beta1 ** (step - 1), beta2 ** (step - 1)  # it takes those of the step before
    torch_npu.npu_apply_adam_w(
        *powers, lr, weight_decay, beta1, beta2, eps, grad, None, False, False, out=(param, mean, square)
    )


KERNELS: tuple[Callable[..., Any], ...] = (
    *(npu_quant_matmul, npu_weight_quant_batchmatmul, npu_grouped_matmul, npu_dynamic_mx_quant),
    *(npu_dynamic_quant__groups, npu_dequant_swiglu_quant, npu_moe_gating_top_k, npu_moe_init_routing_v2),
    *(npu_moe_token_unpermute, npu_fused_infer_attention_score, npu_fusion_attention__tnd, npu_apply_adam_w),
)
