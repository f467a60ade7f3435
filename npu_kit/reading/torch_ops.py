"""torch's spellings of the catalogue's ops. Each reader has the signature of the functions that it reads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.reading.reading import Operand, Output, Reading, only_if

Reader = Callable[..., Reading]


def elementwise(op: str, input: Tensor, inplace: bool = False) -> Reading:
    return Reading(op, [input])


def gelu(input: Tensor, approximate: str = "none") -> Reading:
    return Reading("gelu", [input], {"approximate": approximate})


def softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Reading:
    only_if(beta == 1 and threshold >= 20, "beta or threshold")
    return Reading("softplus", [input])


def gated(op: str, input: Tensor, dim: int = -1) -> Reading:
    return Reading(op, [input], {"dim": dim})


def softmax(op: str, input: Tensor, dim: int | None = None, *rest: Any, dtype: Any = None, **_: Any) -> Reading:
    if dim is None:  # torch's old rule
        dim = 0 if input.dim() in (0, 1, 3) else 1
    converts = any(isinstance(value, torch.dtype) for value in (dtype, *rest))
    return Reading(op, [Operand(input, torch.atleast_1d)], {"dim": dim}, converts=converts)


def reduction(op: str, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Reading:
    axes = list(dim or range(input.dim())) if dim is None or isinstance(dim, Sequence) else [int(dim)]
    if len(axes) == 1 or not input.dim():
        operand, along = Operand(input, torch.atleast_1d), axes[0] if axes else 0
    else:
        last = list(range(-len(axes), 0))
        operand, along = Operand(input, lambda x: x.movedim(axes, last).flatten(last[0])), -1
    return Reading(op, [operand], {"dim": along}, converts=dtype is not None)


def over_last_axes(count: int, *tensors: Tensor | None) -> list[Operand]:
    return [Operand(x, lambda x: x.flatten(-count)) for x in tensors]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Reading:
    return Reading("layer_norm", over_last_axes(len(normalized_shape), input, weight, bias), {"eps": eps})


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Reading:
    options = {"eps": torch.finfo(torch.float32).eps if eps is None else eps}
    return Reading("rms_norm", over_last_axes(len(normalized_shape), input, weight), options)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Reading:
    return Reading("linear", [input, weight, bias], splits_if_strided=input.dim() > 2 and bias is not None)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Reading:
    only_if(beta == alpha == 1, "alpha or beta")
    only_if(input.shape in (mat2.shape[1:], (1, *mat2.shape[1:])), "the addend is no bias")
    return Reading("linear", [mat1, Operand(mat2, torch.t), Operand(input, torch.flatten)])


def matmul(input: Tensor, other: Tensor) -> Reading:
    return Reading("matmul", [input, other])


def _with_rank(rank: int, x: Tensor) -> Tensor:
    return x[(None,) * (rank - x.dim())]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Reading:
    def pair(value: Any) -> tuple[int, int]:
        return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)

    if padding == "same":
        widths = [step * (taps - 1) for step, taps in zip(pair(dilation), weight.shape[2:], strict=True)]
        only_if(all(width % 2 == 0 for width in widths), "uneven padding")
        padding = [width // 2 for width in widths]
    geometry = {"stride": stride, "padding": 0 if padding == "valid" else padding, "dilation": dilation}
    options = {name: h if h == w else (h, w) for name, value in geometry.items() for h, w in [pair(value)]}
    return Reading("conv2d", [Operand(input, partial(_with_rank, 4)), weight, bias], options | {"groups": groups})


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Reading:
    only_if(not dropout_p, "dropout")
    arrange = partial(_with_rank, 4)
    inputs = [*(Operand(x, arrange) for x in (query, key, value)), Operand(attn_mask, arrange, has_gradient=False)]
    options = {"is_causal": bool(is_causal), "scale": scale}
    return Reading("attention", inputs, options, [Output(0, arrange)])


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Reading:
    only_if(weight is None and not label_smoothing and not target.is_floating_point(), "weights or soft targets")
    only_if(size_average is None and reduce is None, "size_average or reduce")
    rows = Operand(input, lambda x: torch.atleast_2d(x).movedim(1, -1).flatten(0, -2))
    classes = Operand(target, lambda x: x.flatten().long())
    return Reading("cross_entropy", [rows, classes], {"reduction": reduction, "ignore_index": ignore_index})


def lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Reading:
    inputs = [input, Operand(w_ih, torch.t), Operand(w_hh, torch.t), *hx, b_ih, b_hh]
    return Reading("lstm_cell", inputs, outputs=[Output(0), Output(1)])


def gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Reading:
    """Read a GRU cell as a sequence of one step."""
    biases = [] if b_ih is None and b_hh is None else [b_ih, b_hh]
    inputs = [*(Operand(x, partial(_with_rank, 3)) for x in (input, hx)), w_ih, w_hh, *biases]
    return Reading("gru", inputs, {"bias": bool(biases)}, [Output(0), Output(0, gradients=())])


def recurrent(op: str, input: Tensor, hx: Any, params: Any, *settings: Any) -> Reading:
    only_if(len(settings) == 6 and isinstance(settings[0], bool), "a packed sequence")
    bias, layers, dropout, train, bidirectional, batch_first = settings
    only_if(not (dropout and train and layers > 1), "dropout")
    states = list(hx) if op == "lstm" else [hx]
    only_if(states[0].shape == states[-1].shape, "proj_size")
    options = {"num_layers": layers, "bidirectional": bidirectional, "batch_first": batch_first, "bias": bias}
    return Reading(op, [input, *states, *params], options, [Output(index) for index in range(1 + len(states))])


TORCH_READERS: dict[str, Reader] = {
    **{op: partial(elementwise, op) for op in ("relu", "silu", "sigmoid", "tanh", "exp", "log", "mish")},
    **{op: partial(softmax, op) for op in ("softmax", "log_softmax")},
    **{op: partial(reduction, op) for op in ("sum", "mean")},
    **{op: partial(recurrent, op) for op in ("gru", "lstm")},
    **{f.__name__: f for f in (gelu, softplus, layer_norm, rms_norm, linear, addmm, matmul, conv2d)},
    **{f.__name__: f for f in (cross_entropy, lstm_cell, gru_cell)},
    **dict.fromkeys(("mm", "bmm"), lambda input, mat2: matmul(input, mat2)),
    "mv": lambda input, vec: matmul(input, vec),
    "dot": lambda input, tensor: matmul(input, tensor),
    "rmatmul": lambda input, other: matmul(other, input),
    "expit": partial(elementwise, "sigmoid"),
    "glu": partial(gated, "glu"),
    "scaled_dot_product_attention": attention,
}
