"""`nk.watch`: judge the calls that a block of code makes."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from npu_kit.capture.findings import Findings
from npu_kit.capture.live.mode import watching
from npu_kit.capture.live.watcher import Watcher
from npu_kit.cases.case import Case
from npu_kit.errors import BadInput
from npu_kit.runs.folder import of_this_rank


@contextmanager
def watch(
    out: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    every: int | None = None,
    require: str | None = None,
    whole: bool = False,
    skip: str | Iterable[str] = (),
    quiet: bool = False,
) -> Iterator[Findings]:
    """Judge the calls inside a block on their real inputs, including the backward pass and the optimizer.

    Args:
        out: A folder for the report and for the calls that fail.
        device: Each call runs again on this device, and that result is judged in place of the program's own.
        every: Every n-th repeat of a call is judged. By default, repeats are judged less and less often.
        require: Every op must reach this grade, "fused" or "stepwise".
        whole: With True, every row of a large call is judged, and not a sample.
        skip: The kernels that may stay unjudged, named as in `Findings.not_covered`. Any other kernel that cannot be
            judged, such as a custom op without a reference, makes the verdict `inconclusive`.
        quiet: With True, no summary is printed on stderr.

    Returns:
        A context manager that gives the `Findings`. They are complete when the block ends. A failure raises nothing
        until you call their `raise_on_failure`.

    Example:
        >>> model, x = torch.nn.Linear(64, 8), torch.randn(8, 64)
        >>> with nk.watch(quiet=True) as found:
        ...     model(x).square().mean().backward()
        >>> found.verdict, found.coverage
        ('pass', 1.0)
    """
    findings = Findings(out, "Watched calls", device, whole=whole, skip=skip)
    with watching_into(findings, every, require):
        yield findings
    if not quiet:
        print(findings.summary(), file=sys.stderr)


@contextmanager
def watching_into(findings: Findings, every: int | None, require: str | None) -> Iterator[None]:
    """Judge the calls of the block, and gather the results in `findings`. Each rank of a job gets its own folder."""
    if every is not None and not (isinstance(every, int) and every > 0):
        raise BadInput(f"`every` must be a whole number from 1 up, not {every!r}.")
    findings.out = findings.out and of_this_rank(findings.out)
    grade = parse_grade(require)
    with findings.gathering(), watching(Watcher(findings, every, grade)):
        yield


def parse_grade(require: str | None) -> str | None:
    return Case.parse("relu", require=require).require
