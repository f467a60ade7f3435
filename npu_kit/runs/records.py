"""Make the records that are the lines of results.jsonl, and read them back."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, StrictFloat, StrictInt, ValidationError

from npu_kit.errors import BadInput, first_complaint, path_of
from npu_kit.judging.result import FORMAT_VERSION, Result, Verdict
from npu_kit.ops.op import Grade
from npu_kit.reproducers.script import reproducer

if TYPE_CHECKING:
    import pandas as pd

Record = dict[str, Any]
_EXTRA_COLUMNS = ("id", "notebook", "module", "source", "calls", "saved")


class _Figures(BaseModel):
    dtype: str
    count: StrictInt
    judged: StrictInt
    failed: StrictInt
    max_z: float  # which also reads "inf" and "nan"
    rms_z: float
    rms_limit: float
    max_abs: float
    max_rel: float
    max_ulp: float
    correct_bits: float
    sensitivity: float | None = None


class _Element(BaseModel):
    inputs: dict[str, float]
    got: float
    want: float
    error: float
    allowed: float
    z: float
    ulps: float


class _Case(BaseModel):
    dtype: str = ""
    shape: list[int] = []


class _Environment(BaseModel):
    device: str = ""
    emulated: bool = False
    versions: dict[str, Any] = {}
    switches: dict[str, Any] = {}


class _Record(BaseModel):
    """The fields of a record that its readers rely on."""

    op: str
    case: _Case = _Case()
    environment: _Environment = _Environment()
    figures: dict[str, _Figures] = {}
    worst: list[_Element] = []
    cause: str | None = None
    module: str | None = None
    notebook: str | None = None
    saved: str | None = None
    notes: list[str] = []
    known: list[str] = []
    required: dict[str, str] = {}
    reached: dict[str, Grade | None] = {}
    rules: dict[str, str] = {}
    formats: dict[str, int] = {}
    sensitivity: float | None = None
    seconds: StrictFloat = 0
    plot: dict[str, Any] = {}
    stack: list[str] = []
    loaded: dict[str, Any] = {}


def record_of(result: Result, script: Callable[[Result], str | None] = reproducer) -> Record:
    """Return `Result.record()` with what the report needs besides.

    A measured result that is no pass gets a `plot`. A failure or an error gets a `reproducer`, which `script` writes.
    """
    record = result.record()
    if result.verdict is not Verdict.PASS and result.figures:
        from npu_kit.report.sketch import sketch_of_result

        record["plot"] = sketch_of_result(result)
    if result.verdict in (Verdict.FAIL, Verdict.ERROR):
        record["reproducer"] = script(result)
    return record


def folder_of(run: str | Path) -> Path:
    """Return the folder of a run, which may be named by the folder or by its results.jsonl."""
    path = path_of(run)
    return path.parent if path.is_file() else path


def read_records(run: str | Path) -> Iterator[Record]:
    """Yield the records of a run, given its folder or its results.jsonl.

    A last line that an interrupted run left unfinished is skipped. Any other bad line raises `BadInput`.
    """
    path = path_of(run)
    path = path if path.is_file() else path / "results.jsonl"
    if not path.is_file():
        raise BadInput(f"{run} is no run: it holds no results.jsonl. Name the folder that a command wrote with --out.")
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
            except ValueError:
                if line.strip() and line.endswith(b"\n"):
                    raise BadInput(
                        f"Line {number} of {path} is not JSON. Remove that line, or run the cases again."
                    ) from None
            else:
                yield checked_record(record, f"Line {number} of {path}")


def checked_record(record: Any, where: str) -> Record:
    """Return the record if it is valid. Otherwise raise `BadInput` with a message that starts with `where`."""
    if not isinstance(record, dict) or "op" not in record or str(record.get("verdict")) not in list(Verdict):
        raise BadInput(f"{where} is no result: it needs an op and a verdict. Remove it, or run the cases again.")
    if (version := record.get("format_version")) != FORMAT_VERSION:
        raise BadInput(
            f"{where} has the format version {version!r}; this npu_kit reads {FORMAT_VERSION}. Open it with the "
            "npu_kit that wrote it."
        )
    try:
        _Record.model_validate(record)
    except ValidationError as error:
        raise BadInput(f"{where} is damaged: {first_complaint(error)}") from None
    return record


def stub_of(record: Record) -> Result:
    """Return a result that holds only the record's case and device, which give its title and its line of Python."""
    case = {"dtype": "unknown", "shape": [], **record.get("case", {}), "op": record["op"]}
    return Result(
        case,
        {"device": "unknown", "emulated": record.get("emulated", False), **record.get("environment", {})},
        Verdict(record["verdict"]),
        has_own_inputs=record.get("is_verified", False),
    )


def title_of(record: Record) -> str:
    """Return a record's title, with the module of a watched call or the test that made it."""
    return record.get("title") or " in ".join(filter(None, [stub_of(record).title, record.get("module")]))


def line_of(record: Record) -> str | None:
    """Return the line of Python that gives this result again.

    Return None if the tensors were given and not saved, since a case cannot draw them.
    """
    stub = stub_of(record)
    if "saved" in record or stub.environment["device"] == "given tensors":
        return record.get("saved") and f"nk.reopen({record['saved']!r})"
    return record.get("line") or (None if stub.has_own_inputs else stub.as_python())


def extremes(record: Record) -> dict[str, float | None]:
    """Return the worst value of each figure over a record's outputs and gradients."""
    tensors = record.get("figures", {}).values()
    worst_of = {"max_z": max, "max_abs": max, "max_rel": max, "max_ulp": max, "correct_bits": min, "sensitivity": max}
    tensors = [f if f["judged"] and f.get("finite", 1) else f | {"correct_bits": None} for f in tensors]
    return {
        key: worst((float(figures[key]) for figures in tensors if figures.get(key) is not None), default=None)
        for key, worst in worst_of.items()
    }


def load_results(run: str | Path) -> pd.DataFrame:
    """Read a run's results into a pandas DataFrame.

    Args:
        run: The run's folder, or its results.jsonl.

    Returns:
        A DataFrame with one row for each case. A row has the case's keywords, the device, the verdict, the worst
        figures and the verdicts of the other rules.

    Example:
        >>> x = torch.randn(8, 64)
        >>> with nk.watch("runs/example", quiet=True):
        ...     y = F.relu(x)
        >>> nk.load_results("runs/example")[["op", "dtype", "verdict"]]
             op    dtype verdict
        0  relu  float32    pass
    """
    import pandas as pd  # slow to import, and a run's workers do without it

    rows = list(map(_row, read_records(run)))
    return pd.DataFrame(rows, columns=None if rows else list(_row({"op": "", "verdict": "pass"})))


def _row(record: Record) -> dict[str, Any]:
    stub = stub_of(record)
    return {
        "op": stub.op,
        **stub.case,
        "shape": tuple(stub.case["shape"]),
        **{key: stub.environment.get(key) for key in ("device", "emulated", "chip")},
        "verdict": record["verdict"],
        "passed": Verdict(record["verdict"]).passed,
        "cause": record.get("cause"),
        "grade": record.get("reached", {}).get("forward"),
        **extremes(record),
        **{key: record.get(key) for key in ("judged_share", "seconds")},
        **record.get("rules", {}),
        **{key: record[key] for key in _EXTRA_COLUMNS if key in record},
    }
