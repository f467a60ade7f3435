"""`npu-kit compare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from npu_kit.errors import BadInput, path_of


def compare(
    port: Annotated[
        str, Argument(help="The ported model: a recording, an msprobe dump, or a MODULE:FUNCTION that builds it.")
    ],
    reference: Annotated[
        str,
        Option(
            metavar="MODULE:FUNCTION",
            help="A function that returns the reference model, or (model, args), or (model, args, kwargs). With "
            "--bitwise, you can give a recording instead.",
        ),
    ],
    out: Annotated[Path | None, Option(help="The folder for report.html, results.jsonl and junit.xml.")] = None,
    name: Annotated[list[str] | None, Option(metavar="PORT=REFERENCE", help="Pair modules whose names differ.")] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="MODULE:FUNCTION",
            help="A function that turns the model's result into a scalar. Its gradients are compared too.",
        ),
    ] = None,
    dtype: Annotated[str | None, Option(help="Run both sides in this dtype.")] = None,
    bitwise: Annotated[bool, Option("--bitwise", help="Allow no rounding at all.")] = False,
) -> None:
    """Compare a ported model with its reference.

    It names the first module where the two differ by more than rounding.
    Example: npu-kit compare runs/recorded --reference models:build
    """
    from npu_kit.capture.porting.comparing import compare
    from npu_kit.ops.importing import import_named

    if not all("=" in pair for pair in name or ()):
        raise BadInput("Write --name as PORT=REFERENCE, as in --name blocks=layers.")
    (first, *arguments), (second, *others) = _side(port), _side(reference)
    names = dict(pair.split("=", 1) for pair in name or ())
    scalar = import_named(metric) if metric else None
    found = compare(
        first, second, *(others or arguments), names=names, metric=scalar, dtype=dtype, bitwise=bitwise, out=out
    )
    print(f"{found}\nReport: {out / 'report.html'}" if out else found)
    raise Exit(int(not found.passed))


def _side(typed: str) -> tuple[Any, ...]:
    """Return a path or a model, and then any arguments that came with the model."""
    from torch.nn import Module

    from npu_kit.ops.importing import import_named

    if ":" not in typed or path_of(typed).exists():
        return (typed,)
    named = import_named(typed)
    try:
        built = named if isinstance(named, Module) else named()
    except Exception as error:
        raise BadInput(
            f"{typed} did not build a model. It must take no arguments and return one, but it raised "
            f"{type(error).__name__}: {error}"
        ) from error
    return built[:3] if isinstance(built, tuple) and built else (built,)
