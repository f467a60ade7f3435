"""Bring under the budget the tensors that a user's formula makes itself, or reads from outside its arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from npu_kit.budget.estimate import EPS32, Arithmetic, Estimate, Rounding, as_estimate
from npu_kit.budget.interpreter import (
    FOR_TABLES,
    defaults_of,
    interpret,
    is_composite,
    is_float,
    operands_of,
    refuse_random,
    settled,
)
from npu_kit.budget.ordering import given_ties_of_integers
from npu_kit.budget.tensor import BudgetTensor
from npu_kit.errors import NoBudgetRule

_RAMPS = ("arange", "linspace", "logspace")
_CPU = torch.device("cpu")


class Following(TorchDispatchMode):
    """Turns every floating-point tensor that a user's formula makes or reads into a `BudgetTensor` on the CPU."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic

    def __torch_dispatch__(self, primitive: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = {key: _CPU if key == "device" else value for key, value in (keywords or {}).items()}
        if primitive is torch.ops.aten._efficientzerotensor.default:  # it has no memory to read
            primitive = torch.ops.aten.zeros.default
        if primitive is torch.ops.aten.lift_fresh.default:
            return self._table(arguments[0].cpu(), arguments[0].dtype)
        self.arithmetic.escapes.has_writes |= primitive._schema.is_mutable and self.arithmetic.as_written
        arguments, keywords = _lifted(arguments), {key: _lifted(value) for key, value in keywords.items()}
        if operands_of(arguments, keywords):
            return interpret(primitive, arguments, keywords, self)
        refuse_random(primitive, arguments, keywords)
        if primitive is torch.ops.aten._int_mm.default:  # float64 holds these sums exactly, and that kernel is on trial
            return (arguments[0].double() @ arguments[1].double()).int()
        if is_composite(primitive):
            with self:
                return primitive.decompose(*arguments, **keywords)
        returned = given_ties_of_integers(self.arithmetic, primitive, arguments, keywords)
        if primitive is torch.ops.aten.view.dtype:
            return _seen_as_floats(returned) if returned.is_floating_point() else returned
        if not any(map(is_float, returned if isinstance(returned, list | tuple) else [returned])):
            return returned
        if "dtype" in defaults_of(primitive):
            exact = primitive(*arguments, **keywords | {"dtype": torch.float64})
            table = self._table(exact.zero_() if "empty" in primitive.__name__ else exact, returned.dtype)
            return _in_steps(table) if primitive.overloadpacket.__name__ in _RAMPS else table
        floats = [self._table(x, torch.get_default_dtype()) if isinstance(x, Tensor) else x for x in arguments]
        if not operands_of(floats, {}):
            raise NoBudgetRule(str(primitive.overloadpacket))
        return interpret(primitive, floats, keywords, self)

    def _table(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Wrap a tensor that the formula builds, such as rotary's angles. It is rounded like any other step."""
        if not dtype.is_floating_point:
            return x
        table = Estimate(x.double())
        if not table.value.equal(table.value.round().to(dtype).double()) and table.tame.any():
            table.rounding, table.dtype = Rounding.STEP, FOR_TABLES.for_dtype(dtype).step
            table.widen(table.square * self.arithmetic.escapes.variance if self.arithmetic.escapes.variance else None)
        return BudgetTensor(table, None, dtype)


def _seen_as_floats(view: Tensor) -> Tensor:
    """Wrap a floating-point view of integers, such as float8 in a cache of bytes. A write reaches the integers."""
    floats = _lifted(view)
    floats.memory.echoes = [lambda: view.copy_(settled(floats))]
    return floats


def _in_steps(ramp: Any) -> Tensor:
    """Widen the result of `arange` or `linspace`, whose values are multiples of a rounded step from either end."""
    if (values := ramp.estimate).rounding:
        values.widen(values.value.new_tensor((values.peak * EPS32) ** 2))
    return ramp


def _lifted(x: Any) -> Any:
    """Wrap a tensor from outside the arguments, such as a mask or a buffer, as an exact value."""
    if isinstance(x, list | tuple):
        return [_lifted(item) for item in x]
    if not isinstance(x, Tensor) or isinstance(x, BudgetTensor):
        return x
    if x.is_complex() or x.layout is not torch.strided:
        raise NoBudgetRule("complex or sparse tensors")
    if not x.is_floating_point():
        return x.cpu()
    lifted = BudgetTensor(as_estimate(x.detach().cpu()), None, x.dtype)
    lifted.memory.echoes.append(_refuse_write)  # the next read would wrap the tensor anew, and not see it
    return lifted


def _refuse_write() -> None:
    raise NoBudgetRule("a write to a tensor that is no argument")
