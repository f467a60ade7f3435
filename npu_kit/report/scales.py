"""The axes of a chart. Every value gets a place on one: zero, NaN and Inf too."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from npu_kit.report.style import number

_TICKS = 6  # at most, on an axis
_MARGIN = 0.04  # of the axis, at each end


@dataclass(frozen=True)
class Scale:
    """One axis of a chart. A value outside `low` to `high` is drawn at that end, and NaN or Inf beyond `high`."""

    label: str
    low: float
    high: float
    ticks: tuple[tuple[float, str], ...]
    kind: Literal["linear", "log", "asinh"] = "linear"
    linear_width: float = 1.0  # of an asinh scale
    margin: float = _MARGIN
    has_nonfinite: bool = False
    downward: bool = False

    def share(self, values: np.ndarray) -> np.ndarray:
        """Return how far along the axis each value lies: 0 at `low` and 1 at `high`."""
        low, high = self._stretch(np.array([self.low, self.high]))
        return (self._stretch(values) - low) / (high - low)

    def value_at(self, share: np.ndarray | float) -> np.ndarray:
        """Return the value that lies at this share of the axis. It is the inverse of `share`."""
        low, high = self._stretch(np.array([self.low, self.high]))
        stretched = low + np.asarray(share) * (high - low)
        if self.kind == "linear":
            return stretched
        return np.exp(stretched) if self.kind == "log" else np.sinh(stretched) * self.linear_width

    def _stretch(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "linear":
            return values
        return np.log(values) if self.kind == "log" else np.arcsinh(values / self.linear_width)

    def place(self, values: np.ndarray) -> np.ndarray:
        """Return the values at which to draw these, so that each lies on the axis."""
        return np.where(np.isfinite(values), np.clip(values, self.low, self.high), self.value_at(1.16))

    @property
    def limits(self) -> tuple[float, float]:
        first, last = self.value_at(np.array([-self.margin, 1 + self.margin + 0.16 * self.has_nonfinite]))
        return (last, first) if self.downward else (first, last)

    @property
    def labelled_ticks(self) -> tuple[tuple[float, str], ...]:
        return (*self.ticks, (float(self.value_at(1.16)), "NaN/Inf")) if self.has_nonfinite else self.ticks


def _round_steps(low: float, high: float, least: float = 0.0) -> list[float]:
    rough = max((high - low) / _TICKS, least)
    decade = 10.0 ** math.floor(math.log10(rough))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _decades(low: float, high: float, most: int = _TICKS) -> list[float]:
    first, last = math.ceil(math.log10(low) - 1e-9), math.floor(math.log10(high) + 1e-9)
    step = max(1, math.ceil((last - first + 1) / most))
    return [10.0**power for power in range(first, last + 1) if power % step == 0]


def _labelled(values: list[float]) -> tuple[tuple[float, str], ...]:
    """Return each tick with its label, which has as few digits as give the ticks exactly."""
    exact = (d for d in range(3, 17) if all(math.isclose(float(number(v, d)), v, rel_tol=1e-14) for v in values))
    digits = next(exact, 16)
    return tuple((value, number(value, digits)) for value in values[:: 2 if digits > 5 else 1])


def log_scale(label: str, low: float, high: float) -> Scale:
    """Return a log scale from the power of ten below `low` to the one above `high`."""
    low, high = 10.0 ** math.floor(math.log10(low)), 10.0 ** math.ceil(math.log10(high))
    high = max(high, low * 10)
    return Scale(label, low, high, _labelled(_decades(low, high)), "log")


def error_scale(label: str, errors: np.ndarray, low: float, high: float) -> Scale:
    """Return a log scale whose end labels say which values are gathered there, such as zero at the bottom."""
    scale = log_scale(label, low, high)
    finite, ticks = errors[np.isfinite(errors)], dict(scale.ticks)
    for end, beyond, sign in ((scale.low, finite < scale.low, "≤"), (scale.high, finite > scale.high, "≥")):
        if beyond.any():
            ticks = {at: text for at, text in ticks.items() if abs(np.diff(scale.share(np.array([at, end])))) > 0.18}
            ticks[end] = sign + number(end) if finite[beyond].any() else "0"
    return replace(scale, ticks=tuple(sorted(ticks.items())), has_nonfinite=len(finite) < len(errors))


def value_scale(label: str, values: np.ndarray) -> Scale:
    """Return a linear scale for these values, or a log or asinh scale if most would be squeezed into one spot."""
    finite = values[np.isfinite(values)].clip(-1e150, 1e150)
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    sizes = np.abs(finite[finite != 0]).clip(1e-150)
    if not len(sizes) or sizes.max() < 100 * np.median(sizes):
        spread = 0.0 if high - low > 1e-12 * abs(high) + 1e-150 else max(abs(high) / 2, 1e-150) if high else 1.0
        scale = Scale(label, low - spread, high + spread, _labelled(_round_steps(low - spread, high + spread)))
    elif low > 0:
        scale = log_scale(label, sizes.min(), high)
    else:
        width, top = float(np.quantile(sizes, 0.05)), float(sizes.max())
        scale = Scale(label, low, high, (), "asinh", width)
        decades = _decades(max(width * 3, math.sqrt(width * top) / (top / width) ** 0.25), top, 2 if low else 4)
        ticks = sorted(tick for tick in {0.0, *decades, *(-d for d in decades)} if low <= tick <= high)
        scale = replace(scale, ticks=_labelled(ticks))
    return replace(scale, has_nonfinite=len(finite) < len(values))


def index_scale(label: str, length: int) -> Scale:
    """Return a scale for the indices 0 to length - 1, each in the middle of a cell. The last always has a tick."""
    ticks = [int(tick) for tick in _round_steps(0, length, least=1) if tick < (length - 1) * 0.87] + [length - 1]
    texts = (f"{tick:,}" if length < 10**6 else number(tick) for tick in ticks)
    return Scale(label, -0.5, length - 0.5, tuple(zip(ticks, texts, strict=True)), margin=0.02)
