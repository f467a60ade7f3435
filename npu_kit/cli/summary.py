"""What a command prints and returns when a folder of results is complete."""

from collections import Counter, defaultdict
from collections.abc import Container
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from npu_kit.judging.result import Verdict
from npu_kit.runs.junit import write_junit
from npu_kit.runs.records import Record, read_records, stub_of
from npu_kit.views.page import write_report

STYLES = {"pass": "green", "known": "cyan", "unsupported": "dim"}  # the others are red
_LISTED = 20  # cases, of those that fail and of those that are unsupported


def console() -> Console:
    """Users' text is printed as it is, and never as markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def describe(record: Record) -> str:
    return f"{record['verdict'].upper()}: {stub_of(record).title}"


class _Summary:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.total: Counter[str] = Counter()
        self.failures: list[str] = []
        self.causes: Counter[tuple[str, str]] = Counter()  # of the verdicts that do not fail the run
        self.known: set[str] = set()
        self.absent: set[str] = set()
        self.emulated = False

    def add(self, record: Record) -> None:
        verdict = record["verdict"]
        self.counts[record["op"]][verdict] += 1
        self.total[verdict] += 1
        self.known.update(record.get("known", ()))
        self.absent.update(record.get("known_absent", ()))
        self.emulated |= bool(record.get("emulated"))
        if not Verdict(verdict).fails_run(self.strict):
            self.causes.update([(verdict, record.get("cause") or "")] if verdict != "pass" else [])
        elif len(self.failures) < _LISTED:
            self.failures.append(
                "\n    ".join(filter(None, [describe(record), record.get("cause"), record.get("notebook")]))
            )

    @property
    def failed(self) -> int:
        return sum(count for verdict, count in self.total.items() if Verdict(verdict).fails_run(self.strict))

    def table(self) -> Table:
        verdicts = [verdict.value for verdict in Verdict if self.total[verdict.value]]
        table = Table(box=box.SIMPLE, show_footer=True)
        table.add_column("op", "all")
        for verdict in verdicts:
            table.add_column(verdict, str(self.total[verdict]), justify="right", style=STYLES.get(verdict, "red"))
        for op, counts in self.counts.items():
            table.add_row(op, *(str(counts[verdict] or "") for verdict in verdicts))
        return table

    def lines(self) -> list[str]:
        lines = [f"{count} {verdict}: {cause}" for (verdict, cause), count in self.causes.most_common(_LISTED)]
        lines += self.failures + ([f"... and {self.failed - _LISTED} more."] if self.failed > _LISTED else [])
        if gone := sorted(self.absent - self.known):
            lines.append(f"Known issues that apply to this run, but that no case shows: {', '.join(gone)}.")
        if self.emulated:
            lines.append("Results on an emulated device are no evidence about hardware.")
        return lines


def conclude(folder: Path, strict: bool = False, only: Container[str] | None = None) -> int:
    """Write junit.xml and report.html, and print a summary. Returns the exit status, of the ids in `only` if given."""
    summary, out = _Summary(strict), console()
    for record in read_records(folder):
        if only is None or record.get("id") in only:
            summary.add(record)
    write_junit(folder, strict)
    report = write_report(folder)
    if summary.total:
        out.print(summary.table(), soft_wrap=False)
    for line in summary.lines():
        out.print(line)
    cases, judged = summary.total.total(), summary.total["pass"] + summary.total["known"]
    if summary.failed:
        out.print(f"{summary.failed} of {cases} cases did not pass. Report: {report}", style="bold red")
    elif 2 * judged < cases or not judged:
        few = f"Only {judged} of {cases} cases were" if judged else "Nothing was"
        out.print(f"{few} judged. Report: {report}", style="bold red")
    else:
        out.print(f"{judged} of {cases} cases passed, and none failed. Report: {report}", style="bold green")
    return int(bool(summary.failed) or 2 * judged < cases or not judged)
