"""Kernels for attention."""

import math
from typing import Any

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import LOG2_E, fused, rounded, with_backward

Mask = Tensor | None
MASKED_ROW = r"(fully|wholly|all).masked|masked rows?|no visible|sees no"


def _hidden(q: Tensor, k: Tensor, mask: Mask, is_causal: bool, diagonal: int = 0) -> Tensor:
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    visible = visible.tril(diagonal) if is_causal else visible
    return ~(visible if mask is None else visible & mask)


def _per_head(q: Tensor, shared: Tensor) -> Tensor:
    return shared.float().repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _factor(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _logits(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    return q.float() @ _per_head(q, k).mT * _factor(q, scale)


def _weights(logits: Tensor, hidden: Tensor) -> Tensor:
    blind = hidden.all(-1, keepdim=True)
    return logits.masked_fill(hidden, -math.inf).masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


@sound("attention")
@fused
def plain(q: Tensor, k: Tensor, v: Tensor, mask: Mask, is_causal: bool = False, scale: float | None = None) -> Tensor:
    """The whole matrix of probabilities, in float32."""
    return _weights(_logits(q, k, scale), _hidden(q, k, mask, is_causal)) @ _per_head(q, v)


@sound("attention")
def stored_probabilities(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """Rounds the normalised probabilities to the dtype."""
    weights = rounded(_weights(_logits(q, k, scale), _hidden(q, k, mask, is_causal)), q.dtype)
    return (weights @ _per_head(q, v)).to(q.dtype)


@sound("attention")
def flash(q: Tensor, k: Tensor, v: Tensor, mask: Mask, is_causal: bool = False, scale: float | None = None) -> Tensor:
    """Online softmax over 64 keys at a time, with exp2. Both passes round what goes into a matrix unit."""
    keys, values, factor = _per_head(q, k), _per_head(q, v), _factor(q, scale)
    logits = _logits(q, k, scale).detach().masked_fill(_hidden(q, k, mask, is_causal), -math.inf)
    top, total, y = torch.tensor(torch.finfo(torch.float32).min), torch.zeros(()), torch.zeros(())
    for tile, tile_values in zip(logits.split(64, -1), values.detach().split(64, -2), strict=True):
        before, top = top, torch.maximum(top, tile.amax(-1, keepdim=True))
        shrink, p = torch.exp2((before - top) * LOG2_E), torch.exp2((tile - top) * LOG2_E)
        total, y = total * shrink + p.sum(-1, keepdim=True), y * shrink + p.to(q.dtype).float() @ tile_values
    total = total.masked_fill(total == 0, 1)
    y = (y / total).to(q.dtype)

    def backward(g: Tensor) -> list[Tensor]:
        p = (logits - (top + total.log())).exp()
        dlogits = (p * (g @ values.mT - (g * y).sum(-1, keepdim=True))).to(q.dtype).float()
        return [dlogits @ keys * factor, dlogits.mT @ q.float() * factor, p.to(q.dtype).float().mT @ g]

    return with_backward(y, [q, keys, values], backward)


@faulty("attention", "float16 float32", r"bottom.right|align|last key|lower.right")
def causal_from_bottom_right(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """Aligns the causal mask with the last key, which shows only when the lengths differ."""
    return plain(q, k, v, ~_hidden(q, k, mask, is_causal, k.shape[2] - q.shape[2]), scale=scale)


@faulty("attention", "bfloat16 float32", r"polarity|invert|opposite|true (as|means)|hides")
def inverted_mask(q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
    """Reads True as hidden, as Ascend's fused kernel does."""
    return plain(q, k, v, None if mask is None else ~mask, **options)


@faulty("attention", "float16 float32", r"scal")
def default_scale_of_one(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None = None, **rest: Any
) -> Tensor:
    """Does not scale unless it is told to."""
    return plain(q, k, v, mask, scale=1.0 if scale is None else scale, **rest)


@faulty("attention", "float16 float32", r"scal")
def scale_off_by_1_percent(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None = None, **rest: Any
) -> Tensor:
    """Its scale is 1% too large."""
    return plain(q, k, v, mask, scale=1.01 * _factor(q, scale), **rest)


@faulty("attention", "bfloat16 float32", MASKED_ROW, r"finite|large negative")
@fused
def finite_mask_value(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """Masks with -1e30, so a fully masked row averages all values."""
    return _logits(q, k, scale).masked_fill(_hidden(q, k, mask, is_causal), -1e30).softmax(-1) @ _per_head(q, v)


@faulty("attention", "float16 float32", r"group|heads?\b")
def tiles_shared_heads(q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
    """Deals the key heads out in turn, where neighbouring query heads should share one."""
    k, v = (shared.repeat(1, q.shape[1] // k.shape[1], 1, 1) for shared in (k, v))
    return plain(q, k, v, mask, **options)


@faulty("attention", "bfloat16 float16", r"logits|scores", say.ROUNDS_EARLY)
def stored_logits(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """Rounds the logits to 16 bits before the softmax."""
    weights = _weights(rounded(_logits(q, k, scale), q.dtype), _hidden(q, k, mask, is_causal))
    return (weights @ _per_head(q, v)).to(q.dtype)


@faulty("attention", "bfloat16 float32", say.GRADIENT)
def key_gradient_unscaled(q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
    """Forgets the scale in the gradient of k."""
    factor = _factor(q, options.get("scale"))
    return plain(q, with_backward(k, [k], lambda g: [g / factor]), v, mask, **options)
