"""Every call that reaches the dispatcher: counted, searched for NaN and Inf, and now and then judged."""

import re
from collections import Counter
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_kit.capture.findings import Finding, NonFinite
from npu_kit.capture.live.collectives import COLLECTIVE, Collective, collective_name
from npu_kit.capture.live.gradients import cpu_copy, unobserved
from npu_kit.capture.live.kernels import Copied, Role, role_of
from npu_kit.capture.live.overwrites import declared_writes, fail_if_overwritten
from npu_kit.capture.live.sampling import Group, form_of
from npu_kit.capture.live.watcher import NO_RULE, Watcher
from npu_kit.capture.places import Site
from npu_kit.capture.readers.names import tensors_in
from npu_kit.capture.recorded import Recorded
from npu_kit.judging.result import Result, Verdict
from npu_kit.ops.own.primitive import MADE_IN_STEPS, schema_of
from npu_kit.reading.reading import NotCovered, ensure_readable, only_if

_META = torch.device("meta")
_BLIND = "too little could be judged"
_OUTSIDE = "a kernel outside torch"
# On integers. Unlike a sort or a scatter, these leave a kernel no choice.
_ONE_ANSWER = re.compile(
    r"(cum)?(sum|prod)|am(ax|in)|any|all|arange|bincount|nonzero|floor_divide|searchsorted|isin|tri[ul]_?|flip|roll|cat"
    r"|_to_copy|copy_|gather|index(_select)?|masked_(fill_?|select)|repeat(_interleave)?|constant_pad_nd"
)
_SUMS_GRADIENTS = ("add", "add_")  # the engine does so while the node that made them still counts as running


class Dispatched:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
        """Run an ATen call exactly once. Count it, search its results for NaN, and judge it if it is due."""
        watcher, role = self.watcher, role_of(function)
        if collective_name(function):
            return self._collective(function, args, kwargs, frame)
        if role is Role.LOOKS and not watcher.places.has_new_node():
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            site, node = watcher.places.site(frame)
            watcher.places.note_node(site)
            tensors = tensors_in((args, kwargs))
            if watcher.thread.written is not None:
                watcher.thread.written += declared_writes(function, args, kwargs)
            is_watched = (
                role is not Role.LOOKS and not any(x.is_meta for x in tensors) and kwargs.get("device") != _META
            )
            if is_watched:  # `copy_` may be the collective's own last step, before which its result is not written
                watcher.non_finites.check_received(tensors[function is torch.ops.aten.copy_.default :])
            group = self._count(function, args, kwargs, tensors, site, node) if site and is_watched else None
        if site is None or not is_watched:
            return function(*args, **kwargs)
        if group and group.is_due(watcher.every):
            returned, copies = self._sample(group, function, args, kwargs, tensors)
        else:
            returned, copies = function(*args, **kwargs), []
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                made = watcher.non_finites.check_call(function, args, kwargs, returned, site, node)
            if made:
                self._keep(made, copies, function, args, kwargs, returned)
        except Exception as error:
            watcher.note_mishap(str(function), error)
        return returned

    def _collective(self, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
        """Run a collective, and list it as left out: the other ranks' inputs are unknown here."""
        watcher, call = self.watcher, Collective.of(function, args, kwargs)
        site, node, origin = *watcher.places.site(frame), None
        watcher.places.note_node(site)
        with watcher.noting_mishaps(call.name), unobserved():
            origin = site and watcher.non_finites.origin_of_inputs(call, site)
        returned = function(*args, **kwargs)
        with watcher.noting_mishaps(call.name), unobserved():
            if site and any(x.is_floating_point() for x in (*call.inputs, *call.outputs(returned))):
                if not watcher.thread.whole:
                    self.unseen(call.name, COLLECTIVE, site, is_custom=False)
                watcher.non_finites.note_collective(call, call.outputs(returned), origin, site, node)
                if call.arguments.get("async_op") is False:  # waiting for any other might hang the program
                    call.wait(returned)
                    watcher.non_finites.check_received(call.outputs(returned))
        return returned

    def _count(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor], site: Site, node: Any) -> Any:
        """Count a call, and return its group. Return None if it computes nothing, or is a step of a whole call."""
        watcher, name = self.watcher, schema_of(function).name
        if role_of(function) is not Role.COMPUTES:
            return None
        if function.namespace == "aten" and not _has_floats(name, args, kwargs, tensors):
            return self._of_integers(function, args, kwargs, tensors, site)
        watcher.thread.seen += 1
        is_unwritten = watcher.non_finites.reads_unwritten(function, args, kwargs)
        if whole := watcher.thread.whole:
            whole.forward_calls, whole.finding.kernels[name] = whole.forward_calls + 1, None
            return None
        if node is not None and name not in _SUMS_GRADIENTS and (whole := node.metadata.get(id(watcher))):
            whole.backward_calls, whole.finding.kernels[name] = whole.backward_calls + 1, None
            return None
        if is_unwritten:
            self.unseen(_OUTSIDE, "it wrote what this call read", site, is_custom=True)
        name = name if function.namespace in ("aten", "npu") else f"{function.namespace}.{name}"
        try:
            ensure_readable(tensors)
            form: Any = function, form_of((args, *kwargs.values()), with_floats=False)
        except NotCovered as reason:
            self.unseen(name, str(reason), site, is_custom=function.namespace != "aten")
            return None
        group = watcher.groups.count(name, site, node and node.name(), form)
        group.finding.kernels[name] = None  # the catalogue may have another name for it
        group.forward_calls, group.is_custom = group.forward_calls + 1, function.namespace != "aten"
        return group

    def _of_integers(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor], site: Site) -> Group | None:
        """Return the group of a call on integers, if only one result is right and it ran on an accelerator.

        Such a call is held to the CPU's kernel. The coverage does not count it.
        """
        watcher, name = self.watcher, schema_of(function).name
        is_unique = torch.Tag.pointwise in function.tags or _ONE_ANSWER.fullmatch(name)
        is_elsewhere = watcher.findings.device or _device_of(tensors, kwargs).type != "cpu"
        if not (is_unique and is_elsewhere) or watcher.thread.whole:
            return None
        with suppress(NotCovered):
            ensure_readable(tensors)
            only_if(all(x.numel() for x in tensors), "empty")
            return watcher.groups.count(name, site, None, (function, form_of(tensors)))
        return None

    def note_outside(self, kernel: str, frame: FrameType) -> None:
        """Count a kernel that runs outside torch, unless it is a step of a call that is counted already."""
        thread, (site, node) = self.watcher.thread, self.watcher.places.site(frame)
        if site and not (thread.whole or thread.is_in_kernel or (node and id(self.watcher) in node.metadata)):
            self.unseen(_OUTSIDE, kernel, site, is_custom=True)

    def unseen(self, name: str, reason: str, site: Site, *, is_custom: bool) -> None:
        """Count a call that cannot be judged."""
        group = self.watcher.groups.count(name, site, None, reason)
        group.not_covered, group.forward_calls, group.is_custom = reason, group.forward_calls + 1, is_custom

    def _sample(
        self, group: Group, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> tuple[Any, list[Copied]]:
        watcher, copies = self.watcher, []
        with watcher.excused(group), unobserved():
            device = _device_of(tensors, kwargs)
            copies = Copied.of(function, args, kwargs, watcher.room)
        if not copies:
            return function(*args, **kwargs), []
        returned, fallbacks = watcher.run(partial(function, *args, **kwargs), device)
        if fallbacks:
            group.not_covered = "it fell back to the CPU"
        else:
            self._judge(group, copies, returned, args, kwargs, device)
        return returned, copies

    def _judge(
        self, group: Group, copies: list[Copied], returned: Any, args: Any, kwargs: Any, device: torch.device
    ) -> None:
        """Judge a sampled call. For a foreach op, the worst of its tensors stands for the call."""
        watcher, worst, lost = self.watcher, list[tuple[Result, Recorded]](), Counter[str]()
        with watcher.excused(group):
            for copied in copies:
                with unobserved(), torch.autocast("cpu", enabled=False):
                    recorded = watcher.placed(copied.recorded(returned, kwargs), device)
                    fail_if_overwritten(recorded, copied.pairs(), declared_writes(copied.schema.overload, args, kwargs))
                result, recorded = watcher.apart(partial(watcher.findings.verdict_on, recorded, group.finding.judged))
                if result.verdict in (Verdict.INCONCLUSIVE, Verdict.UNSUPPORTED):
                    lost[_BLIND if result.figures else _why_unjudged(result)] += 1
                else:
                    worst = [min([*worst, (result, recorded)], key=lambda pair: (pair[0].verdict.rank, -pair[0].max_z))]
                if result.verdict is Verdict.FAIL:
                    break
            if worst and (2 * lost.total() < len(copies) or not worst[0][0].passed):
                if (skipped := copies[0].at is not None and copies[0].at + 1 - len(copies) + lost.total()) > 0:
                    worst[0][0].notes.append(f"{skipped} tensors of its lists were not judged.")
                watcher.apart(partial(watcher.findings.add, group.finding, *worst[0]))
            else:
                group.not_covered, group.was_blind = lost.most_common(1)[0][0], _BLIND in lost

    def _keep(
        self, made: NonFinite, copies: list[Copied], function: Any, args: Any, kwargs: Any, returned: Any
    ) -> None:
        """Save the call that first made NaN or Inf. If it was no sample, also judge whether it had to."""
        schema, was_sample = schema_of(function), bool(copies)
        with unobserved():
            device = _device_of(tensors_in((args, kwargs)), kwargs)
            copies = copies or [
                Copied.part(schema, at, part) for at, part in schema.separately(schema.bind(args, kwargs))
            ]
            spoilt = (c for c in copies if not all(y.isfinite().all() for y in tensors_in(c.results(returned, kwargs))))
            copied = next(spoilt, copies[0])
            known = {name: x for name, x in copied.copies.items() if was_sample or name not in schema.written}
            made.inputs = tree_map_only(Tensor, cpu_copy, known)
            if function.namespace != "aten" or (schema.written and not was_sample):
                return
            results = [y if y is None else y.cpu() for y in copied.results(returned, kwargs)]
            recorded = self.watcher.placed(copied.as_primitive(results), device)
        made.saved = self.watcher.apart(partial(self.watcher.findings.save_first, recorded, made.place))
        if not was_sample and not self.watcher.thread.whole:
            self._judge(Group(made.op, Finding(made.place, calls=1), False), [copied], returned, args, kwargs, device)


def _has_floats(name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    if floats := [x for x in tensors if x.is_floating_point() or x.is_complex()]:
        return any(x.numel() for x in floats)
    if name == "_int_mm":  # a quantised model's arithmetic
        return True
    if dtype := kwargs.get("dtype"):
        return dtype.is_floating_point
    return any(isinstance(x, float) for x in args) or (
        name in (*MADE_IN_STEPS[1:], "div") and not kwargs.get("rounding_mode")
    )


def _device_of(tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device:
    devices = [*(x.device for x in tensors), kwargs.get("device") or torch.device("cpu")]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def _why_unjudged(result: Result) -> str:
    return "too large" if result.lacked_memory else NO_RULE if result.verdict is Verdict.INCONCLUSIVE else "unsupported"
