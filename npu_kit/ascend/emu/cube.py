"""Kernels that run on the matrix unit. Autograd differentiates them, with the same operands and accumulator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu.core import Core, expect


def matmul(core: Core, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = core.cube(core.load(a), core.load(b), core.operands(a.dtype))
    return core.store(wide if bias is None else wide + core.load(bias), a.dtype)


def linear(core: Core, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul(core, x, weight.t(), bias)


def conv2d(core: Core, x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    mode = core.operands(x.dtype, conv=True)
    wide = core.cube(core.load(x), core.load(weight), mode, partial(torch.conv2d, **geometry))
    return core.store(wide if bias is None else wide + core.load(bias)[:, None, None], x.dtype)


def lstm_steps(core: Core, x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Any) -> list[Tensor]:
    """Run an LSTM over x (T, B, I), with weights as (inputs, 4H).

    Return h, c, the gates i, j, f, o, and tanh(c), at every step.

    The biases are added and rounded beforehand. A step works in float32 and rounds what it hands on.
    """
    dtype, mode = x.dtype, core.operands(x.dtype)
    from_x, w_hh, h, c = core.cube(core.load(x), core.load(w_ih), mode), *map(core.load, (w_hh, h, c))
    if given := [core.load(bias) for bias in biases if bias is not None]:
        from_x = from_x + core.rounded(sum(given[1:], given[0]), dtype)
    steps = []
    for row in from_x.unbind():
        i, f, j, o = (row + core.cube(h, w_hh, mode)).tensor_split(4, -1)
        i, j, f, o = i.sigmoid(), j.tanh(), f.sigmoid(), o.sigmoid()
        cell = f * c + i * j
        tanh_c = cell.tanh()
        h, c = core.rounded(o * tanh_c, dtype), core.rounded(cell, dtype)
        steps.append((h, c, i, j, f, o, tanh_c))
    return [core.store(torch.stack(values), dtype) for values in zip(*steps, strict=True)]


def gru_steps(
    core: Core,
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    h: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Run a GRU as `lstm_steps` runs an LSTM, in `dtype` or x's.

    Return h, the update and reset gates, the new value and its hidden part.
    """
    dtype, mode = dtype or x.dtype, core.operands(x.dtype)
    from_x, w_hh, h = core.cube(core.load(x), core.load(w_ih), mode), core.load(w_hh), core.load(h)
    b_ih, b_hh = (0 if bias is None else core.rounded(core.load(bias), dtype) for bias in (b_ih, b_hh))
    steps = []
    for row in (from_x + b_ih).unbind():
        x_reset, x_update, x_new = row.tensor_split(3, -1)
        h_reset, h_update, h_new = (core.cube(h, w_hh, mode) + b_hh).tensor_split(3, -1)
        reset, update = (x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid()
        new = (x_new + reset * h_new).tanh()
        h = core.rounded(new * (1 - update) + h * update, dtype)
        steps.append((h, update, reset, new, h_new))
    return [core.store(torch.stack(values), dtype) for values in zip(*steps, strict=True)]


def lstm_cell_biases(b_ih: Tensor | None, b_hh: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return the biases that Ascend's kernel uses. It ignores b_hh without b_ih, and refuses b_ih alone."""
    expect(b_ih is None or b_hh is not None, "npu_lstm_cell adds b_hh to b_ih, but b_hh is undefined")
    return () if b_ih is None else (b_ih, b_hh)


def lstm_cell(core: Core, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    h, c, *_ = lstm_steps(core, x[None], *rest)
    return h[0], c[0]


def recurrent(
    core: Core,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    bias: bool,
) -> tuple[Tensor, ...]:
    """Run a GRU for one state, or an LSTM for two.

    Each layer and direction is one launch. The reverse direction runs on flipped time.
    """
    steps: Any = gru_steps if len(states) == 1 else lstm_steps
    count, directions = 4 if bias else 2, 1 + bidirectional
    x, last = x.transpose(0, 1) if batch_first else x, []
    for layer in range(num_layers):
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *biases = weights[at * count : (at + 1) * count]
            time = [0] if at % directions else []
            history = steps(core, x.flip(time), w_ih.t(), w_hh.t(), *(state[at] for state in states), *biases)
            outputs.append(history[0].flip(time))
            last.append([values[-1] for values in history[: len(states)]])
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(values) for values in zip(*last, strict=True))
