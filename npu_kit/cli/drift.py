"""`npu-kit drift`."""

from pathlib import Path
from typing import Annotated

import typer


def drift(
    function: Annotated[
        str, typer.Argument(metavar="MODULE:FUNCTION", help="It runs the model, and returns a scalar.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for report.html and the failing calls.")],
    advice: Annotated[bool, typer.Option(help="Find what to keep in float32, and try it.")] = True,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run on the stand-in torch_npu.")] = False,
) -> None:
    """Say how far a metric lies from its float64 value, and which ops that comes from. Rounding alone exits with 0."""
    from npu_kit.capture.drift.attribution import drift
    from npu_kit.ops.importing import import_named

    if emulate:
        from npu_kit.ascend.stand_in import install

        install()
    found = drift(import_named(function), out=out, advice=advice)
    print(f"{found}\nReport: {out / 'report.html'}")
    raise typer.Exit(found.findings.exit_status)
