"""A true value together with the variance that sound arithmetic leaves around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.matrix_unit import MatrixUnit

Z_LIMIT = 8.0  # how many σ an element may be off
EPS32 = 2.0**-23
TINY32 = 2.0**-126
HEADROOM = 4  # an equivalent order of steps may overflow this much sooner than the formula's own

Variance = Tensor | None  # None is exactly zero. NaN or Inf marks an element that has no budget.


class Rounding(IntEnum):
    """Which rounding a value still awaits: none, that of a step, or that of a stored value."""

    NONE = 0
    STEP = 1
    STORED = 2


@dataclass
class Escapes:
    """A record of one run of a formula, above all of what the budget could not follow, as with `.item()`."""

    steps: int = 0  # calls of a rule
    longest_product: int = 0  # terms in one sum of a matrix product
    has_sums: bool = False  # other than those
    formats: set[torch.dtype] = field(default_factory=set)  # to which a step rounded
    has_choices: bool = False  # a decision was taken on a value that a kernel may see otherwise
    has_writes: bool = False
    variance: float = 0.0  # the largest relative one that left torch. Any Python number may have it from then on
    in_doubt: bool = False  # a sound kernel may have got another integer, or taken another branch
    has_ties: bool = False  # an order is in doubt
    longest_tie: int = 0  # of values in an order that are exactly equal
    lost_track: bool = False  # of what a doubtful index touches, so that a whole tensor was given up


def coarser(a: torch.dtype, b: torch.dtype) -> bool:
    return a is not b and torch.finfo(a).eps > torch.finfo(b).eps


@dataclass
class Arithmetic:
    """Where a kernel rounds. One object serves a whole run, and changes between its two passes."""

    step: torch.dtype = torch.float32  # the result of every step
    store: torch.dtype = torch.float32  # values that the formula marks as stored
    accumulator: torch.dtype = torch.float32
    row_accumulator: torch.dtype | None = None  # in its place, for a weight's gradient that is summed over the rows
    dtype: torch.dtype = torch.float32  # of the case
    inputs: Rounding = Rounding.NONE  # autocast rounds them on the way in
    rows: float = math.inf  # of the call. Its results' rms may be larger the fewer they are
    sees_dtypes: bool = False  # a user's formula sees real dtypes. The catalogue's see float64
    as_written: bool = False  # each step rounds to its own dtype, whatever `step` says
    rounds_inside: bool = False  # so do the steps within one ATen call, to the dtype of its operands
    inside: torch.dtype | None = None  # that dtype, while such a call is followed
    is_by_dtype: bool = False  # `step` was set by `for_dtype`
    escapes: Escapes = field(default_factory=Escapes)
    hf32: bool = False
    matrix_unit: MatrixUnit | None = None  # of a card, which cuts a product's terms toward zero
    operands: torch.dtype | None = None  # to which the operands of a matrix product may be rounded
    spares_float32: bool = False  # a step that reads a float32 input keeps float32, whatever `step` says
    keeps_float64: bool = False  # else float64 counts as float32, as on an NPU
    first_wins: bool = False  # among exactly equal values, as torch documents for argmax
    returned: Sequence[Tensor] = ()  # the kernel's integer results. Its choices may be among them
    # Close neighbours in an order: -1 takes them as they are, 0 and 1 swap every other pair, n rotates equals by n - 1.
    swaps: int | None = None
    masks_by_product: bool = False  # so a NaN in the unused branch of a selection may come through
    operand_floor: float = 0.0  # the variance of a reduced operand near zero, where its type has a narrow range
    reader: Reader | None = None  # stands between each step and its operands
    never_overflows: bool = False  # as in a kernel that takes the steps in a safer order
    values_only: bool = False  # no variance is wanted, so the rules may skip it
    # The rest change true values, to replay a suspected fault.
    on_operand: Callable[[Tensor], Tensor] | None = None
    on_step: Callable[[Tensor], Tensor] | None = None
    on_sum: Callable[[Tensor], Tensor] | None = None  # rows of terms -> their sums
    replays_unit: bool = False  # a corner of each product is what `matrix_unit` gives, bit for bit

    def over_rows(self) -> Arithmetic:
        """Return the arithmetic of a sum over the rows."""
        return replace(self, accumulator=self.row_accumulator) if self.row_accumulator else self

    def for_dtype(self, dtype: torch.dtype) -> Arithmetic:
        """Return the arithmetic of a step whose result has this dtype in the formula."""
        dtype = self.inside if self.inside and dtype.itemsize > 2 else dtype
        if self.as_written or (dtype.itemsize == 2 and coarser(dtype, self.dtype)):
            step = dtype if dtype.itemsize == 2 or (dtype.itemsize == 8 and self.keeps_float64) else torch.float32
            changed = object.__new__(Arithmetic)  # `replace` would take a tenth of a small step's time
            vars(changed).update(vars(self), step=step, store=step if self.as_written else self.store, is_by_dtype=True)
            return changed
        return self


@dataclass(eq=False)
class Estimate:
    """A true value in float64, and the variance of a sound kernel's result around it.

    `variance` leaves out the value's own last rounding, which `noise` adds when another step reads it. No step reads an
    op's result, so the judge allows half an ulp for that rounding instead.
    """

    value: Tensor
    variance: Variance = None
    rounding: Rounding = Rounding.NONE
    dtype: torch.dtype | None = None  # of that rounding, unless it is the arithmetic's
    factors: tuple[Tensor, ...] = ()  # of a product
    slope: Callable[[], Tensor] | None = None  # the derivative, where the usual formula for it cancels
    unrounded: Estimate | None = None  # of a value that was rounded to an integer
    unclamped: Estimate | None = None  # of relu's result, whose zeros do not show how near they came to the kink
    choice: Callable[[Tensor], Tensor] | None = None  # of indices: which of a kernel's own are as good as these
    adding: float = 0.0  # of a sum: the variance that adding its terms leaves in an accumulator of size 1
    bias: Tensor | None = None  # of a product: the part of σ that can only make it smaller
    candidates: Tensor | None = None  # of indices: the places that those in doubt may point at
    exactness: float = 0.0  # see `deciding.exactness`
    undefined: Tensor | None = None  # of a result: where 0, NaN and Inf are as right as the value
    has_choices: bool = False  # of a result: other decisions may give other values
    has_writes: bool = False  # of a result: a user's formula wrote in place, and took no decision
    unspecified: Tensor | None = None  # of a result: where the op allows any value
    is_whole: Tensor | None = None  # where any sound kernel gets this very integer, as log2 does of a power of two
    sources: float = math.inf  # of a result: at most so many of its errors are independent
    terms: Tensor | None = None  # of a sum, along the last axis
    sizes: Tensor | None = None  # of a sum or a product: Σ |term|
    _noise: dict[torch.dtype, Tensor] = field(default_factory=dict)

    @cached_property
    def peak(self) -> float:
        """The largest magnitude; NaN if any element is."""
        if not self.value.numel() or not self.value.is_floating_point():
            return 0.0
        low, high = torch.aminmax(self.value)
        return max(-low.item(), high.item())

    @property
    def finite(self) -> bool:
        return math.isfinite(self.peak)

    @cached_property
    def tame(self) -> Tensor:
        """The value with 0 for NaN and Inf. They are exact, and must not turn a variance into NaN."""
        return self.value.double() if self.finite else self.value.nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def square(self) -> Tensor:
        return self.tame * self.tame

    def rounds_to(self, arithmetic: Arithmetic) -> torch.dtype:
        return arithmetic.store if self.rounding is Rounding.STORED else self.dtype or arithmetic.step

    def noise(self, arithmetic: Arithmetic) -> Variance:
        """Return the variance that the next step sees, with the last rounding. It is NaN near an overflow."""
        if self.rounding is Rounding.NONE or arithmetic.values_only:
            return self.variance
        arithmetic.escapes.formats.add(dtype := self.rounds_to(arithmetic))
        if dtype not in self._noise:
            noise = rounding_variance(self.square, dtype)
            if self.variance is not None:
                noise += self.variance
            limit = torch.finfo(dtype).max / HEADROOM
            if not (self.peak <= limit or arithmetic.never_overflows):
                noise.masked_fill_(self.tame.abs() > limit, math.nan)
            self._noise = {dtype: noise}
        return self._noise[dtype]

    def as_read_in(self, dtype: torch.dtype, arithmetic: Arithmetic) -> Estimate:
        """Return the estimate for a step in `dtype`. A pending rounding to a coarser dtype becomes variance."""
        if self.rounding is Rounding.STEP and self.dtype and coarser(self.dtype, dtype):
            return Estimate(self.value, self.noise(arithmetic))
        return self

    def widen(self, extra: Variance) -> Estimate:
        """Add to the variance, in place."""
        if extra is not None:
            self.variance = (extra if self.variance is None else self.variance + extra).expand(self.value.shape)
            self._noise, self.exactness = {}, 0.0
        return self

    def give_up(self, where: Tensor) -> Estimate:
        """Mark elements, and so everything computed from them, as having no budget. See `vouching`."""
        return self.widen(torch.where(where, math.nan, 0.0).double()) if where.any() else self


# (an operand, the step's arithmetic, the step's name if it takes a decision on the operand) -> what the step sees
Reader = Callable[[Estimate, Arithmetic, str | None], Estimate]


def rms_limit(rows: float) -> float:
    """Return the largest rms of z that passes, over this many independent errors."""
    return math.sqrt(1.5**2 + (Z_LIMIT**2 - 1.5**2) / max(rows, 1))


def underflow_variance(dtype: torch.dtype) -> float:
    """Return the variance of one rounding near zero. Devices may flush float32's subnormals, but not float16's."""
    return 2.0**-48 / 12 if dtype is torch.float16 else TINY32**2


def rounding_variance(square: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the variance of rounding to nearest: uniform over one ulp, as at the bottom of a binade."""
    return (square * (torch.finfo(dtype).eps ** 2 / 12)).add_(underflow_variance(dtype))


def as_operand(x: Estimate, arithmetic: Arithmetic) -> Variance:
    """Return the variance of rounding `x` for a matrix product, where the arithmetic has such `operands`."""
    if not arithmetic.operands:
        return None
    arithmetic.escapes.formats.add(arithmetic.operands)
    return rounding_variance(x.square, arithmetic.operands) * (x.tame.to(arithmetic.operands) != x.tame)


def total(*variances: Variance) -> Variance:
    present = [variance for variance in variances if variance is not None]
    return sum(present[1:], present[0]) if present else None


def scaled(variance: Variance, gain: Tensor | float) -> Variance:
    return None if variance is None else variance * gain


def as_estimate(operand: Any) -> Estimate:
    """Return the operand as an estimate. Numbers and plain tensors are exact."""
    if isinstance(operand, Estimate):
        return operand
    if isinstance(operand, Tensor):
        return Estimate(operand.double() if operand.is_floating_point() else operand)
    return Estimate(torch.tensor(operand, dtype=torch.float64))


def rounded_number(arithmetic: Arithmetic, operand: Any) -> Any:
    """Return a Python float as an estimate if a kernel has to round it, and any other operand as it is."""
    inexact = isinstance(operand, float) and torch.tensor(operand, dtype=arithmetic.step).item() != operand
    if isinstance(operand, float) and arithmetic.escapes.variance and not operand.is_integer():
        return Estimate(value := as_estimate(operand).value, value * value * arithmetic.escapes.variance, Rounding.STEP)
    return Estimate(as_estimate(operand).value, None, Rounding.STEP) if inexact else operand


Rule = Callable[..., Any]  # (arithmetic, *arguments of the primitive) -> estimates
RULES: dict[str, Rule] = {}


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    """Register how these aten primitives pass variance on."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register
