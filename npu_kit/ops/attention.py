"""The ops attention and rotary."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import FiniteFloat, PositiveInt
from torch import Tensor

from npu_kit.budget.marks import (
    Differentiated,
    arbitrary,
    either,
    from_stored_output,
    less_maximum,
    stored,
    unspecified,
    with_backward,
)
from npu_kit.budget.reference import Axis
from npu_kit.ops.op import Input, Inputs, Op, Option, Options, Shape, Term, leading_axes, one_of, terms


def _causal(q: Tensor, k: Tensor, mask: Tensor | None, shift: int = 0) -> Tensor:
    """Return the causal mask, combined with `mask`. It is aligned at the top left, as in torch, plus `shift`."""
    causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(shift)
    return causal if mask is None else causal & mask


@with_backward
def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Differentiated:
    """Compute attention under a mask. The backward pass is flash attention's, which starts from the stored output."""
    groups = q.shape[1] // k.shape[1]
    keys, values = (x.repeat_interleave(groups, 1) if groups > 1 else x for x in (k, v))
    scores = (q @ keys.mT) * scale
    if mask is not None:  # torch adds its mask, so a NaN under it may come through
        scores = unspecified(scores.masked_fill(~mask, -math.inf), scores.isnan() & ~mask)
    top = arbitrary(scores.amax(-1, keepdim=True))
    hidden = top == -math.inf if mask is None else ~mask.any(-1, keepdim=True)
    top = top.masked_fill(hidden, 0)
    powers = torch.exp(less_maximum(scores, top))
    p = stored(powers / powers.sum(-1, keepdim=True).masked_fill(hidden, 1))
    y = stored(p @ values)

    def backward(grad: Tensor) -> tuple[Tensor | None, ...]:
        dp = stored(grad @ values.mT)
        inner = either((grad * y).sum(-1, keepdim=True), (p * dp).sum(-1, keepdim=True))
        inner = from_stored_output(inner, p, dp, -1)
        ds = stored(stored(p * (dp - inner)) * scale)
        # The error of `inner` is common to a row, and the second form shows that it does not average out.
        dq = either(ds @ keys, (inner * scale) * arbitrary(arbitrary(p) @ keys), is_same=False)
        dk, dv = ds.mT @ q, p.mT @ grad
        if groups > 1:
            dk, dv = (stored(x).unflatten(1, (-1, groups)).sum(2) for x in (dk, dv))
        return dq, dk, dv, None

    return y, backward


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    mask = _causal(q, k, attn_mask) if is_causal else attn_mask
    return _attend(q, k, v, mask, scale=q.shape[-1] ** -0.5 if scale is None else scale)


def _causal_from(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scale: Any, shift: int | None) -> Tensor:
    shift = k.shape[2] - q.shape[2] if shift is None else shift
    return attention(q, k, v, _causal(q, k, mask, shift) if is_causal else mask, False, scale)


def _finite_fill(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scale: Any, even: bool) -> Tensor:
    mask = _causal(q, k, mask) if is_causal else mask
    hidden = ~mask.any(-1, keepdim=True)
    return attention(q * ~hidden if even else q, k, v, mask | hidden, False, scale)


def _tiled_heads(q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
    k, v = (x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v))
    return attention(q, k, v, mask, **options)


def _scaled_by(power: float) -> Any:
    return lambda q, k, v, mask, is_causal, scale: attention(q, k, v, mask, is_causal, q.shape[-1] ** power)


_WRONG_ATTENTION = {
    "aligns the causal mask at the bottom right, not the top left": partial(_causal_from, shift=None),
    "has a causal mask that is off by one: each query sees the next key": partial(_causal_from, shift=1),
    "has a causal mask that is off by one: it hides the diagonal": partial(_causal_from, shift=-1),
    "has the mask's polarity inverted: it hides what is True": lambda q, k, v, mask, **o: attention(
        q, k, v, ~mask, **o
    ),
    "fills the mask with a finite value, so a fully masked row averages v": partial(_finite_fill, even=True),
    "adds a finite value as the mask, so a fully masked row sees every key": partial(_finite_fill, even=False),
    "pairs grouped heads wrongly: it tiles the key heads instead of repeating each": _tiled_heads,
    "uses a scale of 1, not 1/√D": _scaled_by(0),
    "uses a scale of 1/D, not 1/√D": _scaled_by(-1),
}


def _mask(kind: str, shape: Shape, random: np.random.Generator) -> Tensor | None:
    batch, _, queries, keys = shape
    if kind == "none":
        return None
    if kind in ("padding", "left_padding"):
        kept = torch.arange(keys) < torch.from_numpy(random.integers(1, keys + 1, (batch, 1, 1, 1)))
        return (kept if kind == "padding" else kept.flip(-1)).expand(shape).contiguous()
    mask = torch.from_numpy(random.random(shape, np.float32) < 0.6)
    mask[..., 0] |= ~mask.any(-1)
    if kind == "empty_rows":
        mask[:, :, 1::3] = False
    return mask


class Attention(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "batch, heads, tokens, width")
        batch, heads, queries, width = shape
        keys = (batch, settings["kv_heads"] or heads, settings["kv_len"] or queries, width)
        mask = (batch, 1, queries, keys[2]) if settings["mask"] != "none" else (1, 1, 1, 1)
        return [
            Input("q", shape),
            Input("k", keys),
            Input("v", keys),
            Input("attn_mask", mask, "given", make=partial(_mask, settings["mask"], mask), dtype=torch.bool),
        ]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        q, k, v, mask = inputs
        self.expect(all(x is not None and x.dim() == 4 for x in (q, k, v)), "q, k and v must each be (B, N, S, D)")
        self.expect(all(q.shape[1:]) and all(k.shape[1:]), "only the batch may be empty")
        self.expect_shape("k", k, (len(q), *k.shape[1:3], q.shape[3]))
        self.expect_shape("v", v, (*k.shape[:3], v.shape[3]))
        self.expect(q.shape[1] % k.shape[1] == 0, f"{k.shape[1]} key heads do not divide {q.shape[1]} query heads")
        if mask is not None:
            scores = (*q.shape[:3], k.shape[2])
            self.expect(mask.dtype is torch.bool, f"attn_mask must be bool (True is visible), not {mask.dtype}")
            self.expect(self.broadcast("mask and scores", mask.shape, scores) == scores, "attn_mask is too large")
        return [(*q.shape[:3], v.shape[3])]

    def separable(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        q, k, v, mask = inputs
        mask = _causal(q, k, mask) if options["is_causal"] else mask
        return [q, k, v, None if mask is None else mask[(None,) * (4 - mask.dim())]], {**options, "is_causal": False}

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((0, 0, 0, 0), (0,)), Axis((1, 1, 1, 1), (1,)), Axis((2, None, None, 2), (2,))]

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        return terms("sample", "head", "key" if tensor in ("k", "v") else "query", "column", rank=rank)

    def work(self, inputs: Inputs, options: Options) -> int:
        q, k = inputs[:2]
        return math.prod(q.shape[:3]) * max(k.shape[2], q.shape[3])


def rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    if mode == "half":
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([-second, first], -1).flatten(-2)
    return x * cos + turned * sin


class Rotary(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect(len(shape) >= 2, f"x must end in (tokens, width), but has shape {shape}")
        samples = shape[0] if settings["tables"] == "per_sample" and len(shape) > 2 else 1
        table = (samples, *[1] * len(shape))[: len(shape) - 2] + shape[-2:]

        def of_angles(function: Any, random: np.random.Generator) -> Tensor:
            tokens, width = shape[-2:]
            angles = torch.outer(
                torch.arange(1.0, samples * tokens + 1), 10000 ** (-torch.arange(0, width, 2) / width)
            ).double()
            full = angles.repeat(1, 2) if settings["mode"] == "half" else angles.repeat_interleave(2, 1)
            return function(full).view(table)

        tables = (Input(f.__name__, table, "given", make=partial(of_angles, f)) for f in (torch.cos, torch.sin))
        return [Input("x", shape), *tables]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, cos, sin = inputs
        self.expect(cos is not None and sin is not None, "cos and sin are both needed")
        self.expect(
            x.dim() and x.shape[-1] and x.shape[-1] % 2 == 0, f"x needs an even last axis, not {tuple(x.shape)}"
        )
        whole = self.broadcast("x, cos and sin", x.shape, cos.shape, sin.shape)
        self.expect(whole == tuple(x.shape), "cos and sin must broadcast to the shape of x")
        return [whole]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return leading_axes(inputs, coupled=1)

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        return terms("sample", "head", "token", Term("column", ("first half", "second half")), rank=rank)


OPS = (
    Attention(
        "attention",
        attention,
        shape=(2, 4, 37, 32),
        input_names=("q", "k", "v", "attn_mask"),
        options={"is_causal": Option(False, (True,)), "scale": Option(None, (0.3,), FiniteFloat | None)},
        sizes={
            "kv_heads": Option(None, (1, 2), PositiveInt | None),
            "kv_len": Option(None, (3, 71), PositiveInt | None),
            "mask": one_of("none", "random", "padding", "left_padding", "empty_rows"),
        },
        grade="stepwise",
        backward_grade="stepwise",
        marks_only=True,
        rivals=_WRONG_ATTENTION,
        hard_cases=(
            {"shape": (1, 2, 8, 16), "kv_len": 1500, "values": {"q": "constant(0)", "v": "uniform(1, 2)"}},
            {"shape": (4, 1, 5, 16), "kv_len": 700, "mask": "left_padding"},
            {"shape": (1, 2, 9, 8), "values": {"q": "normal(-100, 0.1)", "k": "normal(100, 0.1)"}, "mask": "random"},
            {"shape": (1, 1, 300, 16), "is_causal": True},
            {"shape": (1, 2, 9, 8), "values": {"q": "constant(-200)", "k": "constant(200)"}},
        ),
    ),
    Rotary(
        "rotary",
        rotary,
        shape=(2, 4, 37, 32),
        input_names=("x", "cos", "sin"),
        options={"mode": one_of("half", "interleave")},
        constants=("cos", "sin"),
        is_pointwise=True,
        sizes={"tables": one_of("shared", "per_sample")},
        grade="stepwise",
        backward_grade="stepwise",
        rivals={
            "always rotates in the half-split style, whatever the mode": lambda x, cos, sin, mode: rotary(x, cos, sin),
            "always rotates in the interleave style, whatever the mode": (
                lambda x, cos, sin, mode: rotary(x, cos, sin, "interleave")
            ),
            "rotates the other way: the sign of sin is flipped": lambda x, cos, sin, mode: rotary(x, cos, -sin, mode),
            "has cos and sin swapped": lambda x, cos, sin, mode: rotary(x, sin, cos, mode),
        },
    ),
)
