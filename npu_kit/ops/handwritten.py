"""Activations as people write them by hand. Each rounds in its own way, so a replay tells them apart."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Formulas = dict[str, tuple[Callable[[Tensor], Tensor], ...]]
_C, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _halved(inner: Callable[[Tensor], Tensor]) -> tuple[Callable[[Tensor], Tensor], ...]:
    return lambda x: 0.5 * x * (1 + inner(x)), lambda x: 0.5 * (x + x * inner(x))


_TANH_ARGUMENTS = (
    lambda x: _C * (x + _CUBIC * x**3),
    lambda x: _C * (x + _CUBIC * (x * x * x)),
    lambda x: _C * (x + _CUBIC * x * x * x),
    lambda x: _C * x * (1 + _CUBIC * x * x),
    lambda x: _C * x * (1 + _CUBIC * (x * x)),
    lambda x: x * (_C + _C * _CUBIC * x * x),
)
SMOOTH_RELU: Formulas = {
    "the erf form of gelu as x·(1 + erf(x/√2))/2": (
        *_halved(lambda x: torch.erf(x / math.sqrt(2))),
        *_halved(lambda x: torch.erf(x * math.sqrt(0.5))),
        lambda x: 0.5 * x * torch.erfc(-x * math.sqrt(0.5)),
    ),
    "the tanh approximation of gelu": (
        *(form for t in _TANH_ARGUMENTS for form in _halved(lambda x, t=t: torch.tanh(t(x)))),  # type: ignore[misc]
        *(lambda x, t=t: x * torch.sigmoid(2 * t(x)) for t in _TANH_ARGUMENTS),
    ),
    "the sigmoid approximation of gelu, x·sigmoid(1.702x)": (
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: x / (1 + torch.exp(-1.702 * x)),
    ),
    "silu as x·sigmoid(x)": (
        lambda x: x * torch.sigmoid(x),
        lambda x: x / (1 + torch.exp(-x)),
        lambda x: x * (1 / (1 + torch.exp(-x))),
        *_halved(lambda x: torch.tanh(x / 2)),
    ),
    "mish as x·tanh(softplus(x))": (
        lambda x: x * torch.tanh(torch.nn.functional.softplus(x)),
        lambda x: x * torch.tanh(torch.log1p(torch.exp(x))),
        lambda x: x * torch.tanh(torch.log(1 + torch.exp(x))),
    ),
}
SIGMOID: Formulas = {
    "sigmoid as 1/(1 + exp(-x))": (lambda x: 1 / (1 + torch.exp(-x)),),
    "sigmoid as exp(x)/(1 + exp(x))": (lambda x: torch.exp(x) / (1 + torch.exp(x)),),
    "sigmoid as (1 + tanh(x/2))/2, which cancels,": (lambda x: 0.5 * (1 + torch.tanh(x / 2)),),
}
TANH: Formulas = {
    "tanh as 2·sigmoid(2x) - 1, which cancels near zero,": (
        lambda x: 2 * torch.sigmoid(2 * x) - 1,
        lambda x: 2 / (1 + torch.exp(-2 * x)) - 1,
    ),
    "tanh as a quotient of exponentials, which cancels near zero,": (
        lambda x: (torch.exp(2 * x) - 1) / (torch.exp(2 * x) + 1),
        lambda x: (1 - torch.exp(-2 * x)) / (1 + torch.exp(-2 * x)),
        lambda x: 1 - 2 / (torch.exp(2 * x) + 1),
        lambda x: (torch.exp(x) - torch.exp(-x)) / (torch.exp(x) + torch.exp(-x)),
    ),
}
SOFTPLUS: Formulas = {
    "softplus as log(1 + exp(x))": (lambda x: torch.log(1 + torch.exp(x)), lambda x: torch.log1p(torch.exp(x))),
    "softplus as relu(x) + log(1 + exp(-|x|))": (
        lambda x: x.relu() + torch.log1p(torch.exp(-x.abs())),
        lambda x: x.relu() + torch.log(1 + torch.exp(-x.abs())),
    ),
}
EXP: Formulas = {"exp as exp2(x·log₂e)": (lambda x: torch.exp2(x * math.log2(math.e)),)}
LOG: Formulas = {"log as log2(x)·ln 2": (lambda x: torch.log2(x) * math.log(2),)}
