"""Find what arguments hold, down into lists, dicts, modules and caches, and what a call has changed of that."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from npu_kit.budget.tensor import plainly
from npu_kit.errors import BadInput

Held = dict[str, Any]  # tensors and numbers by their place, which is an expression such as args[1]['mean']


def altered(before: Held, after: Held) -> list[str]:
    """Return the places at which a call stored something, other than by writing into a tensor."""
    arrays = (p for p, x in after.items() if isinstance(x, np.ndarray) and p in before)
    same = {p for p in arrays if np.array_equal(after[p], before[p], equal_nan=True)}
    return [place for place, x in after.items() if x is not before.get(place) and place not in same]


def held(args: Any, kwargs: Any, state: Any, inputs: Any, skip: tuple[int, ...] = ()) -> Held:
    """Return every tensor, number and array within a call's arguments, by its place. Arrays are copied.

    An object whose `id` is in `skip` is left out.
    """
    roots = {"args": args, "kwargs": kwargs, "state": state, "inputs": inputs}
    return {place: x for root, given in roots.items() for place, x in _within(given, root, skip)}


def tensors_within(x: Any) -> dict[str, Tensor]:
    """Return the tensors within a module or another object, by their places."""
    return {place: y for place, y in _within(x, "", ()) if place and isinstance(y, Tensor)}


def _within(x: Any, place: str, outer: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    parts: dict[str, Any] = {}
    if id(x) in outer:
        return
    if isinstance(x, Tensor | int | float):
        yield place, x
    elif isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        yield place, x.copy()
    elif isinstance(x, Module):
        own = x._parameters | x._buffers | x._modules
        own = {name: y for name, y in own.items() if name not in x._non_persistent_buffers_set}
        parts = {f".{name}" if name.isidentifier() else f"._modules[{name!r}]": y for name, y in own.items()}
    elif isinstance(x, Mapping):
        parts = {f"[{key!r}]": y for key, y in x.items() if isinstance(key, str | int)}
    elif isinstance(x, list | tuple):
        parts = {f"[{at}]": y for at, y in enumerate(x)}
    elif _has_state(x):
        parts = {f".{name}": y for name, y in vars(x).items()}
    for step, y in parts.items():
        yield from _within(y, place + step, (*outer, id(x)))


@plainly
def copied(x: Any, memo: dict[int, Any]) -> Any:
    """Return a deep copy of `x`, in which each object whose `id` is in `memo` is replaced by its value there."""
    with torch._C.DisableTorchFunction():
        return copy.deepcopy(x, memo)


def copy_if_mutable(x: Any, tensors: Mapping[int, Any] | None = None) -> Any:
    """Return a deep copy of a module, array or cache, so that a call cannot change the original.

    Anything else is returned as it is. `tensors` maps the `id` of a tensor within `x` to the tensor that replaces it.
    """
    try:
        return copied(x, dict(tensors or {})) if isinstance(x, Module | np.ndarray) or _has_state(x) else x
    except (TypeError, RuntimeError) as error:
        raise BadInput(f"A {type(x).__name__} among the arguments cannot be copied: {error}") from None


def _has_state(x: Any) -> bool:
    if isinstance(x, Tensor | type) or inspect.isroutine(x) or inspect.ismodule(x):
        return False
    return any(y is None or isinstance(y, Tensor | list | dict) for y in getattr(x, "__dict__", {}).values())
