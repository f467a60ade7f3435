"""The errors that npu_kit raises on purpose."""

import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class BadInput(ValueError):
    """An argument, a grid or a file that you gave is wrong. The message says what to change.

    The command line prints the message and exits with status 2. A wrong kernel never raises this: it gets a verdict.

    Example:
        >>> nk.check("gelu", shpe=(4, 8))
        Traceback (most recent call last):
        npu_kit.errors.BadInput: Unknown key for gelu 'shpe'. Did you mean 'shape'?
    """


class NoBudgetRule(BadInput):
    """A formula takes a step for which the budget has neither a rule nor a decomposition."""

    def __init__(self, step: str, remedy: str | None = None) -> None:
        super().__init__(step, remedy)
        self.step, self.remedy = step, remedy

    def __str__(self) -> str:
        return f"The budget cannot follow {self.step}. {self.remedy or 'Write that step in simpler ones.'}"


class Unsupported(NotImplementedError):
    """The case is legal, but this device or kernel cannot run it."""


class NoRoom(Unsupported):
    """The case does not fit in the memory that is free just now."""


class DeviceLost(RuntimeError):
    """The device has stopped running kernels, and only a new process gets it back."""


class InternalError(RuntimeError):
    """npu_kit's own code failed. This says nothing about the kernel."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. On the CPU, and in torch_npu, that may be a plain RuntimeError."""
    says_so = re.search(r"DefaultCPUAllocator: |std::bad_alloc|^\w+ out of memory", str(error))
    return type(error).__name__.endswith("MemoryError") or (isinstance(error, RuntimeError) and bool(says_so))


def raise_if_out_of_memory(error: BaseException) -> None:
    if isinstance(error, NoRoom):
        raise error
    if is_out_of_memory(error):
        raise NoRoom(f"The case does not fit in memory: {error}") from error


@contextmanager
def own_code() -> Iterator[None]:
    """Raise `InternalError` for an unforeseen exception in this block, so that nobody takes it for the kernel's."""
    try:
        yield
    except (BadInput, Unsupported, DeviceLost, InternalError):
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise InternalError(
            f"npu_kit itself failed, and this says nothing about the kernel. {type(error).__name__} in "
            f"{Path(place.filename).name}, line {place.lineno}: {error}"
        ) from error


def why_torch_npu_fails(error: BaseException) -> str:
    """Return a message that gives the root cause of a failed import of torch_npu, and the usual remedy."""
    while error.__cause__:
        error = error.__cause__
    return (
        f"torch_npu is installed but does not load ({error}). It needs the CANN toolkit: install the release that "
        "matches torch_npu, and in each new shell source its set_env.sh, as in "
        "`source /usr/local/Ascend/ascend-toolkit/set_env.sh`"
    )


def import_torch() -> None:
    """Import torch. Raise `BadInput` if that fails because torch_npu, which torch loads by itself, does not load."""
    try:
        import torch  # noqa: F401
    except RuntimeError as error:
        if "torch_npu" not in str(error):
            raise
        remedy = "To go on without the NPU, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        raise BadInput(f"{why_torch_npu_fails(error)}. {remedy}") from None


def first_complaint(error: Any) -> str:
    """Return the first error of a pydantic `ValidationError` as one sentence."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}."


def path_of(typed: str | os.PathLike[str]) -> Path:
    """Return a path that a user typed, with `~` expanded."""
    try:
        return Path(typed).expanduser()
    except RuntimeError:
        raise BadInput(f"There is no home folder for the ~ in {typed}. Write the whole path.") from None


def unknown(kind: str, name: object, known: Iterable[str]) -> BadInput:
    """Return the error for a name that is not among `known`. It suggests the nearest name, or else lists them all."""
    names = list(known)
    near = get_close_matches(str(name).lower(), names, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(names)}."
    return BadInput(f"Unknown {kind} {name!r}. {hint}")
