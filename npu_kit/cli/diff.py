"""`npu-kit diff`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from npu_kit.cli.summary import console
from npu_kit.report.page import write_diff_report
from npu_kit.runs.diff import KINDS, diff_runs

_STYLES = {"regression": "red", "improvement": "green"}
_LISTED = 50  # of each kind


def diff(
    before: Annotated[Path, typer.Argument(help="The earlier run's folder.")],
    after: Annotated[Path, typer.Argument(help="The later run's folder.")],
    html: Annotated[Path | None, typer.Option(help="Also write every change to this page.")] = None,
) -> None:
    """Show what changed between two runs.

    The exit status is 1 if a case got worse, if either run is unfinished, or if the runs share no case.
    """
    found, out = diff_runs(before, after), console()
    for fact in found["environment"]:
        out.print(f"environment: {fact['name']}: {fact['before'] or 'absent'} -> {fact['after'] or 'absent'}")
    counts: Counter[str] = Counter()
    for change in found["changes"]:
        counts[change["kind"]] += 1
        if counts[change["kind"]] <= _LISTED:
            out.print(f"{change['kind']}: {change['title']}", style=_STYLES.get(change["kind"]))
            for detail in change["details"] or [change["before"] or change["after"]]:
                out.print(f"    {detail}")
        elif counts[change["kind"]] == _LISTED + 1:
            out.print(f"... and more of the kind {change['kind']}. --html shows them all.")
    if html:
        out.print(f"Report: {write_diff_report(found, html)}")
    for doubt in found["doubts"]:
        out.print(doubt, style="red")
    tally = ", ".join(f"{kind}: {counts[kind]}" for kind in KINDS if counts[kind]) or "no result changed"
    out.print(
        f"{found['compared']} cases compared; {tally}."
        if found["compared"]
        else "The runs share no case, so nothing was compared. Run the same grid for both."
    )
    raise typer.Exit(int(bool(counts["regression"] or found["doubts"]) or not found["compared"]))
