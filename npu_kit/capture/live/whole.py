"""Judge the calls that have a reference as a whole: the catalogue's ops, and what users have registered.

Many never reach the dispatcher in one piece. Each is judged with its gradients, and stands for its ATen calls.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import _StopRecomputationError

from npu_kit.ascend.fused import FUSED_READERS
from npu_kit.capture.live.gradients import Entrance, Tap, cpu_copy, nodes_within, unobserved
from npu_kit.capture.live.overwrites import fail_if_overwritten
from npu_kit.capture.live.registrations import Registration
from npu_kit.capture.live.sampling import SMALL, Group, form_of
from npu_kit.capture.live.watcher import Watcher
from npu_kit.capture.readers.names import read, tensors_in
from npu_kit.capture.readers.recording import add_backward, ensure_mask_is_covered, only_read, record
from npu_kit.capture.recorded import Recorded
from npu_kit.cases.interface import interface_of
from npu_kit.core.records import UPSTREAM, Incident, Kind
from npu_kit.errors import BadInput
from npu_kit.reading.reading import Reading, ensure_readable, only_if


@dataclass(frozen=True)
class Whole:
    """A call that the program is about to make."""

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    reference: Registration | None = None  # else it is the catalogue's

    @property
    def given(self) -> tuple[Any, dict[str, Any]]:
        return self.args, {key: value for key, value in self.kwargs.items() if key != "out"}

    def may_write(self, within: list[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
        """Return the memory that the call declares it writes. `within` is what its ATen calls declare.

        The steps of a user's kernel declare nothing: only its own schema can, if it is an op.
        """
        declared = [self.args[at] for at in interface_of(self.function).writes if at < len(self.args)]
        return [x.untyped_storage() for x in tensors_in(declared)] if self.reference else within


@dataclass(eq=False)
class _Sample:
    group: Group
    is_due: bool  # else it was taken only in the hope of a backward pass
    reading: Reading  # of the copies
    arguments: list[Tensor]  # the copies
    recorded: Recorded
    held: int = 0


class WholeCalls:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._waiting: dict[Tap, _Sample] = {}
        self._over: deque[Tap] = deque()

    def call(self, whole: Whole, frame: FrameType) -> Any:
        """Run the function exactly once, and judge the call if it is due for that."""
        watcher, group = self.watcher, None
        try:
            with torch._C.DisableTorchFunction():
                tensors = tensors_in(whole.given)
                group = None if watcher.thread.whole else self._count(whole, tensors, frame)
                has_graph = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
                tap = group and has_graph and 2 * sum(x.nbytes for x in tensors) <= watcher.room
        except Exception as error:
            watcher.note_mishap(whole.name, error)
        if group is None:
            return whole.function(*whole.args, **whole.kwargs)
        if (is_due := group.is_due(watcher.every)) or (tap and group.backward_tries and not group.not_covered):
            self.judge_finished()
            return self._sample(group, whole, is_due=is_due, tap=bool(tap))
        return self._run(group, whole, claims_backward=has_graph and group.has_backward)

    def _count(self, whole: Whole, tensors: list[Tensor], frame: FrameType) -> Group | None:
        is_fused = whole.name in FUSED_READERS  # a quantised product may take integers alone
        only_if(any((is_fused or x.is_floating_point()) and x.numel() for x in tensors), "no values")
        only_if(not torch._C._are_functorch_transforms_active(), "transformed")
        only_if(
            not any(x.is_meta or torch._is_functional_tensor(x) or hasattr(x, "fake_mode") for x in tensors), "fake"
        )
        # A wrapper such as DTensor computes on its own local tensors, and those calls are judged at the dispatcher.
        only_if(all(type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ for x in tensors), "wrapped")
        ensure_readable(tensors)
        if (site := self.watcher.places.site(frame)[0]) is None:
            return None
        function = None if whole.reference else whole.function  # a registration is told apart by its name
        form = function, form_of(whole.args), *whole.kwargs, form_of([*whole.kwargs.values()]), _autocast(tensors[0])
        is_small = sum(x.numel() for x in tensors) <= SMALL
        group = self.watcher.groups.count(whole.name, site, None, form, is_small=is_small)
        group.is_custom = bool(whole.reference) or whole.name.startswith("npu_")
        return group

    def _run(self, group: Group, whole: Whole, *, claims_backward: bool) -> Any:
        """Run the call. If it is not covered as a whole, the ATen calls within it are left to the dispatcher."""
        thread, first_node = self.watcher.thread, torch._C._autograd._get_sequence_nr()
        thread.whole, seen = None if group.not_covered else group, thread.seen
        try:
            result = whole.function(*whole.args, **whole.kwargs)
        finally:
            thread.whole = None
        # Its kernel went round the dispatcher; or its steps were judged, but not against the user's reference.
        if thread.seen == seen or (whole.reference and group.not_covered):
            group.forward_calls, group.finding.kernels[group.name] = group.forward_calls + 1, None
        if claims_backward and not group.not_covered:
            with torch._C.DisableTorchFunction():
                for node in nodes_within(tensors_in([result]), first_node):
                    node.metadata[id(self.watcher)] = group
        return result

    def _read(self, whole: Whole) -> tuple[Reading, list[Tensor]]:
        """Read the call on copies of its tensors. Return the reading and the copies."""
        if not whole.reference:
            first, out = read(whole.name, *whole.given).first, whole.kwargs.get("out")
            only_if(not isinstance(out, Tensor) or out.dtype == first.dtype, "out has another dtype")
        copies: dict[int, Tensor] = {}  # a tensor that is passed twice stays one
        args, kwargs = tree_map_only(Tensor, lambda x: copies.setdefault(id(x), cpu_copy(x)), whole.given)
        if whole.reference:
            reading = self.watcher.apart(partial(whole.reference.read, args, kwargs))
        else:
            reading = read(whole.name, args, kwargs)
            ensure_mask_is_covered(reading)
        return reading, tensors_in((args, kwargs))

    def _sample(self, group: Group, whole: Whole, *, is_due: bool, tap: bool) -> Any:
        watcher, reading = self.watcher, None
        with watcher.excused(group), unobserved():
            tensors = tensors_in(whole.given)
            entrance, device, autocast = Entrance(tensors) if tap else None, tensors[0].device, _autocast(tensors[0])
            is_strided = not tensors[0].is_contiguous()
            reading, copies = self._read(whole)
            group.not_covered = None
        if reading is None:
            return self._run(group, whole, claims_backward=False)
        claims_backward = group.has_backward or (entrance is not None and entrance.tells_all_apart)
        written = watcher.thread.written = []
        try:
            result, fallbacks = watcher.run(partial(self._run, group, whole, claims_backward=claims_backward), device)
        except Exception as error:
            with watcher.excused(group), unobserved():
                only_if(not isinstance(error, _StopRecomputationError), "checkpointing cut it short")
                self._note_raised(group, reading, device, error)
            raise
        finally:
            watcher.thread.written = None
        with watcher.excused(group):
            with unobserved():
                originals = dict(zip(map(id, copies), tensors, strict=True)) | reading.originals
                returned = reading.returned(result, whole.given, originals)
                outputs = [
                    cpu_copy(y) if index in reading.used or whole.reference else None
                    for index, y in enumerate(returned)
                ]
                if autocast and reading.op == "cross_entropy" and device.type != "cpu":  # only its last step is widened
                    outputs = [y.to(reading.first.dtype) for y in outputs if y is not None]
                with torch.autocast("cpu", enabled=False):
                    recorded = record(reading, outputs, autocast=autocast, strided=is_strided)
                self._describe(recorded, group, device)
                recorded.incidents += [Incident.of_fallbacks(fallbacks)] * bool(fallbacks)
                fail_if_overwritten(recorded, only_read(reading, recorded, originals), whole.may_write(written))
                sample = _Sample(group, is_due, reading, copies, recorded)
                if entrance and any(isinstance(y, Tensor) and y.requires_grad for y in returned):
                    self._await_gradients(sample, entrance, returned)
                    return result
            if entrance:
                group.backward_tries = 0  # the op has no gradients
            watcher.apart(partial(self._conclude, sample))
        return result

    def _note_raised(self, group: Group, reading: Reading, device: torch.device, error: Exception) -> None:
        """Add a finding for a kernel's exception, unless torch's CPU kernel refuses the call too."""
        recorded = Recorded(reading.op, reading.options, reading.arranged(reading.first.dtype, autocast=False), [])
        self._describe(recorded, group, device)

        def conclude() -> None:
            with suppress(BadInput):
                if not recorded.replay("cpu")[0].figures:
                    return
                recorded.incidents.append(Incident.of_error(error))
                self.watcher.findings.add(group.finding, recorded.judge(), recorded)

        self.watcher.apart(conclude)

    def _describe(self, recorded: Recorded, group: Group, device: torch.device) -> None:
        self.watcher.placed(recorded, device).variant = group.name if group.name in FUSED_READERS else "torch"

    def _await_gradients(self, sample: _Sample, entrance: Entrance, returned: list[Any]) -> None:
        with self.watcher.lock:
            tap = Tap(entrance, returned, self._over.append)
            sample.held = 2 * sum(x.nbytes for x in (*sample.arguments, *sample.recorded.outputs))
            sample.group.backward_tries = max(0, sample.group.backward_tries - 1)
            self._waiting[tap] = sample
            self.watcher.room -= sample.held

    def judge_finished(self) -> None:
        """Judge the samples whose gradients have come, or never will."""
        with self.watcher.lock:
            while self._over:
                if sample := self._waiting.pop(tap := self._over.popleft(), None):
                    self.watcher.room += sample.held
                    with self.watcher.excused(sample.group):
                        self.watcher.apart(partial(self._conclude, sample, tap))

    def _conclude(self, sample: _Sample, tap: Tap | None = None) -> None:
        group, recorded, findings = sample.group, sample.recorded, self.watcher.findings
        arriving, leaving = tap.take() if tap else ({}, {})
        if tap and arriving:
            if tap.overwrote and UPSTREAM not in sample.reading.reuses:
                recorded.incidents.append(Incident.of_overwritten_upstream())
            if tap.reaches_others and recorded.has_own_kernel:
                words = "It passes a gradient to a tensor that is no argument, and that gradient cannot be judged."
                recorded.incidents.append(Incident(Kind.NOT_TESTED, f"{words} Make that tensor an argument."))
            by_id = {id(sample.arguments[position]): grad for position, grad in leaving.items()}
            add_backward(sample.reading, recorded, arriving, by_id)
            group.backward_tries = 0
            group.has_backward |= tap.is_all and bool(recorded.grad_inputs)
        if sample.is_due or recorded.grad_inputs:
            result, recorded = findings.verdict_on(recorded, group.finding.judged, may_skip_blind_gradients=True)
            group.blind_to = " and ".join(result.left_out) or group.blind_to
            findings.add(group.finding, result, recorded)

    def close(self) -> None:
        for tap in list(self._waiting):
            tap.finish()
        self.judge_finished()


def _autocast(x: Tensor) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_on else None
