"""A short script for a large case: a long tensor that repeats a few values takes one line."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch import Tensor

from npu_kit.backends import find_backend
from npu_kit.cases.call import Call
from npu_kit.cases.case import Case
from npu_kit.devices.launch import Launch
from npu_kit.errors import BadInput, Unsupported
from npu_kit.hunt.script import PERIOD, elements_in, fits_a_script, needs_npu_kit, reproducer
from npu_kit.judging.checking import kernel_for, run_case, variant_of
from npu_kit.judging.result import Result, Verdict

_FEW = 512  # elements
_NOT_DRAWN = 2**26  # elements: the crash may have been for want of memory


def _repeating(call: Call, result: Result) -> Call:
    """The values around the worst element stay in their places, since they may be what the kernel gets wrong."""
    worst = next(iter(result.worst(1)), None)
    shape = result.figures[worst["tensor"]].shape if worst else ()
    at = int(np.ravel_multi_index(worst["index"], shape)) if worst and shape else 0

    def repeating(x: Tensor | None) -> Tensor | None:
        if x is None or x.numel() <= 2 * PERIOD:
            return x
        start = min(at if x.shape == shape else x.numel(), x.numel() - PERIOD)
        period = x.reshape(-1)[start : start + PERIOD][(np.arange(PERIOD) - start) % PERIOD]
        return period.repeat(x.numel() // PERIOD + 1)[: x.numel()].reshape(x.shape)

    inputs = list(map(repeating, call.inputs))
    try:
        call.op.output_shapes(inputs, call.options)
    except BadInput:  # a table of lengths or blocks has rules of its own
        inputs = [repeating(x) if x is not None and x.is_floating_point() else x for x in call.inputs]
    return replace(call, inputs=inputs, grad_outputs=call.grad_outputs and list(map(repeating, call.grad_outputs)))


def with_repeating_inputs(result: Result) -> Result:
    """The result itself, unless such inputs show the failure too."""
    launch = result.launch
    if launch is None or "expanded" in str(launch.case.layout) or launch.case.unused_values or result.lost_device:
        return result
    with suppress(BadInput):
        again = run_case(launch.case, _repeating(launch.call, result), thorough=False)
        if again.verdict is result.verdict:
            return replace(again, cause=result.cause)
    return result


def _with_launch(result: Result) -> Result:
    """A result has let go of large tensors, and a crash has taken them along. The case can draw them again."""
    with suppress(BadInput, Unsupported):
        if not result.launch and not result.has_own_inputs and not needs_npu_kit(result):
            case = Case.parse(**result.case)
            backend, call = find_backend(case.device), Call.draw(case)
            case = case.model_copy(update={"variant": variant_of(case, backend)})
            launch = Launch(case, call, backend, kernel_for(case, call, backend))
            launch.differentiates = bool(call.grad_outputs) and case.has_backward
            return replace(result, launch=launch)
    return result


def script_for_failure(result: Result) -> str | None:
    """It may run the kernel once more."""
    if result.verdict not in (Verdict.FAIL, Verdict.ERROR):
        return None
    if needs_npu_kit(result) or (result.launch and elements_in(result.launch) <= _FEW):
        return reproducer(result)
    return reproducer(with_repeating_inputs(_with_launch(result)))


def script_for_crash(result: Result) -> str:
    """The kernel is not run again, so the inputs stay the very same if a script can hold them."""
    launch = _with_launch(result).launch if math.prod(result.case["shape"]) < _NOT_DRAWN else None
    if not launch or fits_a_script(launch):
        return reproducer(replace(result, launch=launch))
    launch.call = _repeating(launch.call, result)
    cause = f"{result.cause} The inputs below have the same shapes but repeat a few values, and were not tried."
    return reproducer(replace(result, launch=launch, cause=cause))
