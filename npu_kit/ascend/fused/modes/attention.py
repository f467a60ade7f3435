"""A reference for attention over packed sequences, in which each query has a span of keys of its own."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import FiniteFloat
from torch import Tensor

from npu_kit.ascend.fused.record import Mode
from npu_kit.budget.marks import stored, unspecified
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.ops.attention import attention
from npu_kit.ops.op import Formula, Inputs, Option, Options, Shape, Term, terms

_MANY_SCORES = 2**24  # with fewer, a sample holds every query


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_rope: Tensor | None,
    k_rope: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    spans: Tensor,
    hidden: Tensor | None,
    scale: float = 1.0,
    has_lse: bool = False,
) -> Any:
    """Compute attention on tensors of (tokens, heads, width), and with `has_lse` each row's logsumexp too.

    A query's row of `spans` holds where its sequence's keys start and how many they are, and then the half-open range
    of those that it sees. Its row of `hidden` hides more of them. The rope parts lengthen q and k. An int8 k or v is
    multiplied by its scale. A query that sees no key gives zeros, and has no defined logsumexp.
    """
    parts, rows = [], slice(0, 0)
    for (start, _), run in itertools.groupby(spans[:, :2].tolist()):
        rows = slice(rows.stop, rows.stop + len(list(run)))
        first, last = int(spans[rows, 2].min()), int(spans[rows, 3].max())
        own = slice(start + first, start + last)
        visible = _visible(spans[rows], hidden if hidden is None else hidden[rows], first, last)
        parts.append(
            _attend(
                _read(q, rows, q_rope),
                _read(k, own, k_rope, k_scale),
                _read(v, own, None, v_scale),
                visible,
                scale,
                has_lse,
            )
        )
    y, lse = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
    return (y.to(q.dtype), unspecified(lse, _sees_none(spans, hidden).expand(lse.shape))) if has_lse else y.to(q.dtype)


def _visible(spans: Tensor, hidden: Tensor | None, first: int, last: int) -> Tensor:
    """Return which of its sequence's keys, from `first` to before `last`, each query sees."""
    places = torch.arange(first, last)
    return (spans[:, 2:3] <= places) & (places < spans[:, 3:]) & (True if hidden is None else ~hidden[:, first:last])


def _sees_none(spans: Tensor, hidden: Tensor | None) -> Tensor:
    sees = spans[:, 2] < spans[:, 3] if hidden is None else _visible(spans, hidden, 0, hidden.shape[1]).any(1)
    return ~sees[:, None, None]


def _read(x: Tensor, tokens: slice, rope: Tensor | None, scale: Tensor | None = None) -> Tensor:
    """Return some tokens as (heads, tokens, width). Kernels dequantise them in the query's dtype."""
    own = x[tokens].float() if scale is None else stored(x[tokens].float() * scale.float())
    return (own if rope is None else torch.cat([own, rope[tokens].float()], -1)).transpose(0, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, has_lse: bool) -> tuple[Tensor, ...]:
    """Return a sequence's outputs, and its logsumexp if that is asked for."""
    heads, count, width = q.shape
    y, lse = q.new_zeros(heads, count, v.shape[2]), q.new_full((heads, count, 1), -math.inf)
    # The heads that share a key head become further queries, so that its keys are not repeated.
    q, mask = q.reshape(len(k), -1, width), visible.repeat(heads // len(k), 1)
    if mask.any():
        y = attention(q[None], k[None], v[None], mask, scale=scale).reshape(y.shape)
    if mask.any() and has_lse:
        scores = (q @ k.mT * scale).masked_fill(~mask, -math.inf)
        lse = scores.logsumexp(-1).reshape(lse.shape)
    return y.transpose(0, 1), lse.transpose(0, 1)


class PackedAttention(Mode):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        q, k, v, q_rope, k_rope, k_scale, v_scale, spans, hidden = inputs
        self.expect(
            all(x is not None and x.dim() == 3 and all(x.shape[1:]) for x in (q, k, v)), "q, k and v need heads"
        )
        self.expect(len(q), "no queries")
        self.expect_dtype("q", q, *DTYPES.values())
        self.expect(k.shape[2] == q.shape[2] and k.shape[:2] == v.shape[:2], "q, k and v do not fit each other")
        self.expect(q.shape[1] % k.shape[1] == 0, f"{k.shape[1]} key heads do not divide {q.shape[1]} query heads")
        self.expect_shape(
            "k_rope", k_rope, (*k.shape[:2], 0 if q_rope is None else q_rope.shape[-1]), optional=q_rope is None
        )
        self.expect(q_rope is None or q_rope.shape[:-1] == q.shape[:2], "q_rope does not fit q")
        for name, x, factor in (("k", k, k_scale), ("v", v, v_scale)):
            self.expect_dtype(name, x, q.dtype if factor is None else torch.int8)
            self.expect_shape(f"{name}_scale", factor, (1, *x.shape[1:]), optional=True)
        self.expect_table("spans", spans, (len(q), 4))
        start, length, low, high = spans.T
        is_within = (spans >= 0).all(1) & (start + length <= len(k)) & (low <= high) & (high <= length)
        self.expect(is_within.all(), "a span lies outside the keys")
        self.expect(
            hidden is None or (len(hidden) == len(q) and hidden.shape[1] >= high.max()), "a mask that is too small"
        )
        return [(*q.shape[:2], v.shape[2]), (*q.shape[:2], 1)][: len(self.output_names)]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[0].dtype, torch.float32][: len(self.output_names)]

    def hidden_rows(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the rows that have keys but see none, and the largest magnitude in each column of the values."""
        _, _, v, _, _, _, scale, spans, hidden = inputs
        rows = _sees_none(spans, hidden) & (spans[:, 1, None, None] > 0)
        if not rows.any():
            return rows, rows
        return rows, (v.float() * (1 if scale is None else scale)).abs().amax((0, 1))

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        """Return the heads, and the queries if they make most of the work. Every piece reads all of its heads' keys."""
        count, has_many = len(self.output_names), _scores(inputs) > max(_MANY_SCORES, inputs[1].numel())
        queries = Axis((0, None, None, 0, None, None, None, 0, 0), (0,) * count)
        return [Axis((*[1] * 7, None, None), (1,) * count), *[queries] * has_many]

    def work(self, inputs: Inputs, options: Options) -> int:
        """Count an eighth of the keys: they are held once, and only one sequence's are worked on."""
        return max(_scores(inputs), inputs[0].numel(), inputs[1].numel() // 8)

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        return terms("token", "head", "column", rank=rank)


def _scores(inputs: Inputs) -> int:
    return int(inputs[7][:, 1].sum()) * inputs[0].shape[1]


def _with_spans(low: int, high: int, *inputs: Any, **options: Any) -> Any:
    """Compute attention with the two ends of each query's span moved, as far as its sequence allows."""
    spans = inputs[7]
    moved = (spans[:, 2:] + torch.tensor([low, high])).clamp_min(0).minimum(spans[:, 1:2])
    return packed_attention(*inputs[:7], torch.cat([spans[:, :2], moved], 1), inputs[8], **options)  # type: ignore[call-arg]


_RIVALS: dict[str, Formula] = {
    "has a causal mask that is off by one: each query sees the next key": partial(_with_spans, 0, 1),
    "leaves out the last key that each query should see": partial(_with_spans, 0, -1),
    "has a window that is off by one: it is one key too wide": partial(_with_spans, -1, 0),
    "ignores sparse_mode: each query sees all the keys of its sequence": partial(_with_spans, -(2**31), 2**31),
    "leaves out the rope parts": lambda q, k, v, q_rope, k_rope, *rest, **options: packed_attention(
        q, k, v, None, None, *rest, **options
    ),
}
PACKED_ATTENTION = PackedAttention(
    "packed_attention",
    packed_attention,
    input_names=("q", "k", "v", "q_rope", "k_rope", "k_scale", "v_scale", "spans", "hidden"),
    options={"scale": Option(1.0, kind=FiniteFloat)},
    grade="stepwise",
    marks_only=True,
    backward_grade=None,
    rivals=_RIVALS,
)
WITH_LSE = replace(
    PACKED_ATTENTION,
    name="packed_attention_with_lse",
    formula=partial(packed_attention, has_lse=True),
    output_names=("y", "lse"),
    rivals={claim: partial(rival, has_lse=True) for claim, rival in _RIVALS.items()},
)
