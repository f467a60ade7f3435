"""Write the source that gives a reproducer its kernel."""

import ast
import base64
import inspect
import io
import pickle
import sys
import textwrap
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from npu_kit.devices.base import Kernel
from npu_kit.ops.importing import import_named, name_of
from npu_kit.ops.own.example import Flat
from npu_kit.ops.own.parameters import ABSENT, with_options
from npu_kit.ops.own.primitive import AtenCall
from npu_kit.ops.own.program import state_of

_FLATTEN = """
def flat(results):
    if isinstance(results, dict):
        results = [results[key] for key in sorted(results, key=str)]
    if isinstance(results, (tuple, list)):
        return [y for part in results for y in flat(part)]
    if getattr(getattr(results, "dtype", None), "kind", "") == "V":  # bfloat16 in an array
        results = results.astype("float32")
    return [] if results is None else [torch.as_tensor(results)]

"""
_UNPICKLE = """
class Loader(pickle.Unpickler):
    def __init__(self, pickled, tensors):
        super().__init__(io.BytesIO(base64.b64decode(pickled)))
        self.tensors = tensors

    def persistent_load(self, index):
        return self.tensors[index]

"""


class Code(str):
    """Text that appears without quotes in the `repr` of a list or a dict."""

    __repr__ = str.__str__


def kernel_source(kernel: Kernel, named: object, names: list[str], options: dict[str, Any]) -> str:
    """Return source that defines `kernel`. `named` is the case's keyword, and `names` are the inputs' variables."""
    if isinstance(kernel, AtenCall):
        return kernel.source(names)
    return (
        _flat_kernel(kernel, named, names, options) if isinstance(kernel, Flat) else _function(kernel, named, "kernel")
    )


def _function(kernel: Kernel, named: object, variable: str) -> str:
    """Import a user's function, so that the script passes once it is mended. Copy in one of ours."""
    module, _, name = name_of(kernel).partition(":")
    imported = f"from {module} import {name} as {variable}\n"
    importable = getattr(sys.modules.get(module), name, None) is kernel and module != "__main__"
    if importable and not module.startswith(("npu_kit.devices", "npu_kit.ascend")):
        return imported
    if isinstance(named, str) and import_named(named) is kernel:  # such as a partial, or a compiled function
        return f"{variable} = pkgutil.resolve_name({named!r})\n"
    try:
        source, outer = textwrap.dedent(inspect.getsource(kernel)), inspect.getclosurevars(kernel)
    except (OSError, TypeError):
        source = ""
    if source.startswith("def "):
        names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        read = {key: value for key, value in (*outer.globals.items(), *outer.nonlocals.items()) if key in names}
        if all(map(inspect.ismodule, read.values())):
            modules = [
                f"import {m.__name__} as {key}\n" for key, m in read.items() if key not in ("torch", "torch_npu")
            ]
            return f"{''.join(modules)}\n{source}\n\n{variable} = {kernel.__name__}"
    return imported if importable else f"{variable} = ...  # put your kernel here: {name!r} cannot be imported\n"


def _flat_kernel(flat: Flat, named: object, names: list[str], options: dict[str, Any]) -> str:
    """Define `kernel` to call the user's kernel as it was called, and to return its results in one list."""
    options = {key: value if value == ABSENT else Code(f"options[{key!r}]") for key, value in options.items()}
    arguments = with_options(flat.op.arguments, flat.op.options, options, flat.function)
    args, kwargs, state = arguments.rebuilt(list(map(Code, names)), _as_given)
    args, kwargs = tree_map(_argument_source, (args, kwargs))
    if isinstance(flat.function, torch.nn.Module):
        own = {name: state_of(flat.function)[name][0] for name in state}
        state = {own[name]: x for name, x in state.items()}
        source, call = _module(flat.function), "torch.func.functional_call(function, state, args, kwargs)"
    else:
        own, source, call = {}, _function(flat.function, named, "function"), "function(*args, **kwargs)"
    renamed = {f"state[{name!r}]": f"state[{own[name]!r}]" for name in own}
    left = "".join(f", torch.as_tensor({renamed.get(place, place)})" for place in flat.op.places.values())
    given = {"args": args, "kwargs": kwargs, "state": state, "inputs": list(map(Code, names))}
    given = {name: value for name, value in given.items() if name in call + left}
    body = f"    {', '.join(given)} = {', '.join(map(repr, given.values()))}\n    return [*flat({call}){left}]"
    parameters = ", ".join(names) + ", /, **options" * bool(options)
    return f"{source}\n{_FLATTEN}{_UNPICKLE * ('Loader(' in body)}\ndef kernel({parameters}):\n{body}\n\n"


def _as_given(variable: Code, given: Any) -> Code:
    """Return source that turns a tensor back into the array or the complex tensor that the user gave."""
    source = f"torch.view_as_complex({variable})" if "complex" in str(given.dtype) else variable
    if isinstance(given, np.ndarray) and given.dtype.type.__module__ == "ml_dtypes":
        return Code(f"{source}.view(torch.int{8 * given.itemsize}).numpy().view(ml_dtypes.{given.dtype.name})")
    return Code(f"{source}.cpu().numpy()" if isinstance(given, np.ndarray) else source)


def _argument_source(x: Any) -> Any:
    """Return an argument as source. An object is pickled without its tensors, which are the script's variables."""
    if x is None or type(x) in (Code, bool, int, float, str, slice, torch.dtype):
        return x
    variables: list[Code] = []

    class Saver(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, Code):
                variables.append(part)
            return len(variables) - 1 if isinstance(part, Code) else None

    try:
        Saver(saved := io.BytesIO()).dump(x)
    except Exception:
        return f"put your {type(x).__name__} here: it cannot be pickled"
    return Code(f"Loader({base64.b64encode(saved.getvalue())!r}, {variables}).load()")


def _module(module: torch.nn.Module) -> str:
    """Pickle a module. Its class is then imported, so the script passes once that is mended."""
    try:
        torch.save(module, saved := io.BytesIO())
    except Exception:
        return f"function = ...  # put your {type(module).__name__} here: it cannot be pickled\n"
    pickled = base64.b64encode(saved.getvalue())
    return f"function = torch.load(io.BytesIO(base64.b64decode({pickled!r})), weights_only=False)\n"
