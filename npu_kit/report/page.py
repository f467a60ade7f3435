"""Write report.html, one file that works offline, for a run or for the difference between two."""

import base64
import bisect
import gzip
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from npu_kit.errors import path_of
from npu_kit.judging.result import Verdict
from npu_kit.report.display import TEMPLATES, card_html
from npu_kit.report.notebook_page import write_notebook_page
from npu_kit.report.tree import OUTSIDE, Branch
from npu_kit.runs.folder import doubts_of, ensure_ours, read_about, replacing
from npu_kit.runs.records import Record, extremes, folder_of, read_records, stub_of

# A browser lays out only so much at first. The page's script brings in the rest when it is asked for.
SHOWN_ROWS, SHOWN_FAILURES, OPENED_FAILURES = 200, 50, 5
_SHORT_SCRIPT, _LONG_SCRIPTS = 2**14, 2**22  # characters: of one script, and of all longer ones together
_TRIED = re.compile(r"Judged \d+ of (\d+) cases")  # the first note of an audit
_ELSEWHERE = "raise SystemExit('This script is too long for the page. It is the `reproducer` in results.jsonl.')"


class Row(NamedTuple):
    """One case in the report's table. Rows sort by their first three fields, which puts the worst first."""

    rank: int
    alike: int  # earlier cases of this kind: a different fault comes before a repeat
    position: int  # in results.jsonl
    verdict: str
    op: str
    dtype: str
    shape: str
    rest: str
    device: str
    cause: str
    figures: tuple[float | None, ...]
    rules: tuple[tuple[str, str], ...]
    notebook: str | None
    module: str


class Overview:
    """The devices on which a run's cases ran, and its verdicts by op and dtype."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._devices: Counter[str] = Counter()  # by environment, as JSON
        self.cells: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.counts: Counter[str] = Counter()
        self._nouns: set[str] = set()
        self._tried: list[int] = []  # the number of cases of each audit that ran to its end
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        stub = stub_of(record)
        self._devices[json.dumps(stub.environment, sort_keys=True)] += 1
        self.cells[stub.op, stub.case["dtype"]][record["verdict"]] += 1
        self.counts[record["verdict"]] += 1
        self._nouns.add(record.get("hunt", "case").rpartition(" ")[2])
        if "hunt" in record and (tried := _TRIED.match("".join(record.get("notes", ())[:1]))):
            self._tried.append(int(tried[1]))

    @property
    def noun(self) -> str:
        """What one record stands for: a "case", or a whole "audit" or "sweep"."""
        return min(self._nouns) if len(self._nouns) == 1 else "case"

    @property
    def tried(self) -> int | None:
        """The number of cases in all audits together. It is None unless every record is an audit that says it."""
        return sum(self._tried) if len(self._tried) == self.counts.total() else None

    @property
    def devices(self) -> list[tuple[dict[str, Any], int]]:
        return [(json.loads(environment), count) for environment, count in self._devices.most_common()]

    @property
    def emulated(self) -> bool:
        return any(environment["emulated"] for environment, _ in self.devices)

    @property
    def ops(self) -> list[str]:
        return sorted({op for op, _ in self.cells})

    @property
    def dtypes(self) -> list[str]:
        return sorted({dtype for _, dtype in self.cells}, reverse=True)


class CardStore:
    """Every case's card, compressed in blocks. The page unpacks a block when one of its cards is asked for."""

    size = 100

    def __init__(self) -> None:
        self._blocks: list[str] = []
        self._cards: list[str] = []
        self._long_scripts = 0  # characters

    def within_size(self, record: Record) -> Record:
        """Return the record, with a notice in place of a long script if the page holds too many already.

        Scripts that hold whole tensors would make the page of a large run too heavy to open.
        """
        if len(script := record.get("reproducer") or "") <= _SHORT_SCRIPT:
            return record
        self._long_scripts += len(script)
        return record if self._long_scripts <= _LONG_SCRIPTS else record | {"reproducer": _ELSEWHERE}

    def add(self, record: Record | None) -> None:
        self._cards.append(card_html(record, opened=True) if record else "")
        if len(self._cards) == self.size:
            self._blocks, self._cards = self.blocks, []

    @property
    def blocks(self) -> list[str]:
        packed = gzip.compress(json.dumps(self._cards).encode(), compresslevel=5, mtime=0)
        return [*self._blocks, base64.b64encode(packed).decode()]


class Table:
    """The report's table of cases. It takes records one by one, and keeps only a row of most, to save memory."""

    def __init__(self, failing: tuple[str, ...]) -> None:
        self.rows: list[Row] = []
        self.first_failures: list[tuple[Row, Record]] = []
        self.rules: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)  # by our verdict and the rule's
        self._failing = failing
        self._alike: Counter[tuple[Any, ...]] = Counter()

    def add(self, record: Record) -> None:
        self.rows.append(row := self._row(record))
        for rule, word in row.rules:
            self.rules[rule][row.verdict, word] += 1
        if row.verdict in self._failing:
            bisect.insort(self.first_failures, (row, record), key=lambda pair: pair[0])
            del self.first_failures[SHOWN_FAILURES:]

    def _row(self, record: Record) -> Row:
        stub, verdict, figures = stub_of(record), record["verdict"], extremes(record)
        places = [str(record[key]) for key in ("title", "module", "source", "entry") if record.get(key)]
        rest = [f"{key}={value}" for key, value in stub.case.items() if key not in ("op", "dtype", "shape", "device")]
        kind = verdict, stub.op, stub.case["dtype"], stub.case.get("kernel"), *places
        if verdict in self._failing:
            self._alike[kind] += 1
        return Row(
            rank=Verdict(verdict).place,
            alike=self._alike[kind],
            position=len(self.rows),
            verdict=_shared(verdict),
            op=_shared(stub.op),
            dtype=_shared(stub.case["dtype"]),
            shape=_shared("x".join(map(str, stub.case["shape"])) or "scalar"),
            rest=" ".join([*places, *rest]),
            device=_shared(stub.environment["device"] + " (emulated)" * stub.emulated),
            cause=_shared((record.get("cause") or "")[:300]),
            figures=tuple(figures[key] for key in ("max_z", "max_ulp", "correct_bits", "sensitivity")),
            rules=_shared(tuple(record.get("rules", {}).items())),
            notebook=record.get("notebook"),
            module=_shared(record.get("module") or OUTSIDE),
        )


@lru_cache(maxsize=1024)
def _shared(value: Any) -> Any:
    """Return one shared copy of a value that many rows repeat."""
    return value


def write_report(folder: str | Path) -> Path:
    """Write a run's report.html from its results.jsonl and its run.json, if it has one, and return the path."""
    folder = folder_of(folder)
    about = read_about(folder)
    failing = tuple(verdict for verdict in Verdict if verdict.fails_run(bool(about.get("strict"))))
    overview, table, card_store = Overview(), Table(failing), CardStore()
    tree = Branch()
    tree.add_counts(about.get("modules", {}))
    for record in map(card_store.within_size, read_records(folder)):
        for part in (overview, table, card_store):
            part.add(record)
        if record.get("notebook"):
            write_notebook_page(folder, record)
        if tree.children:
            tree.add_verdict(record.get("module"), record["verdict"])
    return _write(
        folder / "report.html",
        "run.html",
        title=about.get("title") or folder.resolve().name,
        about=about,
        doubts=doubts_of(about, len(table.rows)),
        overview=overview,
        tree=tree,
        rows=sorted(table.rows),
        rules=table.rules,
        card_store=card_store,
        failures=sum(overview.counts[verdict] for verdict in failing),
        cards=_cards(record for _, record in table.first_failures),
    )


def write_diff_report(diff: dict[str, Any], path: str | Path) -> Path:
    """Write the page for what `npu-kit diff` found, and return its path.

    `diff` holds the folders `before` and `after`, `compared`, `environment` and `changes`. Each change has a `title`, a
    `kind`, `details`, the verdicts `before` and `after`, and the later `record`.
    """
    path, card_store = path_of(path), CardStore()
    changes = sorted(diff["changes"], key=lambda change: change["kind"] != "regression")
    records = [_seen_from(path.parent, change, folder_of(diff["after"])) for change in changes]
    records = [record and card_store.within_size(record) for record in records]
    for record in records:
        card_store.add(record)
    kinds = Counter(change["kind"] for change in changes)
    return _write(
        path,
        "diff.html",
        title=f"{diff['before']} → {diff['after']}",
        diff=diff,
        runs={side: Overview(read_records(diff[side])) for side in ("before", "after")},
        rows=list(enumerate(changes)),
        kinds=kinds,
        card_store=card_store,
        cards=_cards(filter(None, records[: min(kinds["regression"], SHOWN_FAILURES)])),
    )


def _seen_from(here: Path, change: dict[str, Any], run: Path) -> Record | None:
    """Return a change's record with its details, and with the paths of its files made relative to `here`."""
    if not (record := change.get("record")):
        return None
    if record.get("notebook"):
        write_notebook_page(run, record)
    files = [key for key in ("notebook", "saved") if record.get(key)]
    paths = {key: Path(os.path.relpath(run / record[key], here)).as_posix() for key in files}
    return record | paths | {"changes": change["details"]}


def _cards(records: Iterable[Record]) -> list[str]:
    return [card_html(record, opened=n < OPENED_FAILURES) for n, record in enumerate(records)]


def _write(path: Path, template: str, **context: Any) -> Path:
    """Render a template to `path`. An earlier report stays in place until this one is complete."""
    ensure_ours(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pieces = TEMPLATES.get_template(template).generate(shown_rows=SHOWN_ROWS, **context)
    with replacing(path) as file:
        file.writelines(piece.encode(errors="replace") for piece in pieces)
    return path
