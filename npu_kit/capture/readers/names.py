"""From the name of a function to its reader."""

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.fused import FUSED_READERS
from npu_kit.reading.reading import NotCovered, Reading, only_if
from npu_kit.reading.torch_ops import TORCH_READERS

READERS = TORCH_READERS | FUSED_READERS
_SYNONYMS = {"self": "input", "x": "input", "axis": "dim", "keepdims": "keepdim"}
# These only make, copy or relabel a tensor, so a list of what was not covered is clearer without them.
_NO_ARITHMETIC = """
    arange as_tensor asarray bfloat16 clone copy cpu cuda deepcopy double empty empty_like empty_strided eye fill float
    frombuffer full full_like get getitem half linspace new new_empty new_full new_ones new_tensor new_zeros normal npu
    npu_format_cast npu_dtype_cast ones ones_like rand rand_like randint randn randn_like requires_grad scalar_tensor
    set share_memory tensor type type_as uniform zero zeros zeros_like kaiming_uniform constant grad
"""


def plain_name(spelled: str) -> str:
    """Return an op's name without its decoration: `relu_` gives relu, and `__matmul__` gives matmul."""
    return spelled.strip("_").removeprefix("special_").removeprefix("linalg_")


@lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    """Return a function's name as `READERS` has it. Outside torch and torch_npu, its library is a prefix."""
    packet = getattr(function, "overloadpacket", function)
    if qualified := getattr(packet, "_qualified_op_name", None):
        library, name = qualified.split("::")
        is_known = library in ("aten", "npu")
    else:
        library, name = getattr(function, "__module__", None) or "torch", getattr(function, "__name__", "unnamed")
        is_known = library.partition(".")[0] == "torch" and not library.startswith(("torch.masked", "torch.sparse"))
    if name.startswith("_") and not name.endswith("__"):  # private, with a signature of its own
        return name
    return plain_name(name) if is_known else f"{library}.{name}"


@lru_cache(maxsize=4096)
def computes(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []
    return name not in _NO_ARITHMETIC.split() and not any(overload.is_view for overload in overloads)


def plain_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {_SYNONYMS.get(key, key): value for key, value in keywords.items() if key != "out"}


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts."""
    found = []
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += tensors_in(value)
    return found


def in_order(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """Return the arguments in the order of the function's signature, those given by keyword included."""
    named = plain_keywords(keywords)
    return [*arguments, *(named[key] for key in inspect.signature(READERS[name]).parameters if key in named)]


def read(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Reading:
    """Read a call as an op of the catalogue, from its shapes and dtypes. Raise `NotCovered` if that cannot be done."""
    only_if(name in READERS, "no reference")
    try:
        return READERS[name](*arguments, **plain_keywords(keywords))
    except (TypeError, AttributeError, ValueError, IndexError, ZeroDivisionError):
        raise NotCovered("unusual arguments") from None
