"""torch_npu's fused ops, on CPU tensors. Each signature becomes the schema of an op under `torch.ops.npu`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube, elementwise, kernels, rows
from npu_kit.ascend.emu.elementwise import ACTIVATIONS, SWIGLU, Gated, activation
from npu_kit.ascend.stand_in.state import SWITCHES

OPS: list[Callable[..., Any]] = []
Two = tuple[Tensor, Tensor]
Three = tuple[Tensor, Tensor, Tensor]


def _op(function: Callable[..., Any]) -> Callable[..., Any]:
    OPS.append(function)
    return function


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(f"{complaint} (emulated).")


def _emulated(name: str, *args: Any, **options: Any) -> Any:
    return kernels.KERNELS[name](SWITCHES.core(), *args, **options)


def _gelu_form(approximate: str) -> str:
    expect(approximate in ("none", "tanh"), "approximate argument must be either none or tanh")
    return approximate


@_op
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    return _emulated("npu_gelu", self, _gelu_form(approximate))


@_op
def npu_gelu_backward(grad: Tensor, self: Tensor, approximate: str = "none") -> Tensor:
    return activation(SWITCHES.core(), "npu_gelu", _gelu_form(approximate)).backward(SWITCHES.core(), grad, self)


@_op
def npu_fast_gelu(self: Tensor) -> Tensor:
    return _emulated("npu_fast_gelu", self)


@_op
def fast_gelu(self: Tensor) -> Tensor:
    return npu_fast_gelu(self)


@_op
def npu_fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    return ACTIVATIONS["fast_gelu"].backward(SWITCHES.core(), grad, self)


@_op
def npu_silu(self: Tensor) -> Tensor:
    return _emulated("npu_silu", self)


@_op
def npu_mish(self: Tensor) -> Tensor:
    return _emulated("npu_mish", self)


@_op
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    return _emulated("npu_swiglu", self, dim)


@_op
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    return SWIGLU.backward(SWITCHES.core(), grad_output, self, dim)


def _geglu(approximate: int, activate_left: bool) -> Gated:
    expect(approximate in (0, 1), "approximate must be 0 (erf) or 1 (tanh)")
    return Gated(ACTIVATIONS["gelu_tanh" if approximate else "gelu_erf"], activate_left, kernels.HALVES)


@_op
def npu_geglu(self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> Two:
    gated, core = _geglu(approximate, activate_left), SWITCHES.core()
    return kernels.gate(gated, core, self, dim), gated.activation.forward(core, gated.halves(self.detach(), dim)[1])


@_op
def npu_geglu_grad(
    grad_output: Tensor, self: Tensor, gelu: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> Tensor:
    return _geglu(approximate, activate_left).backward(SWITCHES.core(), grad_output, self, dim)


def _normalised_rank(x: Tensor, gamma: Tensor) -> int:
    expect(gamma.dim() and x.shape[-gamma.dim() :] == gamma.shape, "gamma must have the shape of x's last axes")
    return gamma.dim()


@_op
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Two:
    y, rstd = kernels.rms_norm(SWITCHES.core(), self, gamma, epsilon, _normalised_rank(self, gamma))
    return y, rstd


@_op
def npu_rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> Two:
    dx, dgamma, _ = rows.norm_backward(SWITCHES.core(), dy, self, gamma.float(), None, None, rstd, gamma.dim())
    return dx, dgamma


@_op
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Three:
    expect(x1.shape == x2.shape, "x1 and x2 must have one shape")
    with torch.no_grad():
        y, rstd, added = rows.add_rms_norm(SWITCHES.core(), x1, x2, gamma, epsilon, _normalised_rank(x1, gamma))
    return y, rstd, added


@_op
def npu_layer_norm_eval(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    with torch.no_grad():
        return rows.layer_norm(SWITCHES.core(), input, weight, bias, eps, len(normalized_shape))[0]


def _rotary_mode(x: Tensor, rotary_mode: str) -> str:
    expect(
        rotary_mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {rotary_mode}",
    )
    expect(x.dim() in (3, 4) and x.shape[-1] % 2 == 0, "npu_rotary_mul takes rank 3 or 4, with an even last axis")
    return rotary_mode


@_op
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    if rotate is None:
        r1, r2 = r1.to(self.dtype), r2.to(self.dtype)
        return _emulated("npu_rotary_mul", self, r1, r2, _rotary_mode(self, rotary_mode))
    with torch.no_grad():  # this form has no backward pass
        turned = cube.matmul(SWITCHES.core(), self, rotate)
        return SWITCHES.core().vector(lambda x, turned, cos, sin: x * cos + turned * sin, self, turned, r1, r2)[0]


@_op
def npu_rotary_mul_backward(grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Three:
    dx, d1, d2 = elementwise.rotary_backward(SWITCHES.core(), grad, self, r1, r2, _rotary_mode(self, rotary_mode))
    return dx, d1, d2


@_op
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    expect(not fixed_triu_mask, "fixed_triu_mask must be False")
    core = SWITCHES.core()
    return core.store(_emulated("softmax", (core.load(x) * scale).masked_fill(mask.bool(), -10000), -1), x.dtype)


@_op
def npu_softmax_cross_entropy_with_logits(self: Tensor, labels: Tensor) -> Tensor:
    core = SWITCHES.core()
    return core.store(-(_emulated("log_softmax", core.load(self), -1) * labels).sum(-1), self.dtype)


@_op
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(loss, log_prob, two empty tensors). A reduced loss has shape (1,), and only the loss has a gradient."""
    expect(input.dim() == 2 and target.shape == input.shape[:1], "npu_cross_entropy_loss takes (N, C) and (N,)")
    expect(target.dtype is torch.int64, "target must be int64")
    expect(reduction in ("mean", "sum", "none"), "reduction must be mean, sum or none")
    expect(not (lse_square_scale_for_zloss or return_zloss), "zloss is not supported")
    core = SWITCHES.core()
    logits = core.load(input)
    loss = torch.nn.functional.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    log_prob = rows.softmax(core, input.detach(), -1, log=True)
    return core.store(loss, input.dtype).reshape(-1), log_prob, input.new_empty(0), input.new_empty(0)


@_op
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    expect(input.dim() == weight.dim() == 2, "npu_linear takes operands of rank 2")
    return _emulated("npu_linear", input, weight, bias)


@_op
def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> Two:
    return _emulated("matmul", grad, weight), _emulated("matmul", grad.t(), input)


@_op
def npu_bmmV2(self: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:
    y = _emulated("matmul", self, mat2)
    return y.reshape(tuple(output_sizes)) if output_sizes else y


@_op
def npu_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    return _emulated("conv2d", input, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


@_op
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> Two:
    """`group_index` holds the row at which each row of `smooth_scales` stops applying."""
    expect(input.dim() >= 2, "npu_dynamic_quant takes rank 2 or more")
    expect(quant_mode == "pertoken" and not dst_type_max, "the stand-in quantises only per token, to the full range")
    expect(dst_type in (None, torch.int8, torch.quint4x2), "dst_type must be int8 or quint4x2")
    if smooth_scales is not None and group_index is not None:
        row = torch.arange(input.shape[:-1].numel())
        smooth_scales = smooth_scales[torch.bucketize(row, group_index, right=True)].view(input.shape)
    with torch.no_grad():
        y, scale = rows.dynamic_quant(SWITCHES.core(), input, smooth_scales, 7 if dst_type == torch.quint4x2 else 127)
    if dst_type == torch.quint4x2:
        expect(input.shape[-1] % 8 == 0, "quint4x2 needs a last axis that is a multiple of 8")
        y = (y[..., ::2] & 15 | y[..., 1::2] << 4).view(torch.int32)
    return y, scale
