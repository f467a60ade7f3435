"""Run a formula in float64, piece by piece, for the true values and their variances."""

import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.adding import Terms, drift_of
from npu_kit.budget.estimate import TINY32, Arithmetic, Escapes, Estimate, Rounding, as_estimate
from npu_kit.budget.following import Following
from npu_kit.budget.sums import with_shared
from npu_kit.budget.tensor import BudgetTensor
from npu_kit.budget.threads import map_ahead

PIECE = 2**19  # elements: enough to hide Python's overhead, few enough to stay in the cache
_LONGEST_TIE = 8  # equal values, of which each is tried at every rank: a run for each
_KEPT_TERMS = 2**23  # of a sum over pieces. With more, its drift is not measured but taken at its worst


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


Box = tuple[slice, ...]
Tensors = Sequence[Tensor | None]


@dataclass(frozen=True)
class Part:
    """The truth about one box of one result. Gradients are numbered after the outputs, in the order of the inputs."""

    position: int
    box: Box
    estimate: Estimate


def evaluate(problem: Problem, inputs: Tensors, grads: Tensors | None, returned: Tensors = ()) -> list[Any]:
    """Return estimates of the outputs, then of each input's gradient (None for an input that has none).

    Where a near tie decides more than the budget can follow, as the tokens that an expert gets, the formula is run with
    such ties the other way. What changes is not judged, and the rest is.
    """
    integers = [y for y in returned if y is not None and not y.is_floating_point() and y.dtype is not torch.bool]
    arithmetic = replace(problem.forward, returned=integers, escapes=Escapes())
    estimates, escapes = _evaluated(problem, arithmetic, inputs, grads), arithmetic.escapes
    if escapes.has_ties and (escapes.in_doubt or escapes.lost_track):

        def run(swaps: int, noted: Escapes) -> list[Any]:
            return _evaluated(
                problem, replace(problem.forward, returned=integers, escapes=noted, swaps=swaps), inputs, grads
            )

        settled = run(-1, noted := Escapes())
        ways = range(min(noted.longest_tie, _LONGEST_TIE) + 1 if noted.longest_tie > 2 else 2)
        alike = [
            each for each in zip(settled, *(run(way, Escapes()) for way in ways), strict=False) if each[0] is not None
        ]
        if all(len({estimate.value.shape for estimate in each}) == 1 for each in alike):
            estimates, escapes = settled, noted
            for own, *rest in alike:
                for other in (each.value for each in rest):
                    differs = ~own.value.isclose(other, 1e-9, 0, True)
                    own.may_be(other, differs).give_up(differs)
    problem.forward.escapes.in_doubt |= escapes.in_doubt
    return estimates


def _evaluated(problem: Problem, arithmetic: Arithmetic, inputs: Tensors, grads: Tensors | None) -> list[Any]:
    leaves, seeds = ([_lift(x, arithmetic) for x in tensors] for tensors in (inputs, grads or ()))
    live = (x for at, x in enumerate(leaves) if grads and isinstance(x, BudgetTensor) and at not in problem.frozen)
    wanted = [x.requires_grad_() for x in live]
    with _following(arithmetic), torch.set_grad_enabled(bool(wanted)):
        returned = problem.formula(*leaves)
    outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
    estimates = [_lower(y) for y in outputs]
    if not (grads and wanted):
        return estimates
    # Saved values are now read at the backward pass's precision.
    vars(arithmetic).update(vars(problem.backward), escapes=arithmetic.escapes, swaps=arithmetic.swaps)
    seeded = [(y, g) for y, g in zip(outputs, seeds, strict=True) if g is not None and y.requires_grad]
    with _following(arithmetic):
        ys, gs = [y for y, _ in seeded], [g for _, g in seeded]
        found = torch.autograd.grad(ys, wanted, gs, allow_unused=True) if seeded else [None] * len(wanted)
    gradients = {id(x): torch.zeros_like(x) if dx is None else dx for x, dx in zip(wanted, found, strict=True)}
    return estimates + [_slope_at(x, gradients[id(x)]) if id(x) in gradients else None for x in leaves]


@contextmanager
def _following(arithmetic: Arithmetic) -> Iterator[None]:
    with ExitStack() as stack:
        if arithmetic.is_users:  # autograd must replay a view, since it cannot find one by its strides here
            stack.enter_context(torch.autograd._force_original_view_tracking(True))
            stack.enter_context(Following(arithmetic))
        yield


def _slope_at(x: BudgetTensor, gradient: Tensor) -> Estimate:
    """Return the gradient's estimate, given up where `x` is NaN, Inf or a subnormal that float32 cannot scale."""
    size = x.estimate.value.abs()
    return _lower(gradient).give_up(~(size < math.inf) | ((size < TINY32) & (size > 0)))


def _lift(x: Tensor | None, arithmetic: Arithmetic) -> Any:
    if x is None or not x.is_floating_point():
        return x.clone() if x is not None and arithmetic.is_users else x  # a user's formula may write to it
    value = x.detach().to(torch.float64, memory_format=torch.contiguous_format)
    rounding = (
        Rounding.STEP if x.dtype is torch.float64 else arithmetic.inputs if x.element_size() > 2 else Rounding.NONE
    )
    return BudgetTensor(Estimate(value, None, rounding), arithmetic, x.dtype if arithmetic.is_users else None)


def _lower(y: Tensor) -> Estimate:
    if not isinstance(y, BudgetTensor):
        return as_estimate(y if y.dtype in (torch.int64, torch.uint64) else y.double())  # float64 would round those
    dtype = y.dtype if y.is_floating_point() and y.element_size() > 1 else torch.float32
    arithmetic, sources = y.arithmetic or Arithmetic(), y.memory.sources
    count = sources.of_16_bits if dtype.itemsize == arithmetic.dtype.itemsize == 2 else sources.of_all
    return replace(y.estimate.as_read_in(dtype, arithmetic), _noise={}, sources=count)


def _cut_of(axis: Axis, problem: Problem) -> tuple[int, list[int | None]]:
    """Into how many equal slices the axis can be cut, and its place in the inputs that do not broadcast over it."""
    places = [
        None if x is None or place is None or x.shape[place] == 1 else place
        for x, place in zip(problem.inputs, axis.inputs, strict=True)
    ]
    lengths = [x.shape[at] for x, at in zip(problem.inputs, places, strict=True) if x is not None and at is not None]
    return math.gcd(*lengths) if lengths else 1, places  # the gcd keeps a group of heads with its key


@dataclass
class Plan:
    """For each axis that is cut: its places in inputs and outputs, its slices, and how many make a piece."""

    work: float
    cuts: list[tuple[Sequence[int | None], Sequence[int | None], int, int]] = field(default_factory=list)
    shared: dict[int, int] = field(default_factory=dict)  # input -> how many slices add to its gradient
    summed: dict[int, int] = field(default_factory=dict)  # output -> how many slices add to it


def plan(problem: Problem, piece: int = PIECE) -> Plan:
    result = Plan(problem.work)
    sizes = [0.0 if x is None or not x.is_floating_point() else x.numel() for x in problem.inputs]
    for axis in problem.axes:
        slices, places = _cut_of(axis, problem)
        # Every piece reads the shared inputs again, so a piece should not be much smaller than they are.
        target = max(piece, 2 * sum(size for size, at in zip(sizes, places, strict=True) if at is None))
        if slices <= 1 or result.work <= target:
            continue
        step = max(1, int(slices * target / result.work))
        result.cuts.append((places, axis.outputs, slices, step))
        result.work *= step / slices
        for position in (position for position, at in enumerate(axis.outputs) if at is None):
            result.summed[position] = result.summed.get(position, 1) * slices
        for position, at in enumerate(places):
            if at is None:
                result.shared[position] = result.shared.get(position, 1) * slices
            else:
                sizes[position] *= step / slices
    return result


def _boxes(problem: Problem, cut: Plan) -> Iterator[tuple[list[Box], list[Box]]]:
    shapes = [() if x is None else x.shape for x in problem.inputs] + list(problem.output_shapes)
    for starts in itertools.product(*(range(0, slices, step) for *_, slices, step in cut.cuts)):
        boxes = [[slice(0, length) for length in shape] for shape in shapes]
        for start, (of_inputs, of_outputs, slices, step) in zip(starts, cut.cuts, strict=True):
            for box, shape, at in zip(boxes, shapes, (*of_inputs, *of_outputs), strict=True):
                if at is not None:
                    unit = shape[at] // slices
                    box[at] = slice(start * unit, min(start + step, slices) * unit)
        whole = [tuple(box) for box in boxes]
        yield whole[: len(problem.inputs)], whole[len(problem.inputs) :]


class _SumOfPieces:
    """A result to which every piece adds, such as the gradient of an input that all of them read."""

    def __init__(self, shape: Sequence[int], count: int) -> None:
        self.count, self.pieces = count, 0
        self.value, self.variance, self.squares, self.sizes = torch.zeros((4, *shape), dtype=torch.float64)
        self._terms: list[Tensor] | None = [] if math.prod(shape) * count <= _KEPT_TERMS else None

    def add(self, box: Box, share: Estimate) -> None:
        if self._terms is not None and share.terms is not None and share.value.shape == self.value.shape:
            self._terms.append(share.terms.reshape(*self.value.shape, -1))
        else:
            self._terms = None
        self.pieces += 1
        self.value[box] += share.value
        self.squares[box] += share.square
        self.sizes[box] += share.tame.abs()
        if share.variance is not None:
            self.variance[box] += share.variance

    def parts(self, position: int, arithmetic: Arithmetic) -> Iterator[Part]:
        whole = tuple(slice(0, length) for length in self.value.shape)
        long = next((axis for axis, length in enumerate(self.value.shape) if length > 1), None)
        boxes = [whole]
        if long is not None:
            step = max(1, self.value.shape[long] * PIECE // max(self.value.numel(), 1))
            boxes = [(*whole[:long], slice(i, i + step), *whole[long + 1 :]) for i in range(0, whole[long].stop, step)]
        for box in boxes:
            result = Estimate(self.value[box], None, Rounding.STEP)
            of_pieces = with_shared(
                self.variance[box], self.squares[box], result.square, self.count, each=self.count / max(self.pieces, 1)
            )
            terms = Terms(self.count, result.square, self.squares[box], self.sizes[box])
            if self._terms:
                rows = torch.cat([some[box] for some in self._terms], -1)
                terms.sizes, terms.measure = rows.abs().sum(-1), partial(drift_of, rows, rescaled=True)
            yield Part(position, box, terms.widen(result, arithmetic, of_pieces))


def parts(
    problem: Problem, cut: Plan, then: Callable[[Part], Any] = lambda part: part, threads: int = 1
) -> Generator[Any, None, None]:
    """`then` of the truth about every element of every result, each exactly once."""
    shapes = [*problem.output_shapes, *(() if x is None else x.shape for x in problem.inputs)]
    counts = cut.summed | {len(problem.output_shapes) + source: count for source, count in cut.shared.items()}

    def piece(sides: tuple[list[Box], list[Box]]) -> tuple[list[Any], list[Part]]:
        input_boxes, output_boxes = sides
        grads = problem.grad_outputs and cropped(problem.grad_outputs, output_boxes)
        returned = problem.returned and cropped(problem.returned, output_boxes)
        truths = evaluate(problem, cropped(problem.inputs, input_boxes), grads, returned)
        estimates = zip(output_boxes + input_boxes, truths, strict=False)
        found = [Part(position, *pair) for position, pair in enumerate(estimates) if pair[1] is not None]
        return [then(part) for part in found if part.position not in counts], [p for p in found if p.position in counts]

    sums: dict[int, _SumOfPieces] = {}
    many_results = 4 * max(map(math.prod, problem.output_shapes)) > problem.work
    for finished, shares in map_ahead(piece, _boxes(problem, cut), threads, busy=many_results):
        yield from finished
        for share in shares:
            if share.position not in sums:
                sums[share.position] = _SumOfPieces(shapes[share.position], counts[share.position])
            sums[share.position].add(share.box, share.estimate)
    for position, summed in sums.items():
        yield from map(then, summed.parts(position, problem.backward))


def cropped(tensors: Sequence[Any], sides: Sequence[Box]) -> list[Any]:
    return [None if x is None else x[box] for x, box in zip(tensors, sides, strict=True)]
