"""`check` runs a kernel and judges it. `judge` does the same for tensors that are already there."""

import re
import time
from dataclasses import replace
from typing import Any

import torch

from npu_kit.backends import find_backend
from npu_kit.cases.call import Call, Observed, drawn_sources, on_cpu
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.devices.base import Backend, Kernel
from npu_kit.devices.launch import Launch
from npu_kit.dtypes import bits_of, same_bits
from npu_kit.errors import BadInput, DeviceLost, NoBudgetRule, NoRoom, Unsupported
from npu_kit.judging.assessment import BudgetSettings
from npu_kit.judging.causes.explaining import explain
from npu_kit.judging.known import REDUCED_OPERANDS, AllowedDeviation, known_issues
from npu_kit.judging.loss import Loss
from npu_kit.judging.memory import ensure_fits
from npu_kit.judging.requests import described_by, idle_beside_tensors, untried, withhold_pass
from npu_kit.judging.result import Evidence, Result, Verdict
from npu_kit.judging.verdicts import decide, grades_reached
from npu_kit.ops import Op
from npu_kit.ops.importing import import_named
from npu_kit.rules import OtherRules

_NO_SUCH_DTYPE = re.compile('"\\w+" not implemented for \'')  # older releases raise it as a RuntimeError
_KEPT_EVIDENCE = 2**22  # elements: a result does not hold on to larger tensors


def check(
    op: str | Op, *, inputs: Any = None, grad_outputs: Any = None, grades: bool = True, **keywords: Any
) -> Result:
    """Run one case on a device, forward and backward, and judge every element.

    The keywords are those of a grid (dtype, shape, values, device, seed, kernel, ...) and the op's options.
    `inputs` and `grad_outputs` give tensors to run on, in place of drawn ones. `grades=False` saves the search for
    the best grade of a kernel that passes. Raises `BadInput` for a wrong argument; whatever the kernel does,
    including raising, comes back as a verdict.
    """
    if inputs is None:
        if grad_outputs is not None:
            raise BadInput("grad_outputs needs inputs.")
        return run_case(Case.parse(op, **keywords), grades=grades)
    case, call = _given(op, inputs, grad_outputs, keywords)
    call = call.with_gradients(case) if case.backward and not call.grad_outputs else call
    result = run_case(case, call.laid_out(case), grades=grades)
    result.notes += idle_beside_tensors(case, is_run=True)
    if case.layout and not same_bits(call.inputs, call.laid_out(case).inputs):
        result.notes.append(f"layout={case.layout} cannot hold the given values: it repeats the first row or input.")
    return result


def judge(
    op: str | Op,
    inputs: Any,
    outputs: Any,
    grad_outputs: Any = None,
    grad_inputs: Any = None,
    *,
    environment: dict[str, Any] | None = None,
    grades: bool = True,
    **keywords: Any,
) -> Result:
    """Judge results that were computed elsewhere. A None in `grad_inputs` is not judged.

    The keywords are the op's options, `require`, `hf32`, `prec` and `prec16`. `environment`, as in a result, says
    where the tensors were computed; the known issues of that device then apply.
    """
    if grad_inputs is not None and grad_outputs is None:
        raise BadInput("grad_inputs cannot be judged without the grad_outputs that they came from.")
    case, call = _given(op, inputs, None if grad_inputs is None else grad_outputs, keywords)
    grads = None if grad_inputs is None else on_cpu("grad_inputs", grad_inputs)
    if grads is not None:
        call.op.expect(len(grads) <= len(call.inputs), f"{len(grads)} grad_inputs are more than its inputs")
        grads += [None] * (len(call.inputs) - len(grads))
    observed = Observed(on_cpu("outputs", outputs), grads)
    call.op.expect(not (mismatch := observed.mismatch(call)), str(mismatch))
    notes = list(idle_beside_tensors(case, is_run=False))
    if grad_outputs is not None and not any(grad is not None for grad in grads or ()):
        notes.append("Judged forward only: there are grad_outputs, but no grad_inputs.")
        observed.grads = None
    nowhere = {"device": "given tensors", "emulated": False, "chip": "unknown", "versions": {}, "switches": {}}
    result = judge_observed(case, call, observed, nowhere | (environment or {}), grades=grades)
    result.notes[:0] = notes
    return result


def judge_observed(
    case: Case,
    call: Call,
    observed: Observed,
    environment: dict[str, Any],
    *,
    grades: bool = True,
    rules: bool = True,
    causes: bool = True,
) -> Result:
    """For results that fit the call. The switches are as in `run_case`."""
    started, result = time.perf_counter(), Result(case.keywords(brief=True), environment)
    result.has_own_inputs = call.op.as_written
    try:
        ensure_fits(case, None, call)
        _decide(result, case, call, observed, bool(case.hf32), _excuses_for(case, result), rules)
        withhold_pass(result, case, None)
    except Unsupported as error:
        result.verdict, result.cause, result.lacked_memory = Verdict.UNSUPPORTED, str(error), isinstance(error, NoRoom)
    if causes or result.passed:
        _look_closer(result, grades=grades, given=True)
    result.seconds = time.perf_counter() - started
    return result


def _given(op: str | Op, inputs: Any, grad_outputs: Any, keywords: dict[str, Any]) -> tuple[Case, Call]:
    """With given tensors there is a backward pass only if it is asked for, or its upstream gradients are there."""
    keywords = {key: value for key, value in lower_keys(keywords).items() if value is not None}
    asked = Case.parse_for_tensors(op, **keywords)
    asked.check_names()
    call = Call.of(asked.operator, inputs, asked.options, grad_outputs)
    described = described_by(call, asked, keywords)
    return Case.parse_for_tensors(op, **{"backward": bool(call.grad_outputs)} | keywords | described), call


def kernel_for(case: Case, call: Call, backend: Backend) -> Kernel:
    if case.kernel is None:
        return call.op.formula if call.op.as_written else backend.kernel(case, call)
    return call.op.adapted(import_named(case.kernel) if isinstance(case.kernel, str) else case.kernel)


def variant_of(case: Case, backend: Backend) -> str | None:
    """The name of the device's kernel that the case runs: `fused` stands for the one that is not torch's."""
    variants = backend.variants(case.operator.name)
    if case.variant == "fused":
        return next((variant for variant in variants if variant != "torch"), "fused")
    return case.variant or variants[0]


def run_case(
    case: Case, call: Call | None = None, *, thorough: bool = True, grades: bool = True, rules: bool = True
) -> Result:
    """Without `thorough`, no best grade and no cause are looked for, and the evidence is always kept.

    Without `rules`, other tools' rules are not asked about a pass.
    """
    started, backend = time.perf_counter(), find_backend(case.device)
    result = Result(case.keywords(brief=True), backend.environment())
    result.has_own_inputs = case.operator.as_written and not isinstance(case.op, str)
    if case.device == "auto":
        result.notes.append(
            f"device=auto chose {backend.name}" + (", since there is no accelerator." if backend.emulated else ".")
        )
    case = case.model_copy(update={"variant": variant_of(case, backend)})
    known, given = _excuses_for(case, result), call is not None
    try:
        ensure_fits(case, backend, call)
        call = call or Call.draw(case)
        result.launch = launch = Launch(case, call, backend, kernel_for(case, call, backend))
        runs = _distinct_runs(launch)
    except NotImplementedError as error:
        result.verdict, result.cause = Verdict.UNSUPPORTED, str(error) or "The kernel raised NotImplementedError."
        result.lacked_memory = isinstance(error, NoRoom)
    except BadInput:
        raise
    except DeviceLost as error:
        result.verdict, result.cause, result.lost_device = Verdict.ERROR, str(error), True
    except (Exception, SystemExit) as error:
        result.lacked_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        lacking = result.lacked_memory or _NO_SUCH_DTYPE.match(str(error))
        result.verdict = Verdict.UNSUPPORTED if lacking else Verdict.ERROR
        result.cause = f"The kernel raised {type(error).__name__}: {error}"
    else:
        result.formats = launch.formats
        result.notes += dict.fromkeys([*launch.notes, *untried(launch)])
        is_switched_on = any(map(backend.hf32, call.op.parts(call.inputs, call.options)))
        own_hf32 = is_switched_on and case.kernel is None
        if is_switched_on and call.op.as_written and case.hf32 is None and backend.device.type != "cpu":
            known = [*known, REDUCED_OPERANDS]
        _decide_runs(result, case, call, runs, own_hf32 if case.hf32 is None else case.hf32, known, rules)
        withhold_pass(result, case, launch)
    if thorough and result.passed and result.evidence:
        _measure_loss(result, result.evidence, {} if given or case.layout else drawn_sources(case))
    if thorough:
        _look_closer(result, grades=grades, given=given)
    result.seconds = time.perf_counter() - started
    return result


def _measure_loss(result: Result, evidence: Evidence, drawn: dict[str, Any]) -> None:
    """Only a kernel that passed shows the scheme's loss, and not its own."""
    call = evidence.call
    pair = call.op.unquantised(call.inputs, call.options, evidence.observed.outputs, drawn)
    result.loss = pair and Loss.of(*pair)


def _excuses_for(case: Case, result: Result) -> list[AllowedDeviation]:
    facts = case.keywords() | result.environment | {"op": case.operator.name}
    facts |= {"strided": case.is_strided, "blocked": case.is_blocked}
    issues = [issue for issue in known_issues() if issue.covers(facts)]
    return [issue.excuse(case.operator) for issue in issues] + ([AllowedDeviation.of(case.allow)] if case.allow else [])


def _distinct_runs(launch: Launch) -> list[Observed]:
    if launch.case.repeats == 1:
        return [launch.observe()]
    runs: dict[bytes, Observed] = {}
    for _ in range(launch.case.repeats):
        run = launch.observe()
        if run.mismatch(launch.call):
            return [run]
        run.outputs = [y.clone() for y in run.outputs]  # a kernel may hand out the same buffer again
        tensors = (t for t in (*run.outputs, *(run.grads or ())) if t is not None)
        runs.setdefault(b"".join(bits_of(t.contiguous()).numpy().tobytes() for t in tensors), run)
    return list(runs.values())


def _decide(
    result: Result,
    case: Case,
    call: Call,
    observed: Observed,
    hf32: bool,
    known: list[AllowedDeviation],
    rules: bool = True,
) -> None:
    standard = BudgetSettings(case.require, hf32, observed.autocast)
    try:
        decide(
            result, call, observed, standard, OtherRules(case.prec, case.prec16, op=call.op.name, always=rules), known
        )
    except Exception as error:
        if not call.op.as_written:
            raise
        why = error if isinstance(error, NoBudgetRule) else f"Under the budget the reference raised {error!r}."
        result.verdict, result.cause = Verdict.INCONCLUSIVE, f"Nothing was judged. {why}"


def _decide_runs(
    result: Result, case: Case, call: Call, runs: list[Observed], hf32: bool, known: list[AllowedDeviation], rules: bool
) -> None:
    """The worst run decides."""
    notes, outcomes = list(result.notes), []
    for observed in runs:
        if mismatch := observed.mismatch(call):
            result.verdict, result.cause = Verdict.FAIL, f"The kernel's results do not fit: {mismatch}."
            return
        outcomes.append(outcome := replace(result, notes=list(notes)))
        _decide(outcome, case, call, observed, hf32, known, rules)
        if outcome.verdict is Verdict.FAIL:
            break
    vars(result).update(vars(min(outcomes, key=lambda outcome: outcome.verdict.rank)))
    if len(runs) > 1:
        variation = f"{case.repeats} runs of the same call gave {len(runs)} different results"
        if result.verdict is Verdict.FAIL and not result.cause:
            result.cause = f"The kernel is not repeatable: {variation}, not all within the budget."
        else:
            result.notes.append(f"{variation}.")


def _look_closer(result: Result, *, grades: bool, given: bool) -> None:
    """Find the best grade and the cause. Then let go of large tensors, unless they were given and went wrong."""
    if result.evidence and (grades or not result.passed) and not result.evidence.call.op.as_written:
        result.reached = grades_reached(result.evidence)
    if result.evidence and result.verdict is Verdict.FAIL and not result.cause:
        explanation = explain([result.evidence])
        result.cause, result.notes = explanation.cause, result.notes + explanation.hints
        if explanation.hints and any(
            result.reached.get(p) == "stepwise" != grade for p, grade in result.required.items()
        ):
            result.cause += " Its errors are within the stepwise grade."
    call = result.launch.call if result.launch else result.evidence and result.evidence.call
    large = call and sum(x.numel() for x in call.inputs if x is not None) > _KEPT_EVIDENCE
    if large and (result.passed or not given):
        result.evidence = result.launch = None
