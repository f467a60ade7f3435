"""`npu-kit audit` and `npu-kit sweep`."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from typer import Option

from npu_kit.cases.case import Case
from npu_kit.cli.options import Device, Strict, Timeout, Workers, stoppable
from npu_kit.dtypes import DTYPES
from npu_kit.errors import BadInput, path_of
from npu_kit.grids.jobs import Job
from npu_kit.grids.pool import ThisMachine, run_jobs
from npu_kit.grids.state import leaving_no_process, restoring_switches
from npu_kit.grids.tasks import audited, swept
from npu_kit.grids.workers import BadTaskArguments, Done, JobSettings
from npu_kit.hunt.sweeping import subject_of
from npu_kit.judging.known import known_issues
from npu_kit.judging.result import Verdict
from npu_kit.ops import CATALOGUE
from npu_kit.runs.folder import append_result, ensure_usable, locked, write_beside, write_results
from npu_kit.runs.records import Record, read_records, stub_of
from npu_kit.runs.reporting import reporting

Kernel = Annotated[
    str | None, Option(help="Your kernel, as module:function. By default, the device's own kernel is tested.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", help="Fix a keyword of nk.check, as in approximate=tanh. You can repeat this option."),
]
Out = Annotated[Path | None, Option(help="A folder for the report, and for the scripts that reproduce failures.")]
_KIND = "hunt"  # in run.json
_PRINTED = 8000  # characters of a script


def _keywords(settings: list[str] | None, **others: Any) -> dict[str, Any]:
    for setting in settings or ():
        if "=" not in setting:
            raise BadInput(f"Write --set as key=value, not {setting!r}.")
    keywords = others | {key.strip().lower(): value for key, _, value in (s.partition("=") for s in settings or ())}
    if "op" in keywords:
        raise BadInput(
            "The op is the command's argument, so --set cannot name it. Write it as in `npu-kit audit gelu`."
        )
    return keywords


def _also(texts: list[str] | None) -> dict[str, list[str]]:
    """Return the values of each argument that `--also` names. A comma within brackets belongs to one value."""
    found: dict[str, list[str]] = {}
    for name, _, values in (text.partition("=") for text in texts or ()):
        if not (listed := re.findall(r"(?:\([^()]*\)|[^,])+", values.strip("[] "))):
            raise BadInput(f"Write --also as argument=values, as in target=-100,-1, not {name!r}.")
        found.setdefault(name.strip(), []).extend(value.strip() for value in listed)
    return found


def _job(op: str, keywords: dict[str, Any], task: Callable[[Case], Record]) -> Job:
    with restoring_switches():  # workers inherit this process's environment
        return replace(Job.of(Case.parse(op, **keywords)), task=task)


def _whole(done: Done, hunt: str) -> Record:
    """Return the record of a whole audit or sweep. If the worker died, it says which case was running."""
    record, case = done.record, done.job.case().keywords(brief=True)
    whole: Record = {
        "id": done.job.id,
        "hunt": hunt,
        "title": f"{hunt} of {subject_of(stub_of(record | {'case': case}))}",
    }
    if "summary" not in record:
        whole["line"] = stub_of(record).as_python()
        whole["notes"] = [f"It ended at {whole['line']}. Later cases were not tried."]
        whole["summary"] = "\n".join([f"ERROR: {whole['title']}", record["cause"], *whole["notes"]])
    return record | whole | {"case": case}


@contextmanager
def _folder(out: Path, **about: Any) -> Iterator[Path]:
    """Lock and yield the folder for the report, and remove the unedited scripts of an earlier run.

    The folder is `out`, or `out/audit` if `out` holds another run or someone's own report.html.
    """
    folder = out
    try:
        ensure_usable(folder, _KIND)
    except BadInput:
        ensure_usable(folder := out / "audit", _KIND)
    with locked(folder):
        with suppress(BadInput):  # there may be no earlier results
            for record in filter(lambda record: "script" in record, read_records(folder)):
                script = out / Path(record["script"]).name
                if script.is_file() and script.read_bytes() == record["reproducer"].encode():  # and not edited since
                    script.unlink()
        with reporting(folder, kind=_KIND, **about):
            write_results(folder, ())
            yield folder
    typer.echo(f"Report: {folder / 'report.html'}")


def _hunt(hunt: str, jobs: list[Job], out: Path | None, workers: int | None, settings: JobSettings) -> None:
    """Run the jobs, print each outcome, write the scripts and the report, and exit with the command's status."""
    list(known_issues())
    slots, verdicts, out = ThisMachine().slots(jobs[0].device, jobs, workers, settings), [], out and path_of(out)

    def keep(done: Done) -> None:
        record = _whole(done, hunt)
        verdicts.append(Verdict(record["verdict"]))
        typer.echo(f"{record.pop('summary')}\n")
        if (script := record.get("reproducer")) and out:
            name = f"reproduce_{done.job.case().operator.name}_{record['case']['dtype']}.py"
            record["script"] = (written := write_beside(out / name, script)).name
            typer.echo(f"Wrote {written}\n")
        elif script:
            typer.echo(script if len(script) < _PRINTED else "Pass --out to get a reproducer.\n")
        if folder:
            append_result(folder, record)

    with stoppable("The rest was not tried."), ExitStack() as stack:
        folder = out and stack.enter_context(_folder(out, title=hunt, cases=len(jobs), strict=settings.strict))
        stack.enter_context(Console(stderr=True).status(hunt))
        try:
            run_jobs(jobs, slots, keep)
        except BadTaskArguments as error:
            raise BadInput(error) from None
    raise typer.Exit(any(v.fails_run(settings.strict) for v in verdicts) or not any(v.passed for v in verdicts))


@leaving_no_process()
def audit(
    ops: Annotated[
        list[str] | None, typer.Argument(help="The ops to audit. By default, all of them.", metavar="[OP]...")
    ] = None,
    device: Device = "auto",
    dtype: Annotated[
        list[str] | None,
        Option(help="float32, float16 or bfloat16. You can repeat this option. By default, all three."),
    ] = None,
    kernel: Kernel = None,
    variant: Annotated[
        str | None, Option(help="Which of the device's kernels to test: torch, fused, or a name such as npu_gelu.")
    ] = None,
    deep: Annotated[bool, Option("--deep", help="Try many more sizes and mixtures, and longer sequences.")] = False,
    seed: Annotated[int, Option(help="The same seed gives the same cases.")] = 0,
    keep: Annotated[list[str] | None, Option(help="Hold this argument fixed. You can repeat this option.")] = None,
    also: Annotated[
        list[str] | None, Option(help="Try these values too, as in target=-100,-1. You can repeat this option.")
    ] = None,
    family: Annotated[
        list[str] | None, Option(help="Try only this family of cases. You can repeat this option.")
    ] = None,
    settings: Settings = None,
    out: Out = None,
    strict: Strict = False,
    workers: Workers = None,
    timeout: Timeout = None,
) -> None:
    """Hunt for faults in a kernel.

    The audit tries hard cases, forward and backward. For a failure, it names the cause, finds the smallest case, and
    writes a script that shows it. Example: npu-kit audit gelu --kernel my_kernels:gelu --out found
    """
    if kernel and len(ops or ()) != 1:
        raise BadInput(
            "--kernel needs exactly one op, the one that it computes, as in `npu-kit audit gelu --kernel "
            "my_kernels:gelu`."
        )
    shared = _keywords(settings, device=device, kernel=kernel, variant=variant, seed=seed)
    tier = "deep" if deep else "quick"
    planned = [(op, {"dtype": name, **shared}) for op in ops or CATALOGUE for name in dtype or DTYPES]
    kept = [name.strip() for names in keep or () for name in names.split(",")]
    how = {"tier": tier, "keep": kept, "also": _also(also), "families": family or None}
    jobs = [_job(op, keywords, partial(audited, keywords | how)) for op, keywords in planned]
    _hunt(f"{'partial' if family else tier} audit", jobs, out, workers, JobSettings(timeout, strict))


@leaving_no_process()
def sweep(
    op: Annotated[str, typer.Argument(help="An op of one input, such as gelu, or a gated op, such as glu.")],
    device: Device = "auto",
    dtype: Annotated[str, Option(help="float32, float16 or bfloat16.")] = "float16",
    kernel: Kernel = None,
    limit: Annotated[int | None, Option(help="Stop after about this many inputs, spread over the range.")] = None,
    settings: Settings = None,
    strict: Strict = False,
    out: Out = None,
    timeout: Timeout = None,
) -> None:
    """Judge an op on every possible input.

    A gated op is judged on every pair of 16-bit inputs. Example: npu-kit sweep gelu --dtype bfloat16
    """
    keywords = _keywords(settings, device=device, dtype=dtype, kernel=kernel)
    job = _job(op, keywords, partial(swept, keywords | {"limit": limit}, torch.get_num_threads()))
    _hunt("sweep", [job], out, 1, JobSettings(timeout, strict))
