"""Run a formula in float64, for the true values and their variances."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.deciding import Chooser
from npu_kit.budget.estimate import TINY32, Arithmetic, Escapes, Estimate, Rounding, as_estimate
from npu_kit.budget.following import Following
from npu_kit.budget.shaking import Shaker, Tape, When, shaken
from npu_kit.budget.tensor import BudgetTensor, Sources
from npu_kit.errors import BadInput, NoBudgetRule, raise_if_out_of_memory

PIECE = 2**19  # elements: enough to hide Python's overhead, few enough to stay in the cache
_LONGEST_TIE = 8  # equal values, of which each is tried at every rank: a run for each


@dataclass(frozen=True)
class Axis:
    """An axis along which an op's results are independent: its place in each input and in each output.

    An input without it (None) is shared by all the slices, and its gradient is their sum. So is an output without it.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


@dataclass(frozen=True)
class Problem:
    """All that the budget knows of an op and a call."""

    formula: Callable[..., Any]
    inputs: Sequence[Tensor | None]
    grad_outputs: Sequence[Tensor | None] | None
    output_shapes: Sequence[Sequence[int]]
    forward: Arithmetic
    backward: Arithmetic
    axes: Sequence[Axis] = ()
    work: int = 0  # elements in the largest intermediate
    frozen: Collection[int] = ()  # inputs whose gradient nobody asks for
    returned: Sequence[Tensor | None] = ()  # the kernel's outputs, for its choices
    shaken: When | None = None  # whether the variances are measured

    def with_arithmetic(self, **changes: Any) -> "Problem":
        """Return the same problem with these fields of `Arithmetic`, in both passes."""
        return replace(self, forward=replace(self.forward, **changes), backward=replace(self.backward, **changes))


Box = tuple[slice, ...]
Tensors = Sequence[Tensor | None]


def evaluate(problem: Problem, inputs: Tensors, grads: Tensors | None, returned: Tensors = ()) -> list[Any]:
    """Return estimates of the outputs, then of each input's gradient (None for an input that has none).

    Where a near tie decides more than the budget can follow, as the tokens that an expert gets, the formula is run with
    such ties the other way. What changes is given up, and the rest keeps its budget.
    """
    run, tape = partial(_run, problem, inputs, grads, returned), Tape()
    estimates, escapes = run(reader=tape if problem.shaken else None)
    if escapes.has_ties and (escapes.in_doubt or escapes.lost_track):
        settled, noted = run(swaps=-1)
        ways = range(min(noted.longest_tie, _LONGEST_TIE) + 1 if noted.longest_tie > 2 else 2)
        alike = [each for each in zip(settled, *(run(swaps=way)[0] for way in ways), strict=False) if each[0]]
        if all(len({estimate.value.shape for estimate in each}) == 1 for each in alike):
            estimates, escapes = settled, replace(noted, has_ties=True)
            for own, *rest in alike:
                for other in rest:
                    own.give_up(~own.value.isclose(other.value, 1e-9, 0, True))
    whole = problem.forward.escapes
    whole.in_doubt, whole.steps = whole.in_doubt | escapes.in_doubt, max(whole.steps, escapes.steps)
    whole.formats |= escapes.formats
    whole.longest_product = max(whole.longest_product, escapes.longest_product)
    whole.has_sums |= escapes.has_sums
    if problem.shaken:
        is_piece = any(x is not None and x.shape != own.shape for x, own in zip(problem.inputs, inputs, strict=True))  # type: ignore[union-attr]
        has_bias = bool(problem.forward.matrix_unit and escapes.longest_product)
        with suppress(*[NoBudgetRule] * is_piece):  # another piece may have more use for the runs
            estimates = shaken(estimates, tape, lambda reader: run(reader=reader)[0], problem.shaken, has_bias)
    for estimate in filter(None, estimates):
        estimate.has_choices = escapes.has_choices or escapes.has_ties
        estimate.has_writes = escapes.has_writes and not (estimate.has_choices or estimate.choice)
    return estimates


def with_choices(problem: Problem, inputs: Tensors, grads: Tensors | None, returned: Tensors, way: int) -> list[Any]:
    """Return the estimates once every decision that is in doubt has gone one way. Way 0 is the true one."""
    estimates, escapes = _run(problem, inputs, grads, returned, reader=Chooser(way), swaps=-1)
    for estimate in filter(None, estimates):
        estimate.has_choices = escapes.longest_tie > _LONGEST_TIE // 2  # more than a few ways would list
    return estimates


def shaken_once(problem: Problem, inputs: Tensors, returned: Tensors, number: int) -> list[Any]:
    """Return the outputs of one run in which each step is moved by its own error."""
    _run(problem, inputs, None, returned, reader=(tape := Tape()))
    return _run(problem, inputs, None, returned, reader=Shaker(number, iter(tape.operands)))[0]


def _run(
    problem: Problem, inputs: Tensors, grads: Tensors | None, returned: Tensors, **changes: Any
) -> tuple[list[Any], Escapes]:
    integers = [y for y in returned if y is not None and not y.is_floating_point() and y.dtype is not torch.bool]
    arithmetic = replace(problem.forward, returned=integers, escapes=Escapes(), **changes)
    return _evaluated(problem, arithmetic, inputs, grads), arithmetic.escapes


def _evaluated(problem: Problem, arithmetic: Arithmetic, inputs: Tensors, grads: Tensors | None) -> list[Any]:
    leaves, seeds = ([_lift(x, arithmetic) for x in tensors] for tensors in (inputs, grads or ()))
    for x, whole in zip([*leaves, *seeds], [*problem.inputs, *(problem.grad_outputs or ())], strict=False):
        if isinstance(x, BudgetTensor) and x.numel():
            x.memory.sources = Sources(share=x.numel() / whole.numel())  # type: ignore[union-attr]
    live = (x for at, x in enumerate(leaves) if grads and isinstance(x, BudgetTensor) and at not in problem.frozen)
    wanted = [x.requires_grad_() for x in live]
    with _following(arithmetic), torch.set_grad_enabled(bool(wanted)):
        returned = problem.formula(*leaves)
    outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
    estimates = [_lower(y) for y in outputs]
    if not (grads and wanted):
        return estimates
    # Saved values are now read at the backward pass's precision.
    vars(arithmetic).update(
        vars(problem.backward), escapes=arithmetic.escapes, swaps=arithmetic.swaps, reader=arithmetic.reader
    )
    seeded = [(y, g) for y, g in zip(outputs, seeds, strict=True) if g is not None and y.requires_grad]
    with _following(arithmetic):
        ys, gs = [y for y, _ in seeded], [g for _, g in seeded]
        found = torch.autograd.grad(ys, wanted, gs, allow_unused=True) if seeded else [None] * len(wanted)
    gradients = {id(x): torch.zeros_like(x) if dx is None else dx for x, dx in zip(wanted, found, strict=True)}
    return estimates + [_slope_at(x, gradients[id(x)]) if id(x) in gradients else None for x in leaves]


@contextmanager
def _following(arithmetic: Arithmetic) -> Iterator[None]:
    with ExitStack() as stack:
        if arithmetic.sees_dtypes:  # autograd must replay a view, since it cannot find one by its strides here
            stack.enter_context(torch.autograd._force_original_view_tracking(True))
            stack.enter_context(Following(arithmetic))
            stack.enter_context(_refusing_what_raises())
        yield


@contextmanager
def _refusing_what_raises() -> Iterator[None]:
    """Turn an exception in a user's formula into `NoBudgetRule`. The formula did run on plain tensors."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        remedy = f"It runs on plain tensors, but raised {error!r} on the budget's. This is a limit of npu_kit."
        raise NoBudgetRule("the reference", remedy) from error


def _slope_at(x: BudgetTensor, gradient: Tensor) -> Estimate:
    """Return the gradient's estimate, given up where `x` is NaN, Inf or a subnormal that float32 cannot scale."""
    size, slope = x.estimate.value.abs(), _lower(gradient)
    if x.estimate.finite and not (size.numel() and size.min() < TINY32):
        return slope
    slope.undefined = ~(size < math.inf) | ((size < TINY32) & (size > 0))
    return slope.give_up(slope.undefined)


def _lift(x: Tensor | None, arithmetic: Arithmetic) -> Any:
    if x is None or not x.is_floating_point():
        return x.clone() if x is not None and arithmetic.sees_dtypes else x  # a user's formula may write to it
    value = x.detach().to(torch.float64, memory_format=torch.contiguous_format)
    rounding = (
        Rounding.STEP if x.dtype is torch.float64 else arithmetic.inputs if x.element_size() > 2 else Rounding.NONE
    )
    rounding = Rounding.NONE if arithmetic.keeps_float64 else rounding
    lifted = BudgetTensor(Estimate(value, None, rounding), arithmetic, x.dtype if arithmetic.sees_dtypes else None)
    lifted.memory.is_float32_input = arithmetic.spares_float32 and x.element_size() > 2
    return lifted


def _lower(y: Tensor) -> Estimate:
    if not isinstance(y, BudgetTensor):
        return as_estimate(y if y.dtype in (torch.int64, torch.uint64) else y.double())  # float64 would round those
    dtype = y.dtype if y.is_floating_point() and y.element_size() > 1 else torch.float32
    arithmetic, sources = y.arithmetic or Arithmetic(), y.memory.sources
    count = sources.of_16_bits if dtype.itemsize == arithmetic.dtype.itemsize == 2 else sources.of_all
    return replace(y.estimate.as_read_in(dtype, arithmetic), _noise={}, sources=count)
