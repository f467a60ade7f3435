"""Kernels for adamw."""

from typing import Any

from torch import Tensor

from npu_kit.zoo.labels import faulty, sound


@sound("adamw")
def with_step_size(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, **o: Any) -> None:
    """Folds both corrections into the step size and eps, in float64 on the host."""
    first = mean.float().lerp(grad.float(), 1 - o["beta1"])
    second = (square.float() * o["beta2"]).addcmul(grad.float(), grad.float(), value=1 - o["beta2"])
    root = (1 - o["beta2"] ** o["step"]) ** 0.5
    size = o["lr"] * root / (1 - o["beta1"] ** o["step"])
    param.copy_(param.float() * (1 - o["lr"] * o["weight_decay"]) - size * first / (second.sqrt() + o["eps"] * root))
    mean.copy_(first)
    square.copy_(second)


@faulty("adamw", "float32 bfloat16", "bias correction", r"\bstep\b")
def uncorrected(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, **options: Any) -> None:
    """Has no bias correction."""
    with_step_size(param, grad, mean, square, **options | {"step": 10**9})


@faulty("adamw", "float32", "off by one")
def counts_from_zero(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, **options: Any) -> None:
    """Adds 1 to a step that is counted from 1 already."""
    with_step_size(param, grad, mean, square, **options | {"step": options["step"] + 1})
