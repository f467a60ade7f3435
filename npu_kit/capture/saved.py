"""Saved calls: one safetensors file each, which any machine can judge again. docs/formats.md gives the format."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from npu_kit.capture.places import Place
from npu_kit.capture.recorded import Recorded
from npu_kit.dtypes import bits_of
from npu_kit.errors import BadInput, first_complaint, path_of
from npu_kit.judging.judge import VERDICT_OF, incident_of
from npu_kit.judging.result import Result, Verdict
from npu_kit.ops import CATALOGUE, MODES, find_op
from npu_kit.ops.op import Require
from npu_kit.ops.own.primitive import Primitive

FORMAT_VERSIONS = (1, 2)  # of an op that has a name, and of an ATen call
SUFFIX = ".safetensors"
_KEY = "npu_kit_call"  # in the file's metadata


class Environment(BaseModel):
    model_config = ConfigDict(extra="allow")

    device: str
    emulated: bool
    chip: str
    versions: dict[str, str]
    switches: dict[str, Any]


class _Header(BaseModel):
    format_version: int
    op: str
    options: dict[str, Any]
    environment: Environment
    variant: str
    hf32: bool
    require: Require | None
    is_split: bool
    notes: list[str]
    imposed: tuple[Verdict, str] | None
    place: Place


_SHARED_FIELDS = ("op", "options", "environment", "variant", "hf32", "require", "is_split", "notes")


def _keys(op: str | Primitive, options: dict[str, Any]) -> dict[str, list[str]]:
    """Return, for each list of tensors in a `Recorded`, their names in the file."""
    found = find_op(op)
    inputs, outputs = found.names(found.settings(options)), found.output_names
    groups = {"input": inputs, "output": outputs, "grad_output": outputs, "grad_input": inputs}
    return {f"{group}s": [f"{group}.{name}" for name in names] for group, names in groups.items()}


def save(path: Path, recorded: Recorded, place: Place) -> None:
    """Write a call to a file. A crash never leaves half of one."""
    fields: dict[str, Any] = {key: getattr(recorded, key) for key in _SHARED_FIELDS}
    incidents = [(VERDICT_OF[incident.kind], incident.words) for incident in recorded.incidents]
    fields |= {
        "format_version": 1,
        "place": place,
        "imposed": min(incidents, key=lambda pair: pair[0].rank, default=None),
    }
    if isinstance(op := recorded.op, Primitive):
        fields |= {"format_version": 2, "op": repr(op), "options": op.description()}
    elif not isinstance(op, str):
        raise BadInput("a file cannot hold your reference. `nk.verify` runs the same check on tensors of your choice.")
    header = _Header(**fields)
    tensors = {
        key: bits_of(x)
        .clone(memory_format=torch.contiguous_format)
        .view(x.dtype)  # safetensors refuses views and shared memory
        for group, keys in _keys(recorded.op, recorded.options).items()
        for key, x in zip(keys, getattr(recorded, group) or (), strict=False)
        if x is not None
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(".npu-kit.partial")
    save_file(tensors, unfinished, {_KEY: json.dumps(header.model_dump(mode="json"))})
    unfinished.replace(path)


def load(path: Path) -> tuple[Recorded, Place]:
    """Read a saved call. Raise `BadInput` if the file is none, or is damaged."""
    try:
        with safe_open(path, "pt") as file:
            header = _header_of(file.metadata() or {})
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        fields = header.model_dump(include=set(_SHARED_FIELDS))
        if header.format_version == 2:
            fields |= {"op": Primitive.described(header.op, header.options, tensors), "options": {}}
        names = _keys(fields["op"], fields["options"])
        groups = {name: [tensors.pop(key, None) for key in keys] for name, keys in names.items()}
        if tensors:
            raise BadInput(f"{header.op} has no tensor {next(iter(tensors))!r}.")
        present: dict[str, Any] = {name: xs if any(x is not None for x in xs) else None for name, xs in groups.items()}
        if not (present["outputs"] or header.imposed) or (present["grad_inputs"] and not present["grad_outputs"]):
            raise BadInput("It lacks the outputs, or the gradients that arrived at them.")
        present |= {"inputs": groups["inputs"], "outputs": present["outputs"] or []}
        recorded = Recorded(**fields, **present, incidents=[incident_of(*header.imposed)] if header.imposed else [])
        recorded.call  # noqa: B018  (it raises unless the tensors fit)
    except (OSError, SafetensorError, BadInput) as error:
        raise BadInput(f"Cannot read the saved call {path}: {error}") from None
    return recorded, header.place


def _header_of(metadata: dict[str, str]) -> _Header:
    try:
        fields = dict(json.loads(metadata[_KEY]))
    except (KeyError, ValueError, TypeError):
        raise BadInput(
            "It is a safetensors file, but no call that npu_kit saved. To judge such a file, use --reference."
        ) from None
    if (version := fields.get("format_version")) not in FORMAT_VERSIONS:
        raise BadInput(
            f"It has the format version {version!r}; this npu_kit reads 1 and 2. Open it with the npu_kit that wrote "
            "it."
        )
    try:
        header = _Header(**fields)
    except ValidationError as error:
        raise BadInput(first_complaint(error)) from None
    if version == 1 and header.op not in CATALOGUE | MODES:  # never `module:name`, which would run code
        raise BadInput(f"The catalogue has no op {header.op!r}. Open it with the npu_kit that wrote it.")
    return header


def reopen(path: str | os.PathLike[str], device: str | None = None) -> Result:
    """Judge a call that `watch` saved, on any machine.

    Args:
        path: The call's .safetensors file.
        device: With a device, the saved inputs run there again, and that result is judged. By default, the saved
            results are judged.

    Returns:
        A `Result`, which you can plot.

    Example:
        >>> x = torch.randn(8, 64)
        >>> with nk.watch("runs/strict", require="exact", quiet=True) as found:
        ...     y = F.gelu(x)  # it rounds, so it is not exact
        >>> nk.reopen(found.failures[0].saved).verdict
        'fail'
    """
    recorded, _ = load(path_of(path))
    return recorded.replay(device)[0] if device else recorded.judge()
