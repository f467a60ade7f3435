"""torch_npu's npu_fusion_attention and its backward op, with their layouts, sparse modes and dropout."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.ascend.emu import kernels
from npu_kit.ascend.emu.attention import Attention
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.emu.random import GENERATOR
from npu_kit.ascend.fused.record import Fused, Results, undefined
from npu_kit.ascend.limits import A2, Limits, Rules
from npu_kit.reading.reading import Operand, Output, Reading, only_if

_ALL = 2**31 - 1  # tokens
_TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3), "TND": (0, 2, 1, 3)}
_STATISTIC_COPIES = 8


def _attention_rules(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Rules:
    return [
        (not (q.numel() and k.numel()), "takes no empty batch or sequence"),
        (v.shape[3] > k.shape[3], "takes no v that is wider than k"),
        (max(q.shape[3], v.shape[3]) > 768, "takes a head width of at most 768"),
        (q.shape[1] > 256, f"takes at most 256 query heads, not {q.shape[1]}"),
    ]


def _launch_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    import torch_npu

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


def _varlen_attention_rules(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, **_: Any) -> Rules:
    return [
        (not q.numel(), "takes no empty batch"),
        (v.shape[2] > k.shape[2], "takes no v that is wider than k"),
        (q.shape[1] > 256 or q.shape[2] > 768, "takes at most 256 heads, of a width up to 768"),
        (len(starts) > 1025, "takes at most 1,024 sequences"),
    ]


def _launch_varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor,
    is_causal: bool,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    import torch_npu

    ends = sorted(set(starts.tolist()) - {0})  # without the leading 0, and without empty sequences
    masking: dict[str, object] = {"sparse_mode": 3} if is_causal else {}
    if window:
        masking = {"sparse_mode": 4, "pre_tockens": window - 1, "next_tockens": 0 if is_causal else window - 1}
    if masking:  # these modes take one fixed triangle
        masking["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(q.device)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    return torch_npu.npu_fusion_attention(
        q, k, v, q.shape[1], "TND", scale=scale, actual_seq_qlen=ends, actual_seq_kvlen=ends, **masking
    )[0]


def _without_padding(totals: Sequence[int]) -> list[int]:
    """Return running totals without the zeros at their end, which stand for no sequences."""
    return np.trim_zeros(list(totals), "b")


def _joined(pieces: Sequence[Tensor], length: int) -> Tensor:
    """Join the sequences' results. Tokens that belong to no sequence get zeros."""
    return torch.nn.functional.pad(y := torch.cat(list(pieces), 2), (0, 0, 0, length - y.shape[2]))


def _key_heads(query: Tensor, key: Tensor, head_num: int) -> int:
    """Return the number of key heads. It is right only in the layouts that merge the heads into H."""
    return key.shape[-1] * head_num // query.shape[-1]


def _to_bnsd(layout: str, heads: int, x: Tensor) -> Tensor:
    """Return a view of `x` as (batch, heads, sequence, width). Only the layouts with an H need `heads`."""
    x = x.unflatten(2, (heads, -1)) if "H" in layout else x
    return (x[None] if layout == "TND" else x).permute(_TO_BNSD[layout])


def _from_bnsd(layout: str, x: Tensor) -> Tensor:
    x = x.movedim((0, 1, 2, 3), _TO_BNSD[layout])
    return (x[0] if layout == "TND" else x.flatten(2) if "H" in layout else x).contiguous()


def _hidden(mask: Tensor, queries: int, keys: int, sparse_mode: int, before: int, after: int) -> Tensor:
    """Return which keys are hidden from each query, given a window of `before` and `after` tokens.

    In the sparse modes 2 to 4, `mask` is a fixed triangle whose values are not read.
    """
    ahead = torch.arange(keys, device=mask.device) - torch.arange(queries, device=mask.device)[:, None]
    ahead -= keys - queries if sparse_mode in (3, 4) else 0  # these modes align the last query with the last key
    outside = ahead > 0 if sparse_mode in (2, 3) else (ahead > after) | (-ahead > before)
    if sparse_mode in (2, 3, 4):
        return outside
    return mask.bool() if sparse_mode else mask.bool() | outside


def _read_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL,
    next_tockens: int = _ALL,
    inner_precise: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    *of_dropout: Any,
    **_: Any,
) -> Reading:
    layout = input_layout.upper()
    only_if(layout in _TO_BNSD, f"the layout {layout}")
    only_if(keep_prob == 1, "dropout")
    only_if(pse is None and padding_mask is None and sink is None, "pse, padding_mask or sink")
    only_if(atten_mask is None or sparse_mode <= 4, f"sparse_mode {sparse_mode}")
    if layout == "TND":
        ends = _without_padding(actual_seq_qlen)
        only_if(ends == _without_padding(actual_seq_kvlen), "other lengths for the keys")
        is_band = sparse_mode == 4 and next_tockens in (0, pre_tockens)
        only_if(atten_mask is None or sparse_mode in (2, 3) or is_band, "a mask of its own")
        is_causal = atten_mask is not None and (sparse_mode != 4 or not next_tockens)
        options = {
            "is_causal": is_causal,
            "window": pre_tockens + 1 if is_band and atten_mask is not None else None,
            "scale": scale,
        }
        used = itemgetter(slice(ends[-1]))
        packed = [*(Operand(x, used) for x in (query, key, value)), Operand(torch.tensor([0, *ends], device="cpu"))]
        notes = undefined(len(query) - ends[-1], "after the last sequence")
        return Reading("varlen_attention", packed, options, [Output(0, used)], notes=notes)
    of_queries, of_keys = (partial(_to_bnsd, layout, heads) for heads in (head_num, _key_heads(query, key, head_num)))
    queries, keys = (x.shape[layout.index("S")] for x in (query, key))
    visible = Operand(atten_mask, lambda mask: ~_hidden(mask, queries, keys, sparse_mode, pre_tockens, next_tockens))
    inputs = [Operand(query, of_queries), Operand(key, of_keys), Operand(value, of_keys), visible]
    return Reading("attention", inputs, {"scale": scale}, [Output(0, of_queries)], mask_is_finite=True)


def _npu_dropout_gen_mask(
    core: Core,
    input: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool = True,
    sync: bool | None = None,
) -> Tensor:
    """Return one bit for each element, lowest bit first. A set bit keeps the element."""
    kept = np.random.default_rng([seed, offset]).random(math.ceil(math.prod(size) / 128) * 128, np.float32) >= p
    return torch.from_numpy(np.packbits(kept, bitorder="little"))


class _Request(SimpleNamespace):
    """A call of the forward or the backward op. Its attributes are that call's arguments."""

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Check the arguments, and return query, key and value in the layout BNSD."""
        layout, mask = self.input_layout, self.atten_mask
        expect(layout in _TO_BNSD, f"input_layout must be one of {', '.join(_TO_BNSD)}")
        expect(self.padding_mask is None, "padding_mask is not supported")
        expect(0 < self.keep_prob <= 1, "keep_prob must be in (0, 1]")
        expect(
            self.sink is None and self.sparse_mode in range(6), "the stand-in has no sink, and no sparse_mode above 5"
        )
        expect(self.pse is None or not self.pse.requires_grad, "the stand-in has no gradient for pse")
        expect(mask is None or mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
        expect(mask is None or mask.dim() in (2, 4), "atten_mask must have rank 2 or 4")
        q = _to_bnsd(layout, self.head_num, self.query)
        k, v = (_to_bnsd(layout, _key_heads(self.query, self.key, self.head_num), x) for x in (self.key, self.value))
        expect(q.shape[1] == self.head_num, f"head_num is {self.head_num}, but query has {q.shape[1]} heads")
        expect(self.head_num % k.shape[1] == 0, "the key heads must divide the query heads")
        expect(q.dtype == k.dtype == v.dtype, "query, key and value must have one dtype")
        return q, k, v

    def sequences(self, q: Tensor, k: Tensor) -> Iterator[tuple[Attention, slice, slice]]:
        """Yield a kernel with its queries and keys: once for the batch, or once for each sequence of a TND call."""
        ends: Any = [q.shape[2]], [k.shape[2]]
        if self.input_layout == "TND":
            ends = self.actual_seq_qlen, self.actual_seq_kvlen
            expect(all(ends), "TND needs actual_seq_qlen and actual_seq_kvlen")
            ends = map(_without_padding, ends)
        for at, (rows, keys) in enumerate(zip(*(itertools.pairwise([0, *end]) for end in ends), strict=True)):
            shape = (*q.shape[:2], rows[1] - rows[0], keys[1] - keys[0])
            shift = None if self.pse is None else self.pse.float() * self.scale
            # Unless the kernel looks for fully masked rows, the fill is finite, and they average v.
            is_looking = self.inner_precise == 2 or (self.sparse_mode == 3 and shape[2] > shape[3])
            fill = -math.inf if is_looking else torch.finfo(torch.float32).min
            kernel = Attention(self.scale, self._mask(*shape[2:]), shift, self._dropout(shape, at), fill)
            yield kernel, slice(*rows), slice(*keys)

    def _mask(self, queries: int, keys: int) -> Tensor | None:
        if self.atten_mask is None:
            return None
        mask = self.atten_mask[..., :queries, :keys] if self.input_layout == "TND" else self.atten_mask
        fits = self.sparse_mode in (2, 3, 4) or mask.shape[-2:] == (queries, keys)
        expect(fits, f"atten_mask must end in ({queries}, {keys})")
        return _hidden(mask, queries, keys, self.sparse_mode, self.pre_tockens, self.next_tockens)

    def _dropout(self, shape: Sequence[int], sequence: int) -> Tensor | None:
        if self.keep_prob == 1:
            return None
        bits = _npu_dropout_gen_mask(
            self.core, self.query, shape, 1 - self.keep_prob, self.seed, self.offset + sequence
        )
        kept = np.unpackbits(bits.numpy(), count=math.prod(shape), bitorder="little")
        return torch.from_numpy(kept).view(*shape) / self.keep_prob


def npu_fusion_attention(
    core: Core,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL,
    next_tockens: int = _ALL,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    if keep_prob < 1 and not (seed or offset):
        seed, offset = GENERATOR.initial_seed() % 2**63, int(torch.randint(2**31, (), generator=GENERATOR))
    input_layout = input_layout.upper()
    request = _Request(**locals())
    q, k, v = request.inputs()
    parts = [
        kernels.attend(kernel, core, q[:, :, rows], k[:, :, keys], v[:, :, keys])
        for kernel, rows, keys in request.sequences(q, k)
    ]
    y, *statistics = (_joined(pieces, q.shape[2]) for pieces in zip(*parts, strict=True))
    top, total = (x.repeat(1, 1, 1, _STATISTIC_COPIES) for x in statistics)
    if input_layout == "TND":
        top, total = _from_bnsd(input_layout, top), _from_bnsd(input_layout, total)
    return _from_bnsd(input_layout, y), top, total, query.new_empty(0), seed, offset, q.shape[:3].numel() * k.shape[2]


@torch.no_grad()
def npu_fusion_attention_grad(
    core: Core,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL,
    next_tockens: int = _ALL,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> Results:
    """Return dq, dk, dv and two empty tensors, for dpse and dsink. The softmax is computed again."""
    input_layout = input_layout.upper()
    request = _Request(**locals(), scale=scale_value)
    if attention_in is None:
        raise RuntimeError("npu_fusion_attention_grad needs attention_in (emulated).")
    (q, k, v), (grad, y) = request.inputs(), (_to_bnsd(input_layout, head_num, x) for x in (dy, attention_in))
    parts = [
        kernel.backward(core, grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], y[:, :, rows])
        for kernel, rows, keys in request.sequences(q, k)
    ]
    joined = map(_joined, zip(*parts, strict=True), (x.shape[2] for x in (q, k, v)))
    dq, dk, dv = (_from_bnsd(input_layout, x) for x in joined)
    return dq, dk, dv, query.new_empty(0), query.new_empty(0)


RECORDS = [
    Fused(
        "npu_fusion_attention",
        "attention",
        limits=Limits(families=(*A2, "950"), one_dtype=True, rules=_attention_rules),
        launch=_launch_attention,
        read=_read_attention,
        stand_in=npu_fusion_attention,
        other_ops=(npu_fusion_attention_grad, _npu_dropout_gen_mask),
    ),
    Fused(
        "npu_fusion_attention__tnd",
        "varlen_attention",
        limits=Limits(families=(*A2, "950"), one_dtype=True, rules=_varlen_attention_rules),
        launch=_launch_varlen_attention,
    ),
]
