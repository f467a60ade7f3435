"""Notice the ops that torch_npu hands to the CPU, which would match a CPU reference whatever the device does."""

import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

from torch.utils._python_dispatch import TorchDispatchMode

_NOTICE = re.compile(rb"CAUTION: The operator '([^']+)'[^\n]*will fall back to run on the CPU")
_STDERR = Path("/proc/self/fd/2")
_announced: dict[str, str] = {}  # torch_npu speaks once for each op in a process, so this lasts as long


def _stem(operator: str) -> str:
    """Return an op's name without its form. Its plain, in-place and `out=` forms usually share one kernel."""
    return operator.partition(".")[0].rstrip("_")


class _Repeats(TorchDispatchMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = _announced.get(_stem(func.name()))
        if operator and any(getattr(x, "is_npu", False) for x in args):
            self.found.append(operator)
        return func(*args, **(kwargs or {}))


@cache
def _held_back(process: int) -> tuple[IO[bytes], subprocess.Popen[bytes]]:
    """Return a file that collects stderr, and a helper process that prints the file if this process dies."""
    file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
    command = ["sh", "-c", f"read _; cat /dev/fd/{file.fileno()} >&2"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [file.fileno()]}
    return file, subprocess.Popen(command, start_new_session=True, **pipes)


@contextmanager
def _into_a_file() -> Iterator[None]:
    """Send stderr to a file during the block, since a terminal or a pipe cannot be read back. Print it afterwards."""
    file, _ = _held_back(os.getpid())
    with os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            file.seek(0)
            stderr.write(file.read())
            file.truncate(0)


@contextmanager
def noticing_fallbacks() -> Iterator[list[str]]:
    """Yield a list that, after the block, names the ops that fell back to the CPU.

    torch_npu's C++ code writes those notices to file descriptor 2.
    """
    found: list[str] = []
    with ExitStack() as stack:
        if not (stat.S_ISREG(os.fstat(2).st_mode) and os.access(_STDERR, os.R_OK)):
            stack.enter_context(_into_a_file())
        if _announced:
            stack.enter_context(_Repeats(found))
        written = stack.enter_context(_STDERR.open("rb"))
        written.seek(0, os.SEEK_END)
        try:
            yield found
        finally:
            found += (name.decode() for name in _NOTICE.findall(written.read()))
            _announced.update({_stem(name): name for name in found})
