"""`npu-kit drift`."""

from pathlib import Path
from typing import Annotated

import typer


def drift(
    function: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:FUNCTION", help="A function without arguments that runs the model and returns a scalar."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder for report.html and the failing calls.")],
    advice: Annotated[bool, typer.Option(help="Find the modules to keep in float32, and test that advice.")] = True,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Run torch_npu code without a card, on the emulator.")
    ] = False,
) -> None:
    """Find where a loss's rounding error comes from.

    It says how far the loss lies from its float64 value, and gives each op's share. If all of that is sound rounding,
    the exit status is 0. Example: npu-kit drift my_model:loss --out runs/drift
    """
    from npu_kit.capture.drift.attribution import drift
    from npu_kit.ops.importing import import_named

    if emulate:
        from npu_kit.ascend.stand_in import install

        install()
    found = drift(import_named(function), out=out, advice=advice)
    print(f"{found}\nReport: {out / 'report.html'}")
    raise typer.Exit(found.findings.exit_status)
