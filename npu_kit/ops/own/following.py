"""Run a user's formula under the budget, as it would run on tensors of the case's dtypes.

The budget's tensors are all float64. Here each also has the dtype that it would have had, so that `x.dtype`,
`finfo(x.dtype)` and `.to(x.dtype)` mean what their writer meant.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from npu_kit.budget.estimate import Estimate, rounding_variance
from npu_kit.budget.marks import with_backward
from npu_kit.budget.movement import Cast
from npu_kit.budget.noisy import Noisy
from npu_kit.ops.op import Formula
from npu_kit.ops.own.layers import Layers, Swapped

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "short", "char", "byte")


def followed(formula: Formula, dtypes: Sequence[torch.dtype | None]) -> Formula:
    def run(*inputs: Any, **options: Any) -> list[Any]:
        for x, dtype in zip(inputs, dtypes, strict=True):
            if isinstance(x, Noisy):
                x.nominal, x.is_users = dtype, True
        as_written = _AsWritten(formula.layers if isinstance(formula, Swapped) else {}, max(map(_eps, dtypes)))
        with torch.compiler.set_stance("force_eager"), as_written:
            returned = formula(*inputs, **options)
        return [_before_last_cast(y) for y in (returned if isinstance(returned, tuple | list) else [returned])]

    return run


def _before_last_cast(y: Any) -> Any:
    """A result's last rounding is no noise: the judge allows half an ulp for it."""
    if isinstance(y, Noisy) and isinstance(cast := y.estimate, Cast):
        y = y.clone()
        y.estimate = cast.source
    return y


def _dtype_of(x: Tensor) -> torch.dtype:
    return getattr(x, "nominal", None) or x.dtype


def _eps(dtype: torch.dtype | None) -> float:
    return torch.finfo(dtype).eps if dtype and dtype.is_floating_point else 0


@dataclass
class _AsWritten(TorchFunctionMode):
    swapped: Mapping[str, Formula]
    eps: float  # of the coarsest input

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        given = tree_leaves((arguments, keywords))
        if not any(isinstance(x, Noisy) for x in given):
            return tree_map_only(Tensor, _constant, function(*arguments, **keywords))
        if function == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return _dtype_of(arguments[0])
        if name in _CASTS:
            return self._narrowed(_cast(function, arguments, keywords), given, is_rounded=True)
        if name == "__setitem__":
            return _assign(*arguments)
        dtype = next((x for x in given if isinstance(x, torch.dtype)), None) or _promoted(given)
        returned = Layers(dtype, self.swapped)(name, arguments, keywords)
        returned = function(*arguments, **keywords) if returned is None else returned
        for y in tree_leaves(returned):
            if isinstance(y, Noisy) and y.is_floating_point():
                y.nominal = y.nominal or dtype
        return self._narrowed(returned, given)

    def _narrowed(self, y: Any, given: list[Any], *, is_rounded: bool = False) -> Any:
        """A step in a type that is narrower than the case's rounds to it at any grade, and so does its gradient."""
        if not isinstance(y, Noisy) or _eps(y.nominal) <= self.eps or y.aliased or any(y is x for x in given):
            return y
        dtype = y.nominal
        narrow: Any = with_backward(lambda x: (x if is_rounded else x.to(dtype), lambda grad: (grad.to(dtype),)))(y)
        narrow.nominal = dtype
        return narrow


def _promoted(given: list[Any]) -> torch.dtype:
    tensors = [x for x in given if isinstance(x, Tensor)]
    floats = [x for x in tensors if _dtype_of(x).is_floating_point]
    deciding = [x for x in floats if x.dim()] or floats
    return reduce(torch.promote_types, map(_dtype_of, deciding)) if deciding else torch.get_default_dtype()


def _constant(x: Tensor) -> Tensor:
    """A table that the formula builds, such as rotary's angles, is rounded like anything else."""
    if not x.is_floating_point():
        return x
    value = x.detach().double()
    inexact = value.isfinite() & (value != value.round())
    variance = torch.where(inexact, 2 * rounding_variance(value * value, x.dtype), 0) if inexact.any() else None
    constant = Noisy(Estimate(value, variance), None)
    constant.nominal = x.dtype
    return constant


def _cast(function: Any, arguments: Any, keywords: dict[str, Any]) -> Tensor:
    def stand_in(x: Any) -> Any:
        return torch.empty(0, dtype=_dtype_of(x)) if isinstance(x, Tensor) else x

    x, dtype = arguments[0], function(*tree_map(stand_in, arguments), **tree_map(stand_in, keywords)).dtype
    if dtype == _dtype_of(x):
        return x
    y = (x if dtype.is_floating_point else x.detach()).to(dtype, copy=True)
    if not isinstance(y, Noisy):
        return _constant(y)
    y.nominal = dtype
    return y


def _assign(target: Tensor, index: Any, source: Any) -> None:
    """`target[index] = source`, without writing through a view."""
    source = source if isinstance(source, Tensor) else torch.tensor(source, dtype=torch.float64)
    indices = index if isinstance(index, tuple) else (index,)
    if len(indices) == 1 and getattr(mask := indices[0], "dtype", None) is torch.bool and not source.dim():
        target.masked_fill_(mask[(..., *[None] * (target.dim() - mask.dim()))], source)
        return
    places = torch.arange(target.numel()).view(target.shape)[index]
    written = (source.to(_dtype_of(target)) if isinstance(source, Noisy) else source).expand(places.shape)
    target.copy_(target.clone().flatten().scatter(0, places.flatten(), written.flatten()).view(target.shape))
