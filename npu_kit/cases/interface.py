"""Find how a kernel takes its arguments, be it a function, a module, a built-in, a torch op or a `Function.apply`."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from npu_kit.errors import Unsupported

_NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class Interface:
    """The parameters of a kernel, and the way to pass them."""

    parameters: Mapping[str, Any] = field(default_factory=dict)  # name -> default
    takes_any_keyword: bool = False
    positions: int | None = None  # how many arguments it takes by position, if that is known
    by_position_only: bool = False
    bound: Mapping[str, Any] = field(default_factory=dict)  # by `functools.partial`
    writes: frozenset[int] = frozenset()  # the positions of the inputs that it declares it overwrites

    def options(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options to pass to the kernel.

        Raise `Unsupported` if it has no parameter for an option that is not at its default.
        """
        passed = {name: value for name, value in given.items() if self.takes_any_keyword or name in self.parameters}
        for name in given.keys() - passed.keys():
            if given[name] != defaults[name]:
                raise Unsupported(f"The kernel has no parameter {name!r}, so it cannot run a case that sets it.")
        return passed

    def bind(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the args and kwargs for the kernel. An absent input at the end is dropped if it has no parameter."""
        arguments, room = list(inputs), len(inputs) if self.positions is None else self.positions
        room = min([room, *(at for at, name in enumerate(self.parameters) if name in keywords and self.positions)])
        while arguments[room:] and arguments[-1] is None:
            arguments.pop()
        if not self.by_position_only:
            return arguments, dict(keywords)
        rest = [(keywords.get(name, default), default) for name, default in self.parameters.items()][len(arguments) :]
        while rest and not isinstance(rest[-1][0], torch.Tensor) and rest[-1][0] == rest[-1][1]:
            rest.pop()  # `backward` must return a gradient for each argument, and may not expect this one
        return arguments + [value for value, _ in rest], {}


def interface_of(kernel: Callable[..., Any]) -> Interface:
    """Return a kernel's interface, read from its schema, its signature or its docstring."""
    if isinstance(kernel, partial) and not kernel.args:
        inner = interface_of(kernel.func)
        return replace(inner, bound={**inner.bound, **kernel.keywords})
    kernel = getattr(kernel, "_opoverload", kernel)  # of `torch.library.custom_op`
    if isinstance(kernel, OpOverload | OpOverloadPacket):
        return _of_schemas([kernel._schema] if isinstance(kernel, OpOverload) else list(kernel._schemas.values()))
    if isinstance(owner := getattr(kernel, "__self__", None), type) and issubclass(owner, torch.autograd.Function):
        has_context = owner.setup_context is torch.autograd.Function.setup_context
        parameters = list(inspect.signature(owner.forward).parameters.values())[has_context:]
        return replace(_of_parameters(parameters), takes_any_keyword=False, by_position_only=True)
    try:
        signature = inspect.signature(kernel.forward if isinstance(kernel, torch.nn.Module) else kernel)
    except (TypeError, ValueError):
        return _of_docstring(kernel)
    return replace(_of_parameters(list(signature.parameters.values())), bound=getattr(kernel, "keywords", {}))


def _of_parameters(parameters: list[inspect.Parameter]) -> Interface:
    kinds = [p.kind for p in parameters]
    named = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    positions = None if inspect.Parameter.VAR_POSITIONAL in kinds else sum(k <= k.POSITIONAL_OR_KEYWORD for k in kinds)
    return Interface(named, inspect.Parameter.VAR_KEYWORD in kinds, positions)


def _of_schemas(schemas: list[Any]) -> Interface:
    arguments = [(at, argument) for schema in schemas for at, argument in enumerate(schema.arguments)]
    written = [at for at, a in arguments if a.alias_info and a.alias_info.is_write and not a.kwarg_only]
    positions = max(sum(not argument.kwarg_only for argument in schema.arguments) for schema in schemas)
    names = dict.fromkeys((a.name for _, a in arguments if a.name != "out" or len(schemas) == 1), _NO_DEFAULT)
    return Interface(names, positions=positions, writes=frozenset(written))


def _of_docstring(kernel: Callable[..., Any]) -> Interface:
    """Read the interface of a built-in, torch's or an extension's, which gives its parameters only in its docstring."""
    name = re.escape(getattr(kernel, "__name__", ""))
    signatures = re.findall(rf"^(?:\.\. function:: |\d+\. )?{name}\((.*)\)", kernel.__doc__ or "", re.MULTILINE)
    names = re.findall(r"(?:^|,)\s*(\w+)", ",".join(signatures))
    return Interface(dict.fromkeys(names, _NO_DEFAULT), takes_any_keyword=not signatures)


def has_no_backward(outputs: Sequence[torch.Tensor]) -> bool:
    """Return whether a step that led to these outputs has no derivative. torch would find that out by raising."""
    return any(map(is_placeholder, autograd_nodes(outputs)))


def autograd_nodes(outputs: Sequence[torch.Tensor], keep: Callable[[Any], bool] = lambda node: True) -> set[Any]:
    """Return the autograd nodes that lead to these outputs. The search stops at each node that `keep` refuses."""
    waiting, found = [y.grad_fn for y in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and keep(node):
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def is_placeholder(node: Any) -> bool:
    """Return whether an autograd node stands for a derivative that was never defined."""
    function, base = getattr(node, "_forward_cls", None), torch.autograd.Function
    if function is None:
        return node.name() in ("torch::autograd::NotImplemented", "torch::autograd::WarnNotImplemented")
    for name, custom in torch._library.custom_ops.OPDEFS.items() if "Generated" in function.__name__ else ():
        if function.__name__ == f"GeneratedBackwardFor_{name.replace('::', '_')}_default":
            return custom._backward_fn is None
    return function.backward is base.backward and function.vjp is base.vjp
