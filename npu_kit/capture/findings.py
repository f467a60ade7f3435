"""The verdicts on a program's calls, ranked, and the run folder that holds them."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from npu_kit import view
from npu_kit.capture.places import Place
from npu_kit.capture.recorded import Recorded
from npu_kit.capture.saved import SUFFIX, save
from npu_kit.devices import find_backend
from npu_kit.judging.known import known_issues
from npu_kit.judging.result import WORST_FIRST, Outcome, Result, Verdict, summarised
from npu_kit.runs.folder import ensure_kind, locked, replacing, write_about
from npu_kit.runs.junit import write_junit
from npu_kit.runs.records import record_of

CALLS = "calls"  # the folder of saved calls
MAX_SAVED_BYTES = 4 * 2**30
MAX_SAVED_CALLS = 1000
_KIND = "judged_calls"  # in run.json
_KEPT_POINTS = 500_000  # for plots: so many of passing results, and as many of the others
_SHOWN = 10


@dataclass(eq=False)
class Finding:
    """What is known of calls that repeat each other. `result` is that of the worst one judged."""

    place: Place
    calls: int = 0
    judged: int = 0
    result: Result = field(init=False)
    saved: Path | None = None
    number: int = field(default=0, repr=False)
    record: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def module(self) -> str | None:
        return self.place.module

    @property
    def source(self) -> str | None:
        return self.place.source

    def __str__(self) -> str:
        heading = f"{self.result.verdict.upper()}: {self.result.title}"
        lines = [heading + (f", in {self.place}" if str(self.place) else ""), self.result.cause]
        return "\n  ".join(filter(None, [*lines, f"saved as {self.saved}" if self.saved else None]))


def _rank(result: Result) -> tuple[int, float]:
    return result.verdict.rank, -result.max_z


class Findings(Outcome):
    """`calls` is ranked, worst first. With a folder, each verdict is written as soon as it is reached."""

    def __init__(
        self, out: str | os.PathLike[str] | None, title: str, device: str | None, *, strict: bool = False
    ) -> None:
        self.out = None if out is None else Path(out).expanduser().absolute()  # the program may change directory
        self.title, self.device, self._strict = title, device, strict
        self.not_covered: Counter[str] = Counter()
        self.mishaps: list[str] = []  # of watching itself
        self._found: list[Finding] = []
        self._points: Counter[bool] = Counter()
        self._saved_calls = self._saved_bytes = 0

    @property
    def calls(self) -> list[Finding]:
        return sorted(self._found, key=lambda finding: _rank(finding.result))

    @property
    def results(self) -> list[Result]:
        return [finding.result for finding in self.calls]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.calls if finding.result.verdict.fails_run()]

    @property
    def verdict(self) -> Verdict:  # type: ignore[override]
        verdicts = [result.verdict for result in self.results]
        whole = [summarised(verdicts), *verdicts, *[Verdict.INCONCLUSIVE] * bool(self.mishaps)]
        return min(whole, key=WORST_FIRST.index)

    @property
    def cause(self) -> str | None:  # type: ignore[override]
        if self.mishaps and not self.failures:
            return f"A call could not be watched: {self.mishaps[0]}"
        if not self._found:
            return "No call of a catalogue op was judged."
        worst = self.calls[0]
        return worst.result.cause and f"{worst.result.op} in {worst.place}: {worst.result.cause}"

    @property
    def exit_status(self) -> int:
        return int(not self.passed or self.verdict.fails_run(self._strict))

    def summary(self) -> str:
        return f"{self}\nReport: {self.out / 'report.html'}" if self.out else str(self)

    def __repr__(self) -> str:
        calls = self.calls
        verdicts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(f.result.verdict for f in calls).items())
        judged, seen = sum(f.judged for f in calls), sum(f.calls for f in calls)
        counts = f"judged {judged} of {seen} calls, {len(calls)} distinct: {verdicts}" if calls else self.cause
        lines = [f"{self.verdict.upper()}: {counts}"]
        if any(f.result.emulated for f in calls):
            lines.append("This ran on an emulated device: it is no evidence about hardware.")
        notable = list(map(str, self.failures)) + [f"INCONCLUSIVE: could not watch {words}" for words in self.mishaps]
        excused = [f.result for f in calls if f.result.verdict in (Verdict.KNOWN, Verdict.UNSUPPORTED)]
        for (verdict, op, cause), n in Counter((r.verdict, r.op, r.cause) for r in excused).items():
            notable.append(f"{verdict.upper()}: {op} ×{n}\n  {cause}")
        lines += notable[:_SHOWN]
        if len(notable) > _SHOWN:
            lines.append(f"... and {len(notable) - _SHOWN} more")
        if self.not_covered:
            lines.append("not covered: " + ", ".join(f"{name} ×{n}" for name, n in self.not_covered.most_common()))
        return "\n".join(lines)

    def judge(self, finding: Finding, recorded: Recorded) -> None:
        """Replayed on `device` if there is one."""
        result, recorded = recorded.replay(self.device) if self.device else (recorded.judge(), recorded)
        self.add(finding, result, recorded)

    def add(self, finding: Finding, result: Result, recorded: Recorded | None = None) -> None:
        if finding.judged and _order_of_repeats(result) >= _order_of_repeats(finding.result):
            finding.judged += 1
            return
        is_news = not finding.judged or result.verdict is not finding.result.verdict
        record = record_of(result)
        record.pop("reproducer", None)  # it would draw other inputs
        if not finding.judged:
            self._found.append(finding)
            finding.number = len(self._found)
        finding.result, finding.record, finding.judged = result, record, finding.judged + 1
        if recorded and result.verdict.fails_run():
            self._save(finding, recorded)
            record["notes"] = result.notes
        self._points[result.passed] += sum(len(points.z) for points in result.points.values())
        if self._points[result.passed] > _KEPT_POINTS:
            result.points = {}
        result.evidence = result.launch = None
        if self.out and is_news:  # the program may yet crash
            with (self.out / "results.jsonl").open("a", encoding="utf-8") as file:
                file.write(self._line(finding))

    def _save(self, finding: Finding, recorded: Recorded) -> None:
        if not self.out:
            return
        if not finding.saved and (self._saved_calls >= MAX_SAVED_CALLS or self._saved_bytes >= MAX_SAVED_BYTES):
            finding.result.notes.append("Not saved: the run has reached its limit for saved calls.")
            return
        path = finding.saved or self._free_path(f"{finding.number:04}", recorded.op)
        try:
            save(path, recorded, finding.place)
        except Exception as error:  # a full disk must not stop the program
            finding.result.notes.append(f"Not saved: {error}")
            return
        if not finding.saved:
            self._saved_calls, self._saved_bytes = self._saved_calls + 1, self._saved_bytes + path.stat().st_size
        finding.saved = path

    def _free_path(self, number: str, op: str) -> Path:
        assert self.out
        while (path := self.out / CALLS / f"{number}-{op}{SUFFIX}").exists():  # one that is being judged again
            op += "_"
        return path

    def _line(self, finding: Finding) -> str:
        assert self.out
        extras = {
            "id": f"{finding.number:04}-{finding.result.op}",
            **asdict(finding.place),
            "calls": finding.calls,
            "judged": finding.judged,
            "saved": finding.saved and finding.saved.relative_to(self.out).as_posix(),
        }
        return json.dumps(finding.record | extras) + "\n"

    def _write(self, out: Path) -> None:
        with replacing(out / "results.jsonl") as file:
            file.writelines(self._line(finding).encode() for finding in self.calls)
        write_about(
            out, title=self.title, kind=_KIND, strict=self._strict, not_covered=dict(self.not_covered.most_common())
        )

    @contextmanager
    def gathering(self, kept: Container[Path] = ()) -> Iterator[None]:
        """Holds the folder. It replaces earlier findings, but not the saved calls in `kept`, and ends with a report."""
        if self.device:
            find_backend(self.device)
        list(known_issues())  # a bad file is reported now, and not once for every call
        if not (out := self.out):
            yield
            return
        with locked(out):
            _clear(out, kept)
            self._write(out)
            process = os.getpid()
            try:
                yield
            finally:
                if process == os.getpid():  # not in a child that the program forked
                    self._write(out)
                    write_junit(out, self._strict)
                    view("report")(out)


def _clear(out: Path, kept: Container[Path]) -> None:
    ensure_kind(out, _KIND)
    saved = (path for path in (out / CALLS).glob(f"*{SUFFIX}") if re.fullmatch(r"\d{4,}-\w+", path.stem))
    for path in (*saved, out / "report.html", out / "junit.xml"):
        if path.resolve() not in kept:
            path.unlink(missing_ok=True)


def _order_of_repeats(result: Result) -> tuple[int, bool, float]:
    """Among passes, one with a backward pass says more."""
    severity, score = _rank(result)
    return severity, result.passed and "backward" not in result.required, score
