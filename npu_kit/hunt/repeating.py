"""Write a short script for a large case: a long tensor that repeats a few values takes one line."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch import Tensor

from npu_kit.backends import find_backend
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.core.records import Call
from npu_kit.devices.launch import Launch
from npu_kit.errors import BadInput, Unsupported
from npu_kit.judging.checking import run_case
from npu_kit.judging.result import Result, Verdict
from npu_kit.reproducers.script import elements_in, fits_a_script, needs_npu_kit, reproducer
from npu_kit.reproducers.tensors import PERIOD

_FEW = 512  # elements
_NOT_DRAWN = 2**26  # elements: the crash may have been for want of memory


def _repeating(call: Call, result: Result) -> Call:
    """Return the call with inputs that repeat the values around the worst element, which stay in their places."""
    worst = next(iter(result.worst(1)), None)
    shape = result.figures[worst["tensor"]].shape if worst else ()
    at = int(np.ravel_multi_index(worst["index"], shape)) if worst and shape else 0

    # Offsets, lengths and slots have rules of their own.
    keeps_integers = call.op.arithmetic.sees_dtypes

    def repeating(x: Tensor | None) -> Tensor | None:
        if x is None or x.numel() <= 2 * PERIOD or (keeps_integers and not x.is_floating_point()):
            return x
        start = min(at if x.shape == shape else x.numel(), x.numel() - PERIOD)
        period = x.reshape(-1)[start : start + PERIOD][(np.arange(PERIOD) - start) % PERIOD]
        return period.repeat(x.numel() // PERIOD + 1)[: x.numel()].reshape(x.shape)

    inputs = [
        x if result.launch and result.launch.case.holds(name) else repeating(x)
        for name, x in zip(call.names, call.inputs, strict=True)
    ]
    return replace(call, inputs=inputs, grad_outputs=call.grad_outputs and list(map(repeating, call.grad_outputs)))


def with_repeating_inputs(result: Result) -> Result:
    """Return the result on repeating inputs if they show the failure too, and else the result itself."""
    launch = result.launch
    if launch is None or "expanded" in str(launch.case.layout) or launch.case.unused_values or result.lost_device:
        return result
    with suppress(BadInput):
        again = run_case(launch.case, _repeating(launch.call, result), explains=False, may_be_zero=True)
        if again.verdict is result.verdict:
            return replace(again, cause=result.cause)
    return result


def _with_launch(result: Result) -> Result:
    """Draw the case's tensors again, if the result has let go of them or a crash has lost them."""
    with suppress(BadInput, Unsupported):
        if not result.launch and not result.has_own_inputs and not needs_npu_kit(result):
            case = Case.parse(**result.case)
            return replace(result, launch=Launch(case, drawn_call(case), find_backend(case.device)))
    return result


def script_for_failure(result: Result) -> str | None:
    """Return the reproducer of a failure or an error. This may run the kernel once more."""
    if result.verdict not in (Verdict.FAIL, Verdict.ERROR):
        return None
    if needs_npu_kit(result) or (result.launch and elements_in(result.launch) <= _FEW):
        return reproducer(result)
    return reproducer(with_repeating_inputs(_with_launch(result)))


def script_for_crash(result: Result) -> str:
    """Return a reproducer without running the kernel again. The inputs stay the same if a script can hold them."""
    launch = _with_launch(result).launch if math.prod(result.case["shape"]) < _NOT_DRAWN else None
    if not launch or fits_a_script(launch):
        return reproducer(replace(result, launch=launch))
    launch.call = _repeating(launch.call, result)
    cause = f"{result.cause} The inputs below have the same shapes but repeat a few values, and were not tried."
    return reproducer(replace(result, launch=launch, cause=cause))
