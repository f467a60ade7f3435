"""A tensor that carries an `Estimate` through any formula in torch primitives, and through its autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch

from npu_kit.budget import branches, compound, correlation, movement, ordering, pointwise, sums  # noqa: F401  (they fill RULES)
from npu_kit.budget.estimate import RULES, Arithmetic, Estimate, rounded_number
from npu_kit.errors import BadInput

_ARITHMETIC = frozenset(("add", "sub", "rsub", "mul", "div", "clamp", "clamp_min", "clamp_max"))


class Noisy(torch.Tensor):
    estimate: Estimate
    arithmetic: Arithmetic | None  # None for a table that a formula builds from no input
    nominal: torch.dtype | None = None  # the dtype that a user's formula takes it to have
    aliased = False
    is_users = False  # computed by a user's formula, or by its backward pass
    common: correlation.Common | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Noisy], estimate: Estimate, arithmetic: Arithmetic | None) -> Noisy:
        value = estimate.value
        noisy: Any = torch.Tensor._make_wrapper_subclass(cls, value.shape, dtype=value.dtype, device=value.device)
        noisy.estimate, noisy.arithmetic = estimate, arithmetic
        return noisy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Noisy({self.estimate.value})"

    @classmethod
    def __torch_dispatch__(cls, primitive: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        name, keywords = primitive.overloadpacket.__name__, keywords or {}
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            return _in_place(primitive, name, arguments, keywords)
        if name not in RULES:
            return _decomposed(primitive, arguments, keywords)
        operands: list[Noisy] = []
        unwrapped = _unwrap(arguments, operands)
        named = {key: _unwrap(value, operands) for key, value in keywords.items()}
        if "out" in named:
            raise BadInput(f"The budget cannot follow aten.{name} with out=. Use the tensor that it returns.")
        arithmetic = next((x.arithmetic for x in operands if x.arithmetic), None)
        aliased = primitive.is_view and name != "detach"
        operands[0].aliased |= aliased
        rounds = arithmetic or Arithmetic(operands[0].nominal or torch.float32)
        result = RULES[name](rounds, *_as_read(name, unwrapped, rounds), **named)
        result = result if arithmetic else _exact_if_whole(name, result, operands, rounds)
        wrapped = _wrap(result, arithmetic, aliased)
        if any(x.is_users for x in operands):
            common = correlation.carry(name, rounds, unwrapped, [getattr(x, "common", None) for x in arguments], result)
            for y in wrapped if isinstance(wrapped, list | tuple) else [wrapped]:
                if isinstance(y, Noisy):
                    y.is_users, y.common = True, common
        return wrapped


def _as_read(name: str, operands: list[Any], arithmetic: Arithmetic) -> list[Any]:
    """A kernel rounds its constants. That adds little beside a value that has been rounded itself."""
    if name not in _ARITHMETIC or not all(map(_is_exact, operands)):
        return operands
    return [*(rounded_number(arithmetic, x) for x in operands[:2]), *operands[2:]]


def _is_exact(x: Any) -> bool:
    return not isinstance(x, Estimate) or (x.variance is None and not x.rounding)


def _exact_if_whole(name: str, result: Any, operands: list[Noisy], arithmetic: Arithmetic) -> Any:
    """Whole numbers in a table, as in (1 - mask) * lowest, are computed without error."""
    if name not in _ARITHMETIC or not all(_is_exact(x.estimate) for x in operands):
        return result
    return Estimate(result.value) if result.value.equal(result.value.round().to(arithmetic.step).double()) else result


def _unwrap(argument: Any, seen: list[Noisy]) -> Any:
    if isinstance(argument, Noisy):
        seen.append(argument)
        return argument.estimate
    return [_unwrap(item, seen) for item in argument] if isinstance(argument, list | tuple) else argument


def _wrap(result: Any, arithmetic: Arithmetic | None, aliased: bool) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_wrap(item, arithmetic, aliased) for item in result)
    if not isinstance(result, Estimate):
        return result
    if not result.value.is_floating_point() and (result.variance is None or not result.variance.any()):
        return result.value
    noisy = Noisy(result, arithmetic)
    noisy.aliased = aliased
    return noisy


def _in_place(primitive: Any, name: str, arguments: Any, keywords: dict[str, Any]) -> Noisy:
    target = arguments[0]
    if not isinstance(target, Noisy) or target.aliased:
        raise BadInput(
            f"The budget cannot follow aten.{name}, which writes into a view, a viewed tensor or a mask. "
            "Build a new tensor, as in y = y + b."
        )
    result = getattr(torch.ops.aten, name[:-1])(*arguments, **keywords)
    target.estimate, target.arithmetic = result.estimate, result.arithmetic or target.arithmetic
    target.is_users, target.common = result.is_users, result.common
    if torch.Tag.inplace_view in primitive.tags:  # such as squeeze_, which matmul uses
        with no_dispatch():
            primitive(*arguments, **keywords)
    return target


def _decomposed(primitive: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Let torch spell a compound primitive, such as softmax, in simpler ones."""
    refusal = f"The budget cannot follow the primitive {primitive.overloadpacket}. Write that step in simpler ones."
    if primitive.namespace != "aten":
        raise BadInput(refusal)
    if primitive.overloadpacket.__name__.endswith("loss_backward") and not arguments[1].numel():
        return arguments[1].clone()  # torch's spelling would divide by the count
    spelling = compound.SPELLINGS.get(primitive.overloadpacket.__name__) or decomposition_table.get(primitive)
    try:
        result = primitive.decompose(*arguments, **keywords)
        if result is NotImplemented and spelling:
            result = spelling(*arguments, **keywords)
    except (BadInput, RecursionError) as error:
        raise BadInput(refusal) from error
    if result is NotImplemented:
        raise BadInput(refusal)
    return result
