"""torch_npu's quantised, mixture-of-experts and paged ops, read as the catalogue's. See `fused`."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.reading.reading import Operand, Output, Reading, only_if
from npu_kit.reading.torch_ops import Reader

_HALVES = (torch.float16, torch.bfloat16, 5, 15)  # the schema takes a dtype by its number


def _at_defaults(given: dict[str, Any], **defaults: Any) -> None:
    """An argument that the catalogue's op lacks must be absent, zero, or at the default that is named here."""
    for name, value in given.items():
        only_if(not isinstance(value, Tensor) and (value == defaults[name] if name in defaults else not value), name)


def _column(x: Tensor) -> Tensor:
    return x.reshape(-1, 1)


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Any = None,
    bias: Any = None,
    output_dtype: Any = None,
    **others: Any,
) -> Reading:
    _at_defaults(others)
    only_if(pertoken_scale is not None and output_dtype in _HALVES, "a packed scale or output")
    only_if(
        x2.dim() == 2 and x1.dtype is torch.int8 and (bias is None or bias.is_floating_point()),
        "int4, batches or an int32 bias",
    )
    rows = Operand(x1, lambda x: x.flatten(0, -2))
    return Reading(
        "quant_matmul", [rows, Operand(x2, torch.t), Operand(pertoken_scale, _column), Operand(scale, _column), bias]
    )


def npu_weight_quant_batchmatmul(
    input: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Any = None,
) -> Reading:
    only_if(weight.dtype is torch.int8 and quant_scale is None and not weight_dtype, "int4, or a quantised output")
    scales = [Operand(x, lambda x: torch.atleast_2d(x).T) for x in (antiquant_scale, antiquant_offset)]
    inputs = [Operand(input), Operand(weight, torch.t), *scales, Operand(bias, torch.flatten)]
    return Reading("weight_quant_matmul", inputs, {"group_size": antiquant_group_size})


def npu_grouped_matmul(
    input: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Any = None,
    split_item: int = 0,
    group_list_type: int = 0,
    **others: Any,
) -> Reading:
    _at_defaults(others)
    is_stacked = len(input) == len(weight) == 1 and split_item in (2, 3) and isinstance(group_list, Tensor)
    only_if(is_stacked and weight[0].is_floating_point() and group_list_type < 2, "lists of tensors, or quantised ones")
    return Reading(
        "grouped_matmul", [input[0], weight[0], group_list], {"groups_are": ("ends", "counts")[group_list_type]}
    )


def npu_dynamic_mx_quant(
    input: Tensor, *, dim: int = -1, dst_type: int = 296, block_size: int = 32, **others: Any
) -> Reading:
    _at_defaults(others, round_mode="rint")
    only_if(dim in (-1, input.dim() - 1) and dst_type in (291, 292, 296), "an inner axis, or another format")
    options = {"element": {291: "e5m2", 292: "e4m3", 296: "e2m1"}[dst_type], "block_size": block_size}
    scales = Output(1, lambda pairs: pairs.flatten(-2)[..., : -(-input.shape[-1] // block_size)])
    return Reading("mx_quant", [input], options, [Output(0), scales])


def npu_dequant_swiglu_quant(
    input: Tensor,
    *,
    weight_scale: Any = None,
    activation_scale: Any = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    **others: Any,
) -> Reading:
    _at_defaults(others, clamp_limit=7.0, glu_alpha=1.702, glu_bias=1.0)
    only_if(input.dtype is torch.int32 and quant_mode == 1, "a floating-point x, or static quantisation")
    scales = [Operand(x, torch.flatten) for x in (weight_scale, activation_scale)]
    return Reading("dequant_swiglu_quant", [input, *scales], {"activate_left": activate_left}, [Output(0), Output(1)])


def npu_moe_gating_top_k(
    input: Tensor, k: int, *, bias: Any = None, norm_type: int = 0, out_flag: bool = False, **others: Any
) -> Reading:
    _at_defaults(others, k_group=1, group_count=1, routed_scaling_factor=1.0, eps=1e-20)
    options = {"k": k, "scores": ("softmax", "sigmoid")[norm_type], "renormalise": bool(norm_type)}
    return Reading("moe_gating", [input, Operand(bias, has_gradient=False)], options, [Output(0), Output(1)])


def npu_moe_init_routing_v2(
    input: Tensor,
    expert_idx: Tensor,
    *,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: Any = None,
    **others: Any,
) -> Reading:
    _at_defaults(others, active_num=-1, expert_capacity=-1, quant_mode=-1)
    only_if(list(active_expert_range or [0, expert_num]) == [0, expert_num], "some of the experts")
    only_if(expert_tokens_num_flag and expert_tokens_num_type < 2, "no counts, or pairs")
    counts = Output(2) if expert_tokens_num_type else Output(2, lambda ends: ends.diff(prepend=ends.new_zeros(1)))
    return Reading("moe_permute", [input, expert_idx], {"num_experts": expert_num}, [Output(0), Output(1), counts])


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
) -> Reading:
    only_if(probs is not None and not padded_mode, "no probs")
    return Reading("moe_unpermute", [permuted_tokens, sorted_indices, probs])


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths: Any = None,
    actual_seq_lengths_kv: Any = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    **others: Any,
) -> Reading:
    _at_defaults(others, pre_tokens=2**31 - 1, next_tokens=2**31 - 1)
    is_decode = input_layout in ("BSH", "BSND", "BNSD") and query.shape[input_layout.index("S")] == 1
    only_if(is_decode and block_table is not None and key.is_floating_point(), "no decoding from a paged cache")

    def by_head(x: Tensor) -> Tensor:
        return x.reshape(len(x), num_heads, -1)

    def by_token(cache: Tensor) -> Tensor:
        return cache.transpose(1, 2) if cache.dim() == 4 else cache.unflatten(2, (num_key_value_heads or num_heads, -1))

    tables = [Operand(block_table), Operand(torch.tensor(actual_seq_lengths_kv, device="cpu"))]
    inputs = [Operand(query, by_head), Operand(key, by_token), Operand(value, by_token), *tables]
    return Reading("paged_attention", inputs, {"scale": scale}, [Output(0, by_head)])


READERS: dict[str, Reader] = {name: reader for name, reader in dict(globals()).items() if name.startswith("npu_")}
