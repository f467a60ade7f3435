"""`nk.compare`: say whether two implementations of a model differ by more than rounding, and where first."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from npu_kit.budget.matrix_unit import MatrixUnits
from npu_kit.capture.porting.arithmetic import borrowed, keeping_random_streams
from npu_kit.capture.porting.bitwise import aligned, compare_bits, tensors_at
from npu_kit.capture.porting.concluding import TOO_LITTLE, conclude
from npu_kit.capture.porting.following import Arguments, Followed, Follower, Metric, eagerly, run
from npu_kit.capture.porting.pairing import Names, Port, rebuilt, renamed
from npu_kit.capture.porting.points import KIND, Comparison
from npu_kit.capture.porting.recordings import read_trace
from npu_kit.capture.porting.traces import (
    Fingerprint,
    Key,
    Trace,
    device_of,
    environment_of,
    fingerprint,
    flatten,
    is_compiled,
    modules_of,
    outline,
    tracing,
    weights_of,
)
from npu_kit.devices.nvidia import COARSEST
from npu_kit.dtypes import DTYPES, dtype_name, parse_dtype
from npu_kit.errors import BadInput, path_of
from npu_kit.judging.cards import UNKNOWN_UNIT, units_on
from npu_kit.runs.folder import ensure_usable, of_this_rank

Side = Module | str | os.PathLike[str]
_OTHER_INPUTS = "The recording was made with other inputs, so nothing was compared."
_LARGEST_BIAS = 0.01  # that a matrix unit could have


def compare(
    port: Side,
    reference: Side,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Names | None = None,
    metric: Metric | None = None,
    dtype: str | torch.dtype | None = None,
    bitwise: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Compare a ported model with its reference, and name the first module where they differ by more than rounding.

    Each model keeps its own weights, and neither is changed.

    Args:
        port: A module, a folder that `record` wrote, or an msprobe dump.
        reference: The original module. It runs on the CPU.
        args, kwargs: The arguments of both models. A recording brings its own.
        names: Modules pair by name. This maps parts of the port's names to the reference's, as in `{"attn": "mha"}`.
        metric: A function that turns the model's result into a scalar. With it, the gradients are compared too.
        dtype: Both models run in this dtype. With "float32", much smaller differences show.
        bitwise: With True, no rounding is allowed. The reference may then be a recording too.
        out: A folder for the report.

    Returns:
        A `Comparison`. Its `first` is the first point that differs, or None.

    Example:
        >>> original = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.GELU())
        >>> ported = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.GELU("tanh"))
        >>> found = nk.compare(ported, original, (torch.randn(8, 64),))
        >>> found.verdict, found.first.module
        ('fail', '1')
    """
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise BadInput("Give the arguments as a tuple, as in (batch,), and the keyword arguments as a dict.")
    _check(port, reference, metric, bitwise)
    if folder := None if out is None else of_this_rank(path_of(out)):
        ensure_usable(folder, KIND)
    wanted = None if dtype is None else DTYPES[parse_dtype(dtype)]
    stored = [None if isinstance(side, Module) else read_trace(side) for side in (port, reference)]
    if wanted and any(trace and _coarsest(trace.dtypes) is not wanted for trace in stored):
        raise BadInput(f"A recording cannot run again in {dtype_name(wanted)}. Record the model in that dtype.")
    recorded = stored[0] or stored[1]
    calls: list[Arguments] = (
        _recorded_calls(recorded) if recorded and not (args or kwargs or all(stored)) else [(args, dict(kwargs or {}))]
    )
    titles = [type(side).__name__ if isinstance(side, Module) else str(side) for side in (port, reference)]
    found = Comparison(" against ".join(titles), bitwise)

    def traced(model: Any) -> Trace:
        return _traced(model, calls, metric, wanted, _dtype_of(reference if model is port else port))

    with torch.inference_mode(False):
        if bitwise:
            _compare_bits(found, stored[0] or traced(port), stored[1] or traced(reference), names)
        else:
            follow = partial(_follow, reference=reference, calls=calls, metric=metric, wanted=wanted, names=names)
            has_compiled = isinstance(port, Module) and is_compiled(port)
            with eagerly() if has_compiled else nullcontext():
                follow(found, stored[0] or traced(port))
            if has_compiled and not found.first:
                follow(compiled := Comparison(""), traced(port))
                found.points += [replace(point, tensor=f"{point.tensor}, compiled") for point in compiled.points]
                found.doubts += [doubt for doubt in compiled.doubts if not doubt.startswith(TOO_LITTLE)]
                found.notes.append("The port ran as written, and then compiled, which is seen only from outside.")
    if folder:
        found.write(folder)
    return found


def _check(port: Any, reference: Any, metric: Any, bitwise: bool) -> None:
    if not all(isinstance(side, Module | str | os.PathLike) for side in (port, reference)):
        raise BadInput("Each side must be a torch.nn.Module, or the folder of a recording.")
    if not (metric is None or callable(metric)):
        raise BadInput("The metric must be a function that turns the model's result into a scalar.")
    if not (bitwise or isinstance(reference, Module)):
        raise BadInput("The reference must be a module, since it runs in float64. Two recordings need bitwise=True.")
    if not bitwise and any(isinstance(each, torch.jit.ScriptModule) for each in reference.modules()):
        raise BadInput("The reference holds TorchScript, which cannot run in float64 here. Give it as plain Python.")


def _recorded_calls(trace: Trace) -> list[Arguments]:
    if Key("", "input") not in trace.visits or not trace.calls:
        raise BadInput(
            " ".join(
                [
                    *trace.doubts,
                    "The recording holds no call of the whole model to take arguments from. Pass them as args.",
                ]
            )
        )
    calls = [rebuilt(call, tensors_at(trace, Key("", "input", step))) for step, call in enumerate(trace.calls)]
    return [
        ([x for at, x in call.items() if at.isdigit()], {at: x for at, x in call.items() if not at.isdigit()})
        for call in calls
    ]


def _coarsest(dtypes: Any) -> torch.dtype:
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), torch.float32)


def _dtype_of(model: Side) -> torch.dtype | None:
    """Return the dtype of most of a module's parameters."""
    sizes = Counter[torch.dtype]()
    for x in model.parameters() if isinstance(model, Module) else ():
        sizes[x.dtype] += x.numel() * (x.is_floating_point() and x.itemsize > 1)
    return next(iter(dict((+sizes).most_common(1))), None)


def _cast(x: Tensor, is_weight: bool, dtype: torch.dtype | None) -> Tensor:
    """Return a tensor in `dtype`. A table that is no weight, such as rope's, is never narrowed."""
    is_cast = dtype and x.is_floating_point() and x.itemsize > 1 and (is_weight or x.itemsize < dtype.itemsize)
    return x.to(dtype) if is_cast else x


def _argument(x: Tensor, own: Any, other: Any, always: Any) -> Tensor:
    """Return an argument in a side's own dtype if it has that of the other side, or else as it is."""
    return _cast(x, True, own if always or x.dtype is other else None)


def _traced(model: Module, calls: list[Arguments], metric: Metric | None, dtype: Any, other: Any) -> Trace:
    """Run a model where it is, in `dtype` or its own. `other` is the dtype of the other side."""
    trace, device, own = Trace(environment=environment_of(model)), device_of(model), dtype or _dtype_of(model)
    with keeping_random_streams(), borrowed(model, partial(_cast, dtype=dtype)), tracing(model, trace):
        trace.weights = {name: partial(fingerprint, x) for name, x in weights_of(model).items() if flatten(x)}
        run(model, calls, metric, lambda x: _argument(x, own, other, dtype).to(device))
    return trace


def _compare_bits(found: Comparison, first: Trace, second: Trace, names: Names | None) -> None:
    first = renamed(first, names, {key.module for key in second.visits})
    if pair := aligned(first, second) if first.visits and second.visits else None:
        conclude(found, compare_bits(*pair), pair[0], {n: partial(_stored, f) for n, f in pair[1].weights.items()})
    found.doubts[:0] = dict.fromkeys([*first.doubts, *second.doubts, *[_OTHER_INPUTS] * (not pair)])


def _follow(
    found: Comparison, trace: Trace, reference: Any, calls: list[Arguments], metric: Any, wanted: Any, names: Any
) -> None:
    port = Port(trace := renamed(trace, names, modules_of(reference)), joins=len(trace.calls) > 1 == len(calls))
    given = [dict(enumerate(args)) | kwargs for args, kwargs in calls]
    if not trace.visits:
        found.doubts.append(
            "The port's run holds no call of the whole model. Call it as model(...), not model.forward(...)."
        )
    elif any(
        port.has_other_inputs(n, {s: x.detach().cpu() for s, x in flatten(each).items()}, outline(each))
        for n, each in enumerate(given)
    ):
        found.doubts.append(_OTHER_INPUTS)
    else:
        with borrowed(reference, partial(_cast, dtype=wanted)):
            own = _dtype_of(reference) or _coarsest(trace.dtypes)
            dtype = _coarsest({own, *trace.dtypes})
            calls = tree_map_only(Tensor, lambda x: _argument(x.cpu(), own, _coarsest(trace.dtypes), wanted), calls)
            followed = _on_its_card(partial(Follower, reference, calls, metric, port, dtype, own is dtype), trace)
            conclude(found, followed, port, {n: partial(_rounded, x) for n, x in weights_of(reference).items()})
        if metric and not any(point.is_gradient for point in found.points):
            found.doubts.append("No gradient was compared. Run the metric's backward pass inside `nk.record`.")
        elif (
            not trace.is_dump
            and _has_weights(followed.visits)
            and not _has_weights(key for key, _ in followed.meetings)
        ):
            found.doubts.append("No weight's gradient was compared. The port's are frozen, sharded or renamed.")
        if not metric and any(key.is_gradient for key in trace.visits):
            found.notes.append("The recording's gradients were not compared. Give metric= for that.")
    found.doubts[:0] = dict.fromkeys(trace.doubts)


def _on_its_card(follower: Callable[[MatrixUnits], Follower], trace: Trace) -> Followed:
    """Follow the port with its card's matrix units. Where those are unknown, a small gap gets the coarsest ones."""
    followed = follower((units := units_on(trace.environment)) or MatrixUnits()).follow()
    beyond = {spot: each.gap.error for spot, each in followed.meetings.items() if each.gap and each.is_beyond}
    if units is None and beyond and min(beyond.values()) < _LARGEST_BIAS:
        followed = follower(MatrixUnits.all_like(COARSEST)).follow()
        for spot in beyond.keys() & followed.meetings.keys():
            followed.meetings[spot].known = UNKNOWN_UNIT
    return followed


def _has_weights(visits: Iterable[Key]) -> bool:
    return any(key.side == "weight" for key in visits)


def _rounded(weight: Tensor, dtype: torch.dtype) -> Fingerprint:
    return fingerprint(weight.to(dtype))


def _stored(fetch: Callable[[], Fingerprint], _: torch.dtype) -> Fingerprint:
    return fetch()
