"""`npu-kit run` and `npu-kit report`."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from npu_kit.cli.summary import conclude, console, describe
from npu_kit.errors import BadInput
from npu_kit.grids.bundled import BUNDLED, find_grid, find_templates
from npu_kit.grids.cluster import connect
from npu_kit.grids.grids import read_grid
from npu_kit.grids.jobs import Job, jobs_of, pick
from npu_kit.grids.pool import ThisMachine
from npu_kit.grids.running import Place, Run
from npu_kit.grids.state import undone
from npu_kit.grids.workers import Record, Rules
from npu_kit.judging.known import known_issues
from npu_kit.judging.result import Verdict
from npu_kit.runs.folder import locked, write_about
from npu_kit.runs.junit import write_junit
from npu_kit.runs.records import read_records
from npu_kit.views.page import read_about, write_report

MAX_WORKERS = 1024
Option = typer.Option


def run(
    params: Annotated[str, typer.Argument(help="A grid file, or a bundled grid: founding, precision, llm.")],
    out: Annotated[Path | None, Option(help="The run's folder. By default runs/<the grid's name>.")] = None,
    device: Annotated[str | None, Option(help="Run every case here, whatever the grid says.")] = None,
    workers: Annotated[
        int | None, Option(min=1, max=MAX_WORKERS, help="Processes, spread over cores or cards.")
    ] = None,
    no_notebooks: Annotated[bool, Option("--no-notebooks", help="The same results, without Jupyter.")] = False,
    failed_notebooks: Annotated[bool, Option("--failed-notebooks", help="Notebooks only for failures.")] = False,
    templates: Annotated[Path | None, Option(help="A folder of your own <op>.ipynb. By default ./notebooks.")] = None,
    timeout: Annotated[
        float | None, Option(help="Time limit of a case, in seconds. By default 300, more if large.")
    ] = None,
    select: Annotated[list[str] | None, Option("--select", "-k", help="Only cases like 'glu fp16 dim=0'.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Leave out cases like this.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Only part I of N, counted from 1.")] = None,
    strict: Annotated[bool, Option("--strict", help="A known issue fails the run too.")] = False,
    retry: Annotated[bool, Option("--retry", help="Run again the cases that did not pass last time.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Reuse no earlier result.")] = False,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, or on `local`.")] = None,
    list_only: Annotated[bool, Option("--list", help="Check the grid and print its cases. Run nothing.")] = False,
) -> None:
    """Run a grid, one notebook a case. The same command resumes it."""
    if timeout is not None and not (0 < timeout < math.inf):
        raise BadInput(f"--timeout must be a positive number of seconds, not {timeout}.")
    path, device = find_grid(params), device and device.strip().lower()
    list(known_issues())  # a broken file of known issues is bad input too
    with undone():  # workers inherit this process's environment
        cases = read_grid(path, str if device or ray or list_only else ThisMachine().check_device)
        grid, repeats = jobs_of(cases, device)
    chosen = pick(grid, select or (), exclude or (), shard)
    if list_only:
        for job in chosen:
            print(job.id, job.case())
        return
    folder = out.expanduser() if out else Path("runs") / path.stem
    notebooks = _templates(chosen, templates) if failed_notebooks or not no_notebooks else {}
    rules = Rules(timeout, strict, notebooks, failures_only=failed_notebooks)
    places: AbstractContextManager[Place] = connect(ray, workers) if ray else nullcontext(ThisMachine())
    with _stoppable(folder), places as place:
        current = Run(folder, grid, chosen, rules, place)
        with locked(folder):
            replaced = current.resume(lambda record: fresh or (retry and _is_unsettled(record, strict)))
            write_about(folder, title=path.name, cases=len(chosen), strict=strict)
            _announce(current, len(chosen), repeats, replaced)
            with _progress(len(chosen), len(chosen) - len(current.waiting), strict) as on_record:
                current.execute(workers, on_record)
            raise typer.Exit(conclude(folder, strict, {job.id for job in chosen}))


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


@contextmanager
def _progress(total: int, done: int, strict: bool) -> Iterator[Callable[[Record], None]]:
    """A bar on a terminal. A log gets a line for every tenth instead."""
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


@contextmanager
def _stoppable(folder: Path) -> Iterator[None]:
    """A CI server's SIGTERM stops a run as Ctrl-C does."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        console().print(f"Stopped. The results so far are in {folder}; the same command resumes.")
        raise typer.Exit(130) from None
    except OSError as error:
        raise BadInput(f"The run into {folder} cannot go on: {error}. The same command resumes.") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def report(run: Annotated[Path, typer.Argument(help="A run's folder.")]) -> None:
    """Rebuild a run's report.html and junit.xml from its results.jsonl."""
    next(read_records(run), None)
    folder = run.expanduser().parent if run.expanduser().is_file() else run.expanduser()
    with locked(folder):
        write_junit(folder, bool(read_about(folder).get("strict")))
        console().print(f"Report: {write_report(folder)}")
