"""torch_npu's linear layer."""

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Fused, Results
from npu_kit.ascend.limits import NO_BFLOAT16, Limits
from npu_kit.reading import torch_ops


def _launch_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_linear(x, weight, bias)


def npu_linear(core: Core, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    expect(input.dim() == weight.dim() == 2, "npu_linear takes operands of rank 2")
    return cube.linear(core, input, weight, bias)


def npu_linear_backward(core: Core, grad: Tensor, input: Tensor, weight: Tensor) -> Results:
    return cube.matmul(core, grad, weight), cube.matmul(core, grad.t(), input)


RECORDS = [
    Fused(
        "npu_linear",
        "linear",
        limits=Limits(NO_BFLOAT16, ranks=range(2, 3), one_dtype=True),
        launch=_launch_linear,
        read=torch_ops.linear,
        stand_in=npu_linear,
        other_ops=(npu_linear_backward,),
    ),
]
