"""torch_npu's fused activations, plain and gated."""

from functools import partial

import torch
from torch import Tensor

from npu_kit.ascend.emu import kernels
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.emu.elementwise import ACTIVATIONS, SWIGLU, Gated, activation
from npu_kit.ascend.fused.record import Fused, Results
from npu_kit.ascend.limits import A2, HALVES, NO_BFLOAT16, Limits
from npu_kit.reading import torch_ops
from npu_kit.reading.reading import Operand, Reading, unchanged


def _launch_gelu(x: torch.Tensor, approximate: str) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_gelu(x, approximate=approximate)


def _gelu_form(approximate: str) -> str:
    expect(approximate in ("none", "tanh"), "approximate argument must be either none or tanh")
    return approximate


def npu_gelu(core: Core, input: Tensor, *, approximate: str = "none") -> Tensor:
    return kernels.activate("npu_gelu", core, input, _gelu_form(approximate))


def npu_gelu_backward(core: Core, grad_output: Tensor, input: Tensor, *, approximate: str = "none") -> Tensor:
    return activation(core, "npu_gelu", _gelu_form(approximate)).backward(core, grad_output, input)


def _launch_fast_gelu(x: torch.Tensor) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_fast_gelu(x)


def _launch_silu(x: torch.Tensor) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_silu(x)


def _launch_mish(x: torch.Tensor) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_mish(x)


def _activate(name: str, core: Core, input: Tensor) -> Tensor:
    return kernels.activate(name, core, input)


def npu_fast_gelu_backward(core: Core, grad: Tensor, input: Tensor) -> Tensor:
    return ACTIVATIONS["fast_gelu"].backward(core, grad, input)


def npu_silu_(input: Tensor) -> Tensor:
    return input.copy_(torch.ops.npu.npu_silu(input))


def _launch_swiglu(x: torch.Tensor, dim: int) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_swiglu(x, dim)


def npu_swiglu(core: Core, input: Tensor, dim: int = -1) -> Tensor:
    return kernels.gate(SWIGLU, core, input, dim)


def npu_swiglu_backward(core: Core, grad_output: Tensor, input: Tensor, dim: int = -1) -> Tensor:
    return SWIGLU.backward(core, grad_output, input, dim)


def _launch_geglu(x: torch.Tensor, dim: int, approximate: str) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_geglu(x, dim, 1 if approximate == "tanh" else 0)[0]


def _read_geglu(input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> Reading:
    halves = Operand(input, (lambda x: x.roll(x.shape[dim] // 2, dim)) if activate_left else unchanged)
    return Reading("geglu", [halves], {"dim": dim, "approximate": "tanh" if approximate else "none"})


def _geglu(approximate: int, activate_left: bool) -> Gated:
    expect(approximate in (0, 1), "approximate must be 0 (erf) or 1 (tanh)")
    return Gated(ACTIVATIONS["gelu_tanh" if approximate else "gelu_erf"], activate_left, HALVES)


def npu_geglu(core: Core, input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> Results:
    gated = _geglu(approximate, activate_left)
    return kernels.gate(gated, core, input, dim), gated.activation.forward(core, gated.halves(input.detach(), dim)[1])


def npu_geglu_grad(
    core: Core,
    grad_output: Tensor,
    input: Tensor,
    gelu: Tensor,
    dim: int = -1,
    approximate: int = 1,
    activate_left: bool = False,
) -> Tensor:
    return _geglu(approximate, activate_left).backward(core, grad_output, input, dim)


RECORDS = [
    Fused(
        "npu_gelu",
        "gelu",
        limits=Limits(ranks=range(9)),
        launch=_launch_gelu,
        read=torch_ops.gelu,
        emulate=partial(kernels.activate, "npu_gelu"),
        stand_in=npu_gelu,
        other_ops=(npu_gelu_backward,),
    ),
    Fused(
        "npu_fast_gelu",
        "fast_gelu",
        launch=_launch_fast_gelu,
        read=partial(torch_ops.elementwise, "fast_gelu"),
        emulate=partial(kernels.activate, "fast_gelu"),
        stand_in=partial(_activate, "fast_gelu"),
        other_ops=(npu_fast_gelu_backward,),
    ),
    Fused(
        "fast_gelu",
        "fast_gelu",
        read=partial(torch_ops.elementwise, "fast_gelu"),
        stand_in=partial(_activate, "fast_gelu"),
    ),
    Fused(
        "npu_silu",
        "silu",
        limits=Limits(NO_BFLOAT16, aclop=True),
        launch=_launch_silu,
        read=partial(torch_ops.elementwise, "silu"),
        emulate=partial(kernels.activate, "silu"),
        stand_in=partial(_activate, "silu"),
        wrappers=(npu_silu_,),
    ),
    Fused(
        "npu_mish",
        "mish",
        limits=Limits(NO_BFLOAT16, aclop=True),
        launch=_launch_mish,
        read=partial(torch_ops.elementwise, "mish"),
        emulate=partial(kernels.activate, "mish"),
        stand_in=partial(_activate, "mish"),
    ),
    Fused(
        "npu_swiglu",
        "swiglu",
        limits=Limits(ranks=range(1, 9), families=A2, takes_empty=False, takes_strided=False),
        launch=_launch_swiglu,
        read=partial(torch_ops.gated, "swiglu"),
        emulate=partial(kernels.gate, SWIGLU),
        stand_in=npu_swiglu,
        other_ops=(npu_swiglu_backward,),
    ),
    Fused(
        "npu_geglu",
        "geglu",
        launch=_launch_geglu,
        read=_read_geglu,
        emulate=partial(kernels.geglu, "npu_gelu"),
        stand_in=npu_geglu,
        other_ops=(npu_geglu_grad,),
    ),
]
