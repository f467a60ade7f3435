"""torch_npu's fused AdamW step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Fused, Results
from npu_kit.ascend.limits import Limits


def _launch_adamw(
    param: torch.Tensor,
    grad: torch.Tensor,
    mean: torch.Tensor,
    square: torch.Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
) -> None:
    import torch_npu

    powers = beta1 ** (step - 1), beta2 ** (step - 1)  # it takes those of the step before
    torch_npu.npu_apply_adam_w(
        *powers, lr, weight_decay, beta1, beta2, eps, grad, None, False, False, out=(param, mean, square)
    )


def _apply_adam_w(core: Core, state: Sequence[Tensor], grad: Tensor, scalars: Sequence[float]) -> list[Tensor]:
    """Return the new parameter and its two moments.

    The kernel first casts all seven scalars to the tensors' dtype. In bfloat16 that makes a beta2 of 0.999 exactly 1.
    """
    power1, power2, lr, decay, beta1, beta2, eps = torch.tensor(scalars, dtype=torch.float64).to(grad.dtype).float()
    param, mean, square, g = (x.float() for x in (*state, grad))
    mean, square = beta1 * mean + (1 - beta1) * g, beta2 * square + (1 - beta2) * g * g
    update = mean / (1 - power1 * beta1) / ((square / (1 - power2 * beta2)).sqrt() + eps)
    return [x.to(grad.dtype) for x in (param * (1 - lr * decay) - lr * update, mean, square)]


def _emulate_adamw(
    core: Core, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, *, step: int, **options: float
) -> None:
    scalars = [options[name] for name in ("lr", "weight_decay", "beta1", "beta2", "eps")]
    updated = _apply_adam_w(core, (param, mean, square), grad, [beta ** (step - 1) for beta in scalars[2:4]] + scalars)
    for old, new in zip((param, mean, square), updated, strict=True):
        old.copy_(new)


def npu_apply_adam_w(
    grad: Tensor, max_grad_norm: Any, amsgrad: Any, maximize: Any, out: Sequence[Tensor] = (), **scalars: float
) -> Results:
    """Update the three tensors of `out`. The seven scalars come in the schema's order."""
    expect(out and not amsgrad, "npu_apply_adam_w needs out=, and supports only amsgrad=False")
    updated = torch.ops.npu._apply_adam_w(out, -grad if maximize else grad, [*scalars.values()])
    return tuple(old.copy_(new) for old, new in zip(out, updated, strict=True))


RECORDS = [
    Fused(
        "npu_apply_adam_w",
        "adamw",
        limits=Limits(one_dtype=True),
        launch=_launch_adamw,
        emulate=_emulate_adamw,
        other_ops=(_apply_adam_w,),
        wrappers=(npu_apply_adam_w,),
        survey={"dtype": "float32"},  # in 16 bits it rounds its scalars
    ),
]
