"""Refuse a case that would not fit, before anything is allocated."""

import math

import psutil

from npu_kit.assessment import Standard, problem_of
from npu_kit.backends.base import Backend
from npu_kit.budget.reference import plan
from npu_kit.call import Call
from npu_kit.case import Case
from npu_kit.errors import Unsupported

_LIVE_TENSORS = {False: 16, True: 40}  # float64 tensors of a piece's size alive at once, without and with backward
_SURELY_FITS = 2**20  # elements


def ensure_fits(case: Case, backend: Backend) -> None:
    call = Call(case.operator, case.placeholders, case.options)
    op, inputs = call.op, [x for x in call.inputs if x is not None]
    backward = case.backward and op.backward_grade is not None
    given = sum(x.numel() * x.element_size() for x in inputs)
    returned = sum(map(math.prod, call.output_shapes)) * inputs[0].element_size()
    if max(given, returned, op.work(call.inputs, call.options) * op.steps(call.inputs, call.options)) < _SURELY_FITS:
        return
    on_device = (given + returned) * (3 if backward else 1) + (2 * given if case.layout or case.format else 0)
    on_host = on_device + (given if case.form != "plain" else 0)
    available = psutil.virtual_memory().available
    if on_host <= available:  # else the plan itself could be too large to make
        cut = plan(problem_of(call, Standard(), backward=False))
        steps = op.steps(call.inputs, call.options)
        on_host += int(8 * _LIVE_TENSORS[backward] * cut.work * (steps if backward else 1 + steps / 32))
        on_host += (
            32 * sum(x.numel() for at, x in enumerate(call.inputs) if x is not None and at in cut.shared) * backward
        )
    for where, needed, free in (("this machine", on_host, available), (backend.name, on_device, backend.free_memory())):
        if needed > free:
            raise Unsupported(
                f"The case does not fit in memory: it needs about {needed / 2**30:,.1f} GiB, "
                f"and {where} has {free / 2**30:.1f} GiB free."
            )
