"""The code that runs inside a worker process, whether that is plain Python or a Jupyter kernel."""

import faulthandler
import gc
import pickle
import signal
import sys
from importlib import import_module
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple

import torch

from npu_kit.backends import find_backend
from npu_kit.cases.case import Case
from npu_kit.devices.launch import LISTENERS
from npu_kit.errors import BadInput, DeviceLost, NoRoom
from npu_kit.grids.jobs import Job
from npu_kit.grids.sources import Loads
from npu_kit.grids.state import State, Switches, seed_everything
from npu_kit.hunt.repeating import script_for_failure
from npu_kit.judging.checking import run_case
from npu_kit.judging.result import Result
from npu_kit.ops.importing import import_named
from npu_kit.runs.records import Record, record_of

_LARGE = 2**28  # bytes: after such a case, what a device keeps cached would look like memory in use


class Running(NamedTuple):
    """A message from a worker that says which case it is running."""

    case: dict[str, Any] | None  # None between the kernels of a task


class Session:
    """The state of a worker process between cases.

    Each case finds the process as it would be if it had just started and imported that case's own modules.
    """

    def __init__(self, device: str) -> None:
        faulthandler.enable(2, all_threads=False)
        faulthandler.register(signal.SIGUSR1, 2, all_threads=False)  # the parent asks where a hung case is
        torch.set_num_threads(1)
        self.device, self._backend = device, find_backend(device)
        self.environment = self._backend.environment()
        self._switches = Switches()
        self._fresh = self._switches.read()
        self._set_by_import: dict[str, State] = {}
        self._is_large = self._is_users = False
        self._loads = Loads()
        gc.freeze()  # or each collection would walk all of torch

    def prepare(self, job: Job) -> Case:
        """Import the job's modules, apply the switches that they set, seed the generators, and return its case."""
        wanted, self._is_users = dict(self._fresh), bool(job.user_names)
        self._loads.is_on = self._is_users
        for name in job.user_names:
            if (module := name.partition(":")[0]) not in self._set_by_import:
                self._switches.restore(self._fresh)
                import_named(name)
                self._set_by_import[module] = {k: v for k, v in self._switches.read().items() if v != self._fresh[k]}
            wanted |= self._set_by_import[module]
        if job.user_names:
            self._switches.restore(wanted)
        case, self._is_large = job.case(self.device), job.memory > _LARGE
        seed_everything(case.seed, self._backend.device)
        return case

    def clean_up(self) -> bool:
        """Undo what a case left behind. Return False if that fails, so that a new process is needed."""
        try:
            self._backend.ensure_running()
        except (DeviceLost, NoRoom):
            return False
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
        compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        # torch.compile adapts to the shapes it has seen, and after eight falls back to eager.
        if compiled.get("frames"):
            torch.compiler.reset()
            compiled.clear()
        if self._is_large:
            gc.collect()
            getattr(getattr(torch, self._backend.device.type), "empty_cache", gc.collect)()
        return self._switches.restore(self._fresh) and self._backend.switches() == self.environment["switches"]

    def finish(self, outcome: Result | Record | None) -> tuple[Record | None, bool]:
        """Clean up after a case, and return its record and whether the process can take another job.

        The record is made after the cleaning, since it may hold a plot.
        """
        script = script_for_failure(outcome) if isinstance(outcome, Result) else None
        self._loads.is_on, is_clean = False, self.clean_up()
        record = record_of(outcome, lambda _: script) if isinstance(outcome, Result) else outcome
        return record and record | ({"loaded": self._loads.so_far()} if self._is_users else {}), is_clean


def serve(address: str, device: str) -> None:
    """Run jobs as a plain worker until the process is killed.

    For each job it sends `Running` messages as it goes. Then it sends the record, and whether it can take another job.
    """
    connection, session = Client(address), Session(device)
    connection.send(session.environment)

    def tell(case: Case | None) -> None:
        connection.send(Running(case.keywords(brief=True) if case else None))

    while True:
        try:
            case = session.prepare(job := connection.recv())
            LISTENERS[:] = [tell] if job.task else []
            tell(None if job.task else case)
            outcome = job.task(case) if job.task else run_case(case)
            if isinstance(outcome, Result) and not outcome.passed:
                tell(case)  # its script may run the kernel again, with a time limit of its own
            connection.send(session.finish(outcome))
        except BadInput as error:
            connection.send(error)


class KernelSide:
    """The steps of a `Session`, run before and after a notebook in a Jupyter kernel.

    Each step reads its argument from a file, and leaves its answer there.
    """

    def __init__(self, shell: Any, mailbox: str) -> None:
        self._shell, self._mailbox = shell, Path(mailbox)

    def step(self, name: str) -> None:
        answer = getattr(self, name)(pickle.loads(self._mailbox.read_bytes()))
        self._mailbox.write_bytes(pickle.dumps(answer))

    def start(self, device: str) -> dict[str, Any]:
        import_module("npu_kit.report.plots")  # so that no case's time limit pays for matplotlib
        self._session = Session(device)
        return self._session.environment

    def prepare(self, job: Job) -> None:
        self._session.prepare(job)

    def finish(self, _: None) -> tuple[Record | None, bool]:
        result = self._shell.user_ns.get("result")
        self._shell.reset(new_session=True)
        for name in ("last_exc", "last_value", "last_traceback"):  # they keep the case's tensors alive
            setattr(sys, name, None)
        return self._session.finish(result if isinstance(result, Result) else None)
