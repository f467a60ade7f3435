"""Kernels that treat each element, or each pair of elements, by itself: activations, the glu family and rotary."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_kit.ascend.emu.core import Core, blank

_FLAT = 60.0  # beyond it the slopes of gelu are 0 or 1, and x³ need not overflow


@dataclass(frozen=True)
class Activation:
    """On float32 tiles. `pull(grad, v)` is the input's gradient, v being the input or else the stored output."""

    value: Callable[[Tensor], Tensor]
    pull: Callable[[Tensor, Tensor], Tensor]
    from_output: bool = False

    def forward(self, core: Core, x: Tensor) -> Tensor:
        return core.vector(self.value, x)[0]

    def backward(self, core: Core, grad: Tensor, saved: Tensor) -> Tensor:
        return core.vector(self.pull, grad, saved)[0]


def _self_gated(exponent: Callable[[Tensor], Tensor], growth: Callable[[Tensor], Tensor]) -> Activation:
    """Define the activation x / (1 + exp(-u)), for u = exponent(x) and x·du/dx = growth(x)."""

    def pull(grad: Tensor, x: Tensor) -> Tensor:
        x = x.clamp(-2 * _FLAT, 2 * _FLAT)
        u = exponent(x)
        return grad * (u.sigmoid() * (1 + growth(x) * (-u).sigmoid()))

    return Activation(lambda x: x / (1 + torch.exp(-exponent(x))), pull)


def _erf_pull(grad: Tensor, x: Tensor) -> Tensor:
    x = x.clamp(-_FLAT, _FLAT)
    return grad * (torch.special.ndtr(x) + x * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def softplus(beta: float = 1, threshold: float = 20) -> Activation:
    return Activation(
        lambda x: torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta),
        lambda grad, x: torch.where(x * beta > threshold, grad, grad * (x * beta).sigmoid()),
    )


def _mish_pull(grad: Tensor, x: Tensor) -> Tensor:
    x = x.clamp(-2 * _FLAT, _FLAT)
    soft = softplus().value(x)
    return grad * (soft.tanh() + x * x.sigmoid() / soft.cosh().square())


def _flushed(x: Tensor) -> Tensor:
    return torch.where(x.abs() < torch.finfo(torch.float32).tiny, x * 0, x)


ACTIVATIONS = {
    "relu": Activation(torch.relu, lambda grad, y: grad.masked_fill(y <= 0, 0), from_output=True),
    "gelu_erf": Activation(lambda x: x * torch.special.ndtr(x), _erf_pull),
    "gelu_tanh": _self_gated(
        lambda x: 1.595769121 * (x + 0.044715 * (x * x * x)), lambda x: 1.595769121 * (x + 0.134145 * (x * x * x))
    ),
    "fast_gelu": _self_gated(lambda x: 1.702 * x, lambda x: 1.702 * x),
    "silu": _self_gated(lambda x: x, lambda x: x),
    "sigmoid": Activation(torch.sigmoid, lambda grad, y: grad * (y * (1 - y)), from_output=True),
    "tanh": Activation(torch.tanh, lambda grad, y: grad * (1 - y * y), from_output=True),
    "exp": Activation(torch.exp, torch.mul, from_output=True),
    "log": Activation(torch.log, torch.div),
    "softplus": softplus(),
    "mish": Activation(lambda x: x * softplus().value(x).tanh(), _mish_pull),
}
_FLUSHING = {
    "exp": Activation(lambda x: _flushed(x.exp()), torch.mul, from_output=True),
    "log": Activation(lambda x: _flushed(x).log(), lambda grad, x: grad / _flushed(x)),
}


def activation(core: Core, name: str, approximate: str = "none") -> Activation:
    """Look up an activation. torch's `gelu` may ignore `approximate`, and `npu_gelu` never does."""
    if name in ("gelu", "npu_gelu"):
        is_tanh = approximate == "tanh" or (name == "gelu" and core.gelu_is_tanh)
        name = "gelu_tanh" if is_tanh else "gelu_erf"
    return _FLUSHING[name] if name in _FLUSHING and core.chip.flushes_subnormals else ACTIVATIONS[name]


@dataclass(frozen=True)
class Gated:
    """One half of x times an activation of the other. `stores` lists the dtypes in which that activation is rounded."""

    activation: Activation
    activates_first: bool = False
    stores: tuple[torch.dtype, ...] = ()

    def halves(self, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        """Split a gated op's input into the plain half and the activated half."""
        if not x.dim() or x.shape[dim] % 2:
            raise RuntimeError(f"Halving dimension must be even, but dimension {dim} of {tuple(x.shape)} is not")
        return tuple(x.tensor_split(2, dim))[:: -1 if self.activates_first else 1]

    def _gate(self, core: Core, b: Tensor, dtype: torch.dtype) -> Tensor:
        gate = self.activation.value(b)
        return core.rounded(gate, dtype) if dtype in self.stores else gate

    def forward(self, core: Core, x: Tensor, dim: int) -> Tensor:
        return core.vector(lambda a, b: a * self._gate(core, b, x.dtype), *self.halves(x, dim))[0]

    def backward(self, core: Core, grad: Tensor, x: Tensor, dim: int) -> Tensor:
        def pull(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
            gate = self._gate(core, b, x.dtype)
            return grad * gate, self.activation.pull(grad * a, gate if self.activation.from_output else b)

        dx = blank(x)
        core.vector(pull, grad, *self.halves(x, dim), into=self.halves(dx, dim))
        return dx


GLU = Gated(ACTIVATIONS["sigmoid"], stores=(torch.float16,))
SWIGLU = Gated(ACTIVATIONS["silu"], activates_first=True)


def _turned(x: Tensor, mode: str) -> Tensor:
    """Turn each pair (a, b) into (-b, a)."""
    axis = -2 if mode == "half" else -1
    pairs = x.unflatten(-1, (2, x.shape[-1] // 2) if mode == "half" else (x.shape[-1] // 2, 2)).flip(axis)
    pairs.select(axis, 0).neg_()
    return pairs.flatten(-2)


def rotary(core: Core, x: Tensor, cos: Tensor, sin: Tensor, mode: str, fused: bool = True) -> Tensor:
    dtype = torch.float32 if fused else x.dtype

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return core.rounded(x * cos, dtype) + core.rounded(_turned(x, mode) * sin, dtype)

    return core.vector(rotate, x, cos, sin, whole=[-1])[0]


def rotary_backward(core: Core, grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> tuple[Tensor, ...]:
    def pull(grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return grad * cos - _turned(grad * sin, mode), grad * x, grad * _turned(x, mode)

    return core.vector(pull, grad, x, cos, sin, into=[blank(x), blank(cos), blank(sin)], whole=[-1])
