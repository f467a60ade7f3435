"""Attention over sequences of different lengths: one new token against a paged cache, and packed sequences."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import FiniteFloat, PositiveInt
from torch import Tensor

from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.ops.attention import attention
from npu_kit.ops.experts import cut_at_random
from npu_kit.ops.formats import count_of
from npu_kit.ops.op import Input, Inputs, Option, Options, Plain, Shape, Term, terms


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float | None) -> Tensor:
    """Compute attention for one sequence, whose tensors are (tokens, heads, width)."""
    queries, keys, values = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    y = attention(queries, keys, values, visible, scale=scale)
    return y[0].transpose(0, 1).to(q.dtype)


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor, scale: float | None = None
) -> Tensor:
    """Compute attention for one new token of each sequence, against keys and values in a cache of blocks.

    Whatever lies past a sequence's end, in the cache or in its row of the table, is never read.
    """
    rows = [q[:0]]
    for at, length in enumerate(lengths.tolist()):
        blocks = block_table[at, : count_of(length, k_cache.shape[1])].long()
        k, v = (cache[blocks].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        rows.append(_attend(q[at : at + 1], k, v, None, scale) if length else torch.zeros_like(q[:1]))
    return torch.cat(rows)


def _visible(length: int, is_causal: bool, window: int | None, device: torch.device) -> Tensor:
    behind = torch.arange(length, device=device)[:, None] - torch.arange(length, device=device)
    return (behind.abs() < (window or length)) & ((behind >= 0) | (not is_causal))


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    is_causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """Compute attention over packed sequences, which begin at `starts`.

    A query sees the keys of its own sequence that are fewer than `window` tokens away.
    """
    spans = [slice(*ends) for ends in itertools.pairwise(starts.tolist()) if ends[0] < ends[1]]
    mask = partial(_visible, is_causal=is_causal, window=window, device=q.device)
    return torch.cat([_attend(q[at], k[at], v[at], mask(at.stop - at.start), scale) for at in spans])


def _with_lengths(change: Any) -> Any:
    def formula(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **options: Any) -> Tensor:
        return paged_attention(q, k, v, table, change(lengths, k.shape[1]).clamp_min(0), **options)

    return formula


def _with_window(by: int) -> Any:
    return lambda *inputs, window, **options: varlen_attention(*inputs, window=window + by, **options)  # type: ignore[misc]


class OverSequences(Plain):
    def expect_heads(self, q: Tensor, k: Any, v: Any, rank: int, axes: str) -> None:
        self.expect(q.dim() == 3 and all(q.shape[1:]), f"q must be (tokens, heads, width), not {tuple(q.shape)}")
        self.expect_dtype("q", q, *DTYPES.values())
        self.expect(k is not None and k.dim() == rank and all(k.shape), f"the keys must be ({axes}, key heads, width)")
        self.expect(k.shape[-1] == q.shape[2], f"the keys have the width {k.shape[-1]}, and q has {q.shape[2]}")
        self.expect(q.shape[1] % k.shape[-2] == 0, f"{k.shape[-2]} key heads do not divide {q.shape[1]} query heads")
        self.expect_shape("the values", v, k.shape)

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[0].dtype]

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        return terms("token", "head", "column", rank=rank)


class Paged(OverSequences):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "sequences, heads, width")
        count, size, longest = shape[0], settings["block_size"], settings["max_len"]
        width = count_of(longest + 1, size)
        cache = (count * width + 1, size, settings["kv_heads"] or shape[1], shape[2])

        def lengths(random: np.random.Generator) -> Tensor:
            """Draw the lengths: the longest, a whole block, one token, and then random ones."""
            drawn = [longest, min(size, longest), 1, *random.integers(1, longest + 1, count).tolist()]
            return torch.tensor(drawn[:count])

        def table(random: np.random.Generator) -> Tensor:
            return torch.from_numpy(random.permutation(cache[0])[1:]).view(count, width)

        return [
            Input("q", shape),
            *(Input(name, cache) for name in ("k_cache", "v_cache")),
            Input("block_table", (count, width), "table", make=table, dtype=torch.int32),
            Input("lengths", (count,), "table", make=lengths, dtype=torch.int32),
        ]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        q, k, v, block_table, lengths = inputs
        self.expect_heads(q, k, v, 4, "blocks, block size")
        table = self.expect_table("block_table", block_table, (len(q), None))
        room = block_table.shape[1] * k.shape[1]
        for at, length in enumerate(self.expect_table("lengths", lengths, (len(q),)) or ()):
            self.expect(0 <= length <= room, f"lengths[{at}] is {length}, but a row of block_table holds {room} tokens")
            for block in table[at][: count_of(length, k.shape[1])] if table else ():
                self.expect(
                    0 <= block < len(k), f"row {at} of block_table names the block {block}; the cache has {len(k)}"
                )
        return [tuple(q.shape)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((1, 2, 2, None, None), (1,))]

    def work(self, inputs: Inputs, options: Options) -> int:
        q, k, _, table, _ = inputs
        return max(k.numel(), table.shape[1] * k.shape[1] * q.shape[1] * q.shape[2])

    def steps(self, inputs: Inputs, options: Options) -> int:
        return max(1, len(inputs[0]) // 4)


class Packed(OverSequences):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "tokens, heads, width")
        keys, count = (shape[0], settings["kv_heads"] or shape[1], shape[2]), settings["sequences"]

        def starts(random: np.random.Generator) -> Tensor:
            return torch.nn.functional.pad(cut_at_random(shape[0], count, random), (1, 0))

        table = Input("starts", (count + 1,), "table", make=starts, dtype=torch.int32)
        return [Input("q", shape), Input("k", keys), Input("v", keys), table]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        q, k, v, starts = inputs
        self.expect_heads(q, k, v, 3, "tokens")
        self.expect(len(k) == len(q), f"q has {len(q)} tokens, and k has {len(k)}")
        if (given := self.expect_table("starts", starts, (None,))) is not None:
            is_right = given == sorted(given) and given[:1] == [0] and given[-1] == len(q)
            self.expect(is_right, f"starts must rise from 0 to the {len(q)} tokens, but is {str(given)[:60]}")
        return [tuple(q.shape)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((1, 1, 1, None), (1,))]

    def work(self, inputs: Inputs, options: Options) -> int:
        tokens, heads, width = inputs[0].shape
        return tokens * heads * max(tokens, width)

    def steps(self, inputs: Inputs, options: Options) -> int:
        return max(1, len(inputs[3]) // 4)


_SCALE, _KEY_HEADS = Option(None, (0.3,), FiniteFloat | None), Option(None, (1, 2), PositiveInt | None)
OPS = (
    Paged(
        "paged_attention",
        paged_attention,
        shape=(4, 4, 32),
        input_names=("q", "k_cache", "v_cache", "block_table", "lengths"),
        options={"scale": _SCALE},
        sizes={
            "kv_heads": _KEY_HEADS,
            "block_size": Option(16, (128,), PositiveInt),
            "max_len": Option(70, (300,), PositiveInt),
        },
        grade="stepwise",
        marks_only=True,
        backward_grade=None,
        rivals={
            "reads one token past the end of each sequence": _with_lengths(lambda n, size: n + 1),
            "reads past the end of each sequence, to the end of its last block": _with_lengths(
                lambda n, size: (n + size - 1) // size * size
            ),
            "leaves out the last token of each sequence": _with_lengths(lambda n, size: n - 1),
            "takes a sequence's blocks to follow each other, and reads only the first from the block table": (
                lambda q, k, v, table, lengths, **options: paged_attention(
                    q, k, v, (table[:, :1] + torch.arange(table.shape[1])) % len(k), lengths, **options
                )
            ),
        },
        hard_cases=(
            {"unused_values": "constant(inf)"},
            {"max_len": 2000, "values": {"q": "constant(0)", "v_cache": "uniform(1, 2)"}},
        ),
    ),
    Packed(
        "varlen_attention",
        varlen_attention,
        shape=(70, 4, 32),
        input_names=("q", "k", "v", "starts"),
        options={
            "is_causal": Option(True, (False,)),
            "window": Option(None, (2, 8), PositiveInt | None),
            "scale": _SCALE,
        },
        sizes={"kv_heads": _KEY_HEADS, "sequences": Option(4, (1, 9), PositiveInt)},
        grade="stepwise",
        backward_grade="stepwise",
        marks_only=True,
        rivals={
            "attends across the packed sequences": lambda q, k, v, starts, **options: varlen_attention(
                q, k, v, starts[[0, -1]], **options
            ),
            "has a window that is off by one: it is one key too wide": _with_window(1),
            "has a window that is off by one: it is one key too narrow": _with_window(-1),
        },
        hard_cases=({"shape": (300, 1, 16), "window": 130, "sequences": 2},),
    ),
)
