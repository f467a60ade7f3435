"""Hold a call's results against its op's budget."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import Z_LIMIT, Arithmetic, Escapes, Estimate, Rounding, scaled
from npu_kit.budget.matrix_unit import MatrixUnits
from npu_kit.budget.normwise import Normwise
from npu_kit.budget.reference import PIECE, Axis, Box, Problem
from npu_kit.budget.row_scales import NARROWEST_ROW, wrong_scales
from npu_kit.budget.score import NO_SLACK, Scores, Slack, score
from npu_kit.budget.screening import Cleared, clear
from npu_kit.budget.sensitivity import BLIND
from npu_kit.budget.shaking import When
from npu_kit.budget.tally import Figures, Points, Tally
from npu_kit.budget.threads import torch_threads
from npu_kit.budget.vouching import vouch
from npu_kit.core.pieces import Part, parts, plan
from npu_kit.core.records import Call, Observed, gradient_name
from npu_kit.dtypes import dtype_name
from npu_kit.errors import NoBudgetRule
from npu_kit.ops.op import Float64Steps, Formula, Grade, Inputs

# The budget knows only float32's errors, so they are scaled for float64. That leaves 512 times float64's own, since the
# true value is computed in float64 too.
_TO_FLOAT64 = 2.0**-20
_SCREENED_PIECES = 3  # a smaller call would gain nothing

Observer = Callable[[str, Tensor, Scores], None]  # sees each piece: the tensor's name, what came back, its scores


@dataclass(frozen=True)
class BudgetSettings:
    """The budget that a kernel is held to. From `slack` on, the fields describe a deviation or a suspected fault."""

    require: Grade | None = None
    hf32: bool = False
    autocast: torch.dtype | None = None
    rounds_operands: bool = False
    normwise: bool = False
    float64: Float64Steps | None = None  # which of the formula's steps a kernel must take in float64
    units: MatrixUnits = MatrixUnits()  # of the card
    whole: bool = False  # the call is not cut into pieces
    shaken: When | None = None  # the variances are measured, by running the reference with its roundings shaken
    slack: Slack = NO_SLACK
    every_step: bool = False  # whatever the op marks
    formula: Formula | None = None
    options: dict[str, Any] = field(default_factory=dict)
    arithmetic: dict[str, Any] = field(default_factory=dict)  # fields of `Arithmetic`
    on_input: Callable[[Tensor], Tensor] | None = None
    on_result: Callable[[Tensor, Tensor, bool], Tensor] | None = None  # see `unsaturate`

    def grade(self, call: Call, *, backward: bool) -> Grade:
        if self.autocast:
            return "stepwise"
        return self.require or (call.op.backward_grade if backward else None) or call.op.grade

    def arithmetic_of(self, call: Call, *, backward: bool) -> Arithmetic:
        grade, dtype = self.grade(call, backward=backward), self.coarsest(call.dtype)
        store = dtype if grade == "stepwise" else torch.float32
        step = torch.float32 if call.op.marks_only and not self.every_step else store
        own = call.op.arithmetic
        spares_float32 = own.as_written and self.require == "stepwise" and not (self.every_step or self.autocast)
        arithmetic = replace(
            own,
            step=step,
            store=store,
            escapes=Escapes(),
            dtype=dtype,
            as_written=own.as_written and grade == "stepwise" and not (self.require or self.autocast),
            operands=dtype if self.rounds_operands and dtype.itemsize == 2 else None,
            spares_float32=spares_float32,
            is_by_dtype=spares_float32,
            keeps_float64=self.float64 == "some",
            rounds_inside=own.rounds_inside and grade == "stepwise",
            inputs=Rounding.STORED if self.autocast else Rounding.NONE,
            hf32=self.hf32 and dtype is torch.float32,
            matrix_unit=self.units.of(call.float8_operands or dtype, hf32=self.hf32),
            first_wins=grade == "exact",
            masks_by_product=backward,
        )
        return replace(arithmetic, **self.arithmetic)

    def coarsest(self, dtype: torch.dtype) -> torch.dtype:
        """Return the coarser of a dtype and autocast's: even a float32 result has been through the narrow dtype."""
        if self.autocast is None or not dtype.is_floating_point:
            return dtype
        return max(dtype, self.autocast, key=lambda each: torch.finfo(each).eps)


@dataclass
class Assessment:
    """The figures and points of each tensor: of an output under its name, and of a gradient as `grad x`."""

    figures: dict[str, Figures] = field(default_factory=dict)
    points: dict[str, Points] = field(default_factory=dict)
    in_doubt: bool = False  # the formula branched on a value that a sound kernel may see otherwise
    steps: int = 0  # of the formula, in both passes
    formats: set[torch.dtype] = field(default_factory=set)  # to which the budget lets a kernel round
    longest_product: int = 0  # terms in one sum of a matrix product
    summed: dict[str, int] = field(default_factory=dict)  # the tensors that were added up from pieces, and how many

    @cached_property
    def failing(self) -> list[Figures]:
        """The tensors that fail, the worst first. Outputs come first, since they explain a wrong gradient."""
        return sorted((f for f in self.figures.values() if not f.passed), key=lambda f: (f.is_gradient, -f.max_z))

    @property
    def passed(self) -> bool:
        return not self.failing

    @property
    def judged_share(self) -> float:
        """The share that was judged, of the tensor for which it is smallest."""
        return min((f.judged / f.count for f in self.figures.values() if f.count), default=1.0)


@dataclass(frozen=True)
class Evidence:
    """The tensors behind a result, and the budget that they were held to."""

    call: Call
    observed: Observed
    settings: BudgetSettings
    assessment: Assessment


def _length(axis: Axis, inputs: Inputs) -> int:
    return max(
        (x.shape[at] for x, at in zip(inputs, axis.inputs, strict=True) if x is not None and at is not None), default=1
    )


def problem_of(call: Call, settings: BudgetSettings, *, backward: bool) -> Problem:
    """Describe a call in the terms that the budget needs."""
    op = call.op
    inputs, options = (
        op.separable(call.inputs, call.options) if settings.formula is None else (call.inputs, call.options)
    )
    if settings.on_input:
        inputs = [
            settings.on_input(x) if x is not None and x.is_floating_point() and x.itemsize > 1 else x for x in inputs
        ]
    axes = op.axes(inputs, options)
    rows = math.inf if op.is_pointwise else math.prod(_length(axis, inputs) for axis in axes)
    return Problem(
        partial(op.for_budget(settings.formula or op.formula), **{**options, **settings.options}),
        inputs,
        call.grad_outputs if backward else None,
        call.output_shapes,
        replace(settings.arithmetic_of(call, backward=False), rows=rows),
        replace(settings.arithmetic_of(call, backward=True), rows=rows),
        axes if settings.formula is None and not settings.whole else (),  # a wrong formula may couple any axes
        op.work(inputs, options),
        shaken=settings.shaken,
    )


@torch.inference_mode(False)  # the true gradients come from autograd
def assess(
    call: Call,
    observed: Observed,
    settings: BudgetSettings,
    observer: Observer | None = None,
    *,
    stop_early: bool = False,
) -> Assessment:
    """Score every element of the results against its budget.

    With `stop_early`, the figures end at the first failed element and only `passed` can be relied on.
    Where shaken runs are of no use, the rules' budget stands.
    """
    if settings.shaken:
        with suppress(NoBudgetRule):
            return _assessed(call, observed, settings, observer, stop_early)
    return _assessed(call, observed, replace(settings, shaken=None), observer, stop_early)


@torch.inference_mode(False)
def screened(call: Call, observed: Observed, settings: BudgetSettings, observer: Observer | None) -> Assessment | None:
    """Pass a large call whose results are rounded correctly, with σ for only a few of them. The observer sees those.

    Return None unless that is a clear pass. So the screen changes no verdict, and no figure of a failure.
    """
    if call.op.work(call.inputs, call.options) > _SCREENED_PIECES * PIECE and not settings.float64:
        with suppress(_NeedsBudget):
            found = _assessed(call, observed, settings, observer, stop_early=True, screens=True)
            return found if all(figures.is_clear for figures in found.figures.values()) else None
    return None


class _NeedsBudget(Exception):
    """The screen is of no use for this call."""


def _assessed(
    call: Call,
    observed: Observed,
    settings: BudgetSettings,
    observer: Observer | None,
    stop_early: bool,
    screens: bool = False,
) -> Assessment:
    problem = problem_of(call, settings, backward=observed.grads is not None)
    frozen = [at for at, grad in enumerate(observed.grads or ()) if grad is None]
    problem = replace(problem, frozen=frozen, returned=observed.outputs)
    results = observed.results
    tallies = _tallies(call, problem, settings, results)
    cut, has_known_rows = plan(problem), call.op.has_known_rows and not settings.shaken
    if screens and (cut.count < _SCREENED_PIECES or cut.summed.keys() & tallies.keys()):
        raise _NeedsBudget
    normwise = _normwise(call, problem) if settings.normwise else None

    def scored(part: Part) -> tuple[Tally, Box, Tensor, Scores] | None:
        if (tally := tallies.get(part.position)) is None:
            return None
        got = results[part.position][part.box]
        if settings.on_result:
            got = settings.on_result(got, part.estimate.value, len(call.inputs) == 1 and not tally.figures.is_gradient)
        exact = settings.grade(call, backward=tally.figures.is_gradient) == "exact"
        if part.estimate.value.shape != got.shape:  # the shape depends on values, and float64 sees them otherwise
            raise NoBudgetRule(f"a choice that rounding decides, on which the shape of {tally.figures.name} depends")
        tally.most_rows = min(tally.most_rows, math.inf if has_known_rows else part.estimate.sources)

        def against(truth: Estimate) -> Scores:
            truth = normwise.widened(truth, is_gradient=tally.figures.is_gradient) if normwise else truth
            if settings.float64 == "all":
                truth = replace(truth, variance=scaled(truth.variance, _TO_FLOAT64**2), _noise={})
            return score(got, truth, exact=exact, slack=settings.slack, dtype=tally.dtype)

        scores = against(part.estimate)
        vouch(scores, part.estimate, tally.dtype, settings.slack, part.other, against, settings.shaken == "always")
        if narrow := _may_hide_a_row_factor(problem, settings, tally.figures, got, scores):
            scores.scaled_rows = len(wrong_scales(scores, got.shape[-1], narrow, part.other))
        return tally, part.box, got, scores

    def screen(part: Part) -> Cleared | None:
        got = results[part.position][part.box] if part.position in tallies else torch.empty(0)
        return clear(part.position, got, part.estimate) if got.numel() else Cleared(part.position, 0, 0)

    cores, is_large = torch.get_num_threads(), problem.work > 4 * PIECE
    # A user's formula may not be safe to run in several threads.
    small = cut.work <= 2 * PIECE and not (is_large and problem.forward.sees_dtypes)
    threads = cores if small and is_large else 1
    pieces = parts(problem, cut, scored, threads, screen if screens else None)
    with torch_threads(1 if small else cores), torch.autocast("cpu", enabled=False), closing(pieces):
        for found in filter(None, pieces):
            if isinstance(found, Cleared):
                if found.elements:
                    tallies[found.position].add_cleared(found)
                continue
            tally, box, got, scores = found
            if screens and not tally.figures.count and not clear(0, got, Estimate(scores.want.view(got.shape))):
                raise _NeedsBudget
            if observer:
                observer(tally.figures.name, got, scores)
            tally.add(box, got.shape, scores)
            if stop_early and tally.figures.failed:
                break
    noted = problem.forward.escapes
    formats = noted.formats | {settings.coarsest(torch.float32)}
    assessment = Assessment({}, {}, noted.in_doubt, noted.steps, formats, noted.longest_product)
    assessment.summed = {call.result_names[at]: cut.count for at in cut.summed.keys() & tallies.keys()}
    of_first_input = tallies.get(len(call.output_shapes))
    among = BLIND * max((tally.rms for tally in tallies.values() if tally.figures.is_gradient), default=0)
    for tally in tallies.values():
        # A sum over all the rows has no more independent errors than there are rows.
        if tally.figures.is_gradient and tally is not of_first_input and has_known_rows:
            tally.most_rows = of_first_input.independent_rows if of_first_input else 1
        assessment.figures[tally.figures.name] = tally.figures
        assessment.points[tally.figures.name] = points = tally.finish(among * tally.figures.is_gradient)
        if screens or not stop_early:
            points.inputs = _inputs_at(call, tally.figures, points.index)
    return assessment


def _may_hide_a_row_factor(
    problem: Problem, settings: BudgetSettings, figures: Figures, got: Tensor, scores: Scores
) -> torch.dtype | None:
    """Return the 16-bit dtype to which a reference rounds, if it scales rows by their sums as a norm does.

    After a matrix product a row's elements share their errors, so its scale says no more than they do.
    """
    noted = problem.forward.escapes
    is_like_a_norm = problem.forward.as_written and noted.has_sums and not noted.longest_product
    is_plain = not (figures.is_gradient or settings.slack or settings.normwise) and got.is_floating_point()
    if not (is_like_a_norm and is_plain and got.numel() and got.shape[-1:] >= (NARROWEST_ROW,)):
        return None
    narrow = next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in noted.formats), None)
    return narrow if got.itemsize > 1 and scores.z.max() <= Z_LIMIT else None


def _normwise(call: Call, problem: Problem) -> Normwise:
    """Return the normwise budget of a call.

    No scan is longer than the inputs' longest axis. An input that is nowhere positive is taken for log decays.
    """
    own = call.run_plainly(partial(call.op.formula, **call.options), None).outputs if problem.grad_outputs else ()
    pairs = zip(own, problem.grad_outputs or (), strict=True)
    flow = sum((y.double() * g).nan_to_num(0.0, 0.0, 0.0).square().sum().item() for y, g in pairs if g is not None)
    arithmetic = problem.forward
    narrow = arithmetic.operands or (
        arithmetic.step if arithmetic.spares_float32 and call.dtype.itemsize == 2 else None
    )
    floats = (x.float() for x in call.inputs if x is not None and x.is_floating_point() and x.numel())
    decay = max([1.0, *(-x.clamp_min(-20).mean().item() for x in floats if (x <= 0).all())])
    return Normwise(max((n for x in call.tensors for n in x.shape), default=1), decay, narrow, flow)


def _tallies(call: Call, problem: Problem, settings: BudgetSettings, results: list[Any]) -> dict[int, Tally]:
    """Return an empty tally for each result that is present, by its position."""
    axes, outputs = call.op.axes(problem.inputs, call.options), len(call.output_shapes)
    # An element that cancels to nearly nothing is still judged, if its budget is a few roundings of what went in.
    share = min(1 / 8, 64 * torch.finfo(settings.coarsest(call.dtype)).eps)
    sizes = [
        min(1.0, max(map(_typical_size, given), default=0) or 1) for given in (call.inputs, call.grad_outputs or ())
    ]
    tallies = {}
    for position, (name, result) in enumerate(zip(call.result_names, results, strict=False)):
        if result is not None:
            places = (
                range(result.dim())
                if call.op.is_pointwise or settings.shaken
                else [(*a.outputs, *a.inputs)[position] for a in axes]
            )
            rows = [place for place in places if place is not None]
            rows = rows or list(range(result.dim() * (position > outputs)))  # the gradient of a weight, by element
            figures = Figures(name, position >= outputs, dtype_name(result.dtype), tuple(result.shape))
            is_wide = settings.require is None and call.is_widened_loss(name, result)
            dtype = settings.coarsest(call.dtype if is_wide else result.dtype)
            dtype = torch.float32 if dtype is torch.float64 and settings.float64 != "all" else dtype
            tallies[position] = Tally(figures, dtype, rows, share * sizes[figures.is_gradient], settings.slack)
            tallies[position].is_deep = (bool(settings.shaken) or not call.op.has_known_rows) and dtype in (
                torch.float16,
                torch.bfloat16,
            )
            if not call.op.may_cancel:  # a small loss, say, has not cancelled
                tallies[position].cancels_below = sizes[1] / 8 if figures.is_gradient else 0
    return tallies


def _typical_size(x: Tensor | None) -> float:
    if x is None or not x.is_floating_point() or not x.numel():
        return 0.0
    while x.numel() > 4096:
        x = x.narrow(longest := int(np.argmax(x.shape)), 0, math.ceil(x.shape[longest] / 8))
    return x.double().abs().nan_to_num_(0.0).max().item()


def _inputs_at(call: Call, figures: Figures, index: np.ndarray) -> dict[str, np.ndarray]:
    """Return the values at these indices of up to four inputs that have the result's shape."""
    operands = call.op.operands(call.inputs, call.options)
    if figures.is_gradient:
        own = call.names[call.result_names.index(figures.name) - len(call.op.output_names)]
        upstream = zip(call.op.output_names, call.grad_outputs or (), strict=False)
        operands = {own: operands[own], **operands, **{gradient_name(name): g for name, g in upstream if g is not None}}
    at = tuple(torch.from_numpy(index).T)
    alike = {name: x for name, x in operands.items() if x.shape == figures.shape and len(index)}
    return {name: x[at].double().cpu().numpy().reshape(-1) for name, x in list(alike.items())[:4]}
