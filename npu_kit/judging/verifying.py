"""`verify` holds any kernel to a plain torch version of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.backends import find_backend
from npu_kit.cases.calls import with_gradients
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.core.records import Call, Incident
from npu_kit.errors import NoBudgetRule, NoRoom, unknown
from npu_kit.judging.checking import run_case
from npu_kit.judging.judge import unjudged
from npu_kit.judging.loss import Loss
from npu_kit.judging.result import Result
from npu_kit.ops.importing import name_of
from npu_kit.ops.op import Require
from npu_kit.ops.own.example import Example
from npu_kit.ops.own.program import state_of

Function = Callable[..., Any]
LISTENERS: list[Callable[[Result], None]] = []  # each is told of every result, as the pytest plugin is


def verify(
    kernel: Function,
    reference: Function,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool | str | None = None,
    require: Require | None = None,
    allow: Any = None,
    dtypes: str | None = None,
    normwise: bool | None = None,
    may_be_zero: bool | None = None,
    hf32: bool | None = None,
    seed: int | None = None,
    repeats: int | None = None,
    reuses: str | Sequence[str] | None = None,
    call_history: str | None = None,
    unquantised: Tensor | None = None,
    **misplaced: Any,
) -> Result:
    """Run a kernel once, and judge its results and gradients against a reference.

    The kernel passes if it is as accurate as the reference could be, run step by step in the dtypes that it is written
    in. Both run on copies, so your tensors and modules do not change.

    Args:
        kernel: The function or module to test. It runs on the device where the arguments are.
        reference: A plain torch or numpy version of the kernel. Two modules both get the reference's parameters.
        args: The positional arguments of both, as a tuple.
        kwargs: The keyword arguments of both, as a dict.
        backward: By default, each tensor that requires a gradient has it judged. False judges only the forward pass.
        require: "fused" or "stepwise" replaces the reference's dtypes by that grade. "operands" lets the operands of
            matrix products be rounded to the inputs' 16-bit dtype.
        allow: An error bound for a deliberate approximation, as in `{"abs": 5e-4, "why": "lookup table"}`.
        dtypes: With "kernel", each result is judged in the dtype that the kernel returned.
        normwise: With True, an error counts against the size of its row. Use it for another algebraic form.
        may_be_zero: With True, results that are all zero can pass.
        hf32: Whether float32 matrix operands are reduced to HF32 or TF32.
        seed: The seed of the random upstream gradient.
        repeats: How many times to run the call, to catch a race.
        reuses: The names of the arguments that may be overwritten. "grad" is the upstream gradient.
        call_history: Another call that runs first or in between, such as "other_inputs", to catch stale state.
        unquantised: The first result at full precision, from which `Result.loss` is computed.
        **misplaced: Any other keyword raises `BadInput`. The kernel's own keywords belong in `kwargs`.

    Returns:
        A `Result`. A wrong kernel raises nothing, so read its `verdict` and its `cause`.

    Example:
        >>> x = torch.randn(8, 64, requires_grad=True)
        >>> nk.verify(lambda x: x * x.sigmoid(), F.silu, (x,)).verdict
        'pass'
        >>> nk.verify(lambda x: x * (1.01 * x).sigmoid(), F.silu, (x,)).verdict
        'fail'
    """
    return announced(verified(rules=True, **locals()))


def assert_correct(
    kernel: Function,
    reference: Function,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool | str | None = None,
    require: Require | None = None,
    allow: Any = None,
    dtypes: str | None = None,
    normwise: bool | None = None,
    may_be_zero: bool | None = None,
    hf32: bool | None = None,
    seed: int | None = None,
    repeats: int | None = None,
    reuses: str | Sequence[str] | None = None,
    call_history: str | None = None,
    unquantised: Tensor | None = None,
    **misplaced: Any,
) -> Result:
    """Call `verify`, and raise an error unless the kernel passed. Use it in tests, in place of `assert_close`.

    Args:
        kernel: The function or module to test.
        reference: A plain torch or numpy version of the kernel.
        args: The positional arguments of both, as a tuple.
        kwargs: The keyword arguments of both, as a dict.
        require, allow, dtypes, normwise, may_be_zero, hf32, reuses: These set the demands, as in `verify`.
        backward, seed, repeats, call_history, unquantised, **misplaced: These are also as in `verify`.

    Returns:
        The `Result`, whose verdict is `pass` or `known`.

    Raises:
        AssertionError: The verdict is any other. The message is the whole result, with its cause.

    Example:
        >>> def my_softmax(x, dim):
        ...     return x.log_softmax(dim).exp()
        >>> x = torch.randn(8, 64)
        >>> nk.assert_correct(my_softmax, F.softmax, (x,), {"dim": -1}).verdict
        'pass'
    """
    result = announced(verified(rules=bool(LISTENERS), **locals()))
    __tracebackhide__ = True
    result.raise_on_failure()
    return result


def verified(
    kernel: Function, reference: Function, args: Any, kwargs: Any, misplaced: dict[str, Any], rules: bool, **given: Any
) -> Result:
    """Do the work of `verify`. `rules` asks other tools' rules about a pass too."""
    keywords = lower_keys(given | misplaced)
    for key in keywords.keys() - given.keys():
        raise unknown("keyword of verify (the kernel's own go into a dict, after its arguments)", key, given)
    full = keywords.pop("unquantised", None)
    try:
        op = Example.of(reference, kernel, args, kwargs)
    except (NoBudgetRule, NoRoom) as error:
        named = {"op": name_of(reference), "dtype": "unknown", "shape": [], "kernel": name_of(kernel)}
        result = unjudged(named, find_backend("cpu").environment(), Incident.of_error(error))
    else:
        case, notes = case_of(op, kernel, keywords), _notes(op, kernel)
        call = with_gradients(Call(op, [x.detach().cpu() for x in op.arguments.tensors], {}), case)
        is_asked = keywords.get("backward") or (case.backward and any(x.requires_grad for x in op.arguments.tensors))
        if is_asked and not op.backward_grade:
            notes.append("No gradient was judged, since no result depends on an argument that requires one.")
        result = run_case(case, call, notes, grades=False, rules=rules)
        if full is not None and result.figures:
            result = replace(result, loss=Loss.of(call.run_plainly(op.formula, None).outputs[0], full))
    return result


def announced(result: Result) -> Result:
    """Tell the listeners of a result, and return it."""
    for listener in LISTENERS:
        listener(result)
    return result


def case_of(op: Example, kernel: Function | None, keywords: dict[str, Any]) -> Case:
    """Return the case of an example, on the device where its arguments lie."""
    device = next((x.device for x in op.arguments.tensors if not x.is_cpu), torch.device("cpu"))
    case = Case.parse_for_tensors(op, **{"device": str(device), "kernel": kernel} | keywords)
    case.check_names()
    return case


def _notes(op: Example, kernel: Function) -> list[str]:
    """Return the notes on what the two sides share, and on what they do not."""
    own, given = state_of(kernel), op.arguments.state
    notes = []
    if other := [name for name, x in given.items() if not x.is_set_to(own[name][1]) and not x.equal(own[name][1])]:
        notes.append(
            f"The kernel ran with the reference's values of {', '.join(other[:3])}{', ...' * (len(other) > 3)}."
        )
    for name in op.arguments.wide_buffers[:1]:
        notes.append(f"The reference keeps its buffer {name} in its own dtype. The kernel has it in a narrower one.")
    memory = {
        name: x.untyped_storage().data_ptr() for name, x in zip(op.input_names, op.arguments.tensors, strict=True)
    }
    if shared := [name for name in op.written if [*memory.values()].count(memory[name]) > 1 and memory[name]]:
        notes.append(f"{shared[0]} shares memory with another argument. Both sides ran on separate copies.")
    return notes
