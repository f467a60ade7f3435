"""The `npu-kit` command. It imports torch only once it can explain why that fails."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from npu_kit.errors import BadInput, import_torch


@contextmanager
def _no_silent_exit() -> Iterator[None]:
    """A user's module that calls `os._exit(0)` would make a command pass that has judged nothing."""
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
    try:
        import_torch()
    except BadInput:
        if arguments[:1] != ["doctor"]:
            raise
        command = [sys.executable, "-m", "npu_kit.cli", *arguments]  # a failed import of torch cannot be repeated
        os.execve(sys.executable, command, os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _import_torch_for(arguments)
        from npu_kit.cli.commands import app

        with nullcontext() if arguments[:1] == ["emulate"] else _no_silent_exit():
            app(arguments, prog_name="npu-kit")
    except (BadInput, OSError) as error:
        print(f"npu-kit: {error}", file=sys.stderr)
        sys.exit(2)
