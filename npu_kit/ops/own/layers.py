"""A layer of torch's in a user's formula gets the catalogue's formula, which knows how kernels compute it.

Each function here has the parameters of torch's. It returns None for a call that the catalogue does not cover, and
the budget then follows torch's own primitives.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.estimate import HEADROOM
from npu_kit.budget.noisy import Noisy
from npu_kit.errors import BadInput
from npu_kit.ops import activations, attention, norms, reductions


def as_in_catalogue(name: str, arguments: Sequence[Any], keywords: dict[str, Any], dtype: torch.dtype) -> Any:
    if name not in _LAYERS or keywords.get("inplace") or not (arguments and isinstance(arguments[0], Noisy)):
        return None
    return _LAYERS[name](dtype, *arguments, **keywords)


def _softplus(dtype: torch.dtype, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = activations.softplus(x * beta) / beta if beta != 1 else activations.softplus(x)
    return smooth if threshold >= 20 else torch.where(x * beta > threshold, x, smooth)


def _clamp(dtype: torch.dtype, x: Tensor, min: Any = None, max: Any = None) -> Tensor | None:
    """With both limits at once, autograd joins their masks in place."""
    return None if min is None or max is None else x.clamp(min=min).clamp(max=max)


def _softmax(dtype: torch.dtype, x: Noisy, /, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
    if dim is None or not x.numel():
        return None
    # A mask filled with the lowest number is at the edge of overflow, but gives 0 on either side of that edge.
    value, low = x.estimate.value, -torch.finfo(x.nominal or dtype).max / HEADROOM
    hidden = (value < low) & (value.amax(dim, keepdim=True) > low / 2)
    return reductions.softmax(x.masked_fill(hidden, -math.inf) if hidden.any() else x, dim=dim)


def _log_softmax(dtype: torch.dtype, x: Tensor, /, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
    return None if dim is None or not x.numel() else reductions.log_softmax(x, dim=dim)


def _over_last(norm: Callable[..., Tensor], x: Tensor, axes: Any, weights: Sequence[Any], eps: float) -> Tensor | None:
    if not x.numel():
        return None
    rows = x.flatten(-(1 if isinstance(axes, int) else len(axes)))
    y = norm(rows, *(w if w is None else w.flatten() for w in weights), eps=eps)
    return y if rows is x else y.view(x.shape).clone()


def _layer_norm(
    dtype: torch.dtype, x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor | None:
    return _over_last(norms.layer_norm, x, normalized_shape, (weight, bias), eps)


def _rms_norm(dtype: torch.dtype, x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if eps is None:
        raise BadInput("Give rms_norm an eps: its default depends on the dtype, the device and the version of torch.")
    return _over_last(norms.rms_norm, x, normalized_shape, (weight,), eps)


def _group_norm(
    dtype: torch.dtype, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    y = norms.layer_norm(x.reshape(len(x), num_groups, -1), None, None, eps=eps).view(x.shape) if x.numel() else x
    by_channel = (-1, *[1] * (x.dim() - 2))
    y = y if weight is None else y * weight.view(by_channel)
    return y if bias is None else y + bias.view(by_channel)


def _attention(
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise BadInput("The budget cannot follow attention's dropout_p, whose result is random.")
    if q.dim() == 4 and q.numel() and len(q) == len(k) and (attn_mask is None or attn_mask.dtype is torch.bool):
        return attention.attention(q, k, v, attn_mask, is_causal, scale)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    weights = _softmax(dtype, scores, -1)
    return (scores if weights is None else weights) @ v


def _cross_entropy(dtype: torch.dtype, logits: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    usual = logits.dim() == 2 and logits.numel() and not target.is_floating_point()
    if not usual or options.get("weight") is not None or options.get("label_smoothing"):
        return None
    return reductions.cross_entropy(logits, target, options["reduction"], options["ignore_index"])


_LAYERS: dict[str, Callable[..., Any]] = {
    "gelu": lambda dtype, x, **options: activations.gelu(x, **options),
    "silu": lambda dtype, x, **_: activations.silu(x),
    "mish": lambda dtype, x, **_: activations.mish(x),
    "softplus": _softplus,
    "clamp": _clamp,
    "clip": _clamp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "scaled_dot_product_attention": _attention,
    "cross_entropy": _cross_entropy,
}
