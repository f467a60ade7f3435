"""torch_npu's mixture-of-experts ops. The stand-in has only their commonest forms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Four, Fused, Three, only_at_defaults
from npu_kit.ascend.limits import A2, Limits, Rules
from npu_kit.ops import experts
from npu_kit.reading.reading import Operand, Output, Reading, only_if


def _gating_rules(logits: Tensor, *_: Any, scores: str, renormalise: bool, **__: Any) -> Rules:
    return [
        (not 2 < logits.shape[1] <= 2048, "takes 3 to 2,048 experts"),
        (renormalise != (scores == "sigmoid"), "always renormalises a sigmoid, and never a softmax"),
    ]


def _launch_gating(
    logits: torch.Tensor, bias: torch.Tensor | None, k: int, scores: str, renormalise: bool
) -> tuple[torch.Tensor, ...]:
    import torch_npu

    return tuple(torch_npu.npu_moe_gating_top_k(logits, k, bias=bias, norm_type=int(scores == "sigmoid"))[:2])


def _read_gating(
    input: Tensor, k: int, *, bias: Any = None, norm_type: int = 0, out_flag: bool = False, **others: Any
) -> Reading:
    only_at_defaults(others, k_group=1, group_count=1, routed_scaling_factor=1.0, eps=1e-20)
    options = {"k": k, "scores": ("softmax", "sigmoid")[norm_type], "renormalise": bool(norm_type)}
    return Reading("moe_gating", [input, Operand(bias, has_gradient=False)], options, [Output(0), Output(1)])


def npu_moe_gating_top_k(
    core: Core, x: Tensor, k: int, *, bias: Tensor | None = None, norm_type: int = 0, renorm: int = 0
) -> Three:
    expect(renorm == 0 and norm_type in (0, 1), "renorm must be 0, and norm_type 0 or 1")
    expect(bias is None or bias.dtype == x.dtype, "bias must have x's dtype")
    y, chosen = experts.moe_gating(x, bias, k, ("softmax", "sigmoid")[norm_type], renormalise=bool(norm_type))
    return y, chosen, torch.zeros(x.shape)  # the scores are there only with out_flag


def _launch_permute(x: torch.Tensor, experts: torch.Tensor, num_experts: int) -> tuple[torch.Tensor, ...]:
    import torch_npu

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


def _read_permute(
    input: Tensor,
    expert_idx: Tensor,
    *,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: Any = None,
    **others: Any,
) -> Reading:
    only_at_defaults(others, active_num=-1, expert_capacity=-1, quant_mode=-1)
    only_if(list(active_expert_range or [0, expert_num]) == [0, expert_num], "some of the experts")
    only_if(expert_tokens_num_flag and expert_tokens_num_type < 2, "no counts, or pairs")
    counts = Output(2) if expert_tokens_num_type else Output(2, lambda ends: ends.diff(prepend=ends.new_zeros(1)))
    return Reading("moe_permute", [input, expert_idx], {"num_experts": expert_num}, [Output(0), Output(1), counts])


def npu_moe_init_routing_v2(
    core: Core,
    x: Tensor,
    expert_idx: Tensor,
    *,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: Sequence[int] | None = None,
) -> Four:
    expect(expert_idx.dtype is torch.int32 and expert_num > 0, "expert_idx must be int32, and expert_num given")
    expect(list(active_expert_range or [0, expert_num]) == [0, expert_num], "the stand-in routes to all the experts")
    expect(expert_tokens_num_type in (0, 1), "the stand-in's expert_tokens_num_type is 0 or 1")
    rows, places, counts = experts.moe_permute(x.detach(), expert_idx, expert_num)
    return rows, places, counts if expert_tokens_num_type else counts.cumsum(0), torch.zeros(len(rows))


def _grouped_matmul_rules(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Rules:
    return [
        (len(weight) > 1024, "takes at most 1,024 groups"),
        (max(weight.shape[1:]) > 65535, "takes axes of at most 65,535"),
    ]


def _launch_grouped_matmul(
    x: torch.Tensor, weight: torch.Tensor, groups: torch.Tensor, groups_are: str
) -> torch.Tensor:
    import torch_npu

    kind = int(groups_are == "counts" and len(groups) > 1)  # a single count must be given as a running total
    with torch.no_grad():  # it has no backward pass
        return torch_npu.npu_grouped_matmul(
            [x.contiguous()], [weight], group_list=groups.long(), split_item=2, group_type=0, group_list_type=kind
        )[0]


def _read_grouped_matmul(
    input: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Any = None,
    split_item: int = 0,
    group_list_type: int = 0,
    **others: Any,
) -> Reading:
    only_at_defaults(others)
    is_stacked = len(input) == len(weight) == 1 and split_item in (2, 3) and isinstance(group_list, Tensor)
    only_if(is_stacked and weight[0].is_floating_point() and group_list_type < 2, "lists of tensors, or quantised ones")
    return Reading(
        "grouped_matmul", [input[0], weight[0], group_list], {"groups_are": ("ends", "counts")[group_list_type]}
    )


@torch.no_grad()
def _emulate_grouped_matmul(core: Core, x: Tensor, weight: Tensor, groups: Tensor, groups_are: str) -> Tensor:
    ends = groups.cumsum(0) if groups_are == "counts" else groups
    return torch.cat(
        [cube.matmul(core, *pair) for pair in zip(x.tensor_split(ends[:-1].tolist()), weight, strict=True)]
    )


def npu_grouped_matmul(
    core: Core,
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
    return [_emulate_grouped_matmul(core, x[0], weight[0], group_list, ("ends", "counts")[group_list_type])]


def _launch_unpermute(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_moe_token_unpermute(rows, places.int(), weights)


def _read_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
) -> Reading:
    only_if(probs is not None and not padded_mode, "no probs")
    return Reading("moe_unpermute", [permuted_tokens, sorted_indices, probs])


def _emulate_unpermute(core: Core, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Add up each token's weighted rows. Each product is rounded first, as in the vendor's reference."""
    own = core.load(rows)[places.long()].unflatten(0, weights.shape)
    return core.store(core.rounded(own * core.load(weights)[..., None], rows.dtype).sum(1), rows.dtype)


def npu_moe_token_unpermute(
    core: Core, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None
) -> Tensor:
    weights = permuted_tokens.new_ones(len(sorted_indices), 1) if probs is None else probs
    return _emulate_unpermute(core, permuted_tokens, sorted_indices, weights)


RECORDS = [
    Fused(
        "npu_moe_gating_top_k",
        "moe_gating",
        limits=Limits(families=A2, one_dtype=True, rules=_gating_rules),
        launch=_launch_gating,
        read=_read_gating,
        stand_in=npu_moe_gating_top_k,
        survey={"scores": "sigmoid"},  # it does not renormalise a softmax
    ),
    Fused(
        "npu_moe_init_routing_v2",
        "moe_permute",
        limits=Limits(families=A2),
        launch=_launch_permute,
        read=_read_permute,
        stand_in=npu_moe_init_routing_v2,
    ),
    Fused(
        "npu_grouped_matmul",
        "grouped_matmul",
        limits=Limits(families=A2, one_dtype=True, rules=_grouped_matmul_rules),
        launch=_launch_grouped_matmul,
        read=_read_grouped_matmul,
        emulate=_emulate_grouped_matmul,
        stand_in=npu_grouped_matmul,
    ),
    Fused(
        "npu_moe_token_unpermute",
        "moe_unpermute",
        limits=Limits((torch.bfloat16,), families=A2, one_dtype=True),
        launch=_launch_unpermute,
        read=_read_unpermute,
        emulate=_emulate_unpermute,
        stand_in=npu_moe_token_unpermute,
    ),
]
