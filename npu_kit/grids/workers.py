"""Run one job after another in the same process, and replace the process when a job leaves it in a bad state."""

import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from npu_kit.backends import find_backend
from npu_kit.cases.case import Case
from npu_kit.core.records import Incident, Kind
from npu_kit.errors import BadInput
from npu_kit.grids.child import START_SECONDS, Child, WorkerLost
from npu_kit.grids.jobs import Job
from npu_kit.grids.serving import Running
from npu_kit.hunt.repeating import script_for_crash
from npu_kit.judging.judge import unjudged
from npu_kit.judging.result import Verdict
from npu_kit.runs.records import Record, record_of


@dataclass(frozen=True)
class JobSettings:
    """The settings that apply to every job of a run."""

    timeout: float | None = None
    strict: bool = False
    templates: Mapping[str, str] = field(default_factory=dict)  # a notebook's text, by op; empty for no notebooks
    failures_only: bool = False

    def wants_notebook(self, verdict: str) -> bool:
        return bool(self.templates) and (not self.failures_only or Verdict(verdict).fails_run(self.strict))


@dataclass
class Done:
    """A finished job, with its record and the text of its executed notebook, if it has one."""

    job: Job
    record: Record
    notebook: str | None = None


class BadTaskArguments(Exception):
    """A task's arguments are wrong, which is no fault of the worker or the kernel."""


def error_record(case: Case, environment: dict[str, Any], cause: str, seconds: float = 0) -> Record:
    """Return the record of a case that got no result, because its worker died, hung or raised."""
    result = unjudged(case.keywords(brief=True), environment, Incident(Kind.RAISED, cause), seconds)
    return record_of(result, script_for_crash)


class Worker(ABC):
    """A process that runs jobs, and is replaced when needed. A subclass says how to start it and send it a job."""

    # Slow imports, which the supervisor makes once. torch leaves the second until a first backward pass.
    preload: tuple[str, ...] = ("npu_kit.grids.serving", "torch.fx.experimental.symbolic_shapes")

    def __init__(self, device: str, settings: JobSettings) -> None:
        self.device, self.settings = device, settings
        self.environment: dict[str, Any] = {}
        self._child: Child | None = None
        self._cancelled = False
        self._started = 0.0

    @abstractmethod
    def _start(self, child: Child) -> dict[str, Any]:
        """Start the worker's process, and return the device's environment."""

    @abstractmethod
    def _attempt(self, child: Child, job: Job) -> tuple[Done, bool]:
        """Run one job, and return its result and whether the process can take another job."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Close the connection to the process, if there is one."""

    def run(self, job: Job) -> Done:
        child = self._ready()
        child.forget_output()
        self._started = time.perf_counter()
        done, is_clean = self._attempt(child, job)
        if not is_clean or done.record["verdict"] == "error":  # a device may stay broken after an error
            self._retire()
        return done

    def _ready(self) -> Child:
        if self._child and self._child.is_alive():
            return self._child
        for is_last_try in (False, True):  # once, it may just have been killed from outside
            self._retire()
            # A process that has loaded an accelerator's driver is not safe to fork.
            on_host = find_backend(self.device).device.type == "cpu"
            self._child = child = self._child or Child(self.preload if on_host else ())
            try:
                if self._cancelled:
                    raise WorkerLost("The run was stopped.")
                self.environment = self._start(child)
                break
            except WorkerLost as lost:
                self.close()
                if is_last_try or self._cancelled:
                    raise BadInput(f"Cannot start a worker on {self.device}. {lost}") from None
        return child

    def _retire(self) -> None:
        self._disconnect()
        if self._child and not self._child.kill_worker():
            self.close()

    def _error(self, job: Job, cause: object, running: dict[str, Any] | None = None) -> Record:
        """Return the error record of a job. For a task, `running` is the case that it had reached."""
        case = Case.parse(**running) if running and job.task else job.case(self.device)
        return error_record(case, self.environment, str(cause), time.perf_counter() - self._started)

    def cancel(self) -> None:
        """Make `run` return soon. Another thread calls this."""
        self._cancelled = True
        if child := self._child:
            child.cancel()

    def close(self) -> None:
        self._disconnect()
        if child := self._child:
            self._child = None
            child.close()


class PlainWorker(Worker):
    """A worker that runs jobs without Jupyter, and talks to its process over a socket."""

    _connection: Any = None

    def _start(self, child: Child) -> dict[str, Any]:
        address = child.folder / "socket"
        address.unlink(missing_ok=True)
        with socket.create_server(str(address), family=socket.AF_UNIX) as server:
            child.start(f"from npu_kit.grids.serving import serve; serve({str(address)!r}, {self.device!r})")
            while not wait([server], 0.1):
                if not child.is_alive():
                    raise child.died()
            self._connection = Connection(server.accept()[0].detach())
        return self._answer(child, START_SECONDS)

    def _attempt(self, child: Child, job: Job) -> tuple[Done, bool]:
        """Send a job to the process, and wait for its record.

        The time limit applies to each case. Importing the kernel, and a task's work between cases, may take longer.
        """
        limit, running = job.time_limit(self.settings.timeout), None
        setup_limit = max(START_SECONDS, job.time_limit(None), limit)
        try:
            answer = self._answer(child, setup_limit, job)
            while isinstance(answer, Running):
                running = answer.case
                answer = self._answer(child, limit if running else setup_limit)
        except WorkerLost as lost:
            return Done(job, self._error(job, lost, running)), False
        if isinstance(answer, BadInput):
            if job.task:
                raise BadTaskArguments(answer)
            return Done(job, self._error(job, answer)), False
        return Done(job, answer[0]), answer[1]

    def _answer(self, child: Child, seconds: float, job: Job | None = None) -> Any:
        deadline = time.monotonic() + seconds
        try:
            if job:
                self._connection.send(job)
            while not self._connection.poll(0.1):
                if not child.is_alive():  # a process that it forked may keep the pipe open
                    raise child.died()
                if time.monotonic() > deadline:
                    raise child.hung(seconds)
            return self._connection.recv()
        except (EOFError, OSError):
            raise child.died() from None

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
