"""Label the zoo's kernels as sound or faulty, and list them. A kernel's docstring is its description."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from npu_kit.dtypes import DTYPES
from npu_kit.errors import unknown

K = TypeVar("K", bound=Callable[..., Any])

# Phrases for the kinds of fault that many ops share. A right cause contains one of them.
ACCUMULATOR = r"accumulat|running sum|partial sums?"
EMPTY = r"empty|size (of )?0|length 0|no elements"
FEWER_BITS = r"hf32|tf32|operand|fewer .*bits|(through|in|to) b?float16"
GRADIENT = r"gradient|backward"
NAN = r"\bnan\b"
OVERFLOW = r"overflow|\bnan\b|\binf\b|infinit"
OVERWRITES = r"overwr[oi]te|modifie[sd] its input"
ROUNDS_EARLY = r"stepwise|rounds? .*(every|each) step|intermediate"
SATURATES = r"saturat|clamp|clip|capped"
STRIDED = r"stride|contiguous|layout|transposed|chunked|stepped|offset|expanded"
TAIL = r"last .*(tile|block|element|column|term)|\btail|multiple of|partial (tile|block)"
TRUNCATES = r"truncat|towards? zero"
UNREPEATABLE = r"repeat|determinis|differs? .*runs?"


def beyond(number: str) -> str:
    """Return a regular expression for a phrase that names the value at which a fault sets in.

    A phrase about how the inputs were drawn does not match.
    """
    return rf"(above|below|beyond|past|over|under|exceeds?|[<>≤≥]|(?<!drawn )from) [^\d,;]*({number})"


@dataclass(frozen=True)
class Specimen:
    """A kernel of the zoo, with its label."""

    op: str
    kernel: Callable[..., Any]
    dtypes: tuple[str, ...]  # in which the label holds
    cause: str | None  # a regular expression that a right cause matches; None for a sound kernel

    @property
    def sound(self) -> bool:
        return self.cause is None

    @property
    def name(self) -> str:
        return f"{self.kernel.__module__.rpartition('.')[2]}:{self.kernel.__name__}"

    @property
    def path(self) -> str:
        """The name by which a grid or `check` finds the kernel."""
        return f"npu_kit.zoo.{self.name}"

    @property
    def description(self) -> str:
        return str(self.kernel.__doc__)

    def is_explained_by(self, cause: str | None) -> bool:
        """Return whether an audit's cause names this kernel's fault."""
        return bool(self.cause and cause and re.search(self.cause, cause, re.IGNORECASE))


_ZOO: list[Specimen] = []


def _label(op: str, dtypes: str, cause: str | None) -> Callable[[K], K]:
    def register(kernel: K) -> K:
        _ZOO.append(Specimen(op, kernel, tuple(dtypes.split()), cause))
        return kernel

    return register


def sound(op: str, dtypes: str = " ".join(DTYPES)) -> Callable[[K], K]:
    """Return a decorator that adds a kernel to the zoo as sound in these dtypes."""
    return _label(op, dtypes, None)


def faulty(op: str, dtypes: str, *phrases: str) -> Callable[[K], K]:
    """Return a decorator that adds a kernel to the zoo as faulty. A right cause matches one of the `phrases`."""
    return _label(op, dtypes, "|".join(phrases))


def specimens(*selectors: str) -> list[Specimen]:
    """Return the kernels that any selector names, or all. A selector is an op, a kernel's name, `sound` or `faulty`."""

    def words(specimen: Specimen) -> Iterable[str]:
        return specimen.op, specimen.name, "sound" if specimen.sound else "faulty"

    known = dict.fromkeys(word for specimen in _ZOO for word in words(specimen))
    for selector in selectors:
        if selector not in known:
            raise unknown("op or kernel of the zoo", selector, known)
    return [specimen for specimen in _ZOO if not selectors or set(selectors).intersection(words(specimen))]
