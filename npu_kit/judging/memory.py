"""Refuse a case that would not fit, before anything is allocated."""

import math

import psutil

from npu_kit.budget.reference import plan
from npu_kit.cases.call import Call
from npu_kit.cases.case import Case
from npu_kit.devices.base import Backend
from npu_kit.errors import NoRoom
from npu_kit.judging.assessment import BudgetSettings, problem_of

_LIVE_TENSORS = {False: 16, True: 40}  # float64 tensors of a piece's size alive at once, without and with backward
_SURELY_FITS = 2**20  # elements
_BEYOND_ANY_MACHINE = 2**46  # bytes: even the plan for such a case could be too large to make


def _for_tensors(case: Case, call: Call) -> int:
    inputs = [x for x in call.inputs if x is not None]
    given = sum(x.numel() * x.element_size() for x in inputs)
    returned = sum(map(math.prod, call.output_shapes)) * inputs[0].element_size()
    copies = 3 if case.backward and call.op.backward_grade else 1
    return (given + returned) * copies + given * (2 * bool(case.layout or case.format) + (case.form != "plain"))


def _for_judging(case: Case, call: Call) -> int:
    op, backward = call.op, bool(case.backward and call.op.backward_grade)
    steps = op.steps(call.inputs, call.options)
    if op.work(call.inputs, call.options) * steps < _SURELY_FITS or _for_tensors(case, call) > _BEYOND_ANY_MACHINE:
        return 0
    cut = plan(problem_of(call, BudgetSettings(), backward=False))
    shared = sum(x.numel() for at, x in enumerate(call.inputs) if x is not None and at in cut.shared)
    return (
        int(8 * _LIVE_TENSORS[backward] * cut.work * (steps if backward else 1 + steps / 32)) + 32 * shared * backward
    )


def memory_needed(case: Case) -> int:
    """Bytes on the host, roughly."""
    call = Call(case.operator, case.placeholders, case.options)
    return _for_tensors(case, call) + _for_judging(case, call)


def ensure_fits(case: Case, backend: Backend | None, given: Call | None = None) -> None:
    """For tensors that are `given`, only judging them needs more memory."""
    call = given or Call(case.operator, case.placeholders, case.options)
    tensors = 0 if given else _for_tensors(case, call)
    on_host = tensors + _for_judging(case, call)
    if on_host < 8 * _SURELY_FITS:
        return
    places = [("this machine", on_host, psutil.virtual_memory().available)]
    for where, needed, free in places + ([(backend.name, tensors, backend.free_memory())] if backend else []):
        if needed > free:
            raise NoRoom(
                f"The case does not fit in memory: it needs about {needed / 2**30:,.1f} GiB, "
                f"and {where} has {free / 2**30:.1f} GiB free."
            )
