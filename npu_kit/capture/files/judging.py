"""`npu-kit judge`: find the saved calls and msprobe dumps at a path, and judge them."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from npu_kit.ascend.chips import CHIPS
from npu_kit.capture.files.cases_from_dump import grid_of
from npu_kit.capture.files.dumps import Dump
from npu_kit.capture.files.msprobe import DumpJudge
from npu_kit.capture.files.raw import as_arguments, read_reference, read_tensor
from npu_kit.capture.findings import CALLS, MAX_SAVED_BYTES, Finding, Findings
from npu_kit.capture.live.session import parse_grade
from npu_kit.capture.places import Place
from npu_kit.capture.recorded import Recorded
from npu_kit.capture.saved import SUFFIX, load
from npu_kit.core.records import UNKNOWN_DEVICE, Incident, Kind
from npu_kit.errors import BadInput, unknown
from npu_kit.judging.checking import judge, run_case
from npu_kit.judging.judge import unjudged
from npu_kit.judging.result import Result
from npu_kit.runs.folder import write_beside

GRID = "grid.yml"
_OTHER_DEVICES = ("cpu", "cuda")


def judge_stored(
    findings: Findings, path: Path, *, made_on: str | None, hf32: bool, require: str | None
) -> Path | None:
    """Judge the saved calls and dumps at a path. Return the grid that entries without tensors became, if any.

    With a device to replay on, that grid's cases are run too.
    """
    if path.suffix == ".zip" and path.is_file():
        with TemporaryDirectory() as folder:
            return judge_stored(findings, _unpacked(path, Path(folder)), made_on=made_on, hf32=hf32, require=require)
    out, device, require = findings.out, findings.device, parse_grade(require)
    assert out
    if not path.exists():
        raise BadInput(f"There is no file or folder {path}. Give its path from the working directory.")
    files = [path] if path.is_file() else _files_under(path, out)
    if not files:
        raise BadInput(
            f"{path} holds no saved call (*{SUFFIX}) and no msprobe dump (dump.json). To judge a kernel's own files, "
            "use --reference."
        )
    root = path if path.is_dir() else path.parent
    dumps = DumpJudge(findings, environment=_environment(made_on), hf32=hf32, require=require)
    # A lone file is read before the folder is touched: if it is bad, that is bad input and nothing is replaced.
    opened = {files[0]: _open(files[0], root)} if len(files) == 1 else {}
    with findings.gathering([file.resolve() for file in files]):
        for file in files:
            try:
                content = opened.get(file) or _open(file, root)
            except BadInput as error:
                nameless = {"op": "unknown", "dtype": "unknown", "shape": []}
                lost = unjudged(nameless, UNKNOWN_DEVICE, Incident(Kind.RAISED, str(error)))
                findings.add(Finding(Place(entry=file.relative_to(root).as_posix()), calls=1), lost)
                continue
            if isinstance(content, Dump):
                dumps.judge(content)
            else:
                recorded, place = content
                recorded = replace(recorded, hf32=hf32 or recorded.hf32, require=require or recorded.require)
                is_in_place = not device and file.resolve().parent == (out / CALLS).resolve()
                findings.judge(
                    Finding(place, calls=1, saved=out / CALLS / file.name if is_in_place else None), recorded
                )
        if cases := list(dumps.cases.values()):
            grid = write_beside(out / GRID, grid_of(cases))
        for case in cases if device else ():
            findings.add(
                Finding(Place(entry=grid.name), calls=1),
                run_case(case.changed(device=device, require=require), may_be_zero=True),
            )
    return grid if cases else None


def judge_files(
    findings: Findings, reference: str, inputs: list[str], outputs: list[str], made_on: str | None, **keywords: Any
) -> Result:
    """Judge the tensors in files against a golden function, and return the result. `keywords` are those of `judge`."""
    if not (inputs and outputs):
        raise BadInput("--reference needs at least one --input and one --output, as in --input x.npy --output y.npy.")
    tensors, results, function = (
        list(map(read_tensor, inputs)),
        list(map(read_tensor, outputs)),
        read_reference(reference),
    )
    environment = _environment(made_on) | ({} if made_on else {"device": "given tensors"})
    result = judge(function, as_arguments(tensors, function), results, environment=environment, **keywords)
    with findings.gathering([Path(outputs[0]).resolve()]):
        findings.add(Finding(Place(entry=", ".join(outputs)), calls=1), result)
    return result


def _unpacked(archive: Path, folder: Path) -> Path:
    """Unpack the saved calls of a survey into `folder`, and return it."""
    try:
        with zipfile.ZipFile(archive) as packed:
            calls = [member for member in packed.infolist() if member.filename.endswith(SUFFIX)]
            if not 0 < sum(member.file_size for member in calls) <= MAX_SAVED_BYTES:
                raise BadInput(
                    f"{archive} holds no saved call, or more than {MAX_SAVED_BYTES // 2**30} GiB of them. Name a zip "
                    "file that `npu-kit survey` wrote, or unpack this one and name its folder."
                )
            packed.extractall(folder, calls)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BadInput(f"Cannot read {archive}: {error}.") from None
    return folder


def _files_under(folder: Path, out: Path) -> list[Path]:
    """Return the saved calls and dumps in a folder, without the copies that an earlier `judge` left in `out`."""
    found = sorted(filter(Path.is_file, [*folder.rglob(f"*{SUFFIX}"), *folder.rglob("dump.json")]))
    is_inside = out.resolve() != folder.resolve() and out.resolve().is_relative_to(folder.resolve())
    return [file for file in found if not (is_inside and file.resolve().is_relative_to(out.resolve()))]


def _open(file: Path, root: Path) -> Dump | tuple[Recorded, Place]:
    return Dump(file, root) if file.suffix == ".json" else load(file)


def _environment(made_on: str | None) -> dict[str, Any]:
    if made_on is None:
        return UNKNOWN_DEVICE | {"device": "msprobe dump"}
    if (family := made_on.strip().lower()) in _OTHER_DEVICES:
        return UNKNOWN_DEVICE | {"device": family}
    if family not in CHIPS:
        raise unknown("chip or device", made_on, [*CHIPS, *_OTHER_DEVICES])
    return UNKNOWN_DEVICE | {"device": "npu", "chip": family, "family": family}
