"""Hold a call's results against its op's budget."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import Arithmetic
from npu_kit.budget.reference import PIECE, Box, Part, Problem, parts, plan
from npu_kit.budget.score import Scores, score
from npu_kit.budget.tally import Figures, Points, Tally
from npu_kit.call import Call, Observed
from npu_kit.dtypes import dtype_name
from npu_kit.ops.op import Formula, Grade
from npu_kit.threads import torch_threads

Observer = Callable[[str, Tensor, Scores], None]  # sees each piece: the tensor's name, what came back, its scores


@dataclass(frozen=True)
class Standard:
    """What a kernel is held to. Beyond `require` and `hf32`, the fields spell a deviation or a suspected fault."""

    require: Grade | None = None
    hf32: bool = False
    every_step: bool = False  # whatever the op marks
    formula: Formula | None = None
    options: dict[str, Any] = field(default_factory=dict)
    arithmetic: dict[str, Any] = field(default_factory=dict)  # fields of `Arithmetic`
    on_input: Callable[[Tensor], Tensor] | None = None
    on_result: Callable[[Tensor, Tensor], Tensor] | None = None  # (what came back, the truth) -> what to judge

    def grade(self, call: Call, *, backward: bool) -> Grade:
        return self.require or (call.op.backward_grade if backward else None) or call.op.grade

    def arithmetic_of(self, call: Call, *, backward: bool) -> Arithmetic:
        store = call.dtype if self.grade(call, backward=backward) == "stepwise" else torch.float32
        step = torch.float32 if call.op.marks_only and not self.every_step else store
        return replace(Arithmetic(step, store, hf32=self.hf32 and call.dtype is torch.float32), **self.arithmetic)


@dataclass
class Assessment:
    """By tensor: an output under its name, a gradient as `grad x`."""

    figures: dict[str, Figures] = field(default_factory=dict)
    points: dict[str, Points] = field(default_factory=dict)

    @cached_property
    def failing(self) -> list[Figures]:
        """Outputs before gradients, since a wrong output explains a wrong gradient; then the worst first."""
        return sorted((f for f in self.figures.values() if not f.passed), key=lambda f: (f.is_gradient, -f.max_z))

    @property
    def passed(self) -> bool:
        return not self.failing

    @property
    def judged_share(self) -> float:
        count = sum(figures.count for figures in self.figures.values())
        return sum(figures.judged for figures in self.figures.values()) / count if count else 1.0


def problem_of(call: Call, standard: Standard, *, backward: bool) -> Problem:
    op = call.op
    inputs, options = (
        op.separable(call.inputs, call.options) if standard.formula is None else (call.inputs, call.options)
    )
    if standard.on_input:
        inputs = [standard.on_input(x) if x is not None and x.is_floating_point() else x for x in inputs]
    return Problem(
        partial(op.for_budget(standard.formula or op.formula, call.inputs), **{**options, **standard.options}),
        inputs,
        call.grad_outputs if backward else None,
        call.output_shapes,
        standard.arithmetic_of(call, backward=False),
        standard.arithmetic_of(call, backward=True),
        op.axes(inputs, options) if standard.formula is None else (),  # a wrong formula may couple any axes
        op.work(inputs, options),
    )


@torch.inference_mode(False)  # the true gradients come from autograd
def assess(
    call: Call, observed: Observed, standard: Standard, observer: Observer | None = None, *, stop_early: bool = False
) -> Assessment:
    """With `stop_early`, the figures end at the first failed element and only `passed` can be relied on."""
    problem = problem_of(call, standard, backward=observed.grads is not None)
    problem = replace(problem, frozen=[at for at, grad in enumerate(observed.grads or ()) if grad is None])
    results = [*observed.outputs, *(observed.grads or ())]
    tallies = _tallies(call, problem, results)
    cut = plan(problem)

    def scored(part: Part) -> tuple[Tally, Box, Tensor, Scores] | None:
        if (tally := tallies.get(part.position)) is None:
            return None
        got = results[part.position][part.box]
        if standard.on_result:
            got = standard.on_result(got, part.estimate.value)
        exact = standard.grade(call, backward=tally.figures.is_gradient) == "exact"
        return tally, part.box, got, score(got, part.estimate, exact=exact)

    cores, small = torch.get_num_threads(), cut.work <= 2 * PIECE
    threads = cores if small and problem.work > 4 * PIECE else 1
    pieces = parts(problem, cut, scored, threads)
    with torch_threads(1 if small else cores), torch.autocast("cpu", enabled=False), closing(pieces):
        for tally, box, got, scores in filter(None, pieces):
            if observer:
                observer(tally.figures.name, got, scores)
            tally.add(box, got.shape, scores)
            if stop_early and tally.figures.failed:
                break
    assessment = Assessment()
    for tally in tallies.values():
        assessment.figures[tally.figures.name] = tally.figures
        assessment.points[tally.figures.name] = points = tally.finish()
        if not stop_early:
            points.inputs = _inputs_at(call, tally.figures, points.index)
    return assessment


def _tallies(call: Call, problem: Problem, results: list[Any]) -> dict[int, Tally]:
    names = [*call.op.output_names, *(f"grad {name}" for name in call.names)]
    axes, outputs = call.op.axes(problem.inputs, call.options), len(call.output_shapes)
    # An element that cancels to nearly nothing is still judged, if its budget is small beside the inputs.
    input_scale = min(1.0, max(map(_typical_size, call.inputs))) / 8
    tallies = {}
    for position, (name, result) in enumerate(zip(names, results, strict=False)):
        if result is not None:
            places = [(*axis.outputs, *axis.inputs)[position] for axis in axes]
            rows = [place for place in places if place is not None]
            figures = Figures(name, position >= outputs, dtype_name(result.dtype), tuple(result.shape))
            tallies[position] = Tally(figures, result.dtype, rows, input_scale)
    return tallies


def _typical_size(x: Tensor | None) -> float:
    if x is None or not x.is_floating_point() or not x.numel():
        return 0.0
    while x.numel() > 4096:
        x = x.narrow(longest := int(np.argmax(x.shape)), 0, math.ceil(x.shape[longest] / 8))
    return x.abs().nan_to_num_(0.0).max().item()


def _inputs_at(call: Call, figures: Figures, index: np.ndarray) -> dict[str, np.ndarray]:
    operands = call.op.operands(call.inputs, call.options)
    if figures.is_gradient:
        own = figures.name.removeprefix("grad ")
        upstream = zip(call.op.output_names, call.grad_outputs or (), strict=False)
        operands = {own: operands[own], **operands, **{f"grad {name}": g for name, g in upstream if g is not None}}
    at = tuple(torch.from_numpy(index).T)
    alike = {name: x for name, x in operands.items() if x.shape == figures.shape and len(index)}
    return {name: x[at].double().cpu().numpy().reshape(-1) for name, x in list(alike.items())[:4]}
