"""`npu-kit judge --reference`: judge tensors in .bin, .npy and .safetensors files against a golden function."""

import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from npu_kit.cases.parsing import parse_shape
from npu_kit.dtypes import DTYPES, dtype_name, parse_dtype, to_array, to_tensor
from npu_kit.errors import BadInput, path_of, unknown
from npu_kit.ops.importing import import_named

_OTHER_DTYPES = ("float64", "float8_e4m3fn", "float8_e5m2", "bool", "int8", "int16", "int32", "int64")
_OTHER_DTYPES += ("uint8", "uint16", "uint32", "uint64")  # type: ignore[assignment]
_SHORT = {"fp64": "float64", "double": "float64"}
_FORM = "Write a raw file as x.bin:float16:8x2048."


def read_tensor(typed: str) -> Tensor:
    """Read `x.bin:dtype:shape`, `x.npy`, or `x.safetensors` with an optional `:name`, or raise `BadInput`."""
    found = re.fullmatch(r"(.*\.(npy|safetensors))(?::(.+))?|(.+):([^:]+):([^:]*)", typed.strip(), re.IGNORECASE)
    if not found:
        raise BadInput(f"Cannot tell the dtype and the shape of {typed}. {_FORM}")
    path = path_of(found[1] or found[4])
    try:
        if not found[1]:
            return _raw(path, _dtype(found[5]), parse_shape(found[6]))
        if found[2].lower() == "safetensors":
            return _from_safetensors(path, found[3])
        array = np.load(path, allow_pickle=False)
        if array.dtype.kind == "V" or found[3]:  # numpy saves ml_dtypes' values as bare bytes
            return _relabelled(array, found[3], path)
        return to_tensor(array)
    except BadInput:
        raise
    except (OSError, ValueError, EOFError, AttributeError, SafetensorError) as error:
        raise BadInput(f"Cannot read {path}: {error}") from None


def _dtype(typed: str) -> torch.dtype:
    """Parse a dtype as numpy, torch or Ascend C writes it."""
    word = typed.strip().lower().rpartition(".")[2].removesuffix("_t")
    with suppress(BadInput):
        word = parse_dtype(word)
    if (word := _SHORT.get(word, word)) not in (*DTYPES, *_OTHER_DTYPES):
        raise unknown("dtype", typed, (*DTYPES, *_OTHER_DTYPES))
    return getattr(torch, word)


def _raw(path: Path, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    needed, size = math.prod(shape) * dtype.itemsize, path.stat().st_size
    if needed != size:
        described = f"{dtype_name(dtype)} of shape {'x'.join(map(str, shape)) or '()'}"
        raise BadInput(f"{path} has {size} bytes, but {described} needs {needed} bytes. Check the dtype and the shape.")
    return torch.from_numpy(np.fromfile(path, f"i{dtype.itemsize}")).view(dtype).reshape(shape)


def _relabelled(array: np.ndarray, typed: str | None, path: Path) -> Tensor:
    dtype = _dtype(typed.partition(":")[0]) if typed else None
    if (
        not dtype
        or dtype.itemsize != array.itemsize
        or (array.dtype.kind == "f" and array.dtype.name != dtype_name(dtype))
    ):
        raise BadInput(f"{path} holds {array.dtype}. For bare bytes, add their dtype, as in {path.name}:bfloat16.")
    return to_tensor(array.view(f"i{array.itemsize}")).view(dtype)


def _from_safetensors(path: Path, name: str | None) -> Tensor:
    with safe_open(path, "pt") as file:
        names = list(file.keys())
        if name not in names and (name or len(names) != 1):
            raise BadInput(f"{path} holds the tensors {', '.join(names)}. Name one, as in {path.name}:NAME.")
        return file.get_tensor(name or names[0])


def read_reference(typed: str) -> Callable[..., Any]:
    """Return the function that `module:name` or `path/file.py:name` names. Raise `BadInput` if there is none."""
    file, _, name = typed.strip().rpartition(":")
    if not file.endswith(".py"):
        return import_named(typed)
    sys.path.insert(0, str(path_of(file).resolve().parent))  # for what it imports
    try:
        names = runpy.run_path(str(path_of(file)), run_name=Path(file).stem)
    except (Exception, SystemExit) as error:
        raise BadInput(f"Cannot import {file}. {type(error).__name__}: {error}") from error
    if not callable(names.get(name)):
        raise unknown(f"function in {file}", name, (key for key in names if inspect.isfunction(names[key])))
    return names[name]


def as_arguments(tensors: Sequence[Tensor], reference: Callable[..., Any]) -> list[Any]:
    """Return arrays, or tensors for a reference whose file imports torch and not numpy."""
    imported = {
        getattr(x, "__name__", "").partition(".")[0]
        for x in getattr(reference, "__globals__", {}).values()
        if inspect.ismodule(x)
    }
    with suppress(ImportError):  # of ml_dtypes
        return list(tensors if "torch" in imported and "numpy" not in imported else map(to_array, tensors))
    return list(tensors)
