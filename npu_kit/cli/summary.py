"""Print a command's progress as results arrive, and its summary once they are complete."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

from npu_kit.judging.result import Verdict
from npu_kit.runs.records import Record, title_of

STYLES = {"pass": "green", "known": "cyan", "unsupported": "dim"}  # the others are red
_LISTED = 20  # cases, of those that fail and of those that are unsupported


def console() -> Console:
    """Return a console that prints text as it is, so that a user's text is never read as markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def describe(record: Record) -> str:
    return f"{record['verdict'].upper()}: {title_of(record)}"


class Summary:
    """The verdicts of a run, counted by op, with its first failures."""

    def __init__(self, records: Iterable[Record], strict: bool = False) -> None:
        self.strict = strict
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.total: Counter[str] = Counter()
        self.failures: list[tuple[int, str]] = []
        self.causes: Counter[tuple[str, str]] = Counter()  # of the verdicts that do not fail the run
        self.known: set[str] = set()
        self.absent: set[str] = set()
        self.emulated = False
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        verdict = record["verdict"]
        self.counts[record["op"]][verdict] += 1
        self.total[verdict] += 1
        self.known.update(record.get("known", ()))
        self.absent.update(record.get("known_absent", ()))
        self.emulated |= bool(record.get("emulated"))
        if not Verdict(verdict).fails_run(self.strict):
            self.causes.update([(verdict, record.get("cause") or "")] if verdict != "pass" else [])
        elif self.total[verdict] <= _LISTED:
            details = "\n    ".join(filter(None, [describe(record), record.get("cause"), record.get("notebook")]))
            self.failures.append((Verdict(verdict).place, details))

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
        lines += [details for _, details in sorted(self.failures, key=lambda failure: failure[0])[:_LISTED]]
        lines += [f"... and {self.failed - _LISTED} more."] if self.failed > _LISTED else []
        if gone := sorted(self.absent - self.known):
            lines.append(f"Known issues that apply to this run, but that no case shows: {', '.join(gone)}.")
        if self.total["known"]:
            lines.append(f"known means: {Verdict.KNOWN.meaning}.")
        if self.emulated:
            lines.append("Results on an emulated device are no evidence about hardware.")
        return lines

    @property
    def _judged(self) -> int:
        return self.total["pass"] + self.total["known"]

    @property
    def doubts(self) -> list[str]:
        """The reasons why the run is no pass, although nothing failed."""
        if self.failed or (self._judged and 2 * self._judged >= self.total.total()):
            return []
        return [
            f"Only {self._judged} of {self.total.total()} cases were judged." if self._judged else "Nothing was judged."
        ]

    def show(self, written: Path) -> int:
        """Print the summary, and return the exit status."""
        out, cases = console(), self.total.total()
        if cases:
            out.print(self.table(), soft_wrap=False)
        for line in self.lines():
            out.print(line)
        bad = [f"{self.failed} of {cases} cases did not pass."] if self.failed else self.doubts
        end = bad[0] if bad else f"{self._judged} of {cases} cases passed, and none failed."
        out.print(f"{end} Report: {written}", style="bold red" if bad else "bold green")
        return int(bool(bad))


@contextmanager
def progress(total: int, done: int, strict: bool) -> Iterator[Callable[[Record], None]]:
    """Yield a function to call with each record. It moves a bar on a terminal, or logs a line for every tenth."""
    out = console()
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=out, refresh_per_second=2, disable=not out.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def on_record(record: Record) -> None:
            nonlocal done
            done += 1
            bar.advance(task)
            if Verdict(record["verdict"]).fails_run(strict):
                out.print(describe(record), style="red")
            if not out.is_terminal and done * 10 // total > (done - 1) * 10 // total:
                out.print(f"{done}/{total} done")

        yield on_record
