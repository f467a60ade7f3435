"""`npu-kit emulate`"""

from typing import Annotated

import typer


def emulate(
    script: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARG...]", help="A script or `-m MODULE`, and its arguments.")
    ],
    chip: Annotated[str, typer.Option(help="The chip to emulate: a2, 910a or 950.")] = "a2",
) -> None:
    """Run a torch_npu script without a card.

    The NPU is emulated, so the results are no evidence about hardware. The exit status is that of the script.
    """
    from npu_kit.ascend import stand_in
    from npu_kit.capture.live.script import check_script, run_script

    check_script(script)
    stand_in.install(chip)
    raise typer.Exit(run_script(script))
