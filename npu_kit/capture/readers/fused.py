"""torch_npu's fused ops, read as the catalogue's. Each reader has the signature of the op that it reads."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.capture.readers import fused_inference
from npu_kit.reading.reading import Arrange, Operand, Output, Reading, only_if, unchanged
from npu_kit.reading.torch_ops import Reader, elementwise, gated, gelu, linear, over_last_axes

_NO_WINDOW = 2**31 - 1


def npu_geglu(input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> Reading:
    halves = Operand(input, (lambda x: x.roll(x.shape[dim] // 2, dim)) if activate_left else unchanged)
    return Reading("geglu", [halves], {"dim": dim, "approximate": "tanh" if approximate else "none"})


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Reading:
    return Reading("rms_norm", over_last_axes(gamma.dim(), input, gamma), {"eps": epsilon})


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Reading:
    inputs = over_last_axes(gamma.dim(), x1, x2, gamma)
    return Reading("add_rms_norm", inputs, {"eps": epsilon}, [Output(0), Output(2)])


def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None) -> Reading:
    only_if(rotate is None and rotary_mode in ("half", "interleave"), "another rotation")
    return Reading("rotary", [input, r1, r2], {"mode": rotary_mode})


def npu_dynamic_quant(input: Tensor, *, dst_type: Any = None, quant_mode: str = "pertoken", **others: Any) -> Reading:
    only_if(dst_type in (None, torch.int8, 1) and quant_mode == "pertoken", "not int8 for each token")
    for name, value in others.items():
        only_if(not isinstance(value, Tensor) and not value, name)
    return Reading("dynamic_quant", [input], outputs=[Output(0), Output(1)])


def npu_lstm_cell(
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    h: Tensor,
    c: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Reading:
    """Its first result is a copy of the second. Without b_ih, b_hh is ignored."""
    inputs = [input, w_ih, w_hh, h, c, b_ih, None if b_ih is None else b_hh]
    return Reading("lstm_cell", inputs, outputs=[Output(1, gradients=(0, 1)), Output(2)])


def _state(x: Tensor) -> Operand:
    return Operand(x, lambda x: x.reshape(1, *x.shape[-2:]))


def _last_step(index: int) -> Output:
    return Output(index, lambda states: states[-1:], gradients=())


def npu_gru(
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


def npu_lstm(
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
    """`weight` stacks the two transposed matrices, and `bias` is the sum of the two biases."""
    only_if(not flag_seq and not direction, "a sequence mask or the reverse direction")
    width = input.shape[-1]
    weights = [Operand(weight, lambda w: w[:width].t()), Operand(weight, lambda w: w[width:].t())]
    biases = [Operand(bias), Operand(bias, torch.zeros_like, has_gradient=False)]
    return Reading(
        "lstm", [input, _state(h), _state(c), *weights, *biases], outputs=[Output(0), _last_step(1), _last_step(2)]
    )


def _as_bnsd(layout: str, width: int) -> Arrange:
    """`width` is that of a head, for the layouts that merge the heads into H."""
    if "H" in layout:
        return lambda x: _as_bnsd(layout.replace("H", "ND"), width)(x.unflatten(-1, (-1, width)))
    return lambda x: x.permute([layout.index(axis) for axis in "BNSD"])


def band(queries: int, keys: int, *, before: int, after: int, shift: int) -> Tensor:
    """Query i sees the keys from i + shift - before to i + shift + after."""
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    return (distance >= -before) & (distance <= after)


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
    pre_tockens: int = _NO_WINDOW,
    next_tockens: int = _NO_WINDOW,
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
    only_if(layout in ("BSH", "SBH", "BSND", "BNSD", "TND"), f"the layout {layout}")
    only_if(keep_prob == 1, "dropout")
    only_if(pse is None and padding_mask is None and sink is None, "pse, padding_mask or sink")
    only_if(atten_mask is None or sparse_mode <= 4, f"sparse_mode {sparse_mode}")
    if layout == "TND":
        only_if(list(actual_seq_qlen) == list(actual_seq_kvlen), "other lengths for the keys")
        is_band = sparse_mode == 4 and next_tockens in (0, pre_tockens)
        only_if(atten_mask is None or sparse_mode in (2, 3) or is_band, "a mask of its own")
        is_causal = atten_mask is not None and (sparse_mode != 4 or not next_tockens)
        options = {
            "is_causal": is_causal,
            "window": pre_tockens + 1 if is_band and atten_mask is not None else None,
            "scale": scale,
        }
        return Reading(
            "varlen_attention", [query, key, value, torch.tensor([0, *actual_seq_qlen], device="cpu")], options
        )
    width = query.shape[-1] // head_num
    of_keys, of_values = _as_bnsd(layout, width), _as_bnsd(layout, width * value.shape[-1] // key.shape[-1])
    queries, keys = (x.shape[layout.index("S")] for x in (query, key))

    def visible(hidden: Tensor) -> Tensor:
        """In the modes from 2 up, the mask that is passed is a fixed triangle, and the mode says what it means."""
        before, after = (_NO_WINDOW, 0) if sparse_mode in (2, 3) else (pre_tockens, next_tockens)
        shift = keys - queries if sparse_mode in (3, 4) else 0
        window = band(queries, keys, before=before, after=after, shift=shift).to(hidden.device)
        return window if sparse_mode > 1 else hidden == 0 if sparse_mode == 1 else (hidden == 0) & window

    inputs = [Operand(query, of_keys), Operand(key, of_keys), Operand(value, of_values), Operand(atten_mask, visible)]
    return Reading("attention", inputs, {"scale": scale}, [Output(0, of_values)], mask_is_finite=True)


FUSED_READERS: dict[str, Reader] = {
    **fused_inference.READERS,
    **{f"npu_{op}": partial(elementwise, op) for op in ("silu", "mish", "fast_gelu")},
    **{f.__name__: f for f in (npu_geglu, npu_rms_norm, npu_add_rms_norm, npu_rotary_mul, npu_dynamic_quant)},
    **{f.__name__: f for f in (npu_lstm_cell, npu_gru, npu_lstm, npu_fusion_attention)},
    "fast_gelu": partial(elementwise, "fast_gelu"),
    "npu_gelu": gelu,
    "npu_swiglu": partial(gated, "swiglu"),
    "npu_linear": linear,
}
