"""Kernels for paged and packed attention."""

import math
from typing import Any

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound


def _masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: Any) -> Tensor:
    """Compute attention on (..., tokens, heads, width), with the probabilities rounded to the dtype."""
    k, v = (x.float().repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
    return torch.einsum("...hqk,...khd->...qhd", weights.to(q.dtype).float(), v).to(q.dtype)


def _paged(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: Any, *, clears: bool) -> Tensor:
    k, v = (cache[table.long()].flatten(1, 2) for cache in (k, v))
    used = torch.arange(k.shape[1]) < lengths[:, None]
    v = v.masked_fill(~used[..., None, None], 0) if clears else v
    return _masked(q[:, None], k, v, used[:, None, None], scale)[:, 0].masked_fill((lengths == 0)[:, None, None], 0)


@sound("paged_attention")
def gathers_all(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: Any = None) -> Tensor:
    """Reads every block of the table, and masks both the scores and the values."""
    return _paged(q, k, v, table, lengths, scale, clears=True)


@faulty("paged_attention", "float16 bfloat16", "past the end")
def one_too_many(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: Any = None) -> Tensor:
    """Tests `<=` where it should test `<`."""
    return _paged(q, k, v, table, lengths + 1, scale, clears=True)


@faulty("paged_attention", "bfloat16 float16", say.NAN, "unused")
def zero_times_stale(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: Any = None) -> Tensor:
    """Masks only the scores, so a NaN in an unused slot comes through."""
    return _paged(q, k, v, table, lengths, scale, clears=False)


def _packed(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, is_causal: bool, window: Any, scale: Any) -> Tensor:
    parts = []
    for own in zip(*(x.split(starts.diff().tolist()) for x in (q, k, v)), strict=True):
        visible = torch.ones(len(own[0]), len(own[0]), dtype=torch.bool)
        visible = visible.triu(1 - window).tril(window - 1) if window else visible
        parts.append(_masked(*own, visible.tril() if is_causal else visible, scale))  # type: ignore[call-arg]
    return torch.cat(parts)


@sound("varlen_attention")
def by_sequence(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, is_causal: bool = True, window: Any = None, scale: Any = None
) -> Tensor:
    """Builds a band for each sequence."""
    return _packed(q, k, v, starts, is_causal, window, scale)


@faulty("varlen_attention", "bfloat16 float32", "across")
def as_one_sequence(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, is_causal: bool = True, window: Any = None, scale: Any = None
) -> Tensor:
    """Ignores where the sequences start."""
    return _packed(q, k, v, starts[[0, -1]], is_causal, window, scale)


@faulty("varlen_attention", "float16 float32", "window")
def window_without_itself(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, is_causal: bool = True, window: Any = None, scale: Any = None
) -> Tensor:
    """Does not count the query's own token in the window."""
    return _packed(q, k, v, starts, is_causal, window and window + 1, scale)
