"""A run's folder: one writer at a time, and files that are whole whenever the run is killed."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from npu_kit.errors import BadInput
from npu_kit.judging.result import FORMAT_VERSION
from npu_kit.runs.records import Record, checked_record

_NOTEBOOK = re.compile(r"notebooks/[\w-]+\.ipynb")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder. The system drops the lock with its process, so a killed run leaves none."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BadInput(f"{folder} is locked: another run is writing to it. Wait, or choose another --out.") from None
    except OSError as error:
        raise BadInput(f"Cannot use {folder} as a run's folder: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole, or not at all."""
    partial = path.with_name(".partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_about(folder: Path, **about: Any) -> None:
    with replacing(folder / "run.json") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **about}, indent=2).encode() + b"\n")


class Results:
    """results.jsonl, of which memory holds only where each case's line starts."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "results.jsonl"
        self._starts: dict[str, int] = {}

    def __contains__(self, case_id: object) -> bool:
        return case_id in self._starts

    def resume(self, still_holds: Callable[[Record], bool]) -> int:
        """Keep the results that still hold, and move the others to replaced.jsonl. Returns how many were moved."""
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
        self.put_in_order(list(self._starts))
        for _, notebook in stale:
            if _NOTEBOOK.fullmatch(notebook):
                (self._folder / notebook).unlink(missing_ok=True)
        for name in ("junit.xml", "report.html"):  # they would speak for results that are about to change
            (self._folder / name).unlink(missing_ok=True)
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
        """The notebook goes first, so that no line names a file that is not there."""
        if notebook is not None:
            record["notebook"] = f"notebooks/{record['id']}.ipynb"
            (self._folder / "notebooks").mkdir(exist_ok=True)
            with replacing(self._folder / record["notebook"]) as file:
                file.write(notebook.encode(errors="replace") + b"\n")
        with self._path.open("ab") as file:
            self._starts[record["id"]] = file.tell()
            file.write(json.dumps(record).encode() + b"\n")

    def put_in_order(self, ids: Sequence[str]) -> None:
        starts = {}
        with self._path.open("rb") as old, replacing(self._path) as new:
            for case_id in filter(self.__contains__, ids):
                starts[case_id] = new.tell()
                new.write(_line_at(old, self._starts[case_id]))
        self._starts = starts


def _line_at(file: IO[bytes], start: int) -> bytes:
    file.seek(start)
    return file.readline().rstrip(b"\r\n") + b"\n"


def ensure_kind(folder: Path, kind: str) -> None:
    """Raises `BadInput` if the folder holds results that a run of this kind did not write."""
    about, results = folder / "run.json", folder / "results.jsonl"
    if (
        results.exists()
        and results.stat().st_size
        and not (about.exists() and f'"{kind}"'.encode() in about.read_bytes())
    ):
        raise BadInput(
            f"{folder} holds the results of another kind of run, which would be lost. Choose another folder."
        )
