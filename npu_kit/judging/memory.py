"""Refuse a case that would not fit, before anything is allocated."""

import math

from npu_kit.cases.case import Case
from npu_kit.core.pieces import plan
from npu_kit.core.records import Call
from npu_kit.devices.base import Backend
from npu_kit.judging.assessment import BudgetSettings, problem_of
from npu_kit.memory import ensure_room, free_memory

_LIVE_TENSORS = {False: 16, True: 40}  # float64 tensors of a piece's size alive at once, without and with backward
_SURELY_FITS = 2**20  # elements
_BEYOND_ANY_MACHINE = 2**46  # bytes: even the plan for such a case could be too large to make


def _for_tensors(case: Case, call: Call) -> int:
    """Return the bytes of the inputs and results, and of their copies."""
    inputs = [x for x in call.inputs if x is not None]
    given = sum(x.numel() * x.element_size() for x in inputs)
    returned = sum(map(math.prod, call.output_shapes)) * inputs[0].element_size()
    copies = 3 if case.backward and call.op.backward_grade else 1
    return (given + returned) * copies + given * (2 * bool(case.layout or case.format) + (case.form != "plain"))


def _for_judging(call: Call, backward: bool, whole: bool = False) -> int:
    """Return the bytes that the budget needs for one piece."""
    op, backward = call.op, bool(backward and call.op.backward_grade)
    steps = op.steps(call.inputs, call.options)
    if op.work(call.inputs, call.options) * steps < _SURELY_FITS:
        return 0
    cut = plan(problem_of(call, BudgetSettings(whole=whole), backward=False))
    shared = sum(
        x.numel() for at, x in enumerate(call.inputs, len(op.output_names)) if x is not None and at in cut.summed
    )
    return (
        int(8 * _LIVE_TENSORS[backward] * cut.work * (steps if backward else 1 + steps / 32)) + 32 * shared * backward
    )


def memory_needed(case: Case) -> int:
    """Return roughly how many bytes a case needs on the host."""
    call = Call(case.operator, case.placeholders, case.options)
    tensors = _for_tensors(case, call)
    return tensors + (_for_judging(call, bool(case.backward)) if tensors < _BEYOND_ANY_MACHINE else 0)


def ensure_case_fits(case: Case, backend: Backend) -> None:
    """Raise `NoRoom` unless the case can be drawn, run and judged."""
    if (needed := memory_needed(case)) >= 8 * _SURELY_FITS:
        ensure_room(needed)
        call = Call(case.operator, case.placeholders, case.options)
        ensure_room(_for_tensors(case, call), (backend.free_memory(), backend.name))


def ensure_judging_fits(call: Call) -> None:
    """Raise `NoRoom` unless a call whose tensors already exist can be judged."""
    if (needed := _for_judging(call, call.grad_outputs is not None)) >= 8 * _SURELY_FITS:
        ensure_room(needed)


def fits_whole(call: Call) -> bool:
    """Return whether there is room to judge a call without cutting it."""
    return _for_judging(call, call.grad_outputs is not None, whole=True) <= free_memory()[0]
