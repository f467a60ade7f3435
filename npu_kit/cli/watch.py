"""`npu-kit watch` and `npu-kit judge`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from npu_kit.cli.options import Strict
from npu_kit.errors import path_of

Out = Annotated[Path, typer.Option(help="The folder for results.jsonl, report.html, junit.xml and the failing calls.")]
Device = Annotated[str | None, typer.Option(help="Replay each call on this device, and judge that.")]
Skip = Annotated[list[str] | None, typer.Option(help="Accept that this kernel is not judged. It may hold a *.")]
Require = Annotated[str | None, typer.Option(help="Hold every op to this grade: fused or stepwise.")]


def watch(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARG...]", help="Or -m MODULE [ARG...].")],
    out: Out,
    device: Device = None,
    every: Annotated[int | None, typer.Option(min=1, help="Judge every n-th repeat, not ever rarer ones.")] = None,
    require: Require = None,
    strict: Strict = False,
    skip: Skip = None,
    whole: Annotated[bool, typer.Option("--whole", help="Judge every row of a large call, not a sample.")] = False,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run on the stand-in torch_npu.")] = False,
) -> None:
    """Run a script, and judge every call that it makes. If the script fails, its exit status is kept."""
    from npu_kit.capture.findings import Findings
    from npu_kit.capture.live.script import check_script, run_script
    from npu_kit.capture.live.session import watching_into

    check_script(command)
    if emulate:
        from npu_kit.ascend.stand_in import install

        install()
    findings = Findings(out, shlex.join(command), device, strict=strict, whole=whole, skip=skip or ())
    with watching_into(findings, every, require):
        status = run_script(command)
        findings.is_unfinished = bool(status)
    print(findings.summary(), file=sys.stderr)  # stdout is the script's
    raise typer.Exit(status or findings.exit_status)


def judge(
    path: Annotated[Path, typer.Argument(help="A saved call, an msprobe dump, a folder of some, or a survey.")],
    out: Out,
    device: Device = None,
    made_on: Annotated[
        str | None, typer.Option(help="Where a dump was made, for its known issues: cpu, cuda or a chip such as a2.")
    ] = None,
    hf32: Annotated[bool, typer.Option("--hf32", help="Reduced matmul operands (HF32, TF32) were on.")] = False,
    require: Require = None,
    strict: Strict = False,
    skip: Skip = None,
) -> None:
    """Judge saved calls or an msprobe dump. A dump's entries without tensors become a grid."""
    from npu_kit.capture.files.judging import judge_stored
    from npu_kit.capture.findings import Findings

    findings = Findings(out, f"Calls in {path.resolve().name}", device, strict=strict, skip=skip or ())
    grid = judge_stored(findings, path_of(path), made_on=made_on, hf32=hf32, require=require)
    print(findings.summary())
    if grid:
        run = shlex.join(["npu-kit", "run", str(grid), "--out", str(grid.with_suffix(""))])
        print(f"The entries that hold only statistics became a grid. To run it: {run}")
    raise typer.Exit(findings.exit_status)
