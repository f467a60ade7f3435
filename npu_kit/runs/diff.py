"""Find what changed between two runs."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_kit.judging.result import Verdict
from npu_kit.runs.folder import read_about, unfinished
from npu_kit.runs.records import Record, folder_of, read_records, stub_of, title_of

KINDS = ("regression", "improvement", "change", "removed", "added")
_VERDICT_RANKS = {"pass": 0, "known": 1, "unsupported": 2, "inconclusive": 3, "fail": 4, "error": 4}
_GRADE_RANKS = {"exact": 0, "fused": 1, "stepwise": 2, None: 3}
_BITS = {"float32": 24, "float16": 11, "bfloat16": 8}
_ENOUGH_FOR_A_GRADE = 64  # elements: with fewer, a kernel reaches a better grade than its own by luck
# Cases are paired on all their keywords first. Those left over are paired without these, in turn.
_IGNORED = ((), ("device",), ("device", "kernel", "variant"))


@dataclass(frozen=True, slots=True)
class _Entry:
    """The part of a record that is compared."""

    line: int
    title: str
    case: dict[str, Any]
    verdict: str
    cause: str | None
    reached: dict[str, str | None]
    bits: dict[str, tuple[float, int]]  # by tensor: the correct bits, and the number of elements

    @classmethod
    def of(cls, line: int, record: Record) -> "_Entry":
        stub = stub_of(record)
        case = stub.case | {"device": stub.environment["device"], "module": record.get("module")}
        # A correctly rounded tensor may have any number of correct bits by luck, so more than that counts as that.
        bits = {
            name: (min(float(figures["correct_bits"]), _BITS.get(figures["dtype"], 8) + 1), figures["count"])
            for name, figures in record.get("figures", {}).items()
        }
        bits |= {name: (0, bits[name][1]) for name, f in record.get("figures", {}).items() if f["max_z"] == "inf"}
        verdict, cause = record["verdict"], record.get("cause")
        if "title" in record:  # an audit's figures are those of whichever case it ended on
            return cls(
                line, record["title"], case | {"hunt": record.get("hunt", record["title"])}, verdict, cause, {}, {}
            )
        return cls(line, title_of(record), case, verdict, cause, record.get("reached", {}), bits)

    def key(self, ignored: tuple[str, ...]) -> str:
        return json.dumps({name: value for name, value in self.case.items() if name not in ignored}, sort_keys=True)


def _read(run: Path) -> tuple[list[_Entry], dict[str, str]]:
    """Return a run's entries, and the values that each fact of the environment took in it."""
    entries, seen = [], defaultdict[str, set[str]](set)
    for line, record in enumerate(read_records(run)):
        entries.append(_Entry.of(line, record))
        for name, value in record.get("environment", {}).items():
            for key, item in value.items() if isinstance(value, dict) else [(name, value)]:
                seen[key].add(str(item))
    return entries, {name: ", ".join(sorted(values)) for name, values in seen.items()}


def _pairs(before: list[_Entry], after: list[_Entry]) -> Iterator[tuple[_Entry | None, _Entry | None]]:
    """Yield each earlier entry with the later one of the same case. An entry without a partner comes with None."""
    for ignored in _IGNORED:
        waiting, unpaired = defaultdict[str, list[_Entry]](list), []
        for old in reversed(before):
            waiting[old.key(ignored)].append(old)
        for new in after:
            if olds := waiting.get(new.key(ignored)):
                yield olds.pop(), new
            else:
                unpaired.append(new)
        before, after = [old for olds in waiting.values() for old in olds][::-1], unpaired
    yield from ((old, None) for old in before)
    yield from ((None, new) for new in after)


def noise_in_bits(count: int) -> float:
    """Return by how many correct bits two sound kernels may differ on a tensor of `count` elements.

    Their rms errors differ by up to a factor of two, and the rms of few elements scatters further.
    """
    return 1 + 4 / math.sqrt(max(count, 1))


def _findings(old: _Entry, new: _Entry) -> Iterator[tuple[int, str]]:
    """Yield each difference between two entries, after its direction: 1 for worse, -1 for better, 0 for neither."""
    if old.verdict != new.verdict:
        step = _VERDICT_RANKS[new.verdict] - _VERDICT_RANKS[old.verdict]
        is_better = step < 0 and new.verdict in ("pass", "known")
        yield int(step > 0) - is_better, f"{old.verdict} -> {new.verdict}" + (f": {new.cause}" if new.cause else "")
    elements = max((count for _, count in new.bits.values()), default=0)
    for which in (which for which in old.reached if which in new.reached):
        was, now = old.reached[which], new.reached[which]
        if was != now:
            telling = {was, now} != {"exact", "fused"}
            direction = 1 if _GRADE_RANKS[now] > _GRADE_RANKS[was] else -1
            text = f"{which} grade {was or 'none'} -> {now or 'none'}"
            yield direction if telling and elements >= _ENOUGH_FOR_A_GRADE else 0, text
    for name, (was_bits, count) in old.bits.items():
        if name not in new.bits:
            if new.bits:
                yield 1, f"{name} is no longer judged"
        elif abs(lost := was_bits - new.bits[name][0]) > noise_in_bits(count):
            moved = "grew" if lost > 0 else "shrank"
            yield (
                int(math.copysign(1, lost)),
                f"the error of {name} {moved}: {was_bits:.1f} -> {new.bits[name][0]:.1f} correct bits",
            )


def _change(old: _Entry | None, new: _Entry | None) -> dict[str, Any] | None:
    kind, details = "removed" if old else "added", []
    if old and new:
        findings = list(_findings(old, new))
        if not findings:
            return None
        # A verdict that changed outweighs the figures: a wrong kernel made right may round more.
        directions = {direction for direction, _ in (findings[:1] if old.verdict != new.verdict else findings)}
        is_better = -1 in directions and Verdict(new.verdict).passed  # less wrong is still wrong
        kind = "regression" if 1 in directions else "improvement" if is_better else "change"
        details = [text for _, text in findings]
        details += [f"still {new.verdict}: {new.cause}"] * bool(new.cause and old.verdict == new.verdict)
    elif new and new.cause:
        details = [f"{new.verdict}: {new.cause}"]
    either = new or old
    assert either
    verdicts = {"before": old and old.verdict, "after": new and new.verdict}
    return {"title": either.title, "kind": kind, "details": details, **verdicts}


def diff_runs(before: Path, after: Path) -> dict[str, Any]:
    """Return the differences between two runs as plain data, with the regressions first."""
    (olds, old_facts), (news, new_facts) = _read(before), _read(after)
    pairs = list(_pairs(olds, news))
    changed = [(change, new) for old, new in pairs if (change := _change(old, new))]
    lines = {new.line for _, new in changed if new}
    records = {line: record for line, record in enumerate(read_records(after)) if line in lines}
    changes = [change | {"record": new and records[new.line]} for change, new in changed]
    old_about, new_about = (read_about(folder_of(run)) for run in (before, after))
    ends = {before: unfinished(old_about, len(olds)), after: unfinished(new_about, len(news))}
    doubts = [f"{run}: {end}" for run, end in ends.items() if end]
    doubts += [f"{after}: {doubt}" for doubt in new_about.get("doubts", ()) if doubt not in old_about.get("doubts", ())]
    return {
        "doubts": doubts,
        "before": str(before),
        "after": str(after),
        "compared": sum(1 for old, new in pairs if old and new),
        "environment": [
            {"name": name, "before": old_facts.get(name), "after": new_facts.get(name)}
            for name in old_facts | new_facts
            if old_facts.get(name) != new_facts.get(name)
        ],
        "changes": sorted(changes, key=lambda change: (KINDS.index(change["kind"]), change["after"] != "error")),
    }
