"""Kernels for gru and lstm: one driver for layers and directions, and a cell for each kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.lstm_cell import GATE_ORDER, update
from npu_kit.zoo.parts import fused, hf32, plus, rounded

Tensors = Sequence[Tensor]
Project = Callable[[Tensor], Tensor]
Cell = Callable[[Tensor, Project, Tensors], Tensors]  # (x's share of the gates, h -> its share, states) -> states


def _projection(weight: Tensor, bias: Tensor | None) -> Project:
    weight, bias = weight.float().t(), bias if bias is None else bias.float()  # so gradients add up in float32
    return lambda x: plus(x.float() @ weight, bias).to(x.dtype)


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensors,
    weights: Tensors,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    bias: bool = True,
    carry: Callable[[int, Tensor], Tensor] = lambda step, state: state,
) -> Tensors:
    x, each, directions = x.transpose(0, 1) if batch_first else x, 4 if bias else 2, 1 + bidirectional
    finals = []
    for layer in range(num_layers):
        halves = []
        for direction in range(directions):
            unit = layer * directions + direction
            w_ih, w_hh, b_ih, b_hh = (*weights[unit * each : (unit + 1) * each], None, None)[:4]
            from_h, steps = _projection(w_hh, b_hh), []  # type: ignore[arg-type]
            states: Tensors = [state[unit] for state in initial]
            for step, from_x in enumerate(_projection(w_ih, b_ih)(x.flip(0) if direction else x)):  # type: ignore[arg-type]
                states = cell(from_x, from_h, [carry(step, state) for state in states])
                steps.append(states[0])
            halves.append(torch.stack(steps[::-1] if direction else steps))
            finals.append(states)
        x = torch.cat(halves, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _mix(z: Tensor, n: Tensor, h: Tensor) -> Tensor:
    return (1 - z) * n + z * h


def _gru_cell(
    from_x: Tensor, from_h: Project, states: Tensors, order: str = "rzn", mix: Callable[..., Tensor] = _mix
) -> Tensors:
    a, b = (dict(zip(order, gates.tensor_split(3, -1), strict=True)) for gates in (from_x, from_h(states[0])))
    r, z = (a["r"] + b["r"]).sigmoid(), (a["z"] + b["z"]).sigmoid()
    return [mix(z, (a["n"] + r * b["n"]).tanh(), states[0])]


def _lstm_cell(from_x: Tensor, from_h: Project, states: Tensors, order: str = "ifgo") -> Tensors:
    return update(from_x + from_h(states[0]), states[1], order)


@sound("gru")
def gru_stepwise(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Rounds to the dtype after every step."""
    return _layers(_gru_cell, x, [h0], weights, **options)


@sound("gru")
def gru_by_difference(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Updates the state as n + z·(h - n), in the dtype."""
    return _layers(partial(_gru_cell, mix=lambda z, n, h: n + z * (h - n)), x, [h0], weights, **options)


@sound("gru")
def gru_stored_state(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Computes a step in float32, and stores the state in the dtype."""
    return fused(gru_stepwise)(x, h0, *weights, **options, carry=lambda step, h: h.to(x.dtype).float())


@faulty("gru", "float16 float32", r"reset")
def gru_resets_first(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Applies the reset gate before the hidden product, as ONNX does by default."""

    def cell(from_x: Tensor, from_h: Project, states: Tensors) -> Tensors:
        r, z, _ = (from_x + from_h(states[0])).sigmoid().tensor_split(3, -1)
        return [_mix(z, (from_x + from_h(r * states[0])).tensor_split(3, -1)[2].tanh(), states[0])]

    return _layers(cell, x, [h0], weights, **options)


@faulty("gru", "bfloat16 float32", GATE_ORDER, r"\bz,? ?r,? ?[nh]\b")
def gru_onnx_order(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Reads the gates as update, reset, new."""
    return _layers(partial(_gru_cell, order="zrn"), x, [h0], weights, **options)


@faulty("gru", "float32 float16", r"update gate|1 ?[-−] ?z")
def gru_inverts_update(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Keeps 1 - z of the old state, not z."""
    return _layers(partial(_gru_cell, mix=lambda z, n, h: _mix(z, h, n)), x, [h0], weights, **options)


@faulty("gru", "float16 float32", r"\bh0\b|initial state")
def gru_ignores_h0(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Starts from zeros."""
    return gru_stepwise(x, torch.zeros_like(h0), *weights, **options)


@faulty("gru", "float32 float16", r"bidirectional|revers|backward direction")
def gru_reverse_not_flipped(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Leaves the outputs of the reverse direction in the order in which they were made."""
    y, h_n = gru_stepwise(x, h0, *weights, **options)
    size, time = h0.shape[-1], int(options.get("batch_first", False))
    return torch.cat([y[..., :size], y[..., size:].flip(time)], -1), h_n


@faulty("gru", "float16 float32", r"\b(12[89])\b")
def gru_forgets_between_tiles(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Starts each tile of 128 time steps from zeros."""
    return gru_stepwise(x, h0, *weights, **options, carry=lambda t, h: h * 0 if t and t % 128 == 0 else h)


@faulty("gru", "float32 float16", say.GRADIENT)
def gru_cuts_backward(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Passes no gradient from one tile of 64 time steps to the one before."""
    return gru_stepwise(x, h0, *weights, **options, carry=lambda t, h: h.detach() if t and t % 64 == 0 else h)


@faulty("gru", "float32", say.FEWER_BITS, r"\b1[0-4](\.\d)? (correct |mantissa )?bits")
def gru_narrow_state(x: Tensor, h0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Keeps a float32 state in float16 between steps."""
    return gru_stepwise(x, h0, *weights, **options, carry=lambda step, h: rounded(h, torch.float16))


@sound("lstm")
def lstm_stepwise(x: Tensor, h0: Tensor, c0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Rounds to the dtype after every step."""
    return _layers(_lstm_cell, x, [h0, c0], weights, **options)


@sound("lstm")
@fused
def lstm_persistent(x: Tensor, h0: Tensor, c0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Keeps its states in float32 for the whole sequence."""
    return lstm_stepwise(x, h0, c0, *weights, **options)


@faulty("lstm", "float32 float16", r"num_layers|layer|initial state|\b[hc]0\b")
def lstm_wrong_state_slices(x: Tensor, h0: Tensor, c0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Starts every layer from the first layer's states, which zero states hide."""
    units = torch.arange(len(h0)) % (1 + options.get("bidirectional", False))
    return lstm_stepwise(x, h0[units], c0[units], *weights, **options)


@faulty("lstm", "float16 float32", GATE_ORDER)
def lstm_output_gate_third(x: Tensor, h0: Tensor, c0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Reads the gates as input, forget, output, candidate."""
    return _layers(partial(_lstm_cell, order="ifog"), x, [h0, c0], weights, **options)


@faulty("lstm", "float32", say.FEWER_BITS)
def lstm_tf32(x: Tensor, h0: Tensor, c0: Tensor, *weights: Tensor, **options: Any) -> Tensors:
    """Multiplies operands of 10 mantissa bits."""

    def cell(from_x: Tensor, from_h: Project, states: Tensors) -> Tensors:
        return _lstm_cell(from_x, from_h, [hf32(states[0], 10), states[1]])

    return _layers(cell, hf32(x, 10), [h0, c0], [hf32(w, 10) if w.dim() == 2 else w for w in weights], **options)
