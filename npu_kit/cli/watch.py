"""`npu-kit watch` and `npu-kit judge`."""

import ast
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from npu_kit.cli.options import Strict
from npu_kit.errors import BadInput, path_of

_FILES = "x.bin:float16:8x2048, x.npy, or x.safetensors:NAME."
Out = Annotated[Path, typer.Option(help="The folder for results.jsonl, report.html, junit.xml and the failing calls.")]
Device = Annotated[str | None, typer.Option(help="Replay each call on this device, and judge that.")]
Skip = Annotated[list[str] | None, typer.Option(help="Accept that this kernel is not judged. The name may hold a *.")]
Require = Annotated[str | None, typer.Option(help="Hold every op to this grade: fused, stepwise or operands.")]


def watch(
    command: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARG...]", help="A script or `-m MODULE`, and its arguments.")
    ],
    out: Out,
    device: Device = None,
    every: Annotated[
        int | None,
        typer.Option(
            min=1, help="Judge every n-th repeat of a call. By default, repeats are judged less and less often."
        ),
    ] = None,
    require: Require = None,
    strict: Strict = False,
    skip: Skip = None,
    whole: Annotated[bool, typer.Option("--whole", help="Judge every row of a large call, not a sample.")] = False,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Run torch_npu code without a card, on the emulator.")
    ] = False,
) -> None:
    """Run a script, and judge its calls.

    Each call is judged on the inputs that it really had. If the script fails, its exit status is kept.
    Example: npu-kit watch --out runs/train train.py --steps 10
    """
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
    path: Annotated[
        Path | None, typer.Argument(help="A saved call, an msprobe dump, a folder that holds such files, or a survey.")
    ] = None,
    out: Out = Path("runs/judged"),
    reference: Annotated[
        str | None, typer.Option(help="A golden function, as in golden.py:f. Give it in place of PATH.")
    ] = None,
    inputs: Annotated[list[str] | None, typer.Option("--input", help=f"The golden's next argument: {_FILES}")] = None,
    outputs: Annotated[list[str] | None, typer.Option("--output", help=f"The kernel's next result: {_FILES}")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A keyword of the golden, or of nk.judge, as in dtypes=kernel."
        ),
    ] = None,
    device: Device = None,
    made_on: Annotated[
        str | None,
        typer.Option(help="Where the results were made: cpu, cuda or a chip such as a2. Its known issues then apply."),
    ] = None,
    hf32: Annotated[bool, typer.Option("--hf32", help="Say that HF32 or TF32 was on for matrix products.")] = False,
    require: Require = None,
    strict: Strict = False,
    skip: Skip = None,
) -> None:
    """Judge results that are stored in files.

    Give PATH for saved calls or an msprobe dump. For a kernel's own output files, give a golden function, as in:
    npu-kit judge --reference golden.py:f --input x.npy --output y.bin:float16:8x2048
    """
    from npu_kit.capture.files.judging import judge_files, judge_stored
    from npu_kit.capture.findings import Findings

    if bool(path) == bool(reference) or (path and (inputs or outputs or settings)) or (reference and device):
        raise BadInput("Give either PATH, or --reference with --input and --output. --device goes only with PATH.")
    title = f"Calls in {path.resolve().name}" if path else f"Files against {reference}"
    findings = Findings(out, title, device, strict=strict, skip=skip or ())
    if not path:
        keywords = {"require": require, "hf32": hf32 or None} | dict(map(_setting, settings or ()))
        print(judge_files(findings, str(reference), inputs or [], outputs or [], made_on, **keywords))
        print(f"Report: {out / 'report.html'}")
        raise typer.Exit(findings.exit_status)
    grid = judge_stored(findings, path_of(path), made_on=made_on, hf32=hf32, require=require)
    print(findings.summary())
    if grid:
        run = shlex.join(["npu-kit", "run", str(grid), "--out", str(grid.with_suffix(""))])
        print(f"The entries that hold only statistics became a grid. To run it: {run}")
    raise typer.Exit(findings.exit_status)


def _setting(typed: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is a Python literal, or else a word."""
    key, is_pair, value = map(str.strip, typed.partition("="))
    if not is_pair:
        raise BadInput(f"Write --set as KEY=VALUE, not {typed!r}.")
    with suppress(ValueError, SyntaxError):
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    return key, value
