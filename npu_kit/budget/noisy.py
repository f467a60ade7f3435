"""A tensor that carries an `Estimate` through any formula in torch primitives, and through its autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch._decomp import decomposition_table

from npu_kit.budget import branches, movement, pointwise, sums  # noqa: F401  (they fill RULES)
from npu_kit.budget.estimate import RULES, Arithmetic, Estimate
from npu_kit.errors import BadInput


class Noisy(torch.Tensor):
    estimate: Estimate
    arithmetic: Arithmetic
    aliased = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Noisy], estimate: Estimate, arithmetic: Arithmetic) -> Noisy:
        value = estimate.value
        noisy: Any = torch.Tensor._make_wrapper_subclass(cls, value.shape, dtype=value.dtype, device=value.device)
        noisy.estimate, noisy.arithmetic = estimate, arithmetic
        return noisy

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Noisy({self.estimate.value})"

    @classmethod
    def __torch_dispatch__(cls, primitive: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        name, keywords = primitive.overloadpacket.__name__, keywords or {}
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            return _in_place(name, arguments, keywords)
        if name not in RULES:
            return _decomposed(primitive, arguments, keywords)
        operands: list[Noisy] = []
        unwrapped = _unwrap(arguments, operands)
        named = {key: _unwrap(value, operands) for key, value in keywords.items()}
        arithmetic, aliased = operands[0].arithmetic, primitive.is_view and name != "detach"
        operands[0].aliased |= aliased
        return _wrap(RULES[name](arithmetic, *unwrapped, **named), arithmetic, aliased)


def _unwrap(argument: Any, seen: list[Noisy]) -> Any:
    if isinstance(argument, Noisy):
        seen.append(argument)
        return argument.estimate
    return [_unwrap(item, seen) for item in argument] if isinstance(argument, list | tuple) else argument


def _wrap(result: Any, arithmetic: Arithmetic, aliased: bool) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_wrap(item, arithmetic, aliased) for item in result)
    if not isinstance(result, Estimate):
        return result
    if not result.value.is_floating_point() and (result.variance is None or not result.variance.any()):
        return result.value
    noisy = Noisy(result, arithmetic)
    noisy.aliased = aliased
    return noisy


def _in_place(name: str, arguments: Any, keywords: dict[str, Any]) -> Noisy:
    target = arguments[0]
    if not isinstance(target, Noisy) or target.aliased:
        raise BadInput(f"The budget cannot follow aten.{name}, which writes into a shared tensor. Build a new one.")
    target.estimate = getattr(torch.ops.aten, name[:-1])(*arguments, **keywords).estimate
    return target


def _decomposed(primitive: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Let torch spell a compound primitive, such as softmax, in simpler ones."""
    refusal = f"The budget cannot follow the primitive {primitive.overloadpacket}. Write that step in simpler ones."
    if primitive not in decomposition_table or primitive.namespace != "aten":
        raise BadInput(refusal)
    try:
        return decomposition_table[primitive](*arguments, **keywords)
    except (BadInput, RecursionError) as error:
        raise BadInput(refusal) from error
