"""Notice the ops that torch_npu hands to the CPU, which would match a CPU reference whatever the device does."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

_NOTICE = re.compile(rb"CAUTION: The operator '([^']+)'[^\n]*will fall back to run on the CPU")
_announced: dict[str, str] = {}  # torch_npu speaks once for each op in a process, so this lasts as long


def _stem(operator: str) -> str:
    """An op's plain, in-place and `out=` overloads usually end in one kernel."""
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


@contextmanager
def noticing_fallbacks() -> Iterator[list[str]]:
    """On exit the list names what fell back. C++ writes the notices to file descriptor 2; all is passed on after."""
    found: list[str] = []
    with ExitStack() as stack:
        captured = stack.enter_context(tempfile.TemporaryFile())
        stderr = stack.enter_context(os.fdopen(os.dup(2), "wb"))
        if _announced:
            stack.enter_context(_Repeats(found))
        os.dup2(captured.fileno(), 2)
        try:
            yield found
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            stderr.write(text := captured.read())
            found += (name.decode() for name in _NOTICE.findall(text))
            _announced.update({_stem(name): name for name in found})
