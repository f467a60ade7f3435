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
    """Judge every call that is made inside the block, backward passes and optimizers included, on its real inputs.

    `out` is a folder for the report and the failing calls. With `device`, each call is replayed there, and that is
    judged. `every=n` judges every n-th repeat, in place of ever rarer ones. `whole` judges every row of a large call.
    A kernel that cannot be judged, such as a custom op without a reference, makes the verdict `inconclusive`, unless
    `skip` names it as `not_covered` does.

    The findings are complete when the block ends; they are then printed on stderr, unless `quiet`. A failure raises
    nothing: see `raise_on_failure`.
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
