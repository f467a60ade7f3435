"""Notice a kernel that runs its reference's own code."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch.nn import Module

SAME_CODE = "The kernel runs the reference's own code, so that part of it was compared only with itself."
_EVENTS = 20000  # calls and returns. A longer kernel, such as one that compiles, is watched only so far


@contextmanager
def noting_calls_of(reference: Any, notes: list[str]) -> Iterator[None]:
    """Add a note if the block runs the user's reference. That does not count torch's functions or npu_kit's."""
    while isinstance(reference, partial):
        reference = reference.func
    function = inspect.unwrap(reference.forward if isinstance(reference, Module) else reference)
    code, left = getattr(function, "__code__", None), iter(range(_EVENTS))

    def profile(frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code is code or next(left, None) is None:
            sys.setprofile(None)
            notes.extend([SAME_CODE] * (frame.f_code is code))

    package = str(getattr(function, "__module__", "")).partition(".")[0]
    is_watched = code is not None and package not in ("torch", "npu_kit") and sys.getprofile() is None
    if is_watched:
        sys.setprofile(profile)
    try:
        yield
    finally:
        if is_watched:
            sys.setprofile(None)
