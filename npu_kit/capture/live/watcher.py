"""What the watching of whole calls and of ATen calls has in common. Judging happens where the program cannot notice."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from npu_kit.ascend.fallbacks import noticing_fallbacks
from npu_kit.capture.findings import Findings
from npu_kit.capture.live.non_finite import NonFinites
from npu_kit.capture.live.sampling import Group, Groups
from npu_kit.capture.places import Places
from npu_kit.capture.recorded import Recorded
from npu_kit.errors import BadInput
from npu_kit.judging.result import Verdict
from npu_kit.memory import free_memory
from npu_kit.reading.reading import NotCovered

R = TypeVar("R")
NO_RULE = "no rule"
MAX_HELD = 4 * 2**30  # bytes of copies that wait to be judged; also at most a quarter of the free memory


class _OfThread(threading.local):
    whole: Group | None = None  # the call that is running, if it is judged as a whole
    written: list[torch.UntypedStorage] | None = None  # by the ATen calls within it, if it is a sample
    is_in_kernel = False
    seen = 0  # ATen calls that compute


class Watcher:
    def __init__(self, findings: Findings, every: int | None, require: str | None) -> None:
        self.findings, self.every, self.require = findings, every, require
        self.non_finites = NonFinites(findings)
        self.places, self.groups, self.thread = Places(self.non_finites.check_model), Groups(), _OfThread()
        self.room = min(MAX_HELD, free_memory()[0] // 4)
        self.lock = threading.RLock()
        self.process: int | None = os.getpid()  # None once it is closed

    @property
    def is_on(self) -> bool:
        return self.process == os.getpid()

    def apart(self, work: Callable[[], R]) -> R:
        with self.lock:
            return apart(work)

    @contextmanager
    def excused(self, group: Group) -> Iterator[None]:
        """Keep an exception in the watching of a call away from the program, and note why the call is not covered."""
        try:
            yield
        except Exception as error:
            group.not_covered = reason_of(error)
            self.note_mishap(group.name, error)

    @contextmanager
    def noting_mishaps(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note_mishap(name, error)

    def note_mishap(self, name: str, error: Exception) -> None:
        words = f"{name}: {reason_of(error)}"
        if not isinstance(error, NotCovered | BadInput) and words not in self.findings.mishaps:
            self.findings.mishaps.append(words)

    def run(self, call: Callable[[], R], device: torch.device) -> tuple[R, list[str]]:
        """Run a call. Return its result, and the ops that fell back to the CPU meanwhile."""
        if device.type != "npu":
            return call(), []
        with noticing_fallbacks() as fallbacks:
            return call(), fallbacks

    def placed(self, recorded: Recorded, device: torch.device) -> Recorded:
        recorded.require = self.require or recorded.require
        return recorded.made_on(device)

    def close(self) -> None:
        self.non_finites.check_received()
        for group in self.groups.all:
            finding, covered = group.finding, 0
            if finding.is_judged:
                of_gradients = max(0, group.backward_calls - finding.calls * bool(group.blind_to))
                covered, reason = group.forward_calls + of_gradients * group.has_backward, group.blind_to or "gradients"
            else:
                reason = finding.result.verdict if finding.judged else group.not_covered or "never sampled"
            left_out = group.forward_calls + group.backward_calls - covered
            self.findings.count(finding.module, covered, left_out, why := f"{group.name} ({reason})")
            if reason == NO_RULE or (group.is_custom and reason not in ("random", group.blind_to, *Verdict)):
                self.findings.note_unseen(why)


def apart(work: Callable[[], R]) -> R:
    """Run `work` in a new thread, which has none of the program's grad mode, autocast, hooks and modes.

    It ends with the work: while a second team of OpenMP threads lives, every parallel kernel of the program is slower.
    """
    dtype, anomalies = torch.get_default_dtype(), (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
    torch._C._set_default_dtype(torch.float32)  # all threads share these settings
    torch.set_anomaly_enabled(False)
    try:
        with ThreadPoolExecutor(1, "npu_kit", torch.autograd.set_multithreading_enabled, (False,)) as thread:
            return thread.submit(work).result()
    finally:
        torch._C._set_default_dtype(dtype)
        torch.set_anomaly_enabled(*anomalies)


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, NotCovered | BadInput) else f"{type(error).__name__}: {error}"[:120]
