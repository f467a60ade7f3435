"""Rival explanations of a failure: other formulas, other arithmetic and wider budgets."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from npu_kit.core.runner import in_buffer
from npu_kit.devices.placing import memory_for
from npu_kit.dtypes import dtype_name, flush_subnormals, keep_bits
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.causes.fitting import (
    MAX_WORK,
    CandidateCause,
    Fit,
    Kind,
    breaks_down,
    held_to,
    looks_like_rounding,
    replays,
    supposing,
    wrong_points,
)
from npu_kit.judging.causes.matrix_units import on_a_matrix_unit
from npu_kit.judging.causes.output_faults import output_faults, scaled_rows
from npu_kit.ops.op import Formula

_SHORT_TYPES = (torch.float16, torch.bfloat16)
_NARROW = "has a narrow accumulator: it accumulates its sums in {}, not float32"
_LONGEST_REPLAY = 8192  # terms


def _with_input(formula: Formula, position: int, change: Callable[[Tensor], Tensor]) -> Formula:
    return lambda *xs, **options: formula(*(change(x) if i == position else x for i, x in enumerate(xs)), **options)


def _other_formulas(evidence: Evidence) -> Iterator[CandidateCause]:
    call, op = evidence.call, evidence.call.op
    yield from (supposing(claim, Kind.FORMULA, formula=formula) for claim, formula in op.rivals.items())
    for name, option in op.options.items():
        for other in (option.default, *option.others):
            if other != call.options.get(name, option.default):
                yield supposing(
                    f"ignores the option {name}, and computes {name}={other}", Kind.SETTING, options={name: other}
                )
    for position, (name, x) in enumerate(zip(call.names, call.inputs, strict=True)):
        if (
            position
            and x is not None
            and x.is_floating_point()
            and not (op.arithmetic.as_written and len(call.inputs) > 6)
        ):
            for like in (torch.zeros_like, torch.ones_like):
                yield supposing(
                    f"ignores its input {name}", Kind.SETTING, formula=_with_input(op.formula, position, like)
                )
    if len(op.output_names) > 1:
        yield supposing(
            "returns its outputs in swapped order", Kind.SETTING, formula=lambda *xs, **o: op.formula(*xs, **o)[::-1]
        )

    def ignores_upstream(evidence: Evidence) -> Fit:
        ones = [g if g is None else torch.ones_like(g) for g in evidence.call.grad_outputs or ()]
        return bool(ones) and held_to(replace(evidence, call=replace(evidence.call, grad_outputs=ones)))

    if evidence.assessment.failing[0].is_gradient:
        yield CandidateCause("ignores the upstream gradient, as if it were all ones", ignores_upstream, Kind.SETTING)


def _ignored_strides(evidence: Evidence) -> Iterator[CandidateCause]:
    """Yield, for each input that has strides of its own, that the kernel reads its memory in order."""

    def fits(position: int, evidence: Evidence) -> Fit:
        inputs = list(evidence.call.inputs)
        view, gap = memory_for(x := inputs[position], None, written=False, formatted=False)
        if not view or view.size < (start := view.arguments[2]) + x.numel():
            return False
        inputs[position] = in_buffer(x, view.size, view.arguments, gap)[start : start + x.numel()].view(x.shape)
        return held_to(replace(evidence, call=replace(evidence.call, inputs=inputs)), nearer=True)

    for position, (name, x) in enumerate(zip(evidence.call.names, evidence.call.inputs, strict=True)):
        if x is not None and not x.is_contiguous():
            claim = f"ignores the strides of its input {name}, and reads it as if it were contiguous"
            yield CandidateCause(claim, partial(fits, position), Kind.SETTING)


def _scaled_input(evidence: Evidence) -> Iterator[CandidateCause]:
    """Yield a wrong scale of the first input. The factor is fitted to the first output, by Gauss-Newton."""
    call, got = evidence.call, evidence.observed.outputs[0]
    if got is None or not got.is_floating_point() or not 8 < call.op.work(call.inputs, call.options) <= MAX_WORK:
        return
    if evidence.assessment.failing[0].is_gradient:  # the output is right, so no factor is in it
        return
    x, *rest = (x.double() if x is not None and x.is_floating_point() else x for x in call.inputs)

    def output(factor: float) -> Tensor:
        returned = call.op.formula(x * factor, *rest, **call.options)
        return returned[0] if isinstance(returned, tuple | list) else returned

    factor = 1.0
    with suppress(Exception):  # a user's formula need not run in float64
        for _ in range(4):
            y = output(factor)
            slope = (output(factor + 1e-6) - y) / 1e-6
            factor += ((slope * (got - y)).nansum() / slope.square().nansum()).item()
    if 1e-6 < abs(factor - 1) < 100:
        claim = f"has a wrong scale: its results are those of {call.names[0]} times {factor:.6g}"
        yield supposing(claim, Kind.OUTPUT, formula=_with_input(call.op.formula, 0, lambda x: x * factor))


def _coarser(evidence: Evidence) -> list[torch.dtype]:
    return [low for low in _SHORT_TYPES if torch.finfo(low).eps > torch.finfo(evidence.call.dtype).eps]


def _other_arithmetic(evidence: Evidence) -> Iterator[CandidateCause]:
    """Yield other ways to round and to add. Each is replayed exactly."""
    dtype = evidence.call.dtype
    for bits, like in ((10, "HF32, TF32"), (11, "HF32"), (7, "bfloat16")):
        for truncate in (False, True) if 2.0**-bits > torch.finfo(dtype).eps else ():
            claim = f"has fewer operand bits: it multiplies operands with {bits} mantissa bits ({like})"
            yield supposing(
                claim, Kind.REPLAY, arithmetic={"on_operand": partial(keep_bits, bits=bits, truncate=truncate)}
            )
    for low in _coarser(evidence):
        claim = f"rounds its inputs to {dtype_name(low)} precision, which has fewer bits"
        yield supposing(claim, Kind.REPLAY, on_input=partial(_rounded, dtype=low))
    yield supposing(
        "flushes subnormal intermediates to zero",
        Kind.REPLAY,
        arithmetic={"on_step": partial(flush_subnormals, dtype=dtype)},
    )
    for low in _SHORT_TYPES if evidence.call.op.may_sort else ():
        yield supposing(_NARROW.format(dtype_name(low)), Kind.REPLAY, arithmetic={"on_sum": partial(_added_in, low)})


def _added_in(dtype: torch.dtype, rows: Tensor) -> Tensor:
    if rows.shape[-1] > _LONGEST_REPLAY:
        raise ValueError
    return reduce(lambda total, term: (total + term).to(dtype), rows.float().unbind(-1)).double()


def _handwritten_formulas(evidence: Evidence) -> Iterator[CandidateCause]:
    """Yield formulas as people write them by hand, replayed with torch's ops in the case's dtype or in float32."""
    call = evidence.call
    if call.op.work(call.inputs, call.options) > MAX_WORK:
        return
    for dtype in dict.fromkeys((call.dtype, torch.float32)):
        steps = " with a rounding at each step (the stepwise grade)" * (dtype in _SHORT_TYPES)
        for words, formulas in call.op.handwritten.items():
            claim = f"computes {words} in {dtype_name(dtype)}{steps}"
            yield from (CandidateCause(claim, partial(replays, formula, dtype), Kind.REPLAY) for formula in formulas)
    arithmetic = call.op.arithmetic
    is_written_out = arithmetic.as_written or (call.dtype in _SHORT_TYPES and not arithmetic.rounds_inside)
    if call.op.steps(call.inputs, call.options) < 64 and is_written_out:
        claim = f"runs the formula in {dtype_name(call.dtype)}, with a rounding at each step (the stepwise grade)"
        if arithmetic.as_written:
            claim = (
                "gives the very bits that torch's CPU kernels give for the reference, so one of those is this far off"
            )
        yield CandidateCause(
            claim, lambda e: replays(partial(e.call.op.formula, **e.call.options), None, e), Kind.REPLAY
        )


def _wider_budgets(evidence: Evidence) -> Iterator[CandidateCause]:
    dtype, name = evidence.call.dtype, dtype_name(evidence.call.dtype)
    points = wrong_points(evidence)[0]
    for claim, formula in evidence.call.op.weaknesses.items():
        yield supposing(claim, Kind.UNSTABLE, formula=formula)
    if dtype in _SHORT_TYPES and looks_like_rounding(evidence):
        verb = "overflows or underflows" if breaks_down(evidence) else "rounds"
        claim = f"has only the precision of the stepwise grade, as when it {verb} intermediate values in {name}"
        yield supposing(claim, Kind.NOISE, require="stepwise", every_step=True)
    if dtype in _SHORT_TYPES and (evidence.call.op.may_sort or looks_like_rounding(evidence)):
        yield supposing(_NARROW.format(name), Kind.NOISE, require="stepwise", arithmetic={"accumulator": dtype})
    for low in _coarser(evidence):
        got = torch.from_numpy(points.got[points.got == points.got])
        is_telling = not breaks_down(evidence) or len(got.unique()) > 8  # every dtype holds Inf and zero
        if is_telling and (_rounded(got, low) == got).float().mean() > 0.99:  # every result has so few bits
            formula, steps = partial(_between_casts, evidence.call.op.formula, low), {"step": low, "store": low}
            claim = f"computes in {dtype_name(low)} precision, with fewer bits than {name}"
            yield supposing(claim, Kind.NOISE, formula=formula, arithmetic=steps)
            yield supposing(_NARROW.format(dtype_name(low)), Kind.NOISE, arithmetic={"accumulator": low, **steps})
    if dtype is torch.float32:
        yield supposing("has fewer operand bits in its products, about 10 (HF32, TF32)", Kind.NOISE, hf32=True)
        yield from (
            supposing(_NARROW.format(dtype_name(t)), Kind.NOISE, arithmetic={"accumulator": t}) for t in _SHORT_TYPES
        )


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


def _between_casts(formula: Formula, dtype: torch.dtype, *inputs: Any, **options: Any) -> Any:
    """Run a formula between casts. The budget reads each as one rounding, and keeps the true value."""

    def cast(x: Any) -> Any:
        return x.to(dtype) if x is not None and x.is_floating_point() else x

    outputs = formula(*map(cast, inputs), **options)
    return tuple(map(cast, outputs)) if isinstance(outputs, tuple | list) else cast(outputs)


def candidates(evidence: Evidence) -> Iterator[CandidateCause]:
    """Yield every candidate cause of a failure, the most specific first."""
    recorded_units, any_unit = on_a_matrix_unit(evidence)
    yield from recorded_units
    yield from _other_formulas(evidence)
    yield from _ignored_strides(evidence)
    yield from _handwritten_formulas(evidence)
    yield from any_unit
    yield from output_faults(evidence)
    yield from _other_arithmetic(evidence)
    yield from _scaled_input(evidence)
    yield from _wider_budgets(evidence)
    yield from scaled_rows(evidence)
