"""The verdicts on a program's calls, ranked, and the run folder that holds them."""

from __future__ import annotations

import base64
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from npu_kit.backends import find_backend
from npu_kit.capture.places import Place
from npu_kit.capture.recorded import Recorded
from npu_kit.capture.saved import SUFFIX, save
from npu_kit.errors import path_of
from npu_kit.judging.known import known_issues
from npu_kit.judging.result import LEAST_COVERAGE, WORST_FIRST, Outcome, Result, Verdict, overall_verdict, percent
from npu_kit.ops import MODES
from npu_kit.reproducers.script import reproducer
from npu_kit.runs.folder import append_result, ensure_usable, free_path, locked, read_about, write_results
from npu_kit.runs.records import Record, read_records, record_of
from npu_kit.runs.reporting import reporting

CALLS = "calls"  # the folder of saved calls
MAX_SAVED_BYTES = 4 * 2**30
MAX_SAVED_CALLS = 1000
_KIND = "judged_calls"  # in run.json
_KEPT_POINTS = 500_000  # for plots: so many of passing results, and as many of the others
_SHOWN = 10


@dataclass(eq=False)
class Located:
    place: Place

    @property
    def module(self) -> str | None:
        return self.place.module

    @property
    def source(self) -> str | None:
        return self.place.source


@dataclass(eq=False)
class NonFinite(Located):
    """A call that made NaN or Inf. `inputs` are its arguments, by their names in its schema."""

    op: str
    step: int
    made: str
    inputs: dict[str, Any] = field(default_factory=dict, repr=False)
    saved: Path | None = None

    def __str__(self) -> str:
        return f"{self.op} made {self.made} in step {self.step}" + (f", in {self.place}" if str(self.place) else "")


@dataclass(eq=False)
class Finding(Located):
    """What is known of calls that repeat each other. `result` is that of the worst one judged."""

    calls: int = 0
    judged: int = 0
    result: Result = field(init=False)
    saved: Path | None = None
    kernels: dict[str, None] = field(default_factory=dict)  # the ATen calls within a call that is judged as a whole
    number: int = field(default=0, repr=False)
    record: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def op(self) -> str:
        return self.result.op

    @property
    def is_judged(self) -> bool:
        return bool(self.judged) and self.result.verdict in (Verdict.PASS, Verdict.KNOWN, Verdict.FAIL)

    def __str__(self) -> str:
        heading = f"{self.result.verdict.upper()}: {self.result.title}"
        lines = [heading + (f", in {self.place}" if str(self.place) else ""), self.result.cause]
        lines += [f"its kernels: {', '.join(self.kernels)}"] * (len(self.kernels) > 1)
        return "\n  ".join(filter(None, [*lines, f"saved as {self.saved}" if self.saved else None]))


def _rank(result: Result) -> tuple[int, float]:
    return result.verdict.rank, -result.max_z


class Findings(Outcome):
    """The verdicts on a program's calls. With a folder, each is written as soon as it is reached.

    Attributes:
        verdict: The `Verdict` of the worst call, or `inconclusive` if there are doubts.
        cause: The sentence that explains the verdict.
        not_covered: The calls that were not judged, counted by op and reason.
        first_non_finite: The call that first made NaN or Inf, or None.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        title: str,
        device: str | None,
        *,
        strict: bool = False,
        whole: bool = True,
        skip: str | Iterable[str] = (),
    ) -> None:
        self.out = None if out is None else path_of(out).absolute()  # the program may change directory
        self.title, self.device, self._strict = title, device, strict
        self.not_covered: Counter[str] = Counter()
        self.modules: dict[str, dict[str, Any]] = {}  # for a program: the calls that each covered and left out
        self.first_non_finite: NonFinite | None = None
        self.deliberate_non_finite: list[NonFinite] = []
        self.non_finite_inputs: list[str] = []
        self._unseen: set[str] = set()  # keys of `not_covered` of which one call is enough to withhold a pass
        self._skip = [name.strip().replace("::", ".") for name in ([skip] if isinstance(skip, str) else skip)]
        self._skip.append("* (collective)")  # no user could make it judged
        self._whole, self.is_unfinished = whole, False
        self.mishaps: list[str] = []  # of watching itself
        self._found: list[Finding] = []
        self._points: Counter[bool] = Counter()
        self._saved_calls = self._saved_bytes = 0

    @property
    def calls(self) -> list[Finding]:
        """The distinct calls, the worst first."""
        return sorted(self._found, key=lambda finding: _rank(finding.result))

    @property
    def results(self) -> list[Result]:
        return [finding.result for finding in self.calls]

    @property
    def failures(self) -> list[Finding]:
        """The distinct calls whose verdict is `fail`, `error` or `inconclusive`."""
        return [finding for finding in self.calls if finding.result.verdict.fails_run()]

    @property
    def coverage(self) -> float:
        """The share of the calls that compute floating-point values, and whose kind was judged."""
        return self._covered / max(self._covered + self.not_covered.total(), 1)

    @property
    def _covered(self) -> int:
        if self.modules:
            return sum(counts["covered"] for counts in self.modules.values())
        return sum(finding.calls for finding in self._found if finding.is_judged)

    def count(self, module: str | None, covered: int, left_out: int, why: str) -> None:
        counts = self.modules.setdefault(module or "", {"covered": 0, "left_out": 0})
        counts["covered"], counts["left_out"] = counts["covered"] + covered, counts["left_out"] + left_out
        self.not_covered.update({why: left_out} if left_out else {})

    def note_unseen(self, why: str) -> None:
        """Withhold the pass for this key of `not_covered`, unless the user has named it in `skip`."""
        self._unseen.add(why)

    def note_hidden(self, name: str) -> None:
        self.count(None, 0, 1, why := f"{name} (its kernels are hidden)")
        self.note_unseen(why)

    @property
    def doubts(self) -> list[str]:
        """The reasons why the whole is no pass, even if every call that was judged is one."""
        doubts = [f"A call could not be watched: {words}" for words in self.mishaps]
        if names := self.non_finite_inputs:
            doubts.append(f"There already is NaN or Inf in {', '.join(names[:3])}{', ...' * (len(names) > 3)}.")
        if self.first_non_finite:
            doubts.append(f"The first NaN or Inf: {self.first_non_finite}.")
        left_out = {
            why: calls
            for why, calls in self.not_covered.most_common()
            if not any(fnmatchcase(words, name) for name in self._skip for words in (why, why.partition(" (")[0]))
        }
        if unseen := [why for why in left_out if why in self._unseen]:
            doubts.append(
                f"These kernels ran, but were not judged: {', '.join(unseen)}. Give each a reference with "
                f'nk.register, or accept that with skip=["{unseen[0].partition(" (")[0]}"] (--skip).'
            )
        if self.modules and self._covered < LEAST_COVERAGE * (self._covered + sum(left_out.values())):
            doubts.append(
                f"Only {percent(self.coverage)} of the calls could be judged. `not_covered` lists the others."
            )
        elif self.modules and self._found and not self.coverage and all(f.is_judged for f in self._found):
            doubts.append("Only calls on integers were judged, so this says nothing about floating-point kernels.")
        return doubts

    @property
    def verdict(self) -> Verdict:  # type: ignore[override]
        verdicts = [finding.result.verdict for finding in self._found]
        return min(
            [overall_verdict(verdicts), *verdicts, *[Verdict.INCONCLUSIVE] * bool(self.doubts)], key=WORST_FIRST.index
        )

    @property
    def cause(self) -> str | None:  # type: ignore[override]
        worst = min(self._found, key=lambda finding: _rank(finding.result), default=None)
        if self.doubts and not (worst and worst.result.verdict in (Verdict.FAIL, Verdict.ERROR)):
            return self.doubts[0]
        if not worst:
            return "No call was judged."
        return worst.result.cause and f"{worst.result.op} in {worst.place}: {worst.result.cause}"

    @property
    def exit_status(self) -> int:
        return int(not self.passed or self.verdict.fails_run(self._strict))

    def summary(self) -> str:
        return f"{self}\nReport: {self.out / 'report.html'}" if self.out else str(self)

    def __repr__(self) -> str:
        calls = self.calls
        verdicts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(f.result.verdict for f in calls).items())
        counts = f"{len(calls)} distinct: {verdicts}" if calls else "none was judged"
        total, most = self._covered + self.not_covered.total(), self.not_covered.most_common()
        left_out = [f"{name} ×{n}" for name, n in most]
        first = ", ".join(left_out[:3]) + f" and {len(most) - 3} more kinds" * (len(most) > 3) or "nothing"
        lines = [
            f"{self.verdict.upper()}: coverage {percent(self.coverage)} of {total} calls; {counts}; left out: {first}"
        ]
        if any(f.result.emulated for f in calls):
            lines.append("This ran on an emulated device: it is no evidence about hardware.")
        failures = sorted(self.failures, key=lambda finding: finding.result.verdict.place)
        notable = [*(self.doubts or [self.cause or ""] * (not calls)), *map(str, failures)]
        excused = [f.result for f in calls if f.result.verdict in (Verdict.KNOWN, Verdict.UNSUPPORTED)]
        for (verdict, op, cause), n in Counter((r.verdict, r.op, r.cause) for r in excused).items():
            notable.append(f"{verdict.upper()}: {op} ×{n}\n  {cause}")
        lines += notable[:_SHOWN]
        if len(notable) > _SHOWN:
            lines.append(f"... and {len(notable) - _SHOWN} more")
        lines += [f"known means: {Verdict.KNOWN.meaning}."] * any(r.verdict is Verdict.KNOWN for r in excused)
        if sampled := sum(bool(f.result.sampled) for f in calls):
            lines.append(f"{sampled} large calls were judged on sampled rows.")
        if len(most) > 3:
            lines.append("not covered: " + ", ".join(left_out))
        return "\n".join(lines)

    def verdict_on(self, recorded: Recorded, seed: int, **changes: Any) -> tuple[Result, Recorded]:
        """Judge a call, or replay it on `device` if there is one. `changes` are fields of the `Policy`."""
        if self.device and not recorded.has_own_kernel:
            return recorded.replay(self.device, **changes)
        return recorded.judge(None if self._whole else seed, **changes), recorded

    def judge(self, finding: Finding, recorded: Recorded) -> None:
        self.add(finding, *self.verdict_on(recorded, finding.judged))

    def add(self, finding: Finding, result: Result, recorded: Recorded | None = None) -> None:
        """Count one more result of a call. Keep and save it if it is the worst so far."""
        if finding.judged and _order_of_repeats(result) >= _order_of_repeats(finding.result):
            finding.judged += 1
            return
        is_news = not finding.judged or result.verdict is not finding.result.verdict
        if not finding.judged:
            self._found.append(finding)
            finding.number = len(self._found)
        finding.result, finding.judged = result, finding.judged + 1
        if recorded and result.verdict.fails_run():
            self._save(finding, recorded)
        finding.record = record_of(result, partial(_reproducer, finding))
        self._points[result.passed] += sum(len(points.z) for points in result.points.values())
        points = result.points if self._points[result.passed] <= _KEPT_POINTS else {}
        finding.result = replace(result.without_tensors(), points=points)
        if self.out and is_news:  # the program may yet crash
            append_result(self.out, self._record(finding))

    def _save(self, finding: Finding, recorded: Recorded) -> None:
        if not self.out:
            return
        if not finding.saved and (self._saved_calls >= MAX_SAVED_CALLS or self._saved_bytes >= MAX_SAVED_BYTES):
            finding.result.notes.append("Not saved: the run has reached its limit for saved calls.")
            return
        path = finding.saved or free_path(self.out / CALLS / f"{finding.number:04}-{recorded.name}{SUFFIX}")
        try:
            save(path, recorded, finding.place)
        except Exception as error:  # a full disk must not stop the program
            finding.result.notes.append(f"Not saved: {error}")
            return
        if not finding.saved:
            self._saved_calls, self._saved_bytes = self._saved_calls + 1, self._saved_bytes + path.stat().st_size
        finding.saved = path

    def save_first(self, recorded: Recorded, place: Place) -> Path | None:
        """Save the call that first made NaN or Inf."""
        if not self.out:
            return None
        save(path := free_path(self.out / CALLS / f"0000-first_non_finite{SUFFIX}"), recorded, place)
        return path

    def _record(self, finding: Finding) -> Record:
        assert self.out
        extras = {
            "id": f"{finding.number:04}-{finding.result.op}",
            **asdict(finding.place),
            "calls": finding.calls,
            "judged": finding.judged,
            "kernels": list(finding.kernels),
            "saved": finding.saved and finding.saved.relative_to(self.out).as_posix(),
        }
        return finding.record | extras

    @contextmanager
    def _reporting(self, out: Path) -> Iterator[dict[str, Any]]:
        with reporting(out, title=self.title, kind=_KIND, strict=self._strict, by=self._command) as about:
            try:
                yield about
            finally:
                first = self.first_non_finite and self.first_non_finite.saved
                about |= {"coverage": self.coverage, "not_covered": dict(self.not_covered.most_common())}
                about |= {"doubts": self.doubts, "modules": self.modules, "unfinished": self.is_unfinished}
                about |= {"first_non_finite": first and first.relative_to(out).as_posix()}
                if self._process == os.getpid():  # not in a child that the program forked
                    write_results(out, map(self._record, self.calls))

    @contextmanager
    def gathering(self, sources: Collection[Path] = ()) -> Iterator[None]:
        """Lock the folder, and end with a report. `sources` are the files that are judged, unless a program is."""
        if self.device:
            find_backend(self.device)
        list(known_issues())  # a bad file is reported now, and not once for every call
        if not (out := self.out):
            yield
            return
        is_in_place = any(source.parent == (out / CALLS).resolve() for source in sources)
        self._command, self._process = None if is_in_place else "judge" if sources else "watch", os.getpid()
        ensure_usable(out, _KIND)
        with locked(out):
            _remove_calls_saved_by(self._command, out)
            with self._reporting(out):
                write_results(out, ())
                yield

    def add_drift(self, shares: Mapping[str | None, float], story: list[str], picture: bytes) -> None:
        assert self.out
        for module, share in shares.items():
            self.count(module, 0, 0, "")
            self.modules[module or ""]["drift"] = share
        with locked(self.out), self._reporting(self.out) as about:
            about |= {"drift": story, "drift_png": base64.b64encode(picture).decode()}


def _reproducer(finding: Finding, result: Result) -> str | None:
    """Return a script for the call, or None: the case's keywords would draw other inputs.

    A mode cannot be launched, so its script judges the saved call again.
    """
    return reproducer(result, saved=finding.saved) if result.launch or (finding.saved and result.op in MODES) else None


def _remove_calls_saved_by(command: str | None, out: Path) -> None:
    """Remove the calls that an earlier run of this command saved. Any other saved call may be the only copy."""
    about = read_about(out)
    if command and about.get("by") == command and (out / "results.jsonl").exists():
        for name in filter(None, [about.get("first_non_finite"), *(r.get("saved") for r in read_records(out))]):
            (out / CALLS / Path(name).name).unlink(missing_ok=True)


def _order_of_repeats(result: Result) -> tuple[int, bool, float]:
    """Rank the results of one call, the worst first. Among passes, one with a backward pass says more."""
    severity, score = _rank(result)
    return severity, result.passed and "backward" not in result.required, score
