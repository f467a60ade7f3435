"""torch_npu's fused rotary embedding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube, elementwise, kernels
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Fused, Results
from npu_kit.ascend.limits import Limits, Rules, any_element
from npu_kit.reading.reading import Reading, only_if


def _rotary_rules(
    x: Tensor, cos: Tensor, sin: Tensor, *, mode: str, jit_compile: bool, backward: bool, **_: Any
) -> Rules:
    """Check a call against the manual, which allows BNSD, BSND and SBND. S is taken as the longest axis of cos."""
    *outer, width = x.shape
    table = (*[1] * (x.dim() - cos.dim()), *cos.shape)
    shared = [length for length, own in zip(outer, table, strict=False) if own == 1]
    over_both = len(shared) >= len(outer) - 1
    half = mode == "half"
    varying = [length for length, own in zip(outer, table, strict=False) if own != 1]
    batch_and_heads = [*shared, *sorted(varying)[:-1]] if varying else sorted(shared)[:-1]
    return [
        (width >= 896, f"takes a width below 896, not {width}"),
        (cos.shape != sin.shape or table[-1] != width, "needs cos and sin of one shape, at full width"),
        (
            jit_compile and (not half or x.dim() != 4 or width != 128),
            "takes only mode=half, rank 4 and width 128 while jit_compile is on",
        ),
        (not over_both and table[0] == 1 < outer[0], "cannot broadcast cos and sin over the batch alone"),
        (half and max(batch_and_heads) >= 1000, "takes fewer than 1000 batches and 1000 heads"),
        (not half and not over_both, "needs cos and sin to broadcast over batch and heads when mode=interleave"),
        (
            not half and torch.Size(batch_and_heads).numel() >= 1000,
            "takes batch × heads below 1000 when mode=interleave",
        ),
        (
            backward and torch.Size(batch_and_heads).numel() > 1024,
            "has gradients for cos and sin only up to batch × heads of 1024. backward=False does without them",
        ),
        (any_element(lambda table: ~(table.abs() <= 1), cos, sin), "takes cos and sin within [-1, 1]"),
    ]


def _launch_rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mode: str) -> torch.Tensor:
    import torch_npu

    cos, sin = (table[(None,) * (x.dim() - table.dim())] for table in (cos, sin))
    if mode == "half":  # releases from before the interleave mode have no such parameter
        return torch_npu.npu_rotary_mul(x, cos, sin)
    return torch_npu.npu_rotary_mul(x, cos, sin, rotary_mode=mode)


def _read_rotary(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None) -> Reading:
    only_if(rotate is None and rotary_mode in ("half", "interleave"), "another rotation")
    return Reading("rotary", [input, r1, r2], {"mode": rotary_mode})


def _rotary_mode(x: Tensor, rotary_mode: str) -> str:
    expect(
        rotary_mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {rotary_mode}",
    )
    expect(x.dim() in (3, 4) and x.shape[-1] % 2 == 0, "npu_rotary_mul takes rank 3 or 4, with an even last axis")
    return rotary_mode


def npu_rotary_mul(
    core: Core, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    if rotate is None:
        r1, r2 = r1.to(input.dtype), r2.to(input.dtype)
        return kernels.rotary(True, core, input, r1, r2, _rotary_mode(input, rotary_mode))
    with torch.no_grad():  # this form has no backward pass
        turned = cube.matmul(core, input, rotate)
        return core.vector(lambda x, turned, cos, sin: x * cos + turned * sin, input, turned, r1, r2)[0]


def npu_rotary_mul_backward(
    core: Core, grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> Results:
    return elementwise.rotary_backward(core, grad, input, r1, r2, _rotary_mode(input, rotary_mode))


RECORDS = [
    Fused(
        "npu_rotary_mul",
        "rotary",
        limits=Limits(ranks=range(3, 5), rules=_rotary_rules),
        launch=_launch_rotary,
        read=_read_rotary,
        emulate=partial(kernels.rotary, True),
        stand_in=npu_rotary_mul,
        other_ops=(npu_rotary_mul_backward,),
    ),
]
