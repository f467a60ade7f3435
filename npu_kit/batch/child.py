"""A worker's process: one that cannot outlive this process, and that tells why it ended."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# The guard waits on a pipe that only this process holds, so it also acts after a SIGKILL. A thread inside the worker
# could not: a kernel that hangs in C code keeps the interpreter's lock.
_GUARD = 'read -r group; read -r _; [ -n "$group" ] && kill -s KILL -- "-$group"; rm -rf "$0"'
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_STACK = re.compile(r"^(Fatal Python error|Stack \(most recent call first\))", re.MULTILINE)
_TAIL = 1000  # characters of a dead worker's output


class Lost(Exception):
    """The worker died or hung. The message is a cause, fit for a result."""


class Child:
    def __init__(self) -> None:
        short = None if len(tempfile.gettempdir()) < 60 else "/tmp"  # a socket's path holds about 100 bytes
        self.folder = Path(tempfile.mkdtemp(prefix="npu-kit-", dir=short))
        self._log = self.folder / "output"
        self._process: subprocess.Popen[bytes] | None = None
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def start(self, code: str, pass_fds: Sequence[int] = ()) -> None:
        """Run Python code with this process's import path, in a process group of its own."""
        path = [entry for entry in sys.path if entry != str(Path.cwd()) or (Path(entry) / "npu_kit").is_dir()]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"import sys; sys.path[:] = {path!r}\n{code}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | _ONE_THREAD | {"IPYTHONDIR": str(self.folder), "JPY_PARENT_PID": "0"},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        assert self._guard.stdin
        self._guard.stdin.write(b"%d\n" % self._process.pid)

    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def forget_output(self) -> None:
        os.truncate(self._log, 0)

    def died(self) -> Lost:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        status = self._process.returncode
        how = f"exit status {status}"
        if status is not None and status < 0:
            how = f"{ {s.value: s.name for s in signal.Signals}.get(-status, -status) }, {signal.strsignal(-status)}"
        hint = " The system does that when it runs out of memory." if status == -signal.SIGKILL else ""
        return Lost(f"The kernel's process died ({how}).{hint}{self._last_words()}")

    def hung(self, seconds: float) -> Lost:
        assert self._process
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        return Lost(f"The kernel hung: it timed out at the time limit of {seconds:g} s.{self._last_words()}")

    def _last_words(self) -> str:
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - 2**16, 0))
            output, *stack = _STACK.split(log.read(2**16).decode(errors="replace"), maxsplit=1)
            frame = re.search(r'File "(.*)", line (\d+) in (\S+)', "".join(stack))
            where = f" It was in {frame[3]}, at {Path(frame[1]).name}:{frame[2]}." if frame else ""
            return where + (f" Its last output: {output.strip()[-_TAIL:]}" if output.strip() else "")
        return ""

    def stop(self) -> None:
        """End it and all that it started. Safe to call twice, and from any thread."""
        assert self._guard.stdin
        self._guard.stdin.close()
        self._guard.wait()
        if self._process:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot be killed
                self._process.wait(10)
