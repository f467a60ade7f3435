"""Open and close a run's folder in the same way for every command that fills one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu_kit.runs.folder import remove_reports, write_about
from npu_kit.runs.junit import write_junit


def write_reports(folder: Path) -> Path:
    """Write the folder's junit.xml and report.html, and return the path of report.html."""
    from npu_kit.report.page import write_report

    write_junit(folder)
    return write_report(folder)


@contextmanager
def reporting(folder: Path, **about: Any) -> Iterator[dict[str, Any]]:
    """Yield the content of run.json, to which the block may add. The caller must hold the folder's lock.

    run.json says `unfinished` until the block has ended well, so a killed run says that too. However the block ends,
    the folder gets junit.xml and report.html.
    """
    process = os.getpid()
    remove_reports(folder)
    write_about(folder, **about, unfinished=True)
    (folder / "results.jsonl").touch()
    try:
        yield about
    except BaseException as error:
        about["unfinished"] = not (isinstance(error, SystemExit) and not error.code)
        raise
    finally:
        if process == os.getpid():  # not in a child that the user's code forked
            write_about(folder, **about)
            write_reports(folder)
