"""Write a run's folder, with one writer at a time, so that its files are valid whenever the run is killed."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from npu_kit.errors import BadInput
from npu_kit.judging.result import FORMAT_VERSION
from npu_kit.runs.records import Record, checked_record

_NOTEBOOK = re.compile(r"notebooks/[\w-]+\.ipynb")
_SIGNATURES = {  # of the files that we write, in every release
    ".html": re.compile(rb"<title>[^<]*: npu_kit \w+</title>"),
    ".xml": re.compile(rb'<testsuite name="npu_kit'),
    ".json": re.compile(rb'^{\s*"format_version"'),
    ".jsonl": re.compile(rb'"format_version"|^{"f\w*$'),
}


def ensure_ours(*paths: Path) -> None:
    """Raise `BadInput` if one of these files exists and npu_kit did not write it."""
    for path in filter(os.path.lexists, paths):
        head = b"?"
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                head = file.read(2**16)
        if head.strip() and not _SIGNATURES.get(path.suffix, _SIGNATURES[".html"]).search(head):
            raise BadInput(f"npu_kit did not write {path}, which would be lost. Move it, or write elsewhere.")


def ensure_usable(folder: Path, kind: str | None) -> None:
    """Raise `BadInput` if a run of this kind would destroy something in the folder. A grid's kind is None."""
    ensure_ours(*(folder / name for name in ("results.jsonl", "run.json", "report.html", "junit.xml")))
    results = folder / "results.jsonl"
    if results.exists() and results.stat().st_size and read_about(folder).get("kind") != kind:
        raise BadInput(f"{folder} holds the results of another command, which would be lost. Choose another folder.")


def free_path(path: Path) -> Path:
    """Return the path if nothing is there. Otherwise add the first number to its name that makes it free."""
    others = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))


def of_this_rank(folder: Path) -> Path:
    """Return the folder, or within a distributed job this rank's own: a launcher gives all the same command."""
    rank = os.environ.get("RANK", "")
    return folder / f"rank{rank}" if os.environ.get("WORLD_SIZE", "1") != "1" and rank.isdigit() else folder


def write_beside(path: Path, text: str) -> Path:
    """Write a file that the user may edit later, and return its path.

    If a different file has that name, it is left alone, and the new file gets a numbered name.
    """
    if not (path.is_file() and path.read_bytes() == text.encode()):
        (path := free_path(path)).write_bytes(text.encode())
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and hold its lock during the block. Raise `BadInput` if another run holds it.

    The system releases the lock when its process ends, so a killed run leaves none.
    """
    lock = FileLock(folder / ".npu-kit.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BadInput(f"{folder} is locked: another run is writing to it. Wait, or choose another --out.") from None
    except OSError as error:
        raise BadInput(f"Cannot use {folder} as a run's folder: {error.strerror}. Choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` when the block ends well, so that nobody sees it half written."""
    partial = path.with_name(".npu-kit.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class _About(BaseModel, strict=True):
    """The fields of run.json that its readers rely on."""

    cases: int = 0
    doubts: list[str] = []
    drift: list[str] = []
    comparison: list[str] = []
    coverage: float = 0
    not_covered: dict[str, int] = {}
    modules: dict[str, dict[str, float]] = {}


def write_about(folder: Path, **about: Any) -> None:
    with replacing(folder / "run.json") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **about}, indent=2).encode() + b"\n")


def read_about(folder: Path) -> dict[str, Any]:
    """Return the content of run.json, or an empty dict if there is none. Raise `BadInput` if it is damaged."""
    path = folder / "run.json"
    try:
        about = json.loads(path.read_bytes()) if path.is_file() else {}
        _About.model_validate(about)
    except ValueError:
        raise BadInput(f"{path} is damaged. Remove it to go on.") from None
    return about


def remove_reports(folder: Path) -> None:
    """Remove junit.xml and report.html, which would misreport results that are about to change."""
    for name in ("junit.xml", "report.html"):
        (folder / name).unlink(missing_ok=True)


def write_results(folder: Path, records: Iterable[Record]) -> None:
    with replacing(folder / "results.jsonl") as file:
        file.writelines(json.dumps(record).encode() + b"\n" for record in records)


def append_result(folder: Path, record: Record) -> int:
    """Append a record to results.jsonl, and return the offset at which its line starts."""
    with (folder / "results.jsonl").open("ab") as file:
        start = file.tell()
        file.write(json.dumps(record).encode() + b"\n")
    return start


def unfinished(about: dict[str, Any], results: int) -> str | None:
    """Return a sentence that says that a run with so many results did not finish, or None if it did."""
    if results < about.get("cases", 0):
        return f"The run is unfinished: {about['cases']:,} were planned, and it has {results:,} of those cases."
    return "The run is unfinished: it was stopped, or is still going on." if about.get("unfinished") else None


def doubts_of(about: dict[str, Any], results: int) -> list[str]:
    """Return the reasons why a run is no pass, whatever its results are."""
    return [*filter(None, [unfinished(about, results)]), *about.get("doubts", ())]


class Results:
    """The results.jsonl of a grid's run. Only the offset of each case's line is kept in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "results.jsonl"
        self._starts: dict[str, int] = {}

    def __contains__(self, case_id: object) -> bool:
        return case_id in self._starts

    def resume(self, still_holds: Callable[[Record], bool]) -> int:
        """Keep the results that still hold, move the others to replaced.jsonl, and return how many were moved."""
        self._path.touch()
        stale: list[tuple[int, str]] = []
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                record, start = self._read(line, number), file.tell() - len(line)
                if record and record.get("id") not in self._starts and still_holds(record):
                    self._starts[record["id"]] = start
                elif line.strip():
                    stale.append((start, "" if not record or record.get("id") in self else str(record.get("notebook"))))
            if stale:
                with (self._folder / "replaced.jsonl").open("ab") as replaced:
                    replaced.writelines(_line_at(file, start) for start, _ in stale)
        remove_reports(self._folder)
        self.put_in_order(list(self._starts))
        for notebook in (self._folder / name for _, name in stale if _NOTEBOOK.fullmatch(name)):
            notebook.unlink(missing_ok=True)
            notebook.with_suffix(".html").unlink(missing_ok=True)
        return len(stale)

    def _read(self, line: bytes, number: int) -> Record | None:
        try:
            record = json.loads(line)
        except ValueError:  # cut short by a kill or a full disk
            return None
        if "stamp" not in checked_record(record, f"Line {number} of {self._path}"):
            raise BadInput(f"{self._folder} holds the results of another command. Choose another --out.")
        return record

    def add(self, record: Record, notebook: str | None) -> None:
        """Store a record and its notebook. The notebook is written first, so that no line names a missing file."""
        if notebook is not None:
            record["notebook"] = f"notebooks/{record['id']}.ipynb"
            (self._folder / "notebooks").mkdir(exist_ok=True)
            with replacing(self._folder / record["notebook"]) as file:
                file.write(notebook.encode(errors="replace") + b"\n")
        self._starts[record["id"]] = append_result(self._folder, record)

    def put_in_order(self, ids: Sequence[str]) -> None:
        """Rewrite the file with only the results of these ids, in this order."""
        starts = {}
        with self._path.open("rb") as old, replacing(self._path) as new:
            for case_id in filter(self.__contains__, ids):
                starts[case_id] = new.tell()
                new.write(_line_at(old, self._starts[case_id]))
        self._starts = starts


def _line_at(file: IO[bytes], start: int) -> bytes:
    file.seek(start)
    return file.readline().rstrip(b"\r\n") + b"\n"
