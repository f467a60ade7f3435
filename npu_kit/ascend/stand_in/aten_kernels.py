"""The emulated kernels under torch's names and signatures. NotImplemented leaves a call to torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube, kernels, rows
from npu_kit.ascend.emu.core import Core, blank
from npu_kit.ascend.emu.elementwise import GLU, activation, softplus

_REDUCTIONS = ("none", "mean", "sum")


def _activate(name: str, core: Core, x: Tensor, approximate: str = "none") -> Any:
    return activation(core, name, approximate).forward(core, x) if approximate in ("none", "tanh") else NotImplemented


def _activate_backward(name: str, core: Core, grad: Tensor, saved: Tensor, approximate: str = "none") -> Tensor:
    return activation(core, name, approximate).backward(core, *torch.broadcast_tensors(grad, saved))


def _threshold_backward(core: Core, grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return _activate_backward("relu", core, grad, x - threshold if threshold else x)


def _softmax(log: bool, core: Core, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return rows.softmax(core, x.float() if half_to_float else x, dim, log)


def _softmax_backward(log: bool, core: Core, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return core.narrow(rows.softmax_backward(core, grad, y, dim, log), dtype)


def _total(mean: bool, core: Core, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if dtype not in (None, torch.float32, x.dtype):
        return NotImplemented
    axes = list(dim or range(x.dim()))
    y = rows.total(core, x, axes, mean=mean, dtype=dtype)
    return y if keepdim else y.squeeze(axes)


def _layer_norm(core: Core, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    shapes = {x.shape[-len(shape) :], *(t.shape for t in (weight, bias) if t is not None)}
    return rows.layer_norm(core, x, weight, bias, eps, len(shape)) if shapes == {tuple(shape)} else NotImplemented


def _layer_norm_backward(core: Core, grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> tuple[Any, ...]:
    mean, rstd, weight, bias, wanted = rest
    kept = (*x.shape[: x.dim() - len(shape)], *[1] * len(shape))
    grads = rows.norm_backward(core, grad, x, weight, bias, mean.view(kept), rstd.view(kept), len(shape))
    return tuple(found if is_wanted else None for found, is_wanted in zip(grads, wanted, strict=True))


def _nll_loss(core: Core, log_p: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    if target.shape != log_p.shape[:-1]:
        return NotImplemented
    return rows.nll_loss(core, log_p, target, _REDUCTIONS[reduction], ignore_index, weight)


def _nll_loss_backward(core: Core, grad: Tensor, log_p: Tensor, target: Tensor, *rest: Any) -> Tensor:
    weight, reduction, ignore_index, _ = rest
    return rows.nll_loss_backward(core, grad, log_p, target, _REDUCTIONS[reduction], ignore_index, weight)


def _product(ranks: tuple[int, int], core: Core, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    fits = (a.dim(), b.dim()) == ranks and a.shape[:-2] == b.shape[:-2]
    return cube.matmul(core, a, b, bias) if fits else NotImplemented


def _add_product(
    ranks: tuple[int, int], core: Core, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Any:
    if (a.dim(), b.dim()) != ranks:
        return NotImplemented
    wide = core.cube(a.float(), b.float(), core.operands(a.dtype)).mul_(alpha)
    return core.narrow(wide.add_(bias, alpha=beta) if beta else wide, a.dtype)


def _operands(core: Core, *tensors: Tensor) -> list[Tensor]:
    return [core.operand(x.float(), core.operands(x.dtype, conv=True)) for x in tensors]


def _convolution(core: Core, x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    wide = torch.ops.aten.convolution(
        *_operands(core, x, weight), bias if bias is None else bias.float(), *geometry[:6]
    )
    return core.narrow(wide, x.dtype)


def _convolution_backward(core: Core, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    *geometry, wanted = rest
    dx, dw, _ = torch.ops.aten.convolution_backward(*_operands(core, grad, x, weight), *geometry, [*wanted[:2], False])
    db = rows.total(core, grad, [0, *range(2, grad.dim())], mean=False).flatten() if wanted[2] else None
    return core.narrow(dx, x.dtype) if wanted[0] else None, core.narrow(dw, weight.dtype) if wanted[1] else None, db


KERNELS: dict[str, Callable[..., Any]] = {  # each takes a Core first, and serves all the overloads of its name
    **{name: partial(_activate, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "exp", "log", "mish")},
    **{f"{name}_backward": partial(_activate_backward, name) for name in ("gelu", "silu", "sigmoid", "tanh", "mish")},
    "threshold_backward": _threshold_backward,
    "softplus": lambda core, x, *shape: softplus(*shape).forward(core, x),
    "softplus_backward": lambda core, grad, x, *shape: softplus(*shape).backward(core, grad, x),
    "glu": lambda core, x, dim=-1: GLU.forward(core, x, dim),
    "glu_backward": GLU.backward,
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    "_softmax_backward_data": partial(_softmax_backward, False),
    "_log_softmax_backward_data": partial(_softmax_backward, True),
    "sum": partial(_total, False),
    "mean": partial(_total, True),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
    **{
        name: partial(_product, ranks)
        for name, ranks in {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}.items()
    },
    **{
        name: partial(_add_product, ranks)
        for name, ranks in {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}.items()
    },
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
}


def _rms_norm(core: Core, x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    if x.shape[-len(shape) :] != tuple(shape):
        return NotImplemented
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return kernels.rms_norm(core, x, weight, eps, len(shape))[0]


def _attention(
    core: Core,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_usual = q.dim() == k.dim() == 4 and k.shape[:3] == v.shape[:3] and len(q) == len(k) and k.numel()
    if not is_usual or dropout or (mask is not None and mask.requires_grad):
        return NotImplemented
    if q.shape[1] != k.shape[1] and (not enable_gqa or q.shape[1] % k.shape[1]):
        return NotImplemented
    return kernels.attention(core, q, k, v, mask, is_causal, scale)


def _recurrent(core: Core, x: Tensor, states: Any, weights: list[Tensor], *settings: Any) -> Any:
    """Run a recurrent layer as Ascend does, ignoring dropout. Projections are left to torch's decomposition."""
    bias, num_layers, _dropout, _train, bidirectional, batch_first = settings
    states = [states] if isinstance(states, Tensor) else states
    if states[0].shape != states[-1].shape:
        return NotImplemented
    options = {"bias": bias, "num_layers": num_layers, "bidirectional": bidirectional, "batch_first": batch_first}
    return cube.recurrent(core, x, states, weights, **options)


def _lstm_cell(
    core: Core, x: Tensor, state: list[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    weights = (w.t().to(x.dtype) for w in (w_ih, w_hh))
    return cube.lstm_cell(core, x, *weights, *state, *cube.lstm_cell_biases(b_ih, b_hh))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates.float() if bias is None else gates.float() + bias


def _fused_lstm_cell(
    core: Core, of_x: Tensor, of_h: Tensor, c: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, ...]:
    i, f, j, o = (_biased(of_x, b_ih) + _biased(of_h, b_hh)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * j.tanh()
    return (o.sigmoid() * c.tanh()).to(of_x.dtype), c.to(of_x.dtype), blank(of_x)


def _fused_gru_cell(
    core: Core, of_x: Tensor, of_h: Tensor, h: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, ...]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        _biased(of_x, b_ih).chunk(3, 1),
        _biased(of_h, b_hh).chunk(3, 1),
    )
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new.lerp(h.float(), (x_update + h_update).sigmoid()).to(of_x.dtype), blank(of_x)


WHOLE: dict[
    str, Callable[..., Any]
] = {  # ops that torch would decompose before they reach the device. Each takes a Core first
    "matmul.default": cube.matmul,
    "linear.default": cube.linear,
    "rms_norm.default": _rms_norm,
    "scaled_dot_product_attention.default": _attention,
    "gru.input": _recurrent,
    "lstm.input": _recurrent,
    "lstm_cell.default": _lstm_cell,
    # Packed sequences and GRUCell end in these two, which have no CPU kernel.
    "_thnn_fused_lstm_cell.default": _fused_lstm_cell,
    "_thnn_fused_gru_cell.default": _fused_gru_cell,
}
