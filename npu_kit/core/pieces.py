"""Evaluate a large call piece by piece, so that memory stays flat."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.adding import Terms, drift_of
from npu_kit.budget.estimate import EPS32, Arithmetic, Estimate, Rounding, as_estimate
from npu_kit.budget.reference import PIECE, Box, Problem, Tensors, evaluate, shaken_once, with_choices
from npu_kit.budget.sums import with_shared
from npu_kit.budget.threads import map_ahead
from npu_kit.budget.vouching import AT_THE_LIMIT, NO_OVERFLOW, OWN_RUN, SHAKEN
from npu_kit.core.runner import run
from npu_kit.core.slicing import Cut, Rows, box_of, cuts_of, shapes_of, take_from
from npu_kit.dtypes import DTYPES
from npu_kit.errors import NoBudgetRule

_KEPT_TERMS = 2**23  # of a sum over pieces. With more, its drift is not measured but taken at its worst
_LEAST_SAMPLES, _SAMPLE_GAP = 4, 32  # beside a screen, so many pieces are sampled, and at most so far apart


@dataclass(frozen=True)
class Part:
    """The truth about one box of one result."""

    position: int  # the outputs count first, and then the inputs' gradients
    box: Box
    estimate: Estimate
    other: Callable[[int], Estimate | None] = lambda way: None  # what else it could rightly be: see `vouching`


@dataclass
class Plan:
    """How a call is cut into pieces."""

    work: float  # elements in the largest intermediate of one piece
    steps: dict[Cut, int] = field(default_factory=dict)  # how many slices of an axis make a piece
    summed: dict[int, int] = field(default_factory=dict)  # a result's position -> how many slices add to it

    @property
    def count(self) -> int:
        return math.prod(math.ceil(cut.slices / step) for cut, step in self.steps.items())

    def pieces(self) -> Iterator[dict[Cut, slice]]:
        sides = ([slice(at, min(at + n, c.slices)) for at in range(0, c.slices, n)] for c, n in self.steps.items())
        return (dict(zip(self.steps, each, strict=True)) for each in itertools.product(*sides))


def plan(problem: Problem, piece: int = PIECE) -> Plan:
    """Cut one axis after another, until a piece has about `piece` elements."""
    result, outputs = Plan(problem.work), len(problem.output_shapes)
    sizes = [0.0] * outputs + [0.0 if x is None or not x.is_floating_point() else x.numel() for x in problem.inputs]
    for cut in cuts_of(problem.axes, shapes_of(problem.output_shapes, problem.inputs)):
        # Every piece reads the shared inputs again, so a piece should not be much smaller than they are.
        target = max(piece, 2 * sum(size for size, at in zip(sizes, cut.places, strict=True) if at is None))
        if result.work <= target:
            continue
        step = result.steps[cut] = max(1, int(cut.slices * target / result.work))
        result.work *= step / cut.slices
        for position, at in enumerate(cut.places):
            if at is None:
                result.summed[position] = result.summed.get(position, 1) * cut.slices
            else:
                sizes[position] *= step / cut.slices
    return result


def parts(
    problem: Problem,
    cut: Plan,
    then: Callable[[Part], Any] = lambda part: part,
    threads: int = 1,
    screen: Callable[[Part], Any] | None = None,
) -> Generator[Any, None, None]:
    """Yield `then` of the truth about every element of every result, each exactly once.

    With a `screen`, most pieces first get only their true values. If it clears all of a piece's parts, what it
    returned is yielded for them. A sample of the rows, the first among them, always gets its budget.
    """
    shapes = shapes_of(problem.output_shapes, problem.inputs)
    only_values = problem.with_arithmetic(values_only=True) if screen else problem

    def parts_of(problem: Problem, rows: Rows) -> list[Part]:
        inputs = take_from(problem.inputs, rows, len(problem.output_shapes))
        grads = problem.grad_outputs and take_from(problem.grad_outputs, rows)
        returned = take_from(problem.returned, rows)
        way_of = partial(_other_way, problem, inputs, grads, returned)
        kept = cache(way_of)  # only the ways that every result may ask for, to save memory

        def other(at: int, shape: torch.Size, way: int) -> Estimate | None:
            estimate = dict(enumerate((way_of if way > 0 else kept)(way))).get(at)
            return estimate if estimate and estimate.value.shape == shape else None

        truths = enumerate(evaluate(problem, inputs, grads, returned))
        return [Part(at, box_of(shapes[at], at, rows), y, partial(other, at, y.value.shape)) for at, y in truths if y]

    def piece(job: tuple[Rows, bool]) -> tuple[list[Any], list[Part]]:
        rows, is_sampled = job
        if screen and not is_sampled and all(cleared := list(map(screen, parts_of(only_values, rows)))):
            return cleared, []
        found = parts_of(problem, rows)
        return [then(p) for p in found if p.position not in cut.summed], [p for p in found if p.position in cut.summed]

    jobs = _with_sample(cut) if screen else ((rows, False) for rows in cut.pieces())
    yield from piece(next(jobs))[0] if screen else ()  # it may show that the screen is of no use
    sums: dict[int, _SumOfPieces] = {}
    many_results = 4 * max(map(math.prod, problem.output_shapes)) > problem.work and not screen
    for finished, shares in map_ahead(piece, jobs, threads, busy=many_results):
        yield from finished
        while shares:  # a share may be as large as a model's weight, so it is let go at once
            share = shares.pop(0)
            if share.position not in sums:
                sums[share.position] = _SumOfPieces(shapes[share.position], cut.summed[share.position])
            sums[share.position].add(share.box, share.estimate)
            del share
    for position, summed in sums.items():
        yield from map(then, summed.parts(position, problem.backward.over_rows()))


def _with_sample(cut: Plan) -> Iterator[tuple[Rows, bool]]:
    """Yield the pieces, and whether each belongs to the sample. That is the first rows of a few, evenly spread."""
    gap = min(_SAMPLE_GAP, (cut.count - 1) / (_LEAST_SAMPLES - 1))
    sampled = {round(gap * number) for number in range(int((cut.count - 1) / gap + 1.5))}
    for number, rows in enumerate(cut.pieces()):
        if number in sampled:
            axis = max(rows, key=lambda each: rows[each].stop - rows[each].start)
            start, stop = rows[axis].start, rows[axis].stop
            middle = start + math.ceil((stop - start) / 8)
            yield rows | {axis: slice(start, middle)}, True
            rows = rows | {axis: slice(middle, stop)}
        if all(side.start < side.stop for side in rows.values()):
            yield rows, False


def _other_way(problem: Problem, inputs: Tensors, grads: Tensors | None, returned: Tensors, way: int) -> list[Any]:
    """Return the results under other choices, or as torch gives them in the budget's dtypes. Empty if that fails."""
    with suppress(NoBudgetRule if way != OWN_RUN else Exception):
        if way <= SHAKEN:
            return shaken_once(problem, inputs, returned, SHAKEN - way)
        if way == NO_OVERFLOW:
            return evaluate(problem.with_arithmetic(never_overflows=True), inputs, grads, returned)
        if way == AT_THE_LIMIT:
            inputs = [x.nan_to_num(math.nan) if x is not None and x.dtype in DTYPES.values() else x for x in inputs]
        if way != OWN_RUN:
            return with_choices(problem, inputs, grads, returned, max(way, 0))
        widened = DTYPES.values() if not problem.forward.as_written and problem.forward.step is torch.float32 else ()
        copies = [x if x is None else x.to(torch.float32 if x.dtype in widened else x.dtype, copy=True) for x in inputs]
        for at, x in enumerate(copies):
            if grads and x is not None and x.is_floating_point() and at not in problem.frozen:
                x.requires_grad_()
        outputs, found = run(problem.formula, copies, (lambda _: grads) if grads else None)
        return [y if y is None else as_estimate(y.detach()) for y in (*outputs, *(found or ()))]
    return []


class _SumOfPieces:
    """A result to which every piece adds, such as the gradient of an input that all of them read."""

    def __init__(self, shape: Sequence[int], count: int) -> None:
        self.count, self.pieces, self.sources = count, 0, math.inf
        self.length = 0  # of the whole sum, where the shares tell. A slice may hold many terms
        self.value, self.variance, self.squares, self.sizes = torch.zeros((4, *shape), dtype=torch.float64)
        self.bias: Tensor | None = None  # of a matrix unit, with the sign of each piece's share
        self._terms: list[Tensor] | None = [] if math.prod(shape) * count <= _KEPT_TERMS else None

    def add(self, box: Box, share: Estimate) -> None:
        terms = share.terms if share.value.shape == self.value.shape else None
        self.length += 0 if terms is None else terms.shape[-1]
        if self._terms is not None and terms is not None and self.length * self.value.numel() <= _KEPT_TERMS:
            self._terms.append(terms.reshape(*self.value.shape, -1))
        else:
            self._terms = None
        self.pieces, self.sources = self.pieces + 1, min(self.sources, share.sources)
        self.value[box] += share.value
        self.squares[box] += share.square
        self.sizes[box] += share.tame.abs() if share.sizes is None else share.sizes
        if share.variance is not None:
            self.variance[box] += share.variance
        if share.bias is not None:
            self.bias = torch.zeros_like(self.value) if self.bias is None else self.bias
            self.bias[box] += share.bias * share.tame.sign()

    def parts(self, position: int, arithmetic: Arithmetic) -> Iterator[Part]:
        whole = tuple(slice(0, length) for length in self.value.shape)
        long = next((axis for axis, length in enumerate(self.value.shape) if length > 1), None)
        boxes = [whole]
        if long is not None:
            step = max(1, self.value.shape[long] * PIECE // max(self.value.numel(), 1))
            boxes = [(*whole[:long], slice(i, i + step), *whole[long + 1 :]) for i in range(0, whole[long].stop, step)]
        for box in boxes:
            result = Estimate(self.value[box], None, Rounding.STEP, sources=self.sources)
            of_pieces = with_shared(
                self.variance[box], self.squares[box], result.square, self.count, each=self.count / max(self.pieces, 1)
            )
            if self.bias is not None:  # in one accumulator, each term meets a sum that is so many times as large
                of_pieces = of_pieces + (self.bias[box] * self.pieces).square()
            terms = Terms(self.count, result.square, self.squares[box], self.sizes[box])
            if self._terms:
                rows = torch.cat([some[box] for some in self._terms], -1)
                terms.count, terms.measure = self.length, partial(drift_of, rows, rescaled=True)
            elif self.length > self.count:  # the random part of adding them all in one accumulator
                of_pieces = of_pieces + result.square * (self.length / 24 * EPS32**2)
            yield Part(position, box, terms.widen(result, arithmetic, of_pieces))
