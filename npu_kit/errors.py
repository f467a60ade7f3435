"""The errors that npu_kit raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(ValueError):
    """An argument, a grid or a file is wrong. The command line exits with status 2."""


class Unfollowed(BadInput):
    """A formula takes a step for which the budget has neither a rule nor a spelling."""

    def __init__(self, step: str, remedy: str | None = None) -> None:
        super().__init__(step, remedy)
        self.step, self.remedy = step, remedy

    def __str__(self) -> str:
        return f"The budget cannot follow {self.step}. {self.remedy or 'Write that step in simpler ones.'}"


class Unsupported(NotImplementedError):
    """The case is legal, but this device or kernel cannot run it."""


class NoRoom(Unsupported):
    """It does not fit in the memory that is free just now."""


def unknown(kind: str, name: object, known: Iterable[str]) -> BadInput:
    """The error for a name that is not among `known`, with the nearest one if there is one."""
    names = list(known)
    near = get_close_matches(str(name).lower(), names, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(names)}."
    return BadInput(f"Unknown {kind} {name!r}. {hint}")
