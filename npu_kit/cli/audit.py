"""`npu-kit audit` and `npu-kit sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import npu_kit as nk
from npu_kit.cases.case import Case
from npu_kit.dtypes import DTYPES
from npu_kit.errors import BadInput
from npu_kit.judging.result import Outcome
from npu_kit.ops import CATALOGUE

Device = Annotated[str, Option(help="auto, npu[:N], cuda[:N], mps, xpu, cpu or emu[:a2|910a|950].")]
Kernel = Annotated[str | None, Option(help="Your kernel, as module:function. By default the device's own.")]
Settings = Annotated[list[str] | None, Option("--set", help="A key of a grid, as approximate=tanh. May be repeated.")]
Strict = Annotated[bool, Option("--strict", help="Fail on a known issue too.")]


def _keywords(settings: list[str] | None, **others: Any) -> dict[str, Any]:
    for setting in settings or ():
        if "=" not in setting:
            raise BadInput(f"Write --set as key=value, not {setting!r}.")
    return others | {key.strip().lower(): value for key, _, value in (s.partition("=") for s in settings or ())}


def _exit(outcomes: list[Outcome], strict: bool) -> None:
    if any(outcome.verdict.fails_run(strict) for outcome in outcomes) or not any(
        outcome.passed for outcome in outcomes
    ):
        raise typer.Exit(1)


def audit(
    ops: Annotated[list[str] | None, typer.Argument(help="By default every op.", metavar="[OP]...")] = None,
    device: Device = "auto",
    dtype: Annotated[list[str] | None, Option(help="May be repeated. By default all three.")] = None,
    kernel: Kernel = None,
    variant: Annotated[str | None, Option(help="Which of the device's kernels: torch, fused or its name.")] = None,
    deep: Annotated[bool, Option("--deep", help="Many more sizes and mixtures, and longer sequences.")] = False,
    seed: int = 0,
    settings: Settings = None,
    out: Annotated[Path | None, Option(help="A folder for the scripts that reproduce failures.")] = None,
    strict: Strict = False,
) -> None:
    """Hunt for faults in kernels, name their causes and shrink them."""
    if kernel and len(ops or ()) != 1:
        raise BadInput("--kernel needs exactly one op, the one that it computes.")
    shared = _keywords(settings, device=device, kernel=kernel, variant=variant, seed=seed)
    planned = [(op, {"dtype": name, **shared}) for op in ops or CATALOGUE for name in dtype or DTYPES]
    cases = [Case.parse(op, **keywords) for op, keywords in planned]  # refuse bad input before anything runs
    outcomes: list[Outcome] = []
    for case, (op, keywords) in zip(cases, planned, strict=True):
        outcomes.append(found := nk.audit(op, tier="deep" if deep else "quick", **keywords))
        typer.echo(f"{found}\n")
        if found.reproducer and out:
            out.mkdir(parents=True, exist_ok=True)
            script = out / f"reproduce_{case.operator.name}_{case.dtype}.py"
            script.write_text(found.reproducer, encoding="utf-8")
            typer.echo(f"Wrote {script}\n")
        elif found.reproducer:
            typer.echo(found.reproducer if len(found.reproducer) < 8000 else "Pass --out to get a reproducer.\n")
    _exit(outcomes, strict)


def sweep(
    op: str,
    device: Device = "auto",
    dtype: str = "float16",
    kernel: Kernel = None,
    limit: Annotated[int | None, Option(help="Stop after about this many inputs, spread over the range.")] = None,
    settings: Settings = None,
    strict: Strict = False,
) -> None:
    """Judge a unary op on every bit pattern, or a gated op on every pair."""
    found = nk.sweep(op, limit=limit, **_keywords(settings, device=device, dtype=dtype, kernel=kernel))
    typer.echo(found)
    _exit([found], strict)
