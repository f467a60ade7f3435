"""The emulated kernels in the catalogue's conventions, each joined to its backward kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube, elementwise, rows
from npu_kit.ascend.emu.attention import Attention
from npu_kit.ascend.emu.core import Core
from npu_kit.ascend.emu.elementwise import GLU, SWIGLU, Gated, activation
from npu_kit.ascend.limits import HALVES


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Any:
        results = forward(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        context.pull, context.count = backward, len(inputs)
        context.save_for_backward(*inputs, *results)
        context.mark_non_differentiable(*results[1:])
        return results

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = context.pull(grads[0], *context.saved_tensors)
        return None, None, *(found if isinstance(found, tuple) else (found,))[: context.count]


def _joined_all(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> tuple[Tensor, ...]:
    """Return the results of `forward(*inputs)`. The first is differentiated by `backward(grad, *inputs, *results)`."""
    return _Joined.apply(forward, backward, *inputs)


def _joined(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Tensor:
    return _joined_all(forward, backward, *inputs)[0]


def _written(y: Tensor, out: Tensor | None) -> Tensor:
    return y if out is None else out.copy_(y)


def activate(name: str, core: Core, x: Tensor, approximate: str = "none") -> Tensor:
    f = activation(core, name, approximate)
    return _joined(partial(f.forward, core), lambda grad, x, y: f.backward(core, grad, y if f.from_output else x), x)


def _activate_any_form(
    name: str, core: Core, x: Tensor, approximate: str = "none", out: Tensor | None = None, inplace: bool = False
) -> Tensor:
    kept = x.clone() if inplace and x.requires_grad else x  # the backward pass needs the old values
    return _written(activate(name, core, kept, approximate), x if inplace else out)


def gate(gated: Gated, core: Core, x: Tensor, dim: int) -> Tensor:
    return _joined(partial(gated.forward, core, dim=dim), lambda grad, x, _: gated.backward(core, grad, x, dim), x)


def _glu(core: Core, x: Tensor, dim: int, out: Tensor | None = None) -> Tensor:
    return _written(gate(GLU, core, x, dim), out)


def geglu(gelu: str, core: Core, x: Tensor, dim: int, approximate: str) -> Tensor:
    """Compute geglu. The gelu is rounded, since the fused kernel also returns it."""
    return gate(Gated(activation(core, gelu, approximate), stores=HALVES), core, x, dim)


def rotary(fused: bool, core: Core, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    def backward(grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        return elementwise.rotary_backward(core, grad, saved[0], saved[1], saved[2], mode)

    return _joined(partial(elementwise.rotary, core, mode=mode, fused=fused), backward, x, cos, sin)


def _softmax(log: bool, core: Core, x: Tensor, dim: int, out: Tensor | None = None) -> Tensor:
    forward = partial(rows.softmax, core, dim=dim, log=log)
    return _written(_joined(forward, lambda grad, _, y: rows.softmax_backward(core, grad, y, dim, log), x), out)


def _total(mean: bool, core: Core, x: Tensor, dim: int, out: Tensor | None = None) -> Tensor:
    def backward(grad: Tensor, x: Tensor, _: Tensor) -> Tensor:
        return core.narrow(grad.float() / (x.shape[dim] if mean else 1), x.dtype).expand_as(x)

    return _written(_joined(partial(rows.total, core, axes=[dim], mean=mean), backward, x).squeeze(dim), out)


def _layer_norm(core: Core, x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    def backward(grad: Tensor, x: Tensor, weight: Any, bias: Any, _: Tensor, mean: Tensor, rstd: Tensor) -> Any:
        return rows.norm_backward(core, grad, x, weight, bias, mean, rstd)

    return _joined(partial(rows.layer_norm, core, eps=eps), backward, x, weight, bias)


def rms_norm(core: Core, x: Tensor, weight: Any, eps: float, rank: int = 1) -> tuple[Tensor, ...]:
    """Return y and rstd."""

    def backward(grad: Tensor, x: Tensor, weight: Any, _: Tensor, rstd: Tensor) -> Any:
        return rows.norm_backward(core, grad, x, weight, None, None, rstd, rank)

    return _joined_all(partial(rows.rms_norm, core, eps=eps, rank=rank), backward, x, weight)


def _add_then_rms_norm(core: Core, x: Tensor, residual: Tensor, weight: Any, eps: float) -> tuple[Tensor, Tensor]:
    added = core.store(core.load(x) + core.load(residual), x.dtype)
    wide = core.load(added)  # so that the two gradients of the sum meet in the vector unit
    return rms_norm(core, core.store(wide, x.dtype), weight, eps)[0], core.store(wide, x.dtype)


def _cross_entropy(core: Core, logits: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    return _joined(
        lambda log_p: rows.nll_loss(core, log_p, target, reduction, ignore_index),
        lambda grad, log_p, *_: rows.nll_loss_backward(core, grad, log_p, target, reduction, ignore_index),
        _softmax(True, core, logits, -1),
    )


def attention(
    core: Core, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Compute attention with torch's mask: True is visible, and a floating-point mask is added."""
    shift = attn_mask if attn_mask is not None and attn_mask.is_floating_point() else None
    hidden = None if attn_mask is shift or attn_mask is None else ~attn_mask
    if is_causal:
        future = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
        hidden = future if hidden is None else hidden | future
    kernel = Attention(1 / q.shape[3] ** 0.5 if scale is None else scale, hidden, shift)
    return attend(kernel, core, q, k, v)[0]


def attend(kernel: Attention, core: Core, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return _joined_all(
        partial(kernel.forward, core), lambda grad, *saved: kernel.backward(core, grad, *saved[:4]), q, k, v
    )


def _matmul(core: Core, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return _written(cube.matmul(core, a, b), out)


_ALL_FORMS = ("relu", "gelu", "silu", "sigmoid", "tanh", "exp", "log", "softplus", "mish")
KERNELS: dict[str, Callable[..., Any]] = {  # the variant "torch" of each catalogue op. Each takes a Core first
    **{name: partial(_activate_any_form, name) for name in _ALL_FORMS},
    "fast_gelu": partial(activate, "fast_gelu"),
    "glu": _glu,
    "swiglu": partial(gate, replace(SWIGLU, stores=HALVES)),
    "geglu": partial(geglu, "gelu"),
    "rotary": partial(rotary, False),
    "softmax": partial(_softmax, False),
    "log_softmax": partial(_softmax, True),
    "sum": partial(_total, False),
    "mean": partial(_total, True),
    "layer_norm": _layer_norm,
    "add_rms_norm": _add_then_rms_norm,
    "cross_entropy": _cross_entropy,
    "matmul": _matmul,
    "conv2d": cube.conv2d,
    "gru": lambda core, x, *rest, **options: cube.recurrent(core, x, rest[:1], rest[1:], **options),
    "lstm": lambda core, x, *rest, **options: cube.recurrent(core, x, rest[:2], rest[2:], **options),
    "rms_norm": lambda core, x, weight, eps: rms_norm(core, x, weight, eps)[0],
    "dynamic_quant": rows.dynamic_quant,
    "attention": attention,
    "linear": cube.linear,
    "lstm_cell": cube.lstm_cell,
}
