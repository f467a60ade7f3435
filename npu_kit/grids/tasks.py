"""Run audits and sweeps as jobs, so that a kernel that crashes, hangs or loses the device ends only its own job."""

from typing import Any

from npu_kit.budget.threads import torch_threads
from npu_kit.cases.case import Case
from npu_kit.hunt.hunting import Audit, audit
from npu_kit.hunt.sweeping import Sweep, sweep
from npu_kit.judging.result import Result
from npu_kit.runs.records import Record, record_of


def _record(found: Audit | Sweep, shown: Result, notes: list[str], script: str | None) -> Record:
    """Return one record for a whole audit or sweep. Its figures and plot are those of `shown`, the clearest case."""
    whole = {"verdict": found.verdict.value, "passed": found.passed, "cause": found.cause, "seconds": found.seconds}
    known = {
        "known": list(dict.fromkeys(name for result in found.results for name in result.known)),
        "known_absent": [],
    }
    return record_of(shown, lambda _: script) | whole | known | {"notes": notes, "summary": str(found)}


def audited(keywords: dict[str, Any], case: Case) -> Record:
    """Audit the case's op, and return the record. `keywords` are the user's own, which the audit does not vary."""
    keywords = keywords | {"device": case.device}
    found = audit(case.op, **keywords)
    alike = (result for result in found.results if result.verdict is found.verdict)
    shown = found.smallest or next(alike, found.results[0])
    judged = f"Judged {len(found.results) - len(found.unjudged)} of {len(found.results)} cases."
    unvaried = [f"Never varied: {', '.join(found.unvaried)}."] * bool(found.unvaried)
    notes = [f"{judged} The figures are those of {shown.title}.", *unvaried, *found.left_out, *found.notes]
    return _record(found, shown, notes, found.reproducer) | {"line": shown.as_python(), "unvaried": found.unvaried}


def swept(keywords: dict[str, Any], cores: int, case: Case) -> Record:
    """Sweep the case's op on so many cores, and return the record."""
    keywords = keywords | {"device": case.device}
    with torch_threads(cores):
        found = sweep(case.op, **keywords)
    return _record(found, found.results[-1], found.notes, found.results[-1].reproducer)
