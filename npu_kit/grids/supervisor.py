"""The script of a worker's parent process. It starts the worker, says how it ended, and never lets it be left behind.

It runs no case itself, so it cannot hang as a worker can. When its input closes, which a SIGKILL of the run also
does, it kills the worker and all that the worker started. It imports the slow libraries once, so that replacing a
worker costs a fork.

    python supervisor.py FOLDER SYS_PATH_AS_JSON [MODULE...]

It writes 0 when it is ready. Each line of input is Python code for a worker, as JSON. It answers each with
the worker's pid, then its exit status.
"""

import ctypes
import importlib
import json
import os
import select
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def _become_worker(code: str, answers: int) -> None:
    try:
        os.setpgid(0, 0)
        os.close(answers)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case the supervisor itself is killed
        exec(code, {})
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _supervise(pid: int, answers: int) -> int:
    """Wait until the worker ends or the input closes. Then kill its process group, and return its exit status."""
    status = None
    try:
        with suppress(OSError):
            os.setpgid(pid, pid)  # whichever of the two comes first
        os.write(answers, b"%d\n" % pid)
        while status is None and not select.select([0], [], [], 0.05)[0]:
            ended, how = os.waitpid(pid, os.WNOHANG)
            status = how if ended else None
    finally:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        if status is None:
            status = os.waitpid(pid, 0)[1]
    return os.waitstatus_to_exitcode(status)


def _leave(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # tearing torch down would take a second


def _leave_if_abandoned(folder: str, loaded: threading.Event) -> None:
    while not loaded.is_set():
        if select.select([0], [], [], 0.02)[0]:
            _leave(folder)


def main(folder: str, path: str, *modules: str) -> None:
    sys.path[:], sys.argv[1:], answers = json.loads(path), [], os.dup(1)
    os.dup2(2, 1)
    try:
        loaded = threading.Event()
        watcher = threading.Thread(target=_leave_if_abandoned, args=(folder, loaded))
        watcher.start()
        for module in modules:
            with suppress(ImportError):  # the worker will say what is missing, if it needs it
                importlib.import_module(module)
        loaded.set()
        watcher.join()
        os.write(answers, b"0\n")
        while line := sys.stdin.buffer.readline():
            if not (pid := os.fork()):
                _become_worker(json.loads(line), answers)
            os.write(answers, b"%d\n" % _supervise(pid, answers))
    finally:
        _leave(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
