"""torch_npu's quantised, mixture-of-experts, paged and optimizer ops, in their commonest forms. Others raise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import inference
from npu_kit.ascend.stand_in.fused import Three, Two, expect
from npu_kit.ascend.stand_in.state import CHIP, SWITCHES
from npu_kit.dtypes import keep_bits
from npu_kit.ops import experts, quantised_products, quantisers

OPS: list[Callable[..., Any]] = []


def _op(function: Callable[..., Any]) -> Callable[..., Any]:
    OPS.append(function)
    return function


def _without(**arguments: Any) -> None:
    for name, value in arguments.items():
        expect(value is None, f"the stand-in takes no {name}")


@_op
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    _without(offset=offset)
    expect(x1.dtype == x2.dtype == torch.int8 and x1.dim() == x2.dim() == 2, "the stand-in multiplies int8 matrices")
    expect(output_dtype in (torch.float16, torch.bfloat16), "the stand-in's output_dtype is float16 or bfloat16")
    expect(scale.is_floating_point() and scale.shape in ((1,), x2.shape[1:]), "scale must be (1) or (n), and no int64")
    expect(pertoken_scale is None or pertoken_scale.shape == x1.shape[:1], "pertoken_scale must be (m)")
    if pertoken_scale is None and output_dtype is torch.float16:  # the wrapper packs it into 19 bits
        scale = keep_bits(scale.double(), 10, truncate=True)
    rows = torch.ones(1, 1) if pertoken_scale is None else pertoken_scale[:, None]
    if bias is not None and not bias.is_floating_point():
        bias = bias * scale.float() * rows
    return quantised_products.quant_matmul(x1, x2.T, rows, scale.float()[:, None], bias).to(output_dtype)


@_op
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
) -> Tensor:
    _without(quant_scale=quant_scale, quant_offset=quant_offset)
    expect(weight.dtype is torch.int8 and antiquant_scale.dtype == x.dtype, "weight must be int8, and the scale as x")
    wanted = torch.float32 if x.dtype is torch.bfloat16 else torch.float16
    expect(bias is None or bias.dtype is wanted, f"bias must be {wanted}")
    expect(antiquant_group_size % 32 == 0 and antiquant_group_size < len(weight), "a group is a multiple of 32 below K")
    scale, offset = (t if t is None else torch.atleast_2d(t).T for t in (antiquant_scale, antiquant_offset))
    assert scale is not None
    with torch.no_grad():
        return inference.weight_quant_matmul(SWITCHES.core(), x, weight.T, scale, offset, bias, antiquant_group_size)


@_op
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
) -> list[Tensor]:
    expect(len(x) == len(weight) == 1 and split_item in (2, 3), "the stand-in takes one x and one stack of weights")
    expect(group_type == 0 and group_list_type in (0, 1), "group_type must be 0, and group_list_type 0 or 1")
    expect(group_list is not None and group_list.dtype is torch.int64, "group_list must be an int64 tensor")
    assert group_list is not None
    expect((group_list.sum() if group_list_type else group_list[-1]) == len(x[0]), "group_list must cover x's rows")
    return [inference.grouped_matmul(SWITCHES.core(), x[0], weight[0], group_list, ("ends", "counts")[group_list_type])]


@_op
def npu_dynamic_mx_quant(
    input: Tensor, *, axis: int = -1, round_mode: str = "rint", dst_type: int = 296, block_size: int = 32
) -> Two:
    expect(CHIP.family == "950", "npu_dynamic_mx_quant needs a 950")
    expect(axis in (-1, input.dim() - 1) and round_mode == "rint", "the stand-in rounds by rint, along the last axis")
    expect(dst_type in (291, 292, 296), "the stand-in's dst_type is 291, 292 or 296")
    y, scale = quantisers.mx_quant(input.detach(), {291: "e5m2", 292: "e4m3", 296: "e2m1"}[dst_type], block_size)
    return y, torch.nn.functional.pad(scale, (0, scale.shape[-1] % 2)).unflatten(-1, (-1, 2))


@_op
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
) -> Two:
    expect(quant_mode == 1, "the stand-in quantises dynamically, with quant_mode=1")
    columns = torch.ones(x.shape[1]) if weight_scale is None else weight_scale.flatten()
    rows = torch.ones(len(x)) if activation_scale is None else activation_scale.flatten()
    return quantisers.dequant_swiglu_quant(x.detach(), columns, rows, activate_left)


@_op
def npu_moe_gating_top_k(
    x: Tensor, k: int, *, bias: Tensor | None = None, norm_type: int = 0, renorm: int = 0
) -> Three:
    expect(renorm == 0 and norm_type in (0, 1), "renorm must be 0, and norm_type 0 or 1")
    expect(bias is None or bias.dtype == x.dtype, "bias must have x's dtype")
    y, chosen = experts.moe_gating(x, bias, k, ("softmax", "sigmoid")[norm_type], renormalise=bool(norm_type))
    return y, chosen, torch.zeros(x.shape)  # the scores are there only with out_flag


@_op
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    expect(expert_idx.dtype is torch.int32 and expert_num > 0, "expert_idx must be int32, and expert_num given")
    expect(list(active_expert_range or [0, expert_num]) == [0, expert_num], "the stand-in routes to all the experts")
    expect(expert_tokens_num_type in (0, 1), "the stand-in's expert_tokens_num_type is 0 or 1")
    rows, places, counts = experts.moe_permute(x.detach(), expert_idx, expert_num)
    return rows, places, counts if expert_tokens_num_type else counts.cumsum(0), torch.zeros(len(rows))


@_op
def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> Tensor:
    weights = permuted_tokens.new_ones(len(sorted_indices), 1) if probs is None else probs
    return inference.unpermute(SWITCHES.core(), permuted_tokens, sorted_indices, weights)


@_op
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
) -> Two:
    expect(
        block_table is not None and actual_seq_lengths_kv, "the stand-in needs block_table and actual_seq_lengths_kv"
    )
    expect(
        input_layout in ("BSH", "BSND", "BNSD") and key.shape[1:-1] == (block_size,),
        "the cache must be (blocks, block_size, H)",
    )
    expect(query.shape[input_layout.index("S")] == 1, "the stand-in decodes one token")
    assert block_table is not None
    k, v = (cache.detach().unflatten(2, (num_key_value_heads or num_heads, -1)) for cache in (key, value))
    q, lengths = query.detach().reshape(len(query), num_heads, -1), torch.tensor(actual_seq_lengths_kv)
    return inference.paged_attention(SWITCHES.core(), q, k, v, block_table, lengths, scale).view(
        query.shape
    ), torch.zeros(1)


@_op
def _apply_adam_w(state: Sequence[Tensor], grad: Tensor, scalars: Sequence[float]) -> list[Tensor]:
    return list(inference.apply_adam_w(tuple(state), grad, *scalars))
