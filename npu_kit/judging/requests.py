"""What a case asked for and did not get. A request is honoured or refused, and never dropped in silence."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from npu_kit.cases.call import Call
from npu_kit.cases.case import Case
from npu_kit.cases.layouts import is_plain
from npu_kit.cases.parsing import PLAIN_FORMATS
from npu_kit.devices.launch import Launch
from npu_kit.dtypes import DTYPES, dtype_name
from npu_kit.errors import BadInput
from npu_kit.judging.result import Result, Verdict

_FOR_DRAWING = ("values", "absent", "weight_dtype", "unused_values")
_FOR_RUNNING = ("form", "layout", "format", "repeats", "call_history", "reuses", "device", "seed")


def described_by(call: Call, asked: Case, given: Collection[str]) -> dict[str, Any]:
    """The keywords that given tensors settle. Raises `BadInput` if `asked` says otherwise."""
    first = call.inputs[0]
    described = {
        "shape": tuple(first.shape),
        "dtype": dtype_name(first.dtype if first.dtype in DTYPES.values() else call.dtype),
    }
    for key, actual in described.items():
        if key in given and getattr(asked, key) != actual:
            raise BadInput(
                f"{key}={getattr(asked, key)} contradicts the inputs: {call.names[0]} has the {key} {actual}."
            )
    if call.grad_outputs and not asked.backward:
        raise BadInput("backward=False contradicts the gradients that are given.")
    return described


def idle_beside_tensors(case: Case, *, is_run: bool) -> Iterator[str]:
    asked = case.keywords(brief=True)
    for key in (key for key in (*_FOR_DRAWING, *case.operator.sizes) if key in asked):
        yield f"{key}={asked[key]} has no effect, since the inputs are given."
    for key in (key for key in _FOR_RUNNING if key in asked and not is_run):
        yield f"{key}={asked[key]} was not tried: judge sees only finished tensors. check runs a kernel."


def untried(launch: Launch) -> Iterator[str]:
    """Notes on the settings that reached no tensor."""
    case, call = launch.case, launch.call
    if call.grad_outputs and not case.has_backward:
        yield f"Judged forward only: form={case.form} has no backward pass."
    if (
        case.kernel
        and "variant" in case.keywords(brief=True)
        and launch.backend.variants(call.op.name)[0] != case.variant
    ):
        yield f"variant={case.variant} has no effect, since the kernel is your own."
    if case.weight_dtype and all(x is None or dtype_name(x.dtype) != case.weight_dtype for x in call.inputs):
        yield f"weight_dtype={case.weight_dtype} has no effect, since no input is a weight."
    for key, index in (("layout", 1), ("format", 2)):
        setting = getattr(case, key)
        for name, value in setting.items() if isinstance(setting, Mapping) else [("all", setting)]:
            reached = [
                own for own, of in launch.placed.items() if name in (own.lower(), of[0], "all") and of[index] == value
            ]
            if key == "layout":
                reached = [own for own in reached if not _stays_plain(call, own, value)]
            if value not in (None, "contiguous") and not reached:
                yield f"{key}={value} was not tried for {name}: it makes a difference to no tensor here."


def _stays_plain(call: Call, name: str, layout: str | None) -> bool:
    inputs = dict(zip(call.names, call.inputs, strict=True))
    if layout == "shared":
        return name == call.names[0] or not call.could_share(inputs.get(name))
    return name in inputs and is_plain(tuple(inputs[name].shape), layout)


def _demands_gradients(case: Case) -> bool:
    """An example does so by having tensors that require them."""
    return isinstance(case.backward, str) or bool(
        case.backward and case.operator.as_written and case.operator.backward_grade
    )


def withhold_pass(result: Result, case: Case, launch: Launch | None) -> None:
    """A pass says that everything that was asked for ran."""
    if not result.passed:
        return
    wanted = {placed[2] for placed in launch.placed.values()} - {None, *PLAIN_FORMATS} if launch else set()
    if launch and launch.fallbacks:
        result.verdict = Verdict.INCONCLUSIVE
        result.cause = (
            f"{', '.join(dict.fromkeys(launch.fallbacks))} fell back to the CPU, so the device was not tested."
        )
    elif lacking := wanted - set(result.formats.values()):
        result.verdict = Verdict.UNSUPPORTED
        result.cause = f"No tensor got the storage format {min(lacking)}, so it was not tested. The numbers are right."  # type: ignore[type-var]
    elif _demands_gradients(case) and "backward" not in result.required:
        result.verdict = Verdict.INCONCLUSIVE
        result.cause = "Gradients are required, but there were none to judge. The outputs pass with backward=False."
