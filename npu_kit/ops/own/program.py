"""Make any function or module callable as an op, by turning its nested arguments into a flat list of tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_unflatten

from npu_kit.errors import BadInput
from npu_kit.ops.own.argument_state import Held, copied, copy_if_mutable, held, tensors_within

Function = Callable[..., Any]


def module_of(function: Function) -> Module | None:
    """Return the module that a function is, or is a method of. Return None for a plain function."""
    owner = function if isinstance(function, Module) else getattr(function, "__self__", None)
    return owner if isinstance(owner, Module) else None


def state_of(function: Function) -> dict[str, tuple[str, Tensor]]:
    """Return a module's parameters and persistent buffers, each after its own name.

    The keys are their names without the prefix that `torch.compile`'s wrapper adds.
    """
    state = module.state_dict(keep_vars=True) if (module := module_of(function)) is not None else {}
    return {name.replace("_orig_mod.", ""): (name, x) for name, x in state.items() if isinstance(x, Tensor)}


@dataclass(frozen=True)
class Arguments:
    """An example call's arguments as a flat list of tensors. A tensor that is passed twice, or tied, is one input."""

    tensors: list[Tensor]
    names: list[str]
    leaves: list[Any]  # of (args, kwargs)
    structure: Any
    state: dict[str, Tensor]  # of two modules: what both are given
    fixed: list[Tensor]  # that state, and the tensors within objects: their shapes belong to their owner
    roots: dict[str, str]  # how a place begins, and the user's name for that

    @classmethod
    def of(cls, reference: Function, kernel: Function | None, args: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
        args = (args,) if isinstance(args, Tensor) else args
        if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
            raise BadInput("Give the arguments as a tuple, as in (x, weight), and the keyword arguments as a dict.")
        paths, structure = tree_flatten_with_path((tuple(args), dict(kwargs or {})))
        positional, state = _positional_names(reference, len(args)), shared_state(reference, kernel)
        named = [((p[1].key if p[0].idx else positional[p[1].idx]) + keystr(p[2:]), x) for p, x in paths]  # type: ignore[attr-defined]
        inputs: dict[int, tuple[str, Tensor]] = {}
        inner = {name + place: y for name, x in named for place, y in tensors_within(x).items()}
        for name, x in (*named, *inner.items(), *state.items()):
            if isinstance(x, Tensor) and id(x) not in inputs:
                inputs[id(x)] = name + "_" * any(name == other for other, _ in inputs.values()), x
        if not inputs:
            raise BadInput("There is no tensor among the arguments.")
        # A case takes its dtype and its shape from its first input.
        ordered = sorted(
            inputs.values(), key=lambda pair: not pair[1].is_floating_point() or pair[1].element_size() < 2
        )
        names, tensors = map(list, zip(*ordered, strict=True))
        roots = {f"args[{at}]": name for at, name in enumerate(positional)}
        roots |= {f"kwargs[{key!r}]": key for key in kwargs or {}} | {f"state[{name!r}]": name for name in state}
        roots |= {f"inputs[{at}]": name for at, name in enumerate(names)}
        leaves = [copy_if_mutable(x, {id(y): y for y in tensors}) for _, x in paths]
        return cls(tensors, names, leaves, structure, state, [*inner.values(), *state.values()], roots)

    def name_of(self, place: str) -> str:
        """Return a place such as `args[0].mean` under the user's name for that argument."""
        return next(name + place.removeprefix(root) for root, name in self.roots.items() if place.startswith(root))

    def rebuilt(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
        """Return the args, the kwargs and the module's state, with `tensors` in the places of the example's."""
        own = {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}
        leaves = [own[id(x)] if isinstance(x, Tensor) else copy_if_mutable(x, own) for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return args, kwargs, {name: own[id(x)] for name, x in self.state.items()}

    def call(self, function: Function, tensors: Sequence[Any]) -> tuple[Any, Held, Held]:
        """Call a function on these tensors, and return its result and what the arguments held before and after."""
        args, kwargs, state = self.rebuilt(tensors)
        before, own = held(args, kwargs, state, tensors), state_of(function)
        if isinstance(module := module_of(function), torch.jit.ScriptModule):
            raise BadInput("A TorchScript module cannot be given other parameters. Wrap its call in a function.")
        if module is not None:  # the caller's stays as it is, whatever a forward pass does to its own
            function = copied(function, {id(own[name][1]): x for name, x in state.items() if name in own})
        returned = function(*args, **kwargs)
        state |= {name: x for name, (_, x) in state_of(function).items() if name in state}
        return returned, before, before | held(args, kwargs, state, tensors)


def _positional_names(function: Function, count: int) -> list[str]:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, Module) else function).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"arg{at}" for at in range(len(names), count))]


def shared_state(reference: Function, kernel: Function | None) -> dict[str, Tensor]:
    """Return the parameters and buffers that two modules share, by name.

    Each has the reference's values, on the device and in the dtype of the kernel's own. Raise `BadInput` if the
    modules' parameters do not match.
    """
    ours, theirs = state_of(reference), state_of(reference if kernel is None else kernel)
    if not (module_of(reference) is not None and (kernel is None or module_of(kernel) is not None)):
        return {}
    for name in ours.keys() ^ theirs.keys():
        if isinstance((ours | theirs)[name][1], torch.nn.Parameter):
            has, lacks = ("reference", "kernel") if name in ours else ("kernel", "reference")
            raise BadInput(f"Parameters are matched by name. The {has} has {name!r}, and the {lacks} does not.")
    state, placed = {}, {}
    for name in (name for name in ours if name in theirs):
        x, own = ours[name][1], theirs[name][1]
        if x.shape != own.shape:
            raise BadInput(
                f"{name} has the shape {tuple(x.shape)} in the reference, and {tuple(own.shape)} in the kernel."
            )
        if id(x) not in placed:
            placed[id(x)] = x.detach().to(own.device, own.dtype).requires_grad_(x.requires_grad)
        state[name] = placed[id(x)]
    return state


def flat_results(returned: Any) -> dict[str, Any]:
    """Return a function's nested results as one dict, by name.

    A tuple counts as a list, a dict's order does not count, and None is no result.
    """
    if hasattr(returned, "__dataclass_fields__") and not isinstance(returned, Mapping):
        returned = vars(returned)
    if isinstance(returned, Mapping):
        parts = {str(key): returned[key] for key in sorted(returned, key=str)}
    elif isinstance(returned, tuple | list):
        parts = {f"y{at}": item for at, item in enumerate(returned)}
    elif len(leaves := tree_leaves(returned)) != 1 or leaves[0] is not returned:
        return flat_results(leaves)
    else:
        return {} if returned is None else {"y": as_tensor(returned)}
    return {
        name if inner == "y" else f"{name}.{inner}": y
        for name, part in parts.items()
        for inner, y in flat_results(part).items()
    }


def as_tensor(y: Any) -> Any:
    if isinstance(y, np.ndarray | np.generic):
        return torch.from_numpy(np.array(y))
    return torch.tensor(y) if isinstance(y, int | float) else y
