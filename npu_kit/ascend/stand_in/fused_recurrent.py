"""torch_npu's recurrent ops. They also return their gates, which have no gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from npu_kit.ascend.emu import cube
from npu_kit.ascend.stand_in.aten_kernels import lstm_cell_biases
from npu_kit.ascend.stand_in.fused import expect
from npu_kit.ascend.stand_in.state import SWITCHES

Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
Eight = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach() for x in tensors]


def npu_lstm_cell(
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    h: Tensor,
    c: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Eight:
    y, cell, *gates = cube.lstm_steps(SWITCHES.core(), input[None], w_ih, w_hh, h, c, *lstm_cell_biases(b_ih, b_hh))
    i, j, f, o, tanh_c = _detached(gates)
    return y, y[0], cell[0], i, j, f, o, tanh_c


def npu_lstm(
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
) -> Eight:
    expect(not flag_seq, "the stand-in's npu_lstm has no sequence mask")
    time, states = [0] if direction else [], (state.reshape(state.shape[-2:]) for state in (h, c))
    steps = cube.lstm_steps(SWITCHES.core(), input.flip(time), *weight.tensor_split([input.shape[2]]), *states, bias)
    y, cell, *gates = (values.flip(time) for values in steps)
    i, j, f, o, tanh_c = _detached(gates)
    return y, y, cell, i, j, f, o, tanh_c


def npu_gru(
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
) -> Six:
    """As on the device, seq_length and all that follows it have no effect."""
    weights, h = (weight_input, weight_hidden), hx.reshape(hx.shape[-2:])
    y, *gates = cube.gru_steps(SWITCHES.core(), input, *weights, h, bias_input, bias_hidden, bias_input.dtype)
    update, reset, new, hidden_new = _detached(gates)
    return y, y, update, reset, new, hidden_new


OPS: list[Callable[..., Any]] = [npu_lstm_cell, npu_lstm, npu_gru]
