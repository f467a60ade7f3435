"""The outcome of a comparison, point by point, and its run folder."""

from __future__ import annotations

import base64
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npu_kit.capture.porting.traces import Key
from npu_kit.judging.cards import UNKNOWN_UNIT
from npu_kit.judging.gaps import Gap
from npu_kit.judging.result import WORST_FIRST, Outcome, Result, Verdict, seen
from npu_kit.runs.folder import ensure_usable, locked, write_results
from npu_kit.runs.reporting import reporting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "comparison"  # in run.json
_SHOWN = 8


def name_of(module: str) -> str:
    return module or "the model"


def describe(key: Key, slot: str = "0") -> str:
    """Name a tensor in words, as in "the gradient of the input of layers.0.mlp (call 2)"."""
    what = slot if key.side == "weight" else key.side + f" {slot}" * (slot != "0" and key.side == "output")
    counts = ", ".join(f"{word} {n + 1}" for word, n in (("step", key.step), ("call", key.call)) if n)
    return "the gradient of " * key.is_gradient + f"the {what} of {name_of(key.module)}" + f" ({counts})" * bool(counts)


@dataclass(frozen=True, repr=False)
class Point:
    """One tensor that was compared."""

    module: str  # whose own code ran just before it. The whole model's name is ""
    tensor: str  # in words
    is_gradient: bool
    gap: Gap
    result: Result
    weights: str | None = None  # of a failing module: "same", "differ", "rearranged" or "regrouped", if it is known

    @property
    def verdict(self) -> Verdict:
        return self.result.verdict

    @property
    def ratio(self) -> float:
        """The port's error over the reference's own rounding error. Above 4 it is more than rounding."""
        return self.gap.ratio

    def __repr__(self) -> str:
        return f"{self.verdict.upper()}: {self.tensor}, at {self.ratio:.3g} times the rounding error"


@dataclass(repr=False)
class Comparison(Outcome):
    """Whether two implementations of a model differ by more than rounding, and where they first do.

    Attributes:
        verdict: `pass` if they differ only by rounding, and `fail` if a point differs by more.
        cause: The sentence that explains the verdict.
        points: The tensors that were compared, in the order of the run.
        unpaired: The modules that ran on one side only.
        not_compared: The other tensors that were left out, each with the reason.
        doubts: The reasons why the whole is no pass, even if every point is one.
    """

    title: str
    is_bitwise: bool = False
    points: list[Point] = field(default_factory=list)  # in the order of the run
    unpaired: list[str] = field(default_factory=list)  # the modules that ran on one side only
    not_compared: dict[str, str] = field(default_factory=dict)  # tensors of paired modules, each with the reason
    doubts: list[str] = field(default_factory=list)  # why it is no pass, even if every point is one
    notes: list[str] = field(default_factory=list)

    @property
    def results(self) -> list[Result]:
        return [point.result for point in self.points]

    @property
    def failures(self) -> list[Point]:
        """The points that differ by more than rounding."""
        return [point for point in self.points if point.verdict is Verdict.FAIL]

    @property
    def first(self) -> Point | None:
        """The first point beyond rounding."""
        return next(iter(self.failures), None)

    @property
    def sensitivity(self) -> float | None:
        """The relative error that would have been seen at any point."""
        return max((point.gap.sensitivity for point in self.points), default=None)

    @property
    def verdict(self) -> Verdict:  # type: ignore[override]
        verdicts = [point.verdict for point in self.points]
        return min(verdicts + [Verdict.INCONCLUSIVE] * bool(self.doubts or not verdicts), key=WORST_FIRST.index)

    @property
    def cause(self) -> str:  # type: ignore[override]
        if self.first:
            return f"The two first differ in {name_of(self.first.module)}. {self.first.result.cause}"
        doubts = [f"At {p.tensor}: {p.result.cause}" for p in self.points if p.verdict is not Verdict.PASS]
        doubts.sort(key=lambda doubt: doubt.endswith(UNKNOWN_UNIT))
        if self.verdict is not Verdict.PASS:
            return (*self.doubts, *doubts, "Nothing was compared.")[0]
        if self.is_bitwise:
            return "Every tensor that was compared has the same bits."
        return f"The two differ only by rounding; {seen(self.sensitivity or 0)}."

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(p.verdict for p in self.points).items())
        later = dict.fromkeys(name_of(point.module) for point in self.failures)
        lines = [
            f"{self.verdict.upper()}: {self.title}; {len(self.points)} points{': ' * bool(counts)}{counts}",
            self.cause,
        ]
        lines += [doubt for doubt in self.doubts if doubt != self.cause][:_SHOWN]
        for label, names in (
            ("They also differ in", list(later)[1:]),
            ("These modules have no partner:", self.unpaired),
            ("These tensors were not compared:", list(self.not_compared)),
        ):
            more = f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
            lines += [f"{label} {', '.join(names[:_SHOWN])}{more}."] * bool(names)
        lines += ["This ran on an emulated device: it is no evidence about hardware."] * any(
            r.emulated for r in self.results
        )
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def _repr_html_(self) -> Any:
        return None  # a notebook shows the text

    def plot(self) -> Figure:
        """Plot the port's error and its limit against the depth in the model."""
        from npu_kit.report.depth import plot_depth

        return plot_depth(self)

    def write(self, out: Path) -> None:
        """Write a run folder, whose report has the plot and the tree of modules."""
        modules: dict[str, dict[str, float]] = defaultdict(lambda: {"covered": 0, "left_out": 0})
        for point in self.points:
            counts = modules[point.module]
            counts["covered"], counts["ratio"] = (
                counts["covered"] + 1,
                max(counts.get("ratio", 0), min(point.ratio, 1e99)),
            )
        left_out = dict.fromkeys(self.unpaired, "it has no partner") | self.not_compared
        ensure_usable(out, KIND)
        with locked(out), reporting(out, title=self.title, kind=KIND) as about:
            about |= {"modules": modules, "doubts": self.doubts, "comparison": str(self).splitlines()}
            about |= {"not_covered": {f"{name} ({why})": 1 for name, why in left_out.items()}}
            about |= {"comparison_png": base64.b64encode(self.plot().png()).decode()}  # type: ignore[attr-defined]
            write_results(out, (_record(number, point) for number, point in enumerate(self.points, 1)))


def _record(number: int, point: Point) -> dict[str, Any]:
    note = f"The relative error is {point.gap.error:.2g}, and the reference's own is {point.gap.floor:.2g}."
    extras = {
        "id": f"{number:04}",
        "title": point.tensor,
        "module": point.module or None,
        "saved": None,
        "notes": [note],
    }
    return (
        point.result.record()
        | extras
        | {"sensitivity": min(point.gap.sensitivity, 1e99), "ratio": min(point.ratio, 1e99)}
    )
