"""Make any function or module callable as an op, by turning its nested arguments into a flat list of tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only, tree_unflatten

from npu_kit.budget.following import Following
from npu_kit.dtypes import to_array, to_tensor
from npu_kit.errors import BadInput
from npu_kit.ops.own.argument_state import Held, copied, copy_if_mutable, held, tensors_within
from npu_kit.ops.own.arrays import FollowedArray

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

    reference: Function
    tensors: list[Tensor]
    names: list[str]
    leaves: list[Any]  # of (args, kwargs)
    structure: Any
    state: dict[str, Tensor]  # of two modules: what both are given
    fixed: list[Tensor]  # that state, and the tensors within objects: their shapes belong to their owner
    roots: dict[str, str]  # how a place begins, and the user's name for that
    given_as: dict[int, Any]  # by a tensor's `id`: the array or the complex tensor that it stands for
    takes_arrays: bool | None = None  # the reference does, or does not. None: it takes the arguments as they are given
    closed_over: Sequence[Tensor] = ()  # inputs that are no arguments: a closure, a partial or one module holds them
    wide_buffers: Sequence[str] = ()  # the reference keeps these in its own dtype, and the kernel gets them rounded

    @classmethod
    def of(
        cls, reference: Function, kernel: Function | None, args: Any, kwargs: Any, wide_buffers: Sequence[str] = ()
    ) -> Arguments:
        args = (args,) if isinstance(args, Tensor | np.ndarray) else args
        if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
            raise BadInput("Give the arguments as a tuple, as in (x, weight), and the keyword arguments as a dict.")
        paths, structure = tree_flatten_with_path((tuple(args), dict(kwargs or {})))
        real = {id(x): _as_real_tensor(x) for _, x in paths}
        given_as = {id(real[id(x)]): x for _, x in paths if real[id(x)] is not x}
        paths = [(path, real[id(x)]) for path, x in paths]
        positional = _positional_names(reference, len(args))
        state = {name: x for name, x in shared_state(reference, kernel).items() if name not in wide_buffers}
        named = [((p[1].key if p[0].idx else positional[p[1].idx]) + keystr(p[2:]), x) for p, x in paths]  # type: ignore[attr-defined]
        inputs: dict[int, tuple[str, Tensor]] = {}
        inner = {name + place: y for name, x in named for place, y in tensors_within(x).items() if not y.is_complex()}
        for name, x in (*named, *inner.items(), *state.items()):
            if isinstance(x, Tensor) and id(x) not in inputs:
                inputs[id(x)] = name + "_" * any(name == other for other, _ in inputs.values()), x
        if not inputs:
            raise BadInput("There is no tensor or array among the arguments.")
        # A case takes its dtype and its shape from its first input.
        ordered = sorted(
            inputs.values(), key=lambda pair: not pair[1].is_floating_point() or pair[1].element_size() < 2
        )
        names, tensors = map(list, zip(*ordered, strict=True))
        roots = {f"args[{at}]": name for at, name in enumerate(positional)}
        roots |= {f"kwargs[{key!r}]": key for key in kwargs or {}} | {f"state[{name!r}]": name for name in state}
        roots |= {f"inputs[{at}]": name for at, name in enumerate(names)}
        leaves, fixed = [copy_if_mutable(x, {id(y): y for y in tensors}) for _, x in paths], [*inner.values()]
        fixed += state.values()
        return cls(reference, tensors, names, leaves, structure, state, fixed, roots, given_as, None, (), wide_buffers)

    @property
    def has_arrays(self) -> bool:
        return any(isinstance(x, np.ndarray) for x in self.given_as.values())

    def with_closed_over(self, tensors: Sequence[Tensor]) -> Arguments:
        """Return the arguments with more inputs: tensors that the reference reads from elsewhere."""
        tensors, names = [x for x in tensors if not any(x is y for y in self.tensors)], list(self.names)
        for x in tensors:
            names.append((name := _name_in(self.reference, x)) + f"_{len(names)}" * (name in names))
        more = {key: [*getattr(self, key), *tensors] for key in ("tensors", "fixed", "closed_over")}
        return replace(self, names=names, **more)  # type: ignore[arg-type]

    def name_of(self, place: str) -> str:
        """Return a place such as `args[0].mean` under the user's name for that argument."""
        return next(name + place.removeprefix(root) for root, name in self.roots.items() if place.startswith(root))

    def rebuilt(
        self, tensors: Sequence[Any], convert: Callable[[Any, Any], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
        """Return the args, the kwargs and the module's state, with `tensors` in the places of the example's.

        `convert` takes one of the tensors and the argument that it stands for, and returns what is passed.
        """
        own = {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}
        passed = {id(x): convert(own[id(x)], self.given_as.get(id(x), x)) for x in self.leaves if id(x) in own}
        leaves = [passed[id(x)] if id(x) in passed else copy_if_mutable(x, own) for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return args, kwargs, {name: own[id(x)] for name, x in self.state.items()}

    def call(self, function: Function, tensors: Sequence[Any]) -> Called:
        """Call the reference or a kernel on these tensors. A module runs as a copy, so the caller's stays as it is."""
        is_reference, converted = function is self.reference, []

        def convert(x: Tensor, given: Any) -> Any:
            passed: Any = _as_complex(x) if "complex" in str(given.dtype) else x
            takes_arrays = self.takes_arrays if is_reference else None
            if isinstance(given, np.ndarray) if takes_arrays is None else takes_arrays:
                passed = FollowedArray(passed) if is_followed() else to_array(passed)
            converted.extend([id(passed)] * (passed is not x))
            return passed

        args, kwargs, state = self.rebuilt(tensors, convert)
        before, own = held(args, kwargs, state, tensors, (*converted,)), state_of(function)
        swaps = dict(zip(map(id, self.closed_over), tensors[len(tensors) - len(self.closed_over) :], strict=True))
        if isinstance(module := module_of(function), torch.jit.ScriptModule):
            raise BadInput("A TorchScript module cannot be given other parameters. Wrap its call in a function.")
        if module is not None:
            wide = () if is_reference else self.wide_buffers
            given = state | {name: state_of(self.reference)[name][1].to(own[name][1], copy=True) for name in wide}
            function = copied(function, swaps | {id(own[name][1]): x for name, x in given.items() if name in own})
        with _Swapping(swaps) if swaps and is_reference else nullcontext():
            returned = function(*args, **kwargs)
        left = {name: x for name, (_, x) in state_of(function).items()}
        state |= {name: x for name, x in left.items() if name in state}
        return Called(returned, before, before | held(args, kwargs, state, tensors, (*converted,)), left)


class Called(NamedTuple):
    returned: Any
    before: Held  # what the arguments held
    after: Held
    state: dict[str, Tensor]  # all that a module holds afterwards


class _Swapping(TorchFunctionMode):
    """Hands each torch function other tensors, in place of those with these `id`s."""

    def __init__(self, swaps: dict[int, Tensor]) -> None:
        self.swaps = swaps

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: self.swaps.get(id(x), x), (args, kwargs or {}))
        return function(*args, **kwargs)


def is_followed() -> bool:
    """Return whether the budget is running the current code."""
    return isinstance(_get_current_dispatch_mode(), Following)


def _as_real_tensor(x: Any) -> Any:
    """Return an array of numbers as a tensor, and complex numbers as pairs. Anything else stays as it is."""
    x = to_tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biufcV" and not x.dtype.names else x
    return torch.view_as_real(x.resolve_conj()) if isinstance(x, Tensor) and x.is_complex() else x


def _as_complex(pairs: Tensor) -> Tensor:
    is_aligned = pairs.is_contiguous() and not pairs.storage_offset() % 2
    return torch.view_as_complex(pairs if is_aligned else pairs.clone(memory_format=torch.contiguous_format))


def _name_in(function: Any, x: Tensor) -> str:
    """Return the name under which a function or a module holds a tensor."""
    scope = {name: y for name, (_, y) in state_of(function).items()} | getattr(function, "keywords", {})
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(getattr(function, "func", function))
        scope |= {**variables.globals, **variables.nonlocals}
    found = (name + place for name, y in scope.items() for place, z in {"": y, **tensors_within(y)}.items() if z is x)
    return next(found, "parameter")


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
    for name in (name for name in ours if name in theirs and not ours[name][1].is_complex()):
        x, own = ours[name][1], theirs[name][1]
        if x.shape != own.shape:
            raise BadInput(
                f"{name} has the shape {tuple(x.shape)} in the reference, and {tuple(own.shape)} in the kernel."
            )
        if id(x) not in placed:
            placed[id(x)] = x.detach().to(own.device, own.dtype).requires_grad_(x.requires_grad)
        state[name] = placed[id(x)]
    return state


def narrowed_buffers(reference: Function, kernel: Function | None) -> list[list[str]]:
    """Return the reference's buffers that the kernel's dtype for them would round, grouped by their last names."""
    theirs, groups = state_of(kernel) if kernel is not None else {}, dict[str, list[str]]()
    for name, (_, x) in state_of(reference).items():
        is_buffer = name in theirs and x.is_floating_point() and not isinstance(x, torch.nn.Parameter)
        if is_buffer and not x.to(theirs[name][1].dtype).to(x.dtype).equal(x):
            groups.setdefault(name.rpartition(".")[2], []).append(name)
    return list(groups.values())


def flat_results(returned: Any) -> dict[str, Any]:
    """Return a function's nested results as one dict, by name.

    A tuple counts as a list, a dict's order does not count, and None is no result.
    """
    if is_dataclass(returned) and not isinstance(returned, Mapping):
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
        return y.tensor if isinstance(y, FollowedArray) else to_tensor(y)
    return torch.tensor(y) if isinstance(y, int | float) else y
