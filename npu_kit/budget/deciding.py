"""Steps that take a decision on a value: which they are, when the value is known exactly, and how else they may go."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.branches import RARE_JUMP
from npu_kit.budget.estimate import Arithmetic, Estimate, as_estimate

_TO_WHOLE = ("floor", "ceil", "trunc", "round")
_RANKINGS = ("sort", "topk", "argmax", "argmin", "max", "min")
_READ_AS_THEY_ARE = ("eq", "ne", "_local_scalar_dense", "cummax", "cummin", "mode", "histc")
_DECISIONS = frozenset(
    (*_TO_WHOLE, *_RANKINGS, *_READ_AS_THEY_ARE, "gt", "ge", "lt", "le", "sign", "sgn", "signbit", "frexp")
    + ("bucketize", "searchsorted", "_unique2", "unique_dim", "unique_consecutive")
)
_MAY_BE_EXACT = frozenset(
    (*_TO_WHOLE, "add", "sub", "rsub", "mul", "div", "reciprocal", "neg", "abs", "exp2", "pow", "ldexp", "_to_copy")
    + ("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "amax", "amin", "where", "masked_fill", "copy")
    + ("cat", "stack", "repeat", "flip", "index", "index_select", "gather", "constant_pad_nd")
)
_BUT_FOR_JUMPS = 1e-9  # a relative variance far above float32's roundings, and far below that of a jump
_REACHES = (2, 4, 3, 8)  # in σ


def decides_on(name: str, at: int, keywords: dict[str, Any]) -> bool:
    """Return whether a primitive's result jumps with its operand at this position."""
    if name == "_to_copy" and (dtype := keywords.get("dtype")):
        return dtype.itemsize == 1 or not dtype.is_floating_point
    return name in _DECISIONS or bool(keywords.get("rounding_mode")) or (name, at) == ("threshold_backward", 1)


def exactness(name: str, operands: list[Any], result: Any, dtype: torch.dtype) -> float:
    """Return the relative variance below which every sound kernel gets the very value of an element of `result`.

    That holds where exact operands give values that `dtype` holds, as when a power of two scales them. The budget stays
    as it is, since a kernel may take such steps in another order. Only decisions use this: a tie must go the right way.
    """
    if name not in _MAY_BE_EXACT or not isinstance(result, Estimate) or not result.value.is_floating_point():
        return 0.0
    is_square = name == "pow" and operands[-1] == 2
    if is_square or (result.variance is None and not result.rounding):  # no need to look: a square is for a sum
        return 0.0
    if name in _TO_WHOLE and result.variance is not None:
        return math.inf if (result.variance < RARE_JUMP).all() else _BUT_FOR_JUMPS
    level = min(map(_exactness_of, operands), default=0.0)
    if level and name in ("div", "reciprocal"):  # a kernel may multiply by the reciprocal
        level *= _holds(torch.float32, 1 / as_estimate(operands[name == "div"]).value.double()) or math.nan
    return level if level > 0 and _holds(result.dtype or dtype, result.value) else 0.0


def _exactness_of(x: Any) -> float:
    if isinstance(x, list | tuple):
        return min(map(_exactness_of, x), default=math.inf)
    if isinstance(x, Estimate) and (x.variance is not None or x.rounding):
        return x.exactness
    return (
        0.0 if isinstance(x, float) and float(np.float32(min(abs(x), 2.0**127))) != min(abs(x), 2.0**127) else math.inf
    )


def _holds(dtype: torch.dtype, x: Tensor) -> bool:
    """Return whether `dtype` holds all the values. Most tensors are refused at their first few."""
    few = x[(0,) * (x.dim() - 1)][:16] if x.numel() > 16 else x
    return all(not (part.to(dtype).double() - part).nan_to_num_(0.0).any() for part in (few, x))


def without_false_doubt(x: Estimate) -> Estimate:
    """Return the estimate as a decision sees it: without variance wherever every sound kernel has this very value."""
    if x.exactness == math.inf or (x.exactness and x.variance is None):
        return Estimate(x.value)
    if x.exactness and x.variance is not None:
        is_exact = x.variance < x.exactness * x.square.clamp(1e-40, 1e3)
        return Estimate(x.value, x.variance.masked_fill(is_exact, 0))
    return x


@dataclass
class Chooser:
    """Takes each decision as some sound kernel might, and leaves it in no doubt. Way 0 takes the true ones."""

    way: int

    def __post_init__(self) -> None:
        self.random = torch.Generator().manual_seed(self.way)

    def __call__(self, x: Estimate, arithmetic: Arithmetic, decision: str | None) -> Estimate:
        if decision in ("eq", "ne") and not self.way and x.value.is_floating_point():
            return Estimate(x.value)
        if decision is None or decision in _READ_AS_THEY_ARE or not x.value.is_floating_point():
            return x
        noise = x.noise(arithmetic)
        reach = torch.zeros_like(x.tame) if noise is None else noise.sqrt() * _REACHES[self.way % len(_REACHES)]
        reach = reach if x.is_whole is None else reach * ~x.is_whole
        draw = torch.rand(x.value.shape, generator=self.random, dtype=torch.float64).mul_(2).sub_(1) * bool(self.way)
        if decision not in _RANKINGS:
            return Estimate(x.value + draw * reach.nan_to_num(0.0, 0.0), None if reach.isfinite().all() else reach * 0)
        reach = reach + (x.tame.abs() * 1e-12 + 1e-100) * (not arithmetic.first_wins)  # equal values go either way
        return Estimate(x.value + draw * reach.nan_to_num(0.0, 0.0), x.variance, x.rounding, x.dtype)
