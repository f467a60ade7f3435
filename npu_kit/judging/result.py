"""The outcome of one case."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any

from npu_kit.budget.tally import Figures, Points
from npu_kit.cases.allowance import covering
from npu_kit.errors import BadInput
from npu_kit.judging.assessment import Assessment, Evidence
from npu_kit.judging.loss import Loss

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from npu_kit.devices.launch import Launch

LEAST_COVERAGE = 0.9  # of a program's calls. With less judged it is no pass
FORMAT_VERSION = 1  # of `Result.record`, and so of a line of results.jsonl
_STORED_AS = {"wrong_non_finite": "spoilt"}  # the keys under which run folders hold these fields of `Figures`


class Verdict(str, Enum):
    """The answer for a call: `pass`, `known`, `fail`, `inconclusive`, `unsupported` or `error`.

    A verdict equals its own word, so `result.verdict == "pass"` and `result.verdict is nk.Verdict.PASS` both work.
    """

    PASS = "pass"
    KNOWN = "known"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"
    ERROR = "error"

    __str__ = str.__str__
    __repr__ = str.__repr__

    @property
    def passed(self) -> bool:
        return self in (Verdict.PASS, Verdict.KNOWN)

    def fails_run(self, strict: bool = False) -> bool:
        """Return whether a case with this verdict fails the run that it is part of."""
        return self.rank < (Verdict.PASS if strict else Verdict.KNOWN).rank

    @property
    def rank(self) -> int:
        """The verdict's place among the others. The worst has the lowest."""
        return WORST_FIRST.index(self)

    @property
    def meaning(self) -> str:
        return {
            "pass": "each tensor that was compared is within the error that sound rounding can explain",
            "known": "outside the budget, but within a documented deviation or your allowance. Only strict fails it",
            "fail": "further off than sound rounding can explain",
            "inconclusive": "too little could be judged, so it is no pass",
            "unsupported": "this device or kernel cannot run the case, so nothing was judged",
            "error": "the kernel raised, crashed or hung, or npu_kit itself failed, so nothing was judged",
        }[self.value]

    @property
    def place(self) -> int:
        """The verdict's place in a list for people. An error comes first, since it hides whatever else is wrong."""
        return -1 if self is Verdict.ERROR else self.rank


WORST_FIRST = [Verdict(word) for word in ("fail", "error", "inconclusive", "known", "pass", "unsupported")]


def overall_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Return one verdict for many cases. Any failure or error decides it.

    Some cases that were picked to be hard cannot be judged. For a pass, more than half must have passed.
    """
    counts = Counter(verdicts)
    worst = min(counts.keys() - {Verdict.INCONCLUSIVE}, key=WORST_FIRST.index, default=Verdict.INCONCLUSIVE)
    if worst in (Verdict.FAIL, Verdict.ERROR) or counts.keys() == {Verdict.UNSUPPORTED}:
        return worst
    return worst if 2 * (counts[Verdict.PASS] + counts[Verdict.KNOWN]) > counts.total() else Verdict.INCONCLUSIVE


def percent(share: float) -> str:
    """Format a share as a percentage. It is rounded down, so that 100% means all."""
    return f"{math.floor(1000 * share) / 10:g}%"


def seen(sensitivity: float) -> str:
    """Put a sensitivity into words."""
    return f"an error of {sensitivity:.1e} would have been seen".replace("e-0", "e-")


class Outcome:
    """The base of all that `check`, `judge`, `audit`, `sweep` and `watch` return: a verdict and its cause."""

    verdict: Verdict
    cause: str | None

    @property
    def passed(self) -> bool:
        """Whether the verdict is `pass` or `known`."""
        return self.verdict.passed

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert nk.check(...)` means what it says."""
        return self.passed

    def raise_on_failure(self, *, strict: bool = False) -> None:
        """Raise an AssertionError with the whole text, unless this passed. `strict` also refuses `known`."""
        __tracebackhide__ = True
        if not self.passed or (strict and self.verdict is Verdict.KNOWN):
            raise AssertionError(str(self))

    def _repr_html_(self) -> str:
        from npu_kit.report.display import outcome_html

        return outcome_html(self)


@dataclass(frozen=True, repr=False, eq=False)
class Result(Outcome):
    """The verdict on one call, with its cause and its figures. It never changes, and it is true only if it passed.

    Attributes:
        verdict: The `Verdict`.
        cause: The sentence that explains the verdict. It is None for a plain pass.
        notes: Anything else that you should know, as a list of sentences.
        figures: The figures of each output and gradient, by names such as "y" and "grad x".
        reached: The best grade that the kernel reached, for "forward" and "backward".
        rules: The verdicts of other tools' pass rules.
        environment: The device, with its chip, versions and precision switches.
        emulated: Whether the device is emulated. If so, the result is no evidence about hardware.
        loss: For a quantised op, what the quantisation loses against full precision.
    """

    case: dict[str, Any]  # the keywords of `check` that differ from the defaults, with op, dtype and shape
    environment: dict[str, Any]
    verdict: Verdict
    cause: str | None = None
    notes: list[str] = field(default_factory=list)
    required: dict[str, str] = field(default_factory=dict)  # the grade, for "forward" and "backward"
    reached: dict[str, str | None] = field(default_factory=dict)  # the best grade met; None if none was
    figures: dict[str, Figures] = field(default_factory=dict)  # by output, and by gradient as "grad x"
    points: dict[str, Points] = field(default_factory=dict)
    rules: dict[str, str] = field(default_factory=dict)
    formats: dict[str, int] = field(default_factory=dict)  # storage formats, as read back
    known: list[str] = field(default_factory=list)  # names of the known issues that explain it
    known_absent: list[str] = field(default_factory=list)  # of those that cover the case, but did not occur
    left_out: list[str] = field(default_factory=list)  # gradients that `watch` counts as not judged
    sampled: dict[str, float] = field(default_factory=dict)  # if only some rows were judged: their share, by tensor
    loss: Loss | None = None  # of a quantisation scheme, whatever the kernel
    time_axis: int | None = None  # of a recurrent op's first output, and of the gradient of x
    seconds: float = 0.0
    lacked_memory: bool = False  # so that a resumed run tries it again
    lost_device: bool = False  # no later result of this process would be the device's
    has_own_inputs: bool = (
        False  # its op is a reference with a caller's own tensors, which no keywords could draw again
    )
    evidence: Evidence | None = None  # kept unless the tensors are large, as is the launch
    launch: Launch | None = None

    @property
    def op(self) -> str:
        return self.case["op"]

    @property
    def emulated(self) -> bool:
        return self.environment["emulated"]

    @property
    def grade(self) -> str | None:
        """The best grade that the forward pass reaches."""
        return self.reached.get("forward")

    @property
    def max_z(self) -> float:
        return max((figures.max_z for figures in self.figures.values()), default=0.0)

    @property
    def sensitivity(self) -> float | None:
        """The smallest ε for which scaling one tensor by 1 ± ε fails, at the worst tensor. None if none has a scale."""
        return max((f.sensitivity for f in self.figures.values() if f.sensitivity is not None), default=None)

    @property
    def covering_allowance(self) -> dict[str, float]:
        """The `abs` and the `rel` of which either would cover a failure."""
        return covering(Assessment(self.figures).failing, self.points)

    @property
    def judged_share(self) -> float:
        return Assessment(self.figures).judged_share * min(self.sampled.values(), default=1)

    @property
    def title(self) -> str:
        return title_of(self.case, self.environment)

    def without_tensors(self) -> Result:
        """Return a copy that holds on to none of the call's tensors."""
        return replace(self, evidence=None, launch=None)

    def as_python(self) -> str:
        """Return the line that runs this case again."""
        keywords = ", ".join(f"{key}={value!r}" for key, value in self.case.items() if key != "op")
        if self.has_own_inputs:
            return f"nk.verify({self.case.get('kernel', self.op).rpartition(':')[2]}, {self.op}, ...)  # {keywords}"
        return f"nk.check({self.op!r}, {keywords})"

    @property
    def reproducer(self) -> str | None:
        """The script that shows a failure or an error. It is None for any other verdict."""
        from npu_kit.reproducers.script import reproducer

        return reproducer(self, math.inf) if self.verdict in (Verdict.FAIL, Verdict.ERROR) else None

    def worst(self, count: int = 5) -> list[dict[str, Any]]:
        """Return the elements furthest from the truth, with their inputs. A large tensor gives at most one a block."""
        rows = [
            {
                "tensor": name,
                "index": points.index[i].tolist(),
                "inputs": {key: values[i].item() for key, values in points.inputs.items()},
                **{key: getattr(points, key)[i].item() for key in ("got", "want", "error", "allowed", "z")},
                "ulps": (points.error[i] / points.ulp[i]).item(),
            }
            for name, points in self.points.items()
            for i in points.worst(count)
        ]
        wrong_outputs = [f.name for f in self.figures.values() if not (f.passed or f.is_gradient)]
        return sorted(rows, key=lambda row: (row["tensor"] not in wrong_outputs, -row["z"], -row["ulps"]))[:count]

    def record(self) -> dict[str, Any]:
        """Return the result as strict JSON data. NaN and Inf are the strings "nan", "inf" and "-inf"."""
        keys = ["op", "verdict", "passed", "cause", "case", "environment", "emulated", "notes", "required", "reached"]
        keys += ["max_z", "judged_share", "rules", "formats", "known", "known_absent", "sampled", "lacked_memory"]
        record = {
            "format_version": FORMAT_VERSION,
            **{key: getattr(self, key) for key in (*keys, "sensitivity", "seconds")},
            "is_verified": self.has_own_inputs,
            "figures": {
                name: {_STORED_AS.get(k, k): v for k, v in vars(f).items()} for name, f in self.figures.items()
            },
            "worst": self.worst(3),
            **({"loss": self.loss.relative} if self.loss else {}),
        }
        return _plain(record)

    def __repr__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.title}", *filter(None, [self.cause])]
        lines += [f"known means: {self.verdict.meaning}."] * (self.verdict is Verdict.KNOWN)
        if self.passed and self.sensitivity is not None:
            lines.append(f"{'passed' if self.verdict is Verdict.PASS else 'beyond that'}; {seen(self.sensitivity)}")
        if self.emulated:
            lines.append("This ran on an emulated device: it is no evidence about hardware.")
        lines += [
            f"{which}: requires {grade}, reaches {self.reached.get(which) or 'no grade'}"
            for which, grade in self.required.items()
            if which in self.reached
        ]
        lines += [
            f"  {f.name}: {f.failed} of {f.count} outside the budget; z max {f.max_z:.3g}, rms {f.rms_z:.2g} "
            f"(limit {f.rms_limit:.2g}); error {f.max_abs:.3g} absolute, {f.max_rel:.3g} relative, "
            f"{f.max_ulp:.3g} ulp"
            + (f"; {f.correct_bits:.1f} correct bits" if f.judged and math.isfinite(f.correct_bits) else "")
            + (f"; sensitivity {f.sensitivity:.2g}" if f.sensitivity is not None else "")
            + (f"; {f.count - f.judged} not judged" if f.judged < f.count else "")
            for f in self.figures.values()
        ]
        for row in self.worst(0 if self.verdict is Verdict.PASS else 3):
            inputs = "".join(f", {name} = {value:.9g}" for name, value in row["inputs"].items())
            values = f"got {row['got']:.9g}, want {row['want']:.9g} ± {row['allowed']:.2g}"
            lines.append(f"  {row['tensor']}{row['index']}: {values}{inputs}")
        lines += [str(self.loss)] if self.loss else []
        if self.rules:
            lines.append("other rules: " + ", ".join(f"{rule} {word}" for rule, word in self.rules.items()))
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def plot(self, tensor: str | None = None) -> Figure:
        """Plot the error against the budget, of one output or gradient: by default the worst."""
        from npu_kit.report.plots import plot_result

        return plot_result(self, tensor)

    def plot_loss(self) -> Figure:
        """Plot what the quantisation scheme loses against full precision."""
        from npu_kit.report.loss import plot_loss

        if not self.loss:
            raise BadInput("There is no loss to plot: it needs a pass of a quantised op, or verify's unquantised=.")
        return plot_loss(self.loss, self.title)


def title_of(case: dict[str, Any], environment: dict[str, Any]) -> str:
    """Describe a case and its device in one line."""
    rest = {key: value for key, value in case.items() if key not in ("op", "dtype", "shape", "device")}
    shape = "x".join(map(str, case["shape"])) or "scalar"
    words = [case["op"], case["dtype"], shape, *(f"{key}={value}" for key, value in rest.items())]
    return f"{' '.join(words)} on {environment['device']}" + " (emulated)" * bool(environment["emulated"])


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return str(value) if isinstance(value, Verdict) else value
