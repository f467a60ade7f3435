"""torch_npu's fused RMS norms."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.chips import Chip
from npu_kit.ascend.emu import kernels, rows
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Fused, Results
from npu_kit.ascend.limits import A2, Limits, Rules, any_element
from npu_kit.reading.reading import Output, Reading
from npu_kit.reading.torch_ops import over_last_axes


def _rms_norm_rules(x: Tensor, gamma: Tensor | None, *, chip: Chip, **_: Any) -> Rules:
    dtypes = (x.dtype, torch.float32) if chip.family in A2 else (x.dtype,)
    return [
        (gamma is not None and gamma.dtype not in dtypes, "needs the weight in x's dtype, or in float32 on a2 and a3"),
        (chip.family == "310p" and x.shape[-1] * x.element_size() < 32, "needs rows of at least 32 bytes on the 310p"),
        (chip.family == "310p" and any_element(lambda t: ~t.isfinite(), x, gamma), "takes no Inf or NaN on the 310p"),
    ]


def _launch_rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_rms_norm(x, x.new_ones(x.shape[-1]) if weight is None else weight, eps)[0]


def _read_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Reading:
    return Reading("rms_norm", over_last_axes(gamma.dim(), input, gamma), {"eps": epsilon})


def _normalised_rank(x: Tensor, gamma: Tensor) -> int:
    expect(gamma.dim() and x.shape[-gamma.dim() :] == gamma.shape, "gamma must have the shape of x's last axes")
    return gamma.dim()


def npu_rms_norm(core: Core, input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Results:
    return kernels.rms_norm(core, input, gamma, epsilon, _normalised_rank(input, gamma))


def npu_rms_norm_backward(core: Core, dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Results:
    return rows.norm_backward(core, dy, input, gamma.float(), None, None, rstd, gamma.dim())[:2]


def _launch_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    import torch_npu

    with torch.no_grad():  # it has no backward pass
        y, _, summed = torch_npu.npu_add_rms_norm(
            x, residual, x.new_ones(x.shape[-1]) if weight is None else weight, eps
        )
    return y, summed


def _read_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Reading:
    inputs = over_last_axes(gamma.dim(), x1, x2, gamma)
    return Reading("add_rms_norm", inputs, {"eps": epsilon}, [Output(0), Output(2)])


@torch.no_grad()  # it has no backward pass
def _emulate_add_rms_norm(core: Core, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Results:
    return rows.add_rms_norm(core, x, residual, weight, eps)[::2]


@torch.no_grad()
def npu_add_rms_norm(core: Core, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Results:
    expect(x1.shape == x2.shape, "x1 and x2 must have one shape")
    return rows.add_rms_norm(core, x1, x2, gamma, epsilon, _normalised_rank(x1, gamma))


RECORDS = [
    Fused(
        "npu_rms_norm",
        "rms_norm",
        limits=Limits(ranks=range(2, 9), rules=_rms_norm_rules),
        launch=_launch_rms_norm,
        read=_read_rms_norm,
        stand_in=npu_rms_norm,
        other_ops=(npu_rms_norm_backward,),
    ),
    Fused(
        "npu_add_rms_norm",
        "add_rms_norm",
        limits=Limits(ranks=range(1, 9), takes_empty=False, one_dtype=True),
        launch=_launch_add_rms_norm,
        read=_read_add_rms_norm,
        emulate=_emulate_add_rms_norm,
        stand_in=npu_add_rms_norm,
    ),
]
