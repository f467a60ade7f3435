"""Start a worker's process, find out why it ended, and replace it. supervisor.py is the other side."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

START_SECONDS = 600  # to import torch and open the device; no case's time limit pays for it
_KILL_SECONDS = 10  # a process that is stuck in a driver cannot be killed
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_STACK = re.compile(r"^(Fatal Python error|Stack \(most recent call first\))", re.MULTILINE)
_SIGNALS = {number.value: number.name for number in signal.Signals}
_TAIL = 1000  # characters of a dead worker's output


class WorkerLost(Exception):
    """The worker died or hung. The message can serve as the cause of a result."""


class Child:
    """A handle on a supervisor process, which runs at most one worker at a time."""

    def __init__(self, preload: Sequence[str]) -> None:
        short = None if len(tempfile.gettempdir()) < 16 else "/tmp"  # a socket's path holds about 100 bytes, Ray's too
        self.folder = Path(tempfile.mkdtemp(prefix="npu-kit-", dir=short))
        self._log = (self.folder / "output").open("a+b", buffering=0)
        self._startup_status: int | None = None
        self._pid: int | None = None
        self._status: int | None = None
        self._supervisor = subprocess.Popen(
            [
                sys.executable,
                "-u",
                Path(__file__).with_name("supervisor.py"),
                self.folder,
                json.dumps(sys.path),
                *preload,
            ],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _ONE_THREAD | {"IPYTHONDIR": str(self.folder), "JPY_PARENT_PID": "0"},
            start_new_session=True,  # Ctrl-C is for the run to handle
        )
        assert self._supervisor.stdin and self._supervisor.stdout
        self._orders, self._answers = self._supervisor.stdin, self._supervisor.stdout

    def _answer(self, seconds: float) -> int | None:
        """Return the next number that the supervisor writes, or None if it writes none in time.

        If the supervisor is gone, so is its worker, and the answer is the status of a killed process.
        """
        if not wait([self._answers.fileno()], seconds):
            return None
        return int(self._answers.readline() or -signal.SIGKILL)

    def start(self, code: str) -> None:
        """Start a worker that runs this Python code. Raise `WorkerLost` if its process does not start."""
        if self._startup_status is None:
            self._startup_status = self._answer(START_SECONDS)
        with suppress(OSError, ValueError):
            self._orders.write(json.dumps(code).encode() + b"\n")
        self._pid, self._status = self._answer(START_SECONDS), None
        if self._startup_status != 0 or not self._pid or self._pid < 0:
            self._pid = None
            raise WorkerLost(f"Its process did not start.{self._last_output()}")

    def is_alive(self, seconds: float = 0) -> bool:
        """Wait up to `seconds` for the worker to end, and return whether it still runs."""
        if self._pid and self._status is None:
            self._status = self._answer(seconds)
        return bool(self._pid) and self._status is None

    def _kill_descendants(self) -> None:
        """Kill every process below the supervisor, even those that have left the worker's process group."""
        with suppress(psutil.Error):
            for process in psutil.Process(self._supervisor.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()

    def kill_worker(self) -> bool:
        """Kill the worker, and return whether the supervisor can start another."""
        if self._supervisor.poll() is not None or self._orders.closed:
            return False
        self._kill_descendants()
        return not self.is_alive(_KILL_SECONDS)

    def forget_output(self) -> None:
        self._log.truncate(0)

    def died(self) -> WorkerLost:
        """Return the error that says how the worker ended."""
        if self.is_alive(_KILL_SECONDS) or self._status is None:
            return WorkerLost(f"The kernel's process stopped answering.{self._last_output()}")
        number = -self._status
        how = f"{_SIGNALS.get(number, number)}, {signal.strsignal(number)}" if number > 0 else f"exit status {-number}"
        hint = " The system does that when it runs out of memory." if number == signal.SIGKILL else ""
        return WorkerLost(f"The kernel's process died ({how}).{hint}{self._last_output()}")

    def hung(self, seconds: float) -> WorkerLost:
        """Ask the worker where it is stuck, and return the error that says so."""
        if self.is_alive() and self._pid:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGUSR1)
        time.sleep(0.3)  # for it to write where it is
        return WorkerLost(
            f"The kernel hung: it timed out at the time limit of {seconds:g} s. If it is only slow, raise "
            f"--timeout.{self._last_output()}"
        )

    def _last_output(self) -> str:
        """Return sentences that give the worker's innermost stack frame and the end of its output."""
        log = self._log.fileno()
        text = os.pread(log, 2**16, max(os.fstat(log).st_size - 2**16, 0)).decode(errors="replace")
        output, *stack = _STACK.split(text, maxsplit=1)
        frame = re.search(r'File "(.*)", line (\d+) in (\S+)', "".join(stack))
        where = f" It was in {frame[3]}, at {Path(frame[1]).name}:{frame[2]}." if frame else ""
        return where + (f" Its last output: {output.strip()[-_TAIL:]}" if output.strip() else "")

    def cancel(self) -> None:
        """Make the supervisor end, and the worker with it. Any thread may call this."""
        self._orders.close()

    def close(self) -> None:
        """End both processes, and remove their folder."""
        if self._supervisor.poll() is None:
            self._kill_descendants()
        self.cancel()
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_KILL_SECONDS)
        self._supervisor.kill()
        self._answers.close()
        self._log.close()
        shutil.rmtree(self.folder, ignore_errors=True)
