"""Errors that the terms of a sum have in common, and that therefore do not average out.

The catalogue's formulas are written so that this does not arise, or mark it. A user's formula cannot be.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.estimate import Arithmetic, Estimate, as_estimate


@dataclass(frozen=True)
class Common:
    """One σ of a value that was broadcast along `axes` (counted from the end), as it now moves each element."""

    shift: Tensor
    axes: frozenset[int]

    def transposed(self) -> "Common":
        return Common(self.shift.t(), frozenset(-3 - axis for axis in self.axes))


def carry(
    name: str, arithmetic: Arithmetic, operands: list[Any], commons: list[Common | None], result: Any
) -> Common | None:
    """Return the common error of a primitive's result. A sum takes that of its terms into its own variance."""
    if name == "convolution_backward" and commons[0] and len(commons[0].axes) == commons[0].shift.dim() - 1:
        _, x, weight, _, *geometry, _ = operands
        moved = torch.ops.aten.convolution_backward(
            commons[0].shift, x.tame, weight.tame, None, *geometry, [False, True, False]
        )
        if result[1]:
            result[1].widen(moved[1].square())
    if not isinstance(result, Estimate) or not result.value.is_floating_point() or not result.value.numel():
        return None
    if name == "expand":
        return _broadcast(arithmetic, operands[0], result.value.shape)
    if name in ("mm", "bmm"):
        a, b = map(as_estimate, operands[:2])
        _widen_for_equal_terms(arithmetic, a, b, result)
        result.widen((commons[0].shift @ b.tame).square() if commons[0] and -1 in commons[0].axes else None)
        result.widen((a.tame @ commons[1].shift).square() if commons[1] and -2 in commons[1].axes else None)
        return None
    if (
        name in ("add", "sub")
        and isinstance(operands[1], Estimate)
        and operands[1].value.numel() < result.value.numel()
    ):
        return _broadcast(arithmetic, operands[1], result.value.shape)  # as when a mean is taken off
    common = next(filter(None, commons[:2]), None)
    if common is None:
        return None
    position, shift = 0 if commons[0] else 1, common.shift
    if name == "sum" and len(operands) > 1 and operands[1]:
        summed = {axis % shift.dim() - shift.dim() for axis in operands[1]}
        if along := sorted(summed & common.axes):
            extra = shift.sum(along, keepdim=True).square().sum(sorted(summed), keepdim=True)
            result.widen(extra.view(result.value.shape))
        return None
    if name == "mul":
        shift = shift * as_estimate(operands[1 - position]).tame
    elif name == "div" and position == 0:
        shift = (shift / as_estimate(operands[1]).value).nan_to_num(0.0, 0.0, 0.0)
    elif name not in ("add", "sub", "neg", "_to_copy", "clone"):  # the sign of the whole does not matter
        return None
    return Common(shift.expand(result.value.shape), common.axes)


def _broadcast(arithmetic: Arithmetic, x: Estimate, shape: torch.Size) -> Common | None:
    before = (1,) * (len(shape) - x.value.dim()) + tuple(x.value.shape)
    axes = frozenset(axis - len(shape) for axis, length in enumerate(shape) if length != before[axis])
    noise = x.noise(arithmetic) if axes else None
    return None if noise is None else Common(noise.sqrt().expand(shape), axes)


def _widen_for_equal_terms(arithmetic: Arithmetic, a: Estimate, b: Estimate, result: Estimate) -> None:
    """Widen a product by the errors that equal rows share. Where their true value is 0, no size shows them."""
    if a.value.shape[-1] < 2:
        return
    if (noise := a.noise(arithmetic)) is not None and _is_constant(noise, -1):
        result.widen((noise.sqrt() @ b.tame).square())
    if (noise := b.noise(arithmetic)) is not None and _is_constant(noise, -2):
        result.widen((a.tame @ noise.sqrt()).square())


def _is_constant(x: Tensor, axis: int) -> bool:
    first = x.narrow(axis, 0, 1)
    return all(torch.allclose(part, first, rtol=1e-9, atol=0) for part in (x.narrow(axis, -1, 1), x))
