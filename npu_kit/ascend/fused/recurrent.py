"""torch_npu's recurrent ops. They also return their gates, which have no gradients."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Fused, Results
from npu_kit.ascend.limits import NO_BFLOAT16, Limits
from npu_kit.reading.reading import Operand, Output, Reading, only_if


def _launch_lstm_cell(
    x: torch.Tensor,
    w_ih: torch.Tensor,
    w_hh: torch.Tensor,
    h: torch.Tensor,
    c: torch.Tensor,
    b_ih: torch.Tensor | None,
    b_hh: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    import torch_npu

    biases = [bias for bias in (b_ih, b_hh) if bias is not None]
    if len(biases) == 1:  # it takes both or neither
        biases.append(torch.zeros_like(biases[0]))
    return tuple(torch_npu.npu_lstm_cell(x, w_ih, w_hh, h, c, *biases)[1:3])


def _read_lstm_cell(
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    h: Tensor,
    c: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Reading:
    """Read a call of npu_lstm_cell. Its first result is a copy of the second. Without b_ih, it ignores b_hh."""
    inputs = [input, w_ih, w_hh, h, c, b_ih, None if b_ih is None else b_hh]
    return Reading("lstm_cell", inputs, outputs=[Output(1, gradients=(0, 1)), Output(2)])


def npu_lstm_cell(
    core: Core,
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    h: Tensor,
    c: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Results:
    y, cell, *gates = cube.lstm_steps(core, input[None], w_ih, w_hh, h, c, *cube.lstm_cell_biases(b_ih, b_hh))
    return y, y[0], cell[0], *map(Tensor.detach, gates)


def _state(x: Tensor) -> Operand:
    return Operand(x, lambda x: x.reshape(1, *x.shape[-2:]))


def _last_step(index: int) -> Output:
    return Output(index, lambda states: states[-1:], gradients=())


def _read_lstm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    seq_mask: Any,
    h: Tensor,
    c: Tensor,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    flag_seq: bool,
    direction: bool,
) -> Reading:
    """Read a call of npu_lstm. `weight` stacks the two transposed matrices, and `bias` is the sum of two biases."""
    only_if(not flag_seq and not direction, "a sequence mask or the reverse direction")
    width = input.shape[-1]
    weights = [Operand(weight, lambda w: w[:width].t()), Operand(weight, lambda w: w[width:].t())]
    biases = [Operand(bias), Operand(bias, torch.zeros_like, has_gradient=False)]
    return Reading(
        "lstm", [input, _state(h), _state(c), *weights, *biases], outputs=[Output(0), _last_step(1), _last_step(2)]
    )


def npu_lstm(
    core: Core,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    seq_mask: Tensor,
    h: Tensor,
    c: Tensor,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    flag_seq: bool,
    direction: bool,
) -> Results:
    expect(not flag_seq, "the stand-in's npu_lstm has no sequence mask")
    time, states = [0] if direction else [], (state.reshape(state.shape[-2:]) for state in (h, c))
    steps = cube.lstm_steps(core, input.flip(time), *weight.tensor_split([input.shape[2]]), *states, bias)
    y, cell, *gates = (values.flip(time) for values in steps)
    return y, y, cell, *map(Tensor.detach, gates)


def _read_gru(
    input: Tensor,
    hx: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias_input: Tensor,
    bias_hidden: Tensor,
    *without_effect: Any,
    **_: Any,
) -> Reading:
    weights: list[Any] = [Operand(weight_input, torch.t), Operand(weight_hidden, torch.t), bias_input, bias_hidden]
    return Reading("gru", [input, _state(hx), *weights], outputs=[Output(0), _last_step(1)])


def npu_gru(
    core: Core,
    input: Tensor,
    hx: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias_input: Tensor,
    bias_hidden: Tensor,
    seq_length: Tensor,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Results:
    """Run one GRU layer. As on the device, seq_length and the arguments after it have no effect."""
    weights, h = (weight_input, weight_hidden), hx.reshape(hx.shape[-2:])
    y, *gates = cube.gru_steps(core, input, *weights, h, bias_input, bias_hidden, bias_input.dtype)
    return y, y, *map(Tensor.detach, gates)


RECORDS = [
    Fused(
        "npu_lstm_cell",
        "lstm_cell",
        limits=Limits(NO_BFLOAT16, aclop=True),
        launch=_launch_lstm_cell,
        read=_read_lstm_cell,
        stand_in=npu_lstm_cell,
        is_default=True,  # torch's kernel only wraps it
    ),
    Fused("npu_lstm", "lstm", read=_read_lstm, stand_in=npu_lstm),
    Fused("npu_gru", "gru", read=_read_gru, stand_in=npu_gru),
]
