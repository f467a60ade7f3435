"""`npu-kit run` and `npu-kit report`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from npu_kit.cli.options import Strict, Timeout, Workers, stoppable
from npu_kit.cli.summary import Summary, console, progress
from npu_kit.errors import path_of
from npu_kit.grids.bundled import BUNDLED, find_grid, find_templates
from npu_kit.grids.cluster import connect
from npu_kit.grids.grids import read_grid
from npu_kit.grids.jobs import Job, jobs_of, pick
from npu_kit.grids.pool import ThisMachine
from npu_kit.grids.running import Place, Run
from npu_kit.grids.state import leaving_no_process, restoring_switches
from npu_kit.grids.workers import JobSettings, Record
from npu_kit.judging.known import known_issues
from npu_kit.judging.result import Verdict
from npu_kit.runs.folder import ensure_ours, ensure_usable, locked
from npu_kit.runs.records import folder_of, read_records
from npu_kit.runs.reporting import reporting, write_reports


@leaving_no_process()
def run(
    params: Annotated[str, typer.Argument(help="A grid file, or a bundled grid: founding, precision, llm, inference.")],
    out: Annotated[Path | None, Option(help="The run's folder. By default runs/<the grid's name>.")] = None,
    device: Annotated[str | None, Option(help="Run every case on this device, whatever the grid says.")] = None,
    workers: Workers = None,
    no_notebooks: Annotated[
        bool, Option("--no-notebooks", help="Write no notebooks. The results are the same, and come faster.")
    ] = False,
    failed_notebooks: Annotated[
        bool, Option("--failed-notebooks", help="Write notebooks only for the cases that fail.")
    ] = False,
    templates: Annotated[
        Path | None, Option(help="The folder with your own <op>.ipynb files. By default, ./notebooks.")
    ] = None,
    timeout: Timeout = None,
    select: Annotated[
        list[str] | None, Option("--select", "-k", help="Run only the cases that match, as in 'glu fp16 dim=0'.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(help="Leave out the cases that match, as in 'shape=6000x*'.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run only part I of N parts. The first is 1.")] = None,
    strict: Strict = False,
    retry: Annotated[bool, Option("--retry", help="Run again the cases that did not pass last time.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Reuse no earlier result.")] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Ray cluster at this address. `local` starts one.")
    ] = None,
    list_only: Annotated[bool, Option("--list", help="Check the grid and print its cases. Run nothing.")] = False,
) -> None:
    """Run the cases of a grid file.

    Each case leaves an executed notebook, and the run leaves report.html and junit.xml. If the run stops, the same
    command resumes it. Example: npu-kit run founding --select gelu
    """
    path, device = find_grid(params), device and device.strip().lower()
    list(known_issues())  # a broken file of known issues is bad input too
    check_device = str if device or ray or list_only else ThisMachine().check_device
    with restoring_switches():  # workers inherit this process's environment
        grid, repeats = jobs_of(read_grid(path, check_device), device)
    chosen = pick(grid, select or (), exclude or (), shard)
    if list_only:
        for job in chosen:
            print(job.id, job.case())
        return
    folder = path_of(out) if out else Path("runs") / path.stem
    notebooks = _templates(grid, templates and path_of(templates)) if failed_notebooks or not no_notebooks else {}
    settings = JobSettings(timeout, strict, notebooks, failures_only=failed_notebooks)
    places: AbstractContextManager[Place] = connect(ray, workers) if ray else nullcontext(ThisMachine())
    with stoppable(f"The results so far are in {folder}; the same command resumes."), places as place:
        current = Run(folder, grid, chosen, settings, place)
        ensure_usable(folder, None)
        with locked(folder):
            replaced = current.resume(lambda record: fresh or (retry and _is_unsettled(record, strict)))
            with reporting(folder, title=path.name, cases=len(chosen), strict=strict) as about:
                _announce(current, len(chosen), repeats, replaced)
                with progress(len(chosen), len(chosen) - len(current.waiting), strict) as on_record:
                    current.execute(workers, on_record)
                ids = {job.id for job in chosen}
                summary = Summary((record for record in read_records(folder) if record["id"] in ids), strict)
                about["doubts"] = summary.doubts
    raise typer.Exit(summary.show(folder / "report.html"))


def _is_unsettled(record: Record, strict: bool) -> bool:
    return Verdict(record["verdict"]).fails_run(strict) or record["verdict"] == "unsupported"


def _templates(jobs: list[Job], folder: Path | None) -> dict[str, str]:
    paths = find_templates({job.keywords["op"] for job in jobs}, folder)
    if own := sorted(
        {str(path) for path in paths.values() if path.resolve().parent != BUNDLED.resolve() / "notebooks"}
    ):
        console().print(f"Using your notebooks: {', '.join(own)}.")
    return {op: path.read_text(encoding="utf-8-sig") for op, path in paths.items()}


def _announce(current: Run, cases: int, repeats: int, replaced: int) -> None:
    out = console()
    for device, environment in current.environments.items():
        kind = "emulated" if environment["emulated"] else environment["chip"]
        out.print(f"Device: {environment['device']} ({kind})" + (", chosen by auto." if device == "auto" else "."))
    waiting = len(current.waiting)
    out.print(f"{cases} cases: {waiting} to run, {cases - waiting} reused.")
    if repeats:
        out.print(f"{repeats} cases of the grid repeat others, and are left out.")
    if replaced:
        out.print(f"{replaced} earlier results no longer hold. They are now in replaced.jsonl.")


def report(run: Annotated[Path, typer.Argument(help="A run's folder.")]) -> None:
    """Rebuild a run's report.html and junit.xml.

    It needs only the run's results.jsonl, so it also works after a crash.
    """
    next(read_records(run), None)
    folder = folder_of(run)
    ensure_ours(folder / "junit.xml", folder / "report.html")
    with locked(folder):
        console().print(f"Report: {write_reports(folder)}")
