"""The options and the signal handling that several commands share."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from typer import Option

from npu_kit.cli.summary import console
from npu_kit.errors import BadInput


def _seconds(timeout: float | None) -> float | None:
    if timeout is not None and not (0 < timeout < math.inf):
        raise BadInput(f"--timeout must be a positive number of seconds, not {timeout}.")
    return timeout


Device = Annotated[
    str, Option(help="The device: auto, npu[:N], cuda[:N], mps, xpu, cpu, or the emulator emu[:a2|910a|950].")
]
Workers = Annotated[
    int | None, Option(min=1, max=1024, help="How many processes to use. They share the cores or cards.")
]
Strict = Annotated[bool, Option("--strict", help="Count the verdict `known` as a failure.")]
Timeout = Annotated[
    float | None,
    Option(
        callback=_seconds,
        help="The time limit of one case, in seconds. By default it is 300, and more for a large case.",
    ),
]


@contextmanager
def stoppable(what_is_left: str) -> Iterator[None]:
    """Exit with status 130 and a message on Ctrl-C, and also on the SIGTERM that a CI server sends."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        console().print(f"Stopped. {what_is_left}")
        raise typer.Exit(130) from None
    except OSError as error:
        raise BadInput(f"The run cannot go on: {error}. {what_is_left}") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
