"""`nk.record`: write a model's trace to a folder, and read one back. docs/formats.md gives the format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any, Literal

from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor
from torch.nn import Module

from npu_kit.capture.files.dumps import Dump, Unreadable, dtype_named
from npu_kit.capture.porting.traces import (
    Fingerprint,
    Key,
    Tensors,
    Trace,
    digest,
    environment_of,
    fingerprint,
    flatten,
    outline,
    tracing,
    weights_of,
)
from npu_kit.capture.saved import Environment
from npu_kit.core.records import UNKNOWN_DEVICE
from npu_kit.dtypes import dtype_name
from npu_kit.errors import BadInput, path_of
from npu_kit.runs.folder import ensure_ours, locked, of_this_rank

FORMAT_VERSION = 1
INDEX, TENSORS = "recording.jsonl", "tensors"
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]  # so that no name leads outside the folder


class _Header(BaseModel):
    kind: Literal["recording"]
    environment: Environment
    weights: dict[str, Fingerprint]


class _Line(BaseModel, extra="forbid"):
    arguments: dict[Literal["dict"], dict[str, Any]] | None = None
    key: Key | None = None
    tensors: dict[str, tuple[str, _Digest]] = {}  # by slot: the dtype, and the file's name
    end: bool = False


class _Writer(Trace):
    """A trace that goes to disk as it is made, and keeps nothing. Equal tensors share a file."""

    def __init__(self, folder: Path, index: IO[str]) -> None:
        self._folder, self._index = folder, index

    def write(self, **line: Any) -> None:
        print(json.dumps(line), file=self._index, flush=True)

    def begin(self, arguments: Any) -> None:
        self.write(arguments=arguments)

    def keep(self, key: Key, tensors: Tensors) -> None:
        names = {slot: (dtype_name(x.dtype), digest(x)) for slot, x in tensors.items()}
        for slot, (_, name) in names.items():
            if not (path := self._folder / f"{name}.tensor").exists():
                save_file({"tensor": tensors[slot]}, path)
        self.write(key=key, tensors=names)


@contextmanager
def record(model: Module, out: str | os.PathLike[str]) -> Iterator[None]:
    """Write the inputs and outputs of each of a model's modules to a folder, so that `compare` can read them anywhere.

    A backward pass in the block adds the gradients. The folder gets only fingerprints of the weights.

    Args:
        model: The module to record.
        out: The folder. An earlier recording in it is replaced.

    Returns:
        A context manager. Run the model inside its block.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.GELU())
        >>> with nk.record(model, "runs/recorded"):
        ...     y = model(torch.randn(8, 64))
        >>> nk.compare("runs/recorded", model).verdict
        'pass'
    """
    if not isinstance(model, Module):
        raise BadInput(f"Only a torch.nn.Module can be recorded, not a {type(model).__name__}. Wrap it in a module.")
    folder = of_this_rank(path_of(out).absolute())
    ensure_ours(folder / INDEX)
    with locked(folder), (folder / INDEX).open("w") as index:
        (folder / TENSORS).mkdir(exist_ok=True)
        for path in (folder / TENSORS).glob("[0-9a-f]" * 40 + ".tensor"):
            path.unlink()
        writer = _Writer(folder / TENSORS, index)
        weights = {name: fingerprint(x) for name, x in weights_of(model).items() if flatten(x)}
        writer.write(
            format_version=FORMAT_VERSION, kind="recording", environment=environment_of(model), weights=weights
        )
        with tracing(model, writer):
            yield
        writer.write(end=True)


def read_trace(given: str | os.PathLike[str]) -> Trace:
    """Read a recording or an msprobe dump. A tensor is read when it is asked for, and may then raise `Unreadable`."""
    path = path_of(given)
    found = [path] if path.is_file() else [*path.glob(INDEX)] or sorted([*path.rglob(INDEX), *path.rglob("dump.json")])
    if not found:
        raise BadInput(
            f"{path} holds no recording ({INDEX}) and no msprobe dump (dump.json). Name a folder that nk.record wrote."
        )
    if len(found) > 1:
        raise BadInput(f"{path} holds {len(found)} recordings. Name one of them, such as {found[0].parent}.")
    return _read_dump(found[0]) if found[0].suffix == ".json" else _read_recording(found[0])


def _read_recording(path: Path) -> Trace:
    try:
        first, *rest, _ = path.read_bytes().split(b"\n")  # what follows the last line's end was cut
        if (version := json.loads(first)["format_version"]) != FORMAT_VERSION:
            raise BadInput(
                f"{path} has the format version {version!r}; this npu_kit reads {FORMAT_VERSION}. Open it with the "
                "npu_kit that wrote it."
            )
        header, lines = _Header.model_validate_json(first), [_Line.model_validate_json(line) for line in rest]
        trace = Trace(environment=header.environment.model_dump())
        trace.weights = {name: partial(tuple, each) for name, each in header.weights.items()}  # type: ignore[misc]
        trace.calls = [line.arguments for line in lines if line.arguments]
        for key, tensors in ((line.key, line.tensors) for line in lines if line.key):
            for slot, (dtype, name) in tensors.items():
                trace.visits.setdefault(key, {})[slot] = partial(_load, path.parent / TENSORS / f"{name}.tensor")
                trace.dtypes.update([dtype_named(dtype)] * (key.side == "output"))
    except BadInput:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError, Unreadable):
        raise BadInput(
            f"{path} is no recording of npu_kit, or it is damaged or was cut short at its start. Record the model "
            "again."
        ) from None
    if not (lines and lines[-1].end):
        trace.doubts.append(f"The recording {path.parent} was cut short, so what came later was not compared.")
    return trace


def _load(path: Path) -> Tensor:
    try:
        if path.is_file() and digest(x := load(path.read_bytes())["tensor"]) == path.stem:
            return x
    except (OSError, SafetensorError, KeyError):
        pass
    raise Unreadable(f"{path} is missing, damaged or cut short")


def _read_dump(path: Path) -> Trace:
    """Read the modules of an msprobe dump. Its backward entries call the gradients of the outputs their `input`."""
    dump, trace = Dump(path, path.parent), Trace(environment=UNKNOWN_DEVICE | {"device": "msprobe dump"}, is_dump=True)
    try:
        for module, call, entry in dump.module_calls():
            forward, backward = entry.forward, entry.backward or {}
            given = dict(enumerate(forward.get("input_args") or ())) | (forward.get("input_kwargs") or {})
            if not (module or call):
                trace.calls.append(outline({at: dump.values(x, load=False) for at, x in given.items()}))
            for side, is_gradient, described in (
                ("input", False, given),
                ("output", False, forward.get("output")),
                ("output", True, backward.get("input")),
                ("input", True, backward.get("output")),
            ):
                if found := dump.saved_tensors(described):
                    trace.visits[Key(module, side, 0, call, is_gradient)] = {s: load for s, (_, load) in found.items()}
                    trace.dtypes.update(dtype for dtype, _ in found.values() if side == "output")
            for name, (_, fetch) in dump.saved_tensors(forward.get("parameters")).items():
                trace.weights[f"{module}.{name}".lstrip(".")] = partial(lambda fetch: fingerprint(fetch()), fetch)
    except (KeyError, TypeError, AttributeError, RuntimeError, RecursionError, Unreadable) as error:
        raise BadInput(f"{path} is malformed: {error}. Make the dump again.") from None
    if all(key.is_gradient for key in trace.visits):
        raise BadInput(f'{path} holds no tensors of modules. Dump with task="tensor" and level="L0" or "mix".')
    if not trace.calls:  # the first module's input and the last one's output stand in for the model's
        forward = [slots for key, slots in trace.visits.items() if not key.is_gradient]
        trace.visits = {Key("", "input"): forward[0], **trace.visits, Key("", "output"): forward[-1]}
    return trace
