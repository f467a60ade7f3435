"""The `npu-kit` command. It imports torch only once it can explain why that fails."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

from npu_kit.errors import BadInput, import_torch


@contextmanager
def _no_silent_exit() -> Iterator[None]:
    """Turn `os._exit(0)` into a failure, or a user's module could make a command pass that has judged nothing."""
    real_exit, process = os._exit, os.getpid()

    def exit_as_unfinished(status: int) -> None:
        if os.getpid() == process and not status:
            print("npu-kit: your code called os._exit(0) before the command had finished.", file=sys.stderr, flush=True)
            real_exit(1)
        real_exit(status)

    os._exit = exit_as_unfinished  # type: ignore[assignment]
    try:
        yield
    finally:
        os._exit = real_exit


def _import_torch_for(arguments: list[str]) -> None:
    """Import torch. If torch_npu prevents that and the command is `doctor`, start again without torch_npu."""
    try:
        import_torch()
    except BadInput:
        if arguments[:1] != ["doctor"]:
            raise
        command = [sys.executable, "-m", "npu_kit.cli", *arguments]  # a failed import of torch cannot be repeated
        os.execve(sys.executable, command, os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})


def main(arguments: list[str] | None = None) -> None:
    """Run the command and exit. Without `arguments`, read `sys.argv`, and assume that the process does nothing else."""
    try:
        _run(sys.argv[1:] if arguments is None else arguments, owns_process=arguments is None)
    except SystemExit as stop:
        waited_for = [thread for thread in threading.enumerate() if not thread.daemon]
        if arguments is None and sys.argv[1:2] in (["run"], ["audit"], ["sweep"]) and len(waited_for) > 1:
            sys.stdout.flush()  # a kernel's module has started a thread, which may never end
            os._exit(int(stop.code or 0))
        raise


def _run(arguments: list[str], *, owns_process: bool) -> None:
    try:
        _import_torch_for(arguments)
        app = import_module("npu_kit.cli.commands").app
        if owns_process:
            gc.freeze()  # or the exit would take a second to collect torch; none of the user's objects exist yet
        with nullcontext() if arguments[:1] == ["emulate"] else _no_silent_exit():
            app(arguments, prog_name="npu-kit")
    except (BadInput, OSError) as error:
        print(f"npu-kit: {error}", file=sys.stderr)
        sys.exit(2)
