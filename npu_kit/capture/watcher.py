"""Sample a program's calls, and judge them where the program cannot notice."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_kit.capture.findings import Findings
from npu_kit.capture.fused import FUSED_READERS
from npu_kit.capture.gradients import Entrance, Tap, cpu_copy, unobserved
from npu_kit.capture.names import read, tensors_in
from npu_kit.capture.places import Places
from npu_kit.capture.reading import NotCovered, Reading, only_if
from npu_kit.capture.recorded import UNKNOWN_DEVICE, Recorded
from npu_kit.capture.sampling import Group, Groups, form_of
from npu_kit.devices import find_backend
from npu_kit.devices.fallbacks import noticing_fallbacks
from npu_kit.errors import BadInput
from npu_kit.judging.result import Verdict

MAX_HELD = 4 * 2**30  # bytes of copies that wait for their gradients; also at most a quarter of the free memory


@dataclass(eq=False)
class _Sample:
    group: Group
    is_due: bool  # else it was taken only in the hope of a backward pass
    reading: Reading  # of the copies
    arguments: list[Tensor]  # the copies
    recorded: Recorded
    held: int = 0


class Watcher:
    def __init__(self, findings: Findings, every: int | None, require: str | None) -> None:
        self._findings, self._every, self._require = findings, every, require
        self._places, self._groups = Places(), Groups()
        self._room = min(MAX_HELD, psutil.virtual_memory().available // 4)
        self._waiting: dict[Tap, _Sample] = {}
        self._over: deque[Tap] = deque()
        self._lock = threading.RLock()
        # Grad mode, autocast, checkpointing's hooks and torch's modes belong to a thread, so a new one has none.
        self._judge = ThreadPoolExecutor(1, "npu_kit", torch.autograd.set_multithreading_enabled, (False,))
        self.process: int | None = os.getpid()  # None once it is closed

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any:
        """Runs the function exactly once. Whatever goes wrong in the watching of it stays away from the program."""
        try:
            with torch._C.DisableTorchFunction():
                group, is_due, tap = self._count(name, function, args, kwargs, frame)
        except Exception as error:
            self._findings.not_covered[f"{name} ({_reason(error)})"] += 1
            self._note_mishap(name, error)
        else:
            if is_due or (tap and group.backward_tries and not group.not_covered):
                self.judge_finished()
                return self._sample(group, partial(function, *args, **kwargs), args, kwargs, is_due=is_due, tap=tap)
        return function(*args, **kwargs)

    def _note_mishap(self, name: str, error: Exception) -> None:
        words = f"{name}: {_reason(error)}"
        if not isinstance(error, NotCovered | BadInput) and words not in self._findings.mishaps:
            self._findings.mishaps.append(words)

    @contextmanager
    def _excused(self, group: Group) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            group.not_covered = _reason(error)
            self._note_mishap(group.name, error)

    def _count(self, name: str, function: Any, args: Any, kwargs: Any, frame: FrameType) -> tuple[Group, bool, bool]:
        """The call's group, whether it is due to be judged, and whether there is room to wait for its gradients."""
        tensors = tensors_in([*args, *(value for key, value in kwargs.items() if key != "out")])
        _ensure_readable(tensors)
        size = sum(x.numel() for x in tensors)
        form = function, form_of(args), *kwargs, form_of([*kwargs.values()]), _autocasts(tensors[0])
        group = self._groups.find(name, self._places.key(frame), form, size, partial(self._places.place, frame))
        group.finding.calls += 1
        has_graph = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return group, group.is_due(self._every), has_graph and 2 * size * tensors[0].element_size() <= self._room

    def _sample(self, group: Group, run: Callable[[], Any], args: Any, kwargs: Any, *, is_due: bool, tap: bool) -> Any:
        reading = None
        with self._excused(group), unobserved():
            out, kwargs = kwargs.get("out"), {key: value for key, value in kwargs.items() if key != "out"}
            first = read(group.name, args, kwargs).first
            only_if(out is None or out.dtype == first.dtype, "out has another dtype")
            copies = tree_map_only(Tensor, cpu_copy, (args, kwargs))
            entrance = Entrance(tensors_in((args, kwargs))) if tap else None
            reading = read(group.name, *copies)
        if reading is None:
            return run()
        try:
            with ExitStack() as stack:
                fallbacks = stack.enter_context(noticing_fallbacks()) if first.device.type == "npu" else []
                result = run()
        except Exception as error:
            with self._excused(group), unobserved():
                self._note_raised(group, reading, first, error)
            raise
        with self._excused(group):
            returned = list(result) if isinstance(result, tuple | list) else [result]
            with unobserved():
                recorded = self._record(group.name, reading, returned, first)
                if fallbacks:
                    cause = f"{fallbacks[0]} fell back to the CPU, so the device was not tested."
                    recorded.imposed = Verdict.INCONCLUSIVE, cause
                sample = _Sample(group, is_due, reading, tensors_in(copies), recorded)
                if entrance and any(isinstance(y, Tensor) and y.requires_grad for y in returned):
                    self._await_gradients(sample, entrance, returned)
                    return result
            if entrance:
                group.backward_tries = 0  # the op has no gradients
            self._apart(partial(self._conclude, sample, {}, {}))
        return result

    def _note_raised(self, group: Group, reading: Reading, first: Tensor, error: Exception) -> None:
        """A call that torch's CPU kernel refuses too is the program's mistake, and no finding."""
        recorded = Recorded(reading.op, reading.options, reading.arranged(first.dtype, autocast=False), [])
        self._describe(recorded, group.name, first)

        def conclude() -> None:
            with suppress(BadInput):
                if not recorded.replay("cpu")[0].figures:
                    return
                verdict = Verdict.UNSUPPORTED if isinstance(error, NotImplementedError) else Verdict.ERROR
                recorded.imposed = verdict, f"The kernel raised {type(error).__name__}: {error}"
                self._findings.add(group.finding, recorded.judge(), recorded)

        self._apart(conclude)

    def _record(self, name: str, reading: Reading, returned: list[Any], first: Tensor) -> Recorded:
        autocast = _autocasts(first)
        outputs = [cpu_copy(y) if index in reading.used else None for index, y in enumerate(returned)]
        if autocast and reading.op == "cross_entropy" and not first.is_cpu:  # only its last step is widened there
            outputs = [y.to(first.dtype) for y in outputs if y is not None]
        with torch.autocast("cpu", enabled=False):
            recorded = reading.record(outputs, autocast=autocast, strided=not first.is_contiguous())
        self._describe(recorded, name, first)
        return recorded

    def _describe(self, recorded: Recorded, name: str, first: Tensor) -> None:
        try:
            backend = find_backend(str(first.device))
            recorded.environment, recorded.hf32 = backend.environment(), backend.hf32(recorded.op)
        except BadInput:
            recorded.environment = UNKNOWN_DEVICE | {"device": str(first.device)}
        recorded.variant, recorded.require = name if name in FUSED_READERS else "torch", self._require

    def _await_gradients(self, sample: _Sample, entrance: Entrance, returned: list[Any]) -> None:
        with self._lock:
            tap = Tap(entrance, returned, self._over.append)
            sample.held = 2 * sum(x.nbytes for x in (*sample.arguments, *sample.recorded.outputs))
            sample.group.backward_tries = max(0, sample.group.backward_tries - 1)
            self._waiting[tap], self._room = sample, self._room - sample.held

    def judge_finished(self) -> None:
        """Judge the samples whose gradients have come, or never will."""
        with self._lock:
            while self._over:
                if sample := self._waiting.pop(tap := self._over.popleft(), None):
                    self._room += sample.held
                    with self._excused(sample.group):
                        self._apart(lambda: self._conclude(sample, *tap.take()))  # noqa: B023

    def _apart(self, work: Callable[[], None]) -> None:
        with self._lock, _plain_settings():
            self._judge.submit(work).result()

    def _conclude(self, sample: _Sample, arriving: dict[int, Tensor], leaving: dict[int, Tensor]) -> None:
        group, recorded = sample.group, sample.recorded
        if arriving:
            by_id = {id(sample.arguments[position]): grad for position, grad in leaving.items()}
            sample.reading.add_backward(recorded, arriving, by_id)
            group.backward_tries = 0
        if sample.is_due or recorded.grad_inputs:
            try:
                self._findings.judge(group.finding, recorded)
            except Exception as error:
                cause = f"npu_kit could not judge this call. {type(error).__name__}: {error}"
                self._findings.add(group.finding, recorded.result(Verdict.INCONCLUSIVE, cause), recorded)

    def close(self) -> None:
        self.process = None
        try:
            for tap in list(self._waiting):
                tap.finish()
            self.judge_finished()
        finally:
            self._judge.shutdown()
            for group in self._groups.all:
                if group.not_covered and not group.finding.judged:
                    self._findings.not_covered[f"{group.name} ({group.not_covered})"] += group.finding.calls


def _autocasts(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _ensure_readable(tensors: list[Tensor]) -> None:
    only_if(tensors, "no tensor")
    only_if(not torch._C._are_functorch_transforms_active() and not torch.jit.is_tracing(), "traced or transformed")
    for x in tensors:
        only_if(not (x.is_meta or torch._is_functional_tensor(x) or hasattr(x, "fake_mode")), "no values")
        only_if(x.layout is torch.strided and not x.is_nested, "sparse or nested")
    is_capturing = getattr(getattr(torch, tensors[0].device.type, None), "is_current_stream_capturing", bool)
    only_if(not is_capturing(), "captured in a graph")


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NotCovered) else f"{type(error).__name__}: {error}"[:120]


@contextmanager
def _plain_settings() -> Iterator[None]:
    """The settings that all threads share, as the reference expects them."""
    dtype, anomalies = torch.get_default_dtype(), (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
    torch.set_default_dtype(torch.float32)
    torch.set_anomaly_enabled(False)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_anomaly_enabled(*anomalies)
