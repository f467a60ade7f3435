"""A tensor that holds an `Estimate` in place of numbers. It has a dtype, strides and views as any other has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from npu_kit.budget.estimate import Arithmetic, Estimate, as_estimate
from npu_kit.errors import NoBudgetRule

P = ParamSpec("P")
R = TypeVar("R")


def plainly(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with dispatch off, so that its work on an estimate's own tensors is no step of the formula."""

    @wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> R:
        with no_dispatch():
            return function(*arguments, **keywords)

    return run


class Sources(NamedTuple):
    """The fewest independent errors that any step on the way to a tensor had."""

    of_all: float = math.inf
    of_16_bits: float = math.inf  # beside a 16-bit rounding, float32's do not count
    share: float = 1  # of such a tensor in the whole call, if this one belongs to a piece

    def least(self, other: Sources) -> Sources:
        return Sources(*map(min, self, other))


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views. A write replaces the estimate, and never changes it."""

    estimate: Estimate
    arithmetic: Arithmetic | None  # None for a table that a formula builds from no input
    sources: Sources = Sources()
    is_float32_input: bool = False  # it is computed from such inputs alone
    reads_float32_input: bool = False  # the step that made it read one
    echoes: list[Callable[[], Any]] = field(default_factory=list)  # each passes a write on to a view of another dtype

    def dense(self) -> Estimate:
        """Return the estimate, in memory that a view's strides can address."""
        whole = self.estimate
        whole.value = _dense(whole.value)
        whole.variance = None if whole.variance is None else _dense(whole.variance.expand(whole.value.shape))
        return whole


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.storage_offset() else x.clone(memory_format=torch.contiguous_format)


class BudgetTensor(Tensor):
    interpret: ClassVar[Callable[..., Any]]  # set by the interpreter
    memory: Memory
    _seen: tuple[Estimate, Estimate] | None = None  # the memory's estimate, and this view of it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[BudgetTensor], estimate: Estimate, arithmetic: Arithmetic | None, dtype: Any = None
    ) -> BudgetTensor:
        """Wrap an estimate. Its value stays float64, and `dtype` is what the formula takes it for."""
        value = estimate.value
        tensor: Any = Tensor._make_wrapper_subclass(cls, value.shape, dtype=dtype or value.dtype, device=value.device)
        tensor.memory, tensor._seen = Memory(estimate, arithmetic), (estimate, estimate)
        return tensor

    def __init__(self, *_: Any) -> None:
        torch._C._set_throw_on_mutable_data_ptr(self)  # it has no memory, and code that took it would crash

    @classmethod
    def __torch_dispatch__(cls, primitive: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        return cls.interpret(primitive, arguments, keywords or {})

    @property
    def arithmetic(self) -> Arithmetic | None:
        return self.memory.arithmetic

    @property
    def estimate(self) -> Estimate:
        if self._seen is None or self._seen[0] is not self.memory.estimate:
            self._seen = self.memory.estimate, self.memory.estimate if self._is_whole() else self._part()
        return self._seen[1]

    @plainly
    def _part(self) -> Estimate:
        whole = self.memory.dense()
        variance = None if whole.variance is None else self.part_of(whole.variance)
        part = Estimate(self.part_of(whole.value), variance, whole.rounding, whole.dtype, adding=whole.adding)
        part.exactness = whole.exactness
        part.bias, part.sizes = (x if x is None else self.part_of(_dense(x)) for x in (whole.bias, whole.sizes))
        if self.numel() == whole.value.numel() and self.is_contiguous():
            part.choice, part.candidates, part.terms = whole.choice, whole.candidates, whole.terms
        return part

    def _is_whole(self) -> bool:
        return self.shape == self.memory.estimate.value.shape and self.is_contiguous() and not self.storage_offset()

    def part_of(self, dense: Tensor) -> Tensor:
        return dense.as_strided(self.shape, self.stride(), self.storage_offset())

    def viewed_like(self, x: Tensor) -> BudgetTensor:
        """Return another view of the same memory, with the sizes, strides and offset of `x`."""
        view: Any = Tensor._make_wrapper_subclass(
            BudgetTensor, x.shape, x.stride(), x.storage_offset(), dtype=self.dtype, device=x.device
        )
        view.memory = self.memory
        view.__init__()
        return view

    @plainly
    def reshape_in_place(self, primitive: Any, *arguments: Any, **keywords: Any) -> None:
        primitive(self, *arguments, **keywords)
        self._seen = None

    def write(self, source: Tensor) -> None:
        """Copy `source`, which has this tensor's shape and dtype, into it and into its views of other dtypes."""
        self.take_over(source)
        for echo in self.memory.echoes:
            echo()

    def take_over(self, source: Tensor) -> None:
        new, memory = source.estimate if isinstance(source, BudgetTensor) else as_estimate(source), self.memory
        if isinstance(source, BudgetTensor):
            memory.is_float32_input = source.memory.is_float32_input and (
                memory.is_float32_input or not memory.arithmetic
            )
            memory.arithmetic = source.arithmetic or memory.arithmetic
            memory.sources = memory.sources.least(source.memory.sources)
        if self._is_whole():
            memory.estimate = new
            return
        old = memory.dense()
        value, variance = old.value.clone(), None
        self.part_of(value).copy_(new.value)
        if old.variance is not None or new.variance is not None:
            variance = torch.zeros(value.shape, dtype=torch.float64) if old.variance is None else old.variance.clone()
            self.part_of(variance)[...] = 0 if new.variance is None else new.variance
        memory.estimate = Estimate(value, variance, max(old.rounding, new.rounding), new.dtype or old.dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (self, new)]
        if layouts[0] != layouts[1] or not isinstance(new, BudgetTensor):
            raise NoBudgetRule("an assignment to .data that changes the shape, the strides or the dtype")
        self.memory, self._seen = new.memory, None

    def tolist(self) -> Any:
        return self.item() if not self.dim() else [row.tolist() for row in self.unbind()]

    def numpy(self, *, force: bool = False) -> Any:
        raise NoBudgetRule("numpy, which leaves torch")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __format__(self, spec: str) -> str:
        """Format the true value, for a reference that prints it."""
        return plainly(format)(self.estimate.value, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"BudgetTensor({self.estimate.value})"
