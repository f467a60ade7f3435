"""The small language that says how an input is drawn, such as `normal(0, 3) with (nan, inf)`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from npu_kit.budget.threads import map_ahead, torch_threads
from npu_kit.cases.text_files import plain
from npu_kit.errors import BadInput, unknown

_STRETCH = 2**24  # each has a random stream of its own, so that threads can share the work
_BLOCK = 2**17  # drawn at a time, so that a billion values never exist in a wider type
_GRAMMAR = re.compile(r"([a-z_]+)\s*\(([^()]*)\)(?:\s*with\s*\(([^()]+)\))?")


@dataclass(frozen=True)
class _Span:
    """A block of a flat tensor."""

    random: np.random.Generator
    start: int
    count: int
    total: int
    dtype: torch.dtype

    def positions(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.count)

    def uniform(self, low: float, high: float) -> torch.Tensor:
        share = torch.from_numpy(self.random.random(self.count, np.float32))
        return (share.double() if high - low > 1e38 else share).mul_(high - low).add_(low)


def _magnitudes(span: _Span, low: float, high: float) -> np.ndarray:
    return np.exp(span.random.uniform(math.log(low), math.log(high), span.count))


def _patterns(span: _Span, first: float, step: float) -> torch.Tensor:
    bits = torch.from_numpy(span.positions() * int(step) + int(first))
    return bits.to(torch.int16 if span.dtype.itemsize == 2 else torch.int32).view(span.dtype)


# name -> (its arguments, how to draw a span)
_KINDS: dict[str, tuple[str, Callable[..., np.ndarray | torch.Tensor]]] = {
    "uniform": ("low, high", _Span.uniform),
    "normal": ("mean, std", lambda span, mean, std: span.random.normal(mean, std, span.count)),
    "loguniform": ("low, high", _magnitudes),
    "magnitudes": ("low, high", lambda span, *ends: _magnitudes(span, *ends) * span.random.choice([-1, 1], span.count)),
    "integers": ("low, high", lambda span, low, high: np.floor(span.random.uniform(low, high + 1, span.count))),
    "ramp": ("first, last", lambda span, a, b: a + (b - a) * span.positions() / max(span.total - 1, 1)),
    "patterns": ("first, step", _patterns),
    "constant": ("value", lambda span, value: np.full(span.count, value)),
    "cycle": ("...", lambda span, *values: np.array(values)[span.positions() % len(values)]),
    "choice": ("...", lambda span, *values: span.random.choice(values, span.count)),
}
# These change what the input would hold without them. name -> its arguments
EDITS = {
    "usual": "",
    "planted": "value, share",
    "repeated": "",
    "spread": "",
    "flipped": "",
    "shifted": "by",
    "peaked": "by",
}


@dataclass(frozen=True)
class Values:
    """A distribution, and the special values to plant in what is drawn from it."""

    kind: str
    arguments: tuple[float, ...]
    planted: tuple[float, ...] = ()

    def __str__(self) -> str:
        def listed(numbers: tuple[float, ...]) -> str:
            return ", ".join(repr(number).removesuffix(".0") for number in numbers)

        return f"{self.kind}({listed(self.arguments)})" + (f" with ({listed(self.planted)})" if self.planted else "")

    def draw(self, shape: tuple[int, ...], dtype: torch.dtype, random: np.random.Generator) -> torch.Tensor:
        """Return a tensor drawn from this distribution. Its values do not depend on the number of threads."""
        if self.kind in EDITS:
            raise BadInput(
                f"{self} changes an input's own values, so it cannot stand here. Give it for one input, as in "
                f"values={{'x': '{self}'}}."
            )
        flat = torch.empty(math.prod(shape), dtype=dtype)

        def fill(stretch: tuple[int, np.random.Generator]) -> None:
            first, stream = stretch
            for start in range(first, min(first + _STRETCH, len(flat)), _BLOCK):
                span = _Span(stream, start, min(_BLOCK, len(flat) - start), len(flat), dtype)
                flat[start : start + span.count] = torch.as_tensor(_KINDS[self.kind][1](span, *self.arguments))

        starts = range(0, len(flat), _STRETCH)
        streams = [random, *(np.random.Generator(np.random.SFC64(random.integers(2**62))) for _ in starts[1:])]
        with torch_threads(1) as cores:
            list(map_ahead(fill, zip(starts, streams, strict=False), min(cores, len(starts))))
        if len(flat) and self.planted:  # in a vector unit's body, and then in its tail
            planted = torch.tensor(self.planted, dtype=torch.float64).to(dtype)
            for places in (random.integers(len(flat), size=len(planted)), range(-1, -1 - len(planted), -1)):
                for place, value in zip(places, planted, strict=True):
                    flat[int(place) % len(flat)] = value
        return flat.view(shape)


@lru_cache(maxsize=1024)
def parse_values(text: str) -> Values:
    """Parse text such as `normal(0, 3) with (nan, inf)`. Raise `BadInput` if it is no valid distribution."""
    match = _GRAMMAR.fullmatch(plain(text).replace("−", "-").strip().lower())
    if not match:
        raise BadInput(f"Cannot read the values {text!r}. Write them as uniform(-1, 1) or normal(0, 3).")
    kind = match[1]
    if kind not in (*_KINDS, *EDITS):
        raise unknown("distribution", kind, [*_KINDS, *EDITS])
    try:
        arguments, planted = (tuple(map(float, part.split(","))) if part else () for part in match.groups()[1:])
    except ValueError:
        raise BadInput(
            f"The values {text!r} hold something that is not a number. Write plain numbers, as in normal(0, 1e-3)."
        ) from None
    signature = EDITS[kind] if kind in EDITS else _KINDS[kind][0]
    if len(arguments) != ((len(arguments) or 1) if signature == "..." else len(signature.split())) or (
        planted and kind in EDITS
    ):
        raise BadInput(f"The values {text!r} should be written {kind}({signature}).")
    if signature not in ("...", "value") and not all(map(math.isfinite, arguments[kind == "planted" :])):
        raise BadInput(f"The values {text!r} need finite arguments. Add NaN or Inf as in: normal(0, 1) with (nan).")
    if signature == "low, high" and arguments[0] > arguments[1]:
        raise BadInput(f"The values {text!r} have their low end above their high end. Write the low end first.")
    if (kind == "normal" and arguments[1] < 0) or (kind in ("loguniform", "magnitudes") and arguments[0] <= 0):
        raise BadInput(f"The values {text!r} need a positive {'std' if kind == 'normal' else 'low end'}.")
    return Values(kind, arguments, planted)
