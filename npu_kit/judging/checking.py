"""`check` runs a kernel and judges it. `judge` does the same for tensors that are already there."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from npu_kit.backends import find_backend
from npu_kit.cases.calls import drawn_call, drawn_sources, given_call, laid_out, with_gradients
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.cases.references import given_to_reference
from npu_kit.core.records import UNKNOWN_DEVICE, Call, Incident, Kind, Observed, on_cpu
from npu_kit.devices.launch import Launch
from npu_kit.dtypes import same_bits
from npu_kit.errors import BadInput, InternalError, NoBudgetRule, NoRoom, Unsupported, own_code
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.judge import Origin, judge_call, unjudged
from npu_kit.judging.known import REDUCED_OPERANDS
from npu_kit.judging.loss import Loss
from npu_kit.judging.memory import ensure_case_fits
from npu_kit.judging.policy import Policy
from npu_kit.judging.requests import idle_beside_tensors, untried
from npu_kit.judging.result import Result
from npu_kit.ops import Op
from npu_kit.ops.importing import name_of
from npu_kit.ops.op import Require
from npu_kit.ops.own.example import Example
from npu_kit.ops.own.op import OwnOp

NO_KERNEL = "No kernel was given, so the reference itself ran as the kernel."


def check(
    op: str | Op,
    *,
    dtype: Any = None,
    shape: Any = None,
    values: Any = None,
    seed: int | None = None,
    device: Any = None,
    kernel: Any = None,
    variant: str | None = None,
    backward: bool | str | None = None,
    form: str | None = None,
    format: Any = None,
    layout: Any = None,
    absent: str | Sequence[str] | None = None,
    weight_dtype: Any = None,
    repeats: int | None = None,
    call_history: str | None = None,
    unused_values: str | None = None,
    reuses: str | Sequence[str] | None = None,
    allow: Any = None,
    require: Require | None = None,
    dtypes: str | None = None,
    normwise: bool | None = None,
    may_be_zero: bool | None = None,
    hf32: bool | None = None,
    prec: float | None = None,
    prec16: float | None = None,
    inputs: Any = None,
    grad_outputs: Any = None,
    grades: bool = True,
    **options: Any,
) -> Result:
    """Draw the inputs of an op, run a kernel on them forward and backward, and judge every element.

    For each keyword, None means the default. The keywords from `dtype` to `prec16` are also the keys of a grid, and the
    manual's page "Grids" lists all their values.

    Args:
        op: The name of an op, such as "gelu", or an op from `define_op`.
        dtype: "float32", "float16" or "bfloat16". The default is float32.
        shape: The shape of the first input. The other inputs follow from it.
        values: How to draw the inputs, such as "normal(0, 3)". A dict gives a setting for each input.
        seed: The same seed gives the same inputs on every device.
        device: "npu", "cuda", "cpu", or the emulator "emu". The default, "auto", prefers an accelerator.
        kernel: Your kernel, as a function or as "module:function". By default, the device's own kernel is tested.
        variant: Which of the device's kernels to test: "torch", "fused", or a name such as "npu_gelu".
        backward: False judges only the forward pass. With "required", a kernel without gradients cannot pass.
        form: How the op is called: "plain", "inplace", "out" or "aliased".
        format: Ascend's storage format for the inputs, such as 29 or "nz".
        layout: The strides of the inputs, such as "transposed" or "stepped".
        absent: The names of optional inputs to pass as None.
        weight_dtype: The dtype of weights and biases, if it differs from `dtype`.
        repeats: How many times to run the call, to catch a race.
        call_history: Another call that runs first or in between, such as "other_inputs", to catch stale state.
        unused_values: Values for the elements on which no output depends, such as "constant(nan)".
        reuses: The names of the inputs that the kernel may overwrite. "grad" is the upstream gradient.
        allow: An error bound for a deliberate approximation, as in `{"abs": 5e-4, "why": "lookup table"}`.
        require: The grade to demand in place of the op's own: "exact", "fused" or "stepwise". "operands" keeps the
            op's grade, and lets the operands of matrix products be rounded.
        dtypes: With "kernel", each result is judged in the dtype that the kernel returned.
        normwise: With True, an error counts against the size of its row.
        may_be_zero: With True, results that are all zero can pass.
        hf32: Whether float32 matrix operands are reduced to HF32 or TF32.
        prec, prec16: The tolerances of torch_npu's `assertRtolEqual`. They never change the verdict.
        inputs, grad_outputs: Your own input tensors and upstream gradients, in place of drawn ones.
        grades: False saves the search for the best grade of a kernel that passes.
        **options: The op's own options and sizes, such as `dim` or `hidden_size`.

    Returns:
        A `Result`. Whatever the kernel does comes back as a verdict, even an exception.

    Raises:
        BadInput: One of your arguments is wrong.

    Example:
        >>> result = nk.check("softmax", dtype="float16", shape=(8, 512), device="emu")
        >>> result.verdict, result.emulated
        ('pass', True)
    """
    keywords = Case.keywords_among(locals()) | options
    if inputs is None:
        if grad_outputs is not None:
            raise BadInput("grad_outputs needs inputs.")
        return run_case(Case.parse(op, **keywords), grades=grades)
    case, call = _given(op, inputs, grad_outputs, keywords)
    placed, notes = laid_out(with_gradients(call, case), case), list(idle_beside_tensors(case, is_run=True))
    if case.layout and not same_bits(call.inputs, placed.inputs):
        notes.append(f"layout={case.layout} cannot hold the given values: it repeats the first row or input.")
    return run_case(case, placed, notes, grades=grades)


def judge(
    op: str | Op | Callable[..., Any],
    inputs: Any,
    outputs: Any,
    grad_outputs: Any = None,
    grad_inputs: Any = None,
    *,
    environment: dict[str, Any] | None = None,
    reuses: str | Sequence[str] | None = None,
    allow: Any = None,
    require: Require | None = None,
    dtypes: str | None = None,
    normwise: bool | None = None,
    may_be_zero: bool | None = None,
    hf32: bool | None = None,
    prec: float | None = None,
    prec16: float | None = None,
    grades: bool = True,
    **options: Any,
) -> Result:
    """Judge results that were computed elsewhere. No kernel runs, so you need no device.

    Args:
        op: The name of an op, or a reference function as `verify` takes it.
        inputs: The list of inputs, as tensors or arrays. A reference gets them as its arguments.
        outputs: The list of the kernel's results. For a reference, add what the kernel left in its arguments.
        grad_outputs: The upstream gradients, if you want gradients judged.
        grad_inputs: The kernel's gradient for each input. A None among them is not judged.
        environment: Where the tensors were computed, as in `Result.environment`. That device's known issues then apply.
        reuses, allow, require, dtypes, normwise, may_be_zero, hf32: These set the demands, as in `check`.
        prec, prec16, grades: These are also as in `check`.
        **options: The op's own options, or the keyword arguments of a reference.

    Returns:
        A `Result`.

    Example:
        >>> x = torch.randn(8, 64)
        >>> y = F.gelu(x, approximate="tanh")
        >>> nk.judge("gelu", inputs=[x], outputs=[y]).cause
        'The kernel computes the tanh approximation of gelu.'
        >>> nk.judge("gelu", inputs=[x], outputs=[y], approximate="tanh").verdict
        'pass'
    """
    keywords = Case.keywords_among(locals())
    if grad_inputs is not None and grad_outputs is None:
        raise BadInput("grad_inputs cannot be judged without the grad_outputs that they came from.")
    grads = [] if grad_inputs is None else on_cpu("grad_inputs", grad_inputs)
    upstream, environment = (
        grad_outputs if grads else None,
        UNKNOWN_DEVICE | {"device": "given tensors"} | (environment or {}),
    )
    if isinstance(op, str | Op):
        case, call = _given(op, inputs, upstream, keywords | options)
        outputs = on_cpu("outputs", outputs)
    else:
        try:
            case, call, outputs, grads = given_to_reference(op, inputs, options, outputs, upstream, grads, keywords)
        except (NoBudgetRule, NoRoom) as error:
            return unjudged({"op": name_of(op), "dtype": "unknown", "shape": []}, environment, Incident.of_error(error))
    call.op.expect(len(grads) <= len(call.inputs), f"{len(grads)} grad_inputs are more than its inputs")
    has_grads, notes = any(grad is not None for grad in grads), list(idle_beside_tensors(case, is_run=False))
    if grad_outputs is not None and not has_grads:
        notes.append("Judged forward only: there are grad_outputs, but no grad_inputs.")
    grads += [None] * (len(call.inputs) - len(grads))
    incidents = [Incident(Kind.NOT_TESTED, words) for words in call.op.gaps(backward=has_grads)]
    observed = Observed(outputs, grads if has_grads else None, environment, incidents=incidents, notes=notes)
    mismatch = observed.mismatch(call, any_dtype=case.dtypes == "kernel" or case.operator.is_from_call)
    call.op.expect(not mismatch, str(mismatch))
    origin = Origin(case.keywords(brief=True), case.has_own_inputs)
    return judge_call(call, observed, Policy.of(case, observed.environment, grades=grades), origin)


def _given(op: str | Op, inputs: Any, grad_outputs: Any, keywords: dict[str, Any]) -> tuple[Case, Call]:
    """Return the case and the call of a user's tensors.

    There is a backward pass only if it is asked for, or if its upstream gradients are there.
    """
    asked = Case.parse_for_tensors(op, **(keywords := lower_keys(keywords)))
    asked.check_names()
    call = given_call(asked.operator, inputs, asked.options, grad_outputs)
    return Case.of_call(op, call, **keywords), call


def run_case(case: Case, given: Call | None = None, notes: Sequence[str] = (), **changes: Any) -> Result:
    """Run a case's kernel on drawn or given tensors, and judge it. `changes` are fields of the `Policy`."""
    started, backend, launch = time.perf_counter(), find_backend(case.device), None
    environment, call = backend.environment(), given
    if case.device == "auto":
        why = ", since there is no accelerator." if backend.emulated else "."
        notes = [f"device=auto chose {backend.name}{why}", *notes]
    if case.kernel is None and isinstance(case.operator, Example | OwnOp):
        notes = [*notes, NO_KERNEL]
    policy = Policy.of(backend.with_variant(case), environment, **changes)
    try:
        with own_code():
            if call is None:
                ensure_case_fits(case, backend)
                call = drawn_call(case)
            launch = Launch(case, call, backend)
    except (Unsupported, InternalError) as error:
        call, observed = call or Call(case.operator, [], {}), Observed(incidents=[Incident.of_error(error)])
    else:
        observed = launch.observe()
        notes = [*notes, *untried(launch)] if observed.outputs else notes
        policy = _with_reduced_operands(policy, launch)
    observed = replace(observed, environment=environment, notes=list(dict.fromkeys([*notes, *observed.notes])))
    loss = partial(_loss, None if given or case.layout else case)
    origin = Origin(case.keywords(brief=True), case.has_own_inputs, given is None, launch, loss, started)
    return judge_call(call, observed, policy, origin)


def _with_reduced_operands(policy: Policy, launch: Launch) -> Policy:
    """Allow for HF32 or TF32 where the device has it switched on, unless the case says otherwise."""
    case, call, backend = launch.case, launch.call, launch.backend
    if case.hf32 is not None or not any(map(backend.hf32, call.op.parts(call.inputs, call.options))):
        return policy
    may_have = case.operator.is_from_call and backend.device.type != "cpu"
    return replace(policy, hf32=case.kernel is None, deviations=(*policy.deviations, *[REDUCED_OPERANDS] * may_have))


def _loss(drawn: Case | None, evidence: Evidence) -> Loss | None:
    """Measure what a quantised op loses against full precision. `drawn` is the case, if it drew the inputs."""
    call = evidence.call
    pair = call.op.unquantised(
        call.inputs, call.options, evidence.observed.outputs, drawn_sources(drawn) if drawn else {}
    )
    return pair and Loss.of(*pair)
