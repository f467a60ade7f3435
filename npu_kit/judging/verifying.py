"""`verify` holds any kernel to a plain torch version of it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from npu_kit.backends import find_backend
from npu_kit.cases.call import Call
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.errors import NoBudgetRule, unknown
from npu_kit.judging.checking import run_case
from npu_kit.judging.loss import Loss
from npu_kit.judging.result import Result, Verdict
from npu_kit.ops.importing import name_of
from npu_kit.ops.own.example import Example
from npu_kit.ops.own.program import module_of, state_of

Function = Callable[..., Any]
KEYWORDS = ("backward", "require", "allow", "hf32", "seed", "repeats", "reuses", "call_history", "unquantised")
LISTENERS: list[Callable[[Result], None]] = []  # each is told of every result, as the pytest plugin is


def verify(
    kernel: Function, reference: Function, args: Any = (), kwargs: Mapping[str, Any] | None = None, **keywords: Any
) -> Result:
    """Run `kernel(*args, **kwargs)` on copies of the arguments, and judge every result and gradient.

    It passes if it is as accurate as `reference` could be, run step by step in the dtypes that it is written in. Two
    modules are both given the reference's parameters, by name. Gradients are judged for whatever requires them, unless
    `backward=False`. The other keywords are `check`'s: require, allow, hf32, seed, repeats, reuses and call_history.
    `unquantised` is the first result at full precision, for `loss`.
    """
    return _verified(kernel, reference, args, kwargs, lower_keys(keywords), rules=True)


def _verified(
    kernel: Function, reference: Function, args: Any, kwargs: Any, keywords: dict[str, Any], *, rules: bool
) -> Result:
    full = keywords.pop("unquantised", None)
    for key in keywords.keys() - KEYWORDS:
        raise unknown("keyword of verify (the kernel's own go into a dict, after its arguments)", key, KEYWORDS)
    try:
        case = case_of(Example.of(reference, kernel, args, kwargs), kernel, keywords)
    except NoBudgetRule as error:
        named = {"op": name_of(reference), "dtype": "unknown", "shape": [], "kernel": name_of(kernel)}
        result = Result(named, find_backend("cpu").environment(), Verdict.INCONCLUSIVE, str(error))
    else:
        call = Call(case.operator, [x.detach().cpu() for x in case.op.arguments.tensors], {})
        result = run_case(case, call.with_gradients(case) if case.backward else call, grades=False, rules=rules)
        result.notes += _notes(case.op, kernel)
        if result.passed and keywords.get("backward") and "backward" not in result.required:
            result.notes.append("No gradient was judged, since no result depends on an argument that requires one.")
        if result.passed and not any(points.want.any() for points in result.points.values()):
            result.notes.append("Every true result is zero or empty, so this call says little. Try other arguments.")
        if full is not None and result.figures:
            result.loss = Loss.of(call.run_plainly(call.op.formula, None).outputs[0], full)
    for listener in LISTENERS:
        listener(result)
    return result


def assert_correct(
    kernel: Function, reference: Function, args: Any = (), kwargs: Mapping[str, Any] | None = None, **keywords: Any
) -> Result:
    """`verify`, and an AssertionError with the whole story unless it passed."""
    __tracebackhide__ = True
    result = _verified(kernel, reference, args, kwargs, lower_keys(keywords), rules=bool(LISTENERS))
    result.raise_on_failure()
    return result


def case_of(op: Example, kernel: Function | None, keywords: dict[str, Any]) -> Case:
    """On the device where the arguments lie."""
    device = next((x.device for x in op.arguments.tensors if not x.is_cpu), torch.device("cpu"))
    return Case.parse_for_tensors(op, **{"device": str(device), "kernel": kernel} | keywords)


def _notes(op: Example, kernel: Function) -> list[str]:
    own, given = state_of(kernel), op.arguments.state
    notes = []
    if other := [name for name, x in given.items() if not x.is_set_to(own[name][1]) and not x.equal(own[name][1])]:
        notes.append(
            f"The kernel ran with the reference's values of {', '.join(other[:3])}{', ...' * (len(other) > 3)}."
        )
    unshared = [x for side in (kernel, op.reference) if module_of(side) for _, x in state_of(side).values()]
    if not given and any(x.requires_grad for x in unshared):
        notes.append("The gradients of parameters are not judged, since only one side is a module.")
    elif op.reads_other_parameters:
        notes.append("The reference reads parameters that are no arguments. Their gradients are not judged.")
    if module_of(kernel) and (lacked := [name for name in state_of(op.reference) if name not in own]):
        notes.append(f"Buffers that the kernel lacks are not compared: {', '.join(lacked[:3])}.")
    memory = {
        name: x.untyped_storage().data_ptr() for name, x in zip(op.input_names, op.arguments.tensors, strict=True)
    }
    if shared := [name for name in op.written if [*memory.values()].count(memory[name]) > 1 and memory[name]]:
        notes.append(f"{shared[0]} shares memory with another argument. Both sides ran on separate copies.")
    if any(x.dtype is torch.float64 for x in op.arguments.tensors):
        notes.append("float64 is held to the accuracy of float32.")
    return notes
