"""npu_fusion_attention and its backward op: their layouts, sparse modes and dropout, around the emulated kernel."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.ascend.emu import kernels
from npu_kit.ascend.emu.attention import Attention
from npu_kit.ascend.stand_in.fused import expect
from npu_kit.ascend.stand_in.random import GENERATOR
from npu_kit.ascend.stand_in.state import SWITCHES

_ALL = 2147483647  # tokens
_TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3), "TND": (0, 2, 1, 3)}
_STATISTIC_COPIES = 8


def _npu_dropout_gen_mask(
    self: Tensor, size: Sequence[int], p: float, seed: int, offset: int, *, parallel: bool = True, sync: bool = False
) -> Tensor:
    """One bit an element, lowest first, set where it is kept."""
    kept = np.random.default_rng([seed, offset]).random(math.ceil(math.prod(size) / 128) * 128, np.float32) >= p
    return torch.from_numpy(np.packbits(kept, bitorder="little"))


@dataclass
class _Request:
    """The arguments that the forward and backward ops share, under their own names."""

    query: Tensor
    key: Tensor
    head_num: int
    input_layout: str
    pse: Tensor | None
    padding_mask: Tensor | None
    atten_mask: Tensor | None
    scale: float
    keep_prob: float
    pre_tockens: int
    next_tockens: int
    inner_precise: int
    prefix: Sequence[int] | None
    actual_seq_qlen: Sequence[int] | None
    actual_seq_kvlen: Sequence[int] | None
    sparse_mode: int
    sink: Tensor | None
    seed: int
    offset: int

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "_Request":
        request = cls(**{field.name: arguments[field.name] for field in fields(cls)})
        request.input_layout = request.input_layout.upper()
        expect(request.input_layout in _TO_BNSD, f"input_layout must be one of {', '.join(_TO_BNSD)}")
        expect(request.padding_mask is None, "padding_mask is not supported")
        expect(0 < request.keep_prob <= 1, "keep_prob must be in (0, 1]")
        expect(
            request.sink is None and request.sparse_mode in range(6),
            "the stand-in has no sink, and no sparse_mode above 5",
        )
        expect(request.pse is None or not request.pse.requires_grad, "the stand-in has no gradient for pse")
        mask = request.atten_mask
        expect(mask is None or mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
        expect(mask is None or mask.dim() in (2, 4), "atten_mask must have rank 2 or 4")
        return request

    def to_bnsd(self, x: Tensor, heads: int) -> Tensor:
        if self.input_layout in ("BSH", "SBH"):
            x = x.unflatten(2, (heads, -1))
        return (x[None] if self.input_layout == "TND" else x).permute(_TO_BNSD[self.input_layout])

    def from_bnsd(self, x: Tensor) -> Tensor:
        x = x.movedim((0, 1, 2, 3), _TO_BNSD[self.input_layout])
        return (x[0] if self.input_layout == "TND" else x.flatten(2) if "H" in self.input_layout else x).contiguous()

    def inputs(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kv_heads = self.key.shape[2] * self.head_num // self.query.shape[2]  # read only where heads are merged
        q, k, v = self.to_bnsd(self.query, self.head_num), *(self.to_bnsd(x, kv_heads) for x in (self.key, value))
        expect(q.shape[1] == self.head_num, f"head_num is {self.head_num}, but query has {q.shape[1]} heads")
        expect(self.head_num % k.shape[1] == 0, "the key heads must divide the query heads")
        expect(q.dtype == k.dtype == v.dtype, "query, key and value must have one dtype")
        return q, k, v

    def sequences(self, q: Tensor, k: Tensor) -> Iterator[tuple[Attention, slice, slice]]:
        """A kernel, its queries and its keys: one for the batch, or one for each sequence of a TND call."""
        ends: Any = [q.shape[2]], [k.shape[2]]
        if self.input_layout == "TND":
            ends = self.actual_seq_qlen, self.actual_seq_kvlen
            expect(all(ends), "TND needs actual_seq_qlen and actual_seq_kvlen")
        for at, (rows, keys) in enumerate(zip(*(itertools.pairwise([0, *end]) for end in ends), strict=True)):
            shape = (*q.shape[:2], rows[1] - rows[0], keys[1] - keys[0])
            shift = None if self.pse is None else self.pse.float() * self.scale
            # Unless the kernel looks for fully masked rows, the fill is finite, and they average v.
            is_looking = self.inner_precise == 2 or (self.sparse_mode == 3 and shape[2] > shape[3])
            fill = -math.inf if is_looking else torch.finfo(torch.float32).min
            kernel = Attention(self.scale, self._hidden(*shape[2:]), shift, self._dropout(shape, at), fill)
            yield kernel, slice(*rows), slice(*keys)

    def _hidden(self, queries: int, keys: int) -> Tensor | None:
        """From sparse_mode 2 to 4 the mask is a compressed one, which says only that there is a mask."""
        if self.atten_mask is None:
            return None
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        from_end = ahead - (keys - queries)
        if self.sparse_mode in (2, 3):
            return (ahead if self.sparse_mode == 2 else from_end) > 0
        if self.sparse_mode == 4:
            return (from_end > self.next_tockens) | (-from_end > self.pre_tockens)
        given = self.atten_mask.bool()
        if self.input_layout == "TND":
            given = given[..., :queries, :keys]
        expect(given.shape[-2:] == (queries, keys), f"atten_mask must end in ({queries}, {keys})")
        return given if self.sparse_mode else given | (ahead > self.next_tockens) | (-ahead > self.pre_tockens)

    def _dropout(self, shape: Sequence[int], sequence: int) -> Tensor | None:
        if self.keep_prob == 1:
            return None
        bits = _npu_dropout_gen_mask(self.query, shape, 1 - self.keep_prob, self.seed, self.offset + sequence)
        kept = np.unpackbits(bits.numpy(), count=math.prod(shape), bitorder="little")
        return torch.from_numpy(kept).view(*shape) / self.keep_prob


def npu_fusion_attention(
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
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    expect(dropout_mask is None, "the stand-in takes no dropout_mask")
    if keep_prob < 1 and not (seed or offset):
        seed, offset = GENERATOR.initial_seed() % 2**63, int(torch.randint(2**31, (), generator=GENERATOR))
    request = _Request.of(locals())
    q, k, v = request.inputs(value)
    parts = [
        kernels.attend(kernel, SWITCHES.core(), q[:, :, rows], k[:, :, keys], v[:, :, keys])
        for kernel, rows, keys in request.sequences(q, k)
    ]
    y, *statistics = (torch.cat(pieces, 2) for pieces in zip(*parts, strict=True))
    top, total = (x.repeat(1, 1, 1, _STATISTIC_COPIES) for x in statistics)
    if request.input_layout == "TND":
        top, total = request.from_bnsd(top), request.from_bnsd(total)
    return request.from_bnsd(y), top, total, query.new_empty(0), seed, offset, q.shape[:3].numel() * k.shape[2]


def npu_fusion_attention_grad(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(dq, dk, dv, dpse, dsink), the last two empty. It works out the softmax again, from query and key."""
    request = _Request.of({**locals(), "scale": scale_value})
    if attention_in is None:
        raise RuntimeError("npu_fusion_attention_grad needs attention_in (emulated).")
    (q, k, v), (grad, y) = request.inputs(value), (request.to_bnsd(x, head_num) for x in (dy, attention_in))
    with torch.no_grad():
        parts = [
            kernel.backward(
                SWITCHES.core(), grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], y[:, :, rows]
            )
            for kernel, rows, keys in request.sequences(q, k)
        ]
    dq, dk, dv = (request.from_bnsd(torch.cat(pieces, 2)) for pieces in zip(*parts, strict=True))
    return dq, dk, dv, query.new_empty(0), query.new_empty(0)


OPS: list[Callable[..., Any]] = [npu_fusion_attention, npu_fusion_attention_grad, _npu_dropout_gen_mask]
