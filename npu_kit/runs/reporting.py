"""The life of a run's folder, whichever command fills it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu_kit import view
from npu_kit.runs.folder import remove_reports, write_about
from npu_kit.runs.junit import write_junit


def write_reports(folder: Path) -> Path:
    write_junit(folder)
    return view("report")(folder)


@contextmanager
def reporting(folder: Path, **about: Any) -> Iterator[dict[str, Any]]:
    """For a locked folder. Its run.json says `unfinished` until the block has ended well, so a killed run does too.

    The block may add to `about`. However it ends, the folder gets junit.xml and report.html.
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
