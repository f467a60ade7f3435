"""Notes on what a case asked for and did not get. A request is honoured or refused, and never dropped in silence."""

from collections.abc import Iterator, Mapping

from npu_kit.cases.case import Case
from npu_kit.cases.layouts import is_plain
from npu_kit.core.records import Call
from npu_kit.devices.launch import Launch
from npu_kit.dtypes import dtype_name

_FOR_DRAWING = ("values", "absent", "weight_dtype", "unused_values")
_FOR_RUNNING = ("form", "layout", "format", "repeats", "call_history", "device", "seed")


def idle_beside_tensors(case: Case, *, is_run: bool) -> Iterator[str]:
    """Yield a note for each keyword that has no effect, because the tensors are given."""
    asked = case.keywords(brief=True)
    for key in (key for key in (*_FOR_DRAWING, *case.operator.sizes) if key in asked):
        yield f"{key}={asked[key]} has no effect, since the inputs are given."
    for key in (key for key in _FOR_RUNNING if key in asked and not is_run):
        yield f"{key}={asked[key]} was not tried: judge sees only finished tensors. check runs a kernel."


def untried(launch: Launch) -> Iterator[str]:
    """Yield a note for each setting that reached no tensor."""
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
    """Return whether the layout changes nothing for this input."""
    inputs = dict(zip(call.names, call.inputs, strict=True))
    if layout == "shared":
        return name == call.names[0] or not call.could_share(inputs.get(name))
    return name in inputs and is_plain(tuple(inputs[name].shape), layout)
