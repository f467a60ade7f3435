"""`npu-kit survey`."""

import os
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from typer import Option

from npu_kit.cli.options import Timeout, Workers, stoppable
from npu_kit.cli.summary import Summary, console, progress
from npu_kit.errors import BadInput, path_of, unknown
from npu_kit.grids.pool import ThisMachine, run_jobs
from npu_kit.grids.workers import Done, JobSettings
from npu_kit.ops import CATALOGUE
from npu_kit.runs.folder import append_result
from npu_kit.runs.records import Record, read_records
from npu_kit.runs.reporting import reporting


def survey(
    ops: Annotated[
        list[str] | None, typer.Argument(help="The ops to survey. By default, all of them.", metavar="[OP]...")
    ] = None,
    out: Annotated[
        Path, Option(help="The zip file to write. `npu-kit judge` can judge it again on any machine.")
    ] = Path("survey.zip"),
    device: Annotated[str, Option(help="The device to survey. Most assumptions are tested only on npu.")] = "npu",
    seeds: Annotated[int, Option(min=1, max=1000, help="How many cases to run for each kernel and dtype.")] = 2,
    workers: Workers = None,
    timeout: Timeout = None,
) -> None:
    """Test npu_kit's assumptions on an Ascend card.

    It also runs each of the vendor's kernels on small inputs, and counts how many npu_kit rejects.
    """
    from npu_kit.survey.surveying import ASSUMPTION, jobs_of_survey, named

    for op in set(ops or ()) - CATALOGUE.keys():
        raise unknown("op", op, CATALOGUE)
    if os.path.lexists(out := path_of(out)):
        raise BadInput(
            f"{out} is there already, and a survey never overwrites a file. Move it, or choose another --out."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch(exist_ok=False)  # a name that cannot be written is refused before the work, not after it
    out.unlink()
    with TemporaryDirectory(dir=out.parent) as name, stoppable("Nothing was written."):
        folder = Path(name).absolute()
        jobs = list(jobs_of_survey(device, list(dict.fromkeys(ops or CATALOGUE)), seeds, folder))
        with reporting(folder, title="survey", kind="survey", cases=len(jobs)) as about:
            with progress(len(jobs), 0, strict=False) as on_record:

                def keep(done: Done) -> None:
                    append_result(folder, record := named(done.record, done.job))
                    on_record(record)

                run_jobs(jobs, ThisMachine().slots(device, jobs, workers, JobSettings(timeout)), keep)
            summary = Summary(records := list(read_records(folder)))
            about["doubts"] = summary.doubts
        _pack(folder, out)
    for measured in (note for record in records if record["op"] == ASSUMPTION for note in record["notes"]):
        console().print(measured)
    console().print(_rate([record for record in records if record["op"] != ASSUMPTION]))
    raise typer.Exit(summary.show(out))


def _pack(folder: Path, out: Path) -> None:
    with zipfile.ZipFile(out, "x", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*.*")):
            archive.write(path, path.relative_to(folder))


def _rate(records: list[Record]) -> str:
    failed, judged = (sum(r["verdict"] in words for r in records) for words in (["fail"], ["fail", "pass", "known"]))
    advice = " Each of those is a fault, or a false alarm. `npu-kit audit OP` looks for its cause."
    return f"The budget rejects {failed} of {judged} judged cases.{advice if failed else ''}"
