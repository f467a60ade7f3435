"""Spread jobs over slots. A slot runs one job at a time, on a core or a card, here or on a cluster."""

import math
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from npu_kit.backends import available_devices, find_backend
from npu_kit.errors import BadInput
from npu_kit.grids.child import WorkerLost
from npu_kit.grids.jobs import Job
from npu_kit.grids.workers import Done, JobSettings, PlainWorker, Worker
from npu_kit.memory import free_memory

_WORKER_BYTES = 2**29  # an idle worker, with torch and matplotlib
_DEFAULT_WORKERS = 4  # at most: a container sees all of its host's cores
_JOBS_WORTH_A_WORKER = 8


class Slot(Protocol):
    def machine(self) -> tuple[str, int]:
        """Wait until the slot is ready, and return its machine's name and the bytes of memory that are free there."""

    def run(self, job: Job) -> Done:
        """Run a job. Raise `WorkerLost` to hand the job back, or `BadInput` to hand it back and take no other."""

    def cancel(self) -> None:
        """Make `machine` and `run` return or raise soon. Another thread calls this."""

    def close(self) -> None: ...


class LocalSlot:
    """A slot on this machine. It has a plain worker, a notebook worker, or both if only failures get notebooks."""

    def __init__(self, device: str, settings: JobSettings) -> None:
        self._workers: list[Worker] = (
            [PlainWorker(device, settings)] if settings.failures_only or not settings.templates else []
        )
        self._settings, self._free = settings, free_memory()[0]
        if settings.templates:
            from npu_kit.grids.notebooks import NotebookWorker  # a run without notebooks needs no Jupyter

            self._workers.append(NotebookWorker(device, settings))

    def machine(self) -> tuple[str, int]:
        return "here", self._free

    def run(self, job: Job) -> Done:
        done = self._workers[0].run(job)
        if done.notebook is None and self._settings.wants_notebook(done.record["verdict"]):
            again = self._workers[-1].run(job)  # the first result stands, or a rare failure would be lost
            done.notebook = again.notebook
            if again.record["verdict"] != done.record["verdict"]:
                done.record["notes"].append(f"Run again for its notebook, it gave {again.record['verdict']}.")
        return done

    def cancel(self) -> None:
        for worker in self._workers:
            worker.cancel()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class ThisMachine:
    """The `Place` where jobs run without Ray."""

    def check_device(self, device: str) -> None:
        find_backend(device)

    def environment(self, device: str) -> dict[str, Any]:
        return find_backend(device).environment()

    def slots(self, device: str, jobs: Sequence[Job], workers: int | None, settings: JobSettings) -> Sequence[Slot]:
        """Return a slot for each worker. Workers on `npu` or `cuda` take the cards in turn; `npu:3` is one card."""
        backend = find_backend(device)
        on_host = backend.device.type == "cpu"
        if workers is None:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            workers = min(cores, _DEFAULT_WORKERS, math.ceil(len(jobs) / _JOBS_WORTH_A_WORKER)) if on_host else 1
        cards = [device]
        if workers > 1 and not on_host and ":" not in device:
            cards = [name for name in available_devices() if name.startswith(f"{backend.device.type}:")] or cards
        return [LocalSlot(cards[index % len(cards)], settings) for index in range(min(workers, len(jobs)))]


class _Memory:
    """The free memory of one machine. Jobs run side by side there only while they fit into it together."""

    def __init__(self, free: int) -> None:
        self.free = free
        self._running = 0
        self._changed, self._queue = threading.Condition(), threading.Lock()

    @contextmanager
    def holding(self, needed: int) -> Iterator[None]:
        """Wait until `needed` bytes are free or no other job runs, and reserve them for the block."""
        with self._queue, self._changed:  # small jobs wait behind a large one, or it would never have its turn
            self._changed.wait_for(lambda: not self._running or needed <= max(self.free, 0))
            self.free, self._running = self.free - needed, self._running + 1
        try:
            yield
        finally:
            with self._changed:
                self.free, self._running = self.free + needed, self._running - 1
                self._changed.notify_all()


class _SharedQueues:
    """The waiting jobs and the arrived results, which the threads of all slots share."""

    def __init__(self, jobs: Sequence[Job], slots: int) -> None:
        self.waiting, self.stopped = deque(jobs), threading.Event()
        self.arrived: queue.Queue[tuple[Done | BaseException, threading.Event]] = queue.Queue()
        self._machines: dict[str, _Memory] = {}
        self._idle_bytes = _WORKER_BYTES * slots

    def work(self, slot: Slot) -> None:
        try:
            while not self.stopped.is_set():
                self._take_one(slot)
        except BaseException as error:
            self.arrived.put((error, threading.Event()))
        finally:
            slot.close()

    def _take_one(self, slot: Slot) -> None:
        name, free = slot.machine()
        memory = self._machines.setdefault(name, _Memory(int(0.9 * free) - self._idle_bytes))
        try:
            job = self.waiting.popleft()
        except IndexError:  # another slot may yet hand one back
            self.stopped.wait(0.2)
            return
        try:
            with memory.holding(job.memory):
                done = slot.run(job)
        except (WorkerLost, BadInput) as trouble:
            self.waiting.appendleft(job)
            if isinstance(trouble, WorkerLost):
                return
            raise
        kept = threading.Event()
        self.arrived.put((done, kept))
        while not (kept.wait(0.1) or self.stopped.is_set()):  # so a kill costs only the cases that are running
            pass


def run_jobs(jobs: Sequence[Job], slots: Sequence[Slot], keep: Callable[[Done], None]) -> None:
    """Run the jobs on the slots, and call `keep` in this thread with each result as it arrives.

    No worker is left when this returns or raises.
    """
    queues, missing, working = _SharedQueues(jobs, len(slots)), len(jobs), len(slots)
    threads = [threading.Thread(target=queues.work, args=(slot,), daemon=True) for slot in slots]
    try:
        for thread in threads:
            thread.start()
        while missing:
            outcome, kept = queues.arrived.get()
            if isinstance(outcome, Done):
                keep(outcome)
                kept.set()
                missing -= 1
            elif isinstance(outcome, BadInput) and (working := working - 1):  # one broken card does not end the run
                print(f"{outcome} The other workers go on.", file=sys.stderr)
            else:
                raise outcome
    finally:
        queues.stopped.set()
        for slot in slots:
            slot.cancel()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(15)
