"""Kernels for routing to experts, and for their grouped product."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.zoo.labels import faulty, sound


@sound("moe_gating")
def ties_to_the_last(logits: Tensor, bias: Any, k: int = 2, scores: str = "softmax", renormalise: bool = True) -> Any:
    """Chooses among scores that are rounded to the dtype, and gives a tie to the later expert."""
    each = logits.float().softmax(-1) if scores == "softmax" else logits.float().sigmoid()
    ranked = (each if bias is None else each + bias).to(logits.dtype)
    experts = logits.shape[1] - 1 - ranked.flip(-1).argsort(dim=-1, descending=True, stable=True)[:, :k]
    weights = each.take_along_dim(experts, 1)
    return (weights / weights.sum(1, keepdim=True) if renormalise else weights).to(logits.dtype), experts.int()


@faulty("moe_gating", "bfloat16 float32", "renormalis")
def unnormalised(logits: Tensor, bias: Any, k: int = 2, scores: str = "softmax", renormalise: bool = True) -> Any:
    """Returns the chosen scores as they are."""
    return ties_to_the_last(logits, bias, k, scores, False)


@faulty("moe_gating", "float16 float32", "bias")
def chooses_without_bias(
    logits: Tensor, bias: Any, k: int = 2, scores: str = "softmax", renormalise: bool = True
) -> Any:
    """Leaves the bias out of the choice."""
    return ties_to_the_last(logits, None, k, scores, renormalise)


def _by_counting(x: Tensor, experts: Tensor, num_experts: int, way: int) -> Any:
    lists: list[list[int]] = [[] for _ in range(num_experts)]
    for slot, expert in enumerate(experts.flatten().tolist()):
        lists[expert].append(slot)
    order = torch.tensor([slot for slots in lists for slot in slots[::way]], dtype=torch.int64)
    places = torch.empty(len(order), dtype=torch.int32).scatter_(0, order, torch.arange(len(order), dtype=torch.int32))
    return x.repeat_interleave(experts.shape[1], 0)[order], places, torch.tensor(list(map(len, lists)))


@sound("moe_permute")
def counting_sort(x: Tensor, experts: Tensor, num_experts: int = 8) -> Any:
    """Keeps a list for each expert."""
    return _by_counting(x, experts, num_experts, 1)


@faulty("moe_permute", "bfloat16 float32", "unstabl", "reverse")
def fills_from_the_end(x: Tensor, experts: Tensor, num_experts: int = 8) -> Any:
    """Counts each expert's slots down."""
    return _by_counting(x, experts, num_experts, -1)


@sound("moe_unpermute")
def slot_by_slot(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Rounds each product to the dtype."""
    slots = zip(places.view(weights.shape).T.long(), weights.T, strict=True)
    return sum((rows[own] * weight[:, None]).float() for own, weight in slots).to(rows.dtype)  # type: ignore[union-attr]


@faulty("moe_unpermute", "bfloat16 float32", "inverse", "scatter")
def scatters(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Takes places for the sort's order."""
    return slot_by_slot(rows, places.argsort(), weights)


def _grouped(x: Tensor, weight: Tensor, groups: Tensor, groups_are: str, *, skips_empty: bool) -> Tensor:
    ends, wide = (groups.cumsum(0) if groups_are == "counts" else groups).tolist(), x.float()
    y, start, expert = wide.new_zeros(len(x), weight.shape[2]), 0, 0
    for end in ends:
        y[start:end] = wide[start:end] @ weight[expert].float()
        start, expert = end, expert + (end > start or not skips_empty)
    return y.to(x.dtype)


@sound("grouped_matmul")
def group_by_group(x: Tensor, weight: Tensor, groups: Tensor, groups_are: str = "counts") -> Tensor:
    """Writes each group's rows into the result."""
    return _grouped(x, weight, groups, groups_are, skips_empty=False)


@faulty("grouped_matmul", "bfloat16 float32", "empty")
def skips_empty_experts(x: Tensor, weight: Tensor, groups: Tensor, groups_are: str = "counts") -> Tensor:
    """Moves on to the next weight only after a group with rows."""
    return _grouped(x, weight, groups, groups_are, skips_empty=True)
