"""Define the stand-in's ops by torch_npu's own schemas, and hand each call to the function that computes it."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_kit.ascend.emu.core import expect
from npu_kit.reading.reading import NotCovered

SCHEMAS = Path(__file__).with_suffix(".txt").read_text().splitlines()[1:]


def define(library: torch.library.Library, name: str, function: Callable[..., Any]) -> list[OpOverload]:
    """Define every overload of an op, and return them. An op that torch_npu lacks gets the function's signature."""
    schemas = [schema for schema in SCHEMAS if schema.startswith((f"{name}(", f"{name}."))]
    if not schemas:
        prototype: Any = lambda: None  # noqa: E731  # infer_schema takes only a plain function
        prototype.__signature__ = inspect.signature(function)
        schemas = [name + torch.library.infer_schema(prototype, mutates_args=())]
    for schema in schemas:
        library.define(schema)
    packet = getattr(getattr(torch.ops, library.ns), name)
    return [getattr(packet, overload) for overload in packet.overloads()]


def call(op: OpOverload, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` by name with the arguments that are not at their defaults. Raise if it cannot take one."""
    parameters, arguments = inspect.signature(function).parameters, op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    given = {
        name: value
        for name, value in (*zip((argument.name for argument in arguments), args, strict=False), *kwargs.items())
        if isinstance(value, Tensor) or name not in defaults or value != defaults[name]
    }
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    lacking = ", ".join(name for name in given if not (takes_any or name in parameters))
    expect(not lacking, f"the stand-in's {op._opname} does not compute a call with {lacking}")
    try:
        return function(**given)
    except NotCovered as reason:
        raise RuntimeError(f"the stand-in's {op._opname} does not compute a call with {reason} (emulated).") from None


def into_out(op: OpOverload, /, *args: Any, out: Any, **kwargs: Any) -> Any:
    """Run an op's `.out` overload by its default one. A result that is empty leaves its tensor as it was."""
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    results = op.overloadpacket.default(**{name: value for name, value in given.items() if name != "workspace"})
    if isinstance(out, Tensor):
        return out.resize_(results.shape).copy_(results)
    return tuple(own.copy_(y.reshape(own.shape)) if y.numel() else own for own, y in zip(out, results, strict=True))
