"""The subcommands of `npu-kit`."""

import typer

from npu_kit.cli import audit, compare, diff, doctor, drift, emulate, init, run, survey, watch

# Everything after the script's name belongs to the script.
_PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True}

app = typer.Typer(
    help="Tell whether an accelerator's operator computes the right numbers.",
    epilog="Start with `npu-kit doctor`, and see `npu-kit COMMAND --help` for each command. The exit status is 0 if "
    "all is well. It is 1 if a result is fail, error or inconclusive, or if nothing was judged. It is 2 for bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    audit.audit,
    audit.sweep,
    diff.diff,
    run.report,
    watch.judge,
    compare.compare,
    drift.drift,
    init.init,
    doctor.doctor,
    survey.survey,
):
    app.command()(command)
for launcher in (watch.watch, emulate.emulate):
    app.command(context_settings=_PASS_THROUGH)(launcher)
