"""A script that shows a failure to someone who has torch and the kernel, but not npu_kit."""

import ast
import base64
import inspect
import io
import math
import pickle
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from npu_kit.devices.base import Kernel
from npu_kit.devices.launch import Launch
from npu_kit.devices.placing import PREFILL, memory_for
from npu_kit.dtypes import bits_of
from npu_kit.judging.result import Result
from npu_kit.ops.importing import import_named, name_of
from npu_kit.ops.own.example import Flat
from npu_kit.ops.own.primitive import Spelled
from npu_kit.ops.own.program import state_of

Spell = Callable[[Tensor], str]
_TAKEN = {"kernel", "function", "flat", "device", "outputs", "grads", "index", "want", "torch", "inf", "nan"}
_TAKEN |= {"base64", "io", "json", "pickle", "pkgutil", "sys", "saved", "header", "data", "file"}
_FLATTEN = """
def flat(results):
    if isinstance(results, dict):
        results = [results[key] for key in sorted(results, key=str)]
    if isinstance(results, (tuple, list)):
        return [y for part in results for y in flat(part)]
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
_READ_SAVED = """
with open({path!r}, "rb") as file:  # a safetensors file
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    data = bytearray(file.read())


def saved(name, dtype):
    start, end = header[name]["data_offsets"]
    return torch.frombuffer(data[start:end], dtype=dtype).reshape(header[name]["shape"])

"""
_SPELLED_OUT = 512  # elements: more are given as bytes
PERIOD = 31  # a longer tensor that repeats itself after at most this many values is spelled by them
_MAX_LENGTH = 2**21  # characters, of a script in a report


def needs_npu_kit(result: Result) -> bool:
    """The emulator's kernels are part of it."""
    return result.emulated and "kernel" not in result.case


def _tensors(launch: Launch) -> list[Tensor]:
    return [x for x in (*launch.call.inputs, *(launch.call.grad_outputs or ())) if x is not None]


def elements_in(launch: Launch) -> int:
    return sum(x.numel() for x in _tensors(launch))


def fits_a_script(launch: Launch, max_length: float = _MAX_LENGTH) -> bool:
    return sum(_period_of(x) * x.element_size() for x in _tensors(launch)) < max_length * 3 / 4


def reproducer(result: Result, max_length: float = _MAX_LENGTH, *, saved: Path | None = None) -> str:
    """It ends in an AssertionError, or in the kernel's own error, while the fault is there.

    It reads large tensors from the call that was `saved`, if one was. Where torch alone cannot show the fault (the
    emulator's kernel, a call too large to spell), it is a line of npu_kit.
    """
    launch = result.launch
    if launch and not needs_npu_kit(result) and (saved or fits_a_script(launch, max_length)):
        body = "\n".join(_lines(result, launch, saved if elements_in(launch) > _SPELLED_OUT else None))
        return "\n".join([*_heading(result, launch, body), body, ""])
    if result.has_own_inputs and not saved:
        return "raise SystemExit('The call is too large for a page. `result.reproducer` is a script with it.')\n"
    line = f"nk.reopen({str(saved)!r})" if saved else result.as_python()
    return f"import npu_kit as nk\n\n{line}.raise_on_failure()\n"


def _heading(result: Result, launch: Launch, body: str) -> Iterator[str]:
    for text in filter(None, (result.title, result.cause, str(result.environment["versions"]))):
        yield from (f"# {line}" for line in textwrap.wrap("".join(c if c.isprintable() else " " for c in text), 110))
    yield from (
        f"import {module}" for module in ("base64", "io", "json", "pickle", "pkgutil", "sys") if f"{module}." in body
    )
    yield from ("from math import inf, nan", "", "import torch")
    yield from ["import torch_npu"] * (launch.backend.device.type == "npu")


def _lines(result: Result, launch: Launch, saved: Path | None) -> Iterator[str]:
    case, call = launch.case, launch.call
    yield from ['\nsys.path.insert(0, "")  # run this where the kernel can be imported'] * (case.kernel is not None)
    yield from [_READ_SAVED.format(path=str(saved))] * bool(saved)
    spell = _from_saved if saved else lambda key, x: _literal(x)
    names = [
        name if name.isidentifier() and name not in _TAKEN else f"input_{at}" for at, name in enumerate(call.names)
    ]
    kernel = launch.kernel
    source = kernel.source(names) if isinstance(kernel, Spelled) else None
    source = source or (
        _flat_kernel(kernel, case.kernel, names) if isinstance(kernel, Flat) else _kernel(kernel, case.kernel)
    )
    yield f"\n{source}\ndevice = {str(launch.backend.device)!r}"
    for name, own, x in zip(names, call.names, call.inputs, strict=True):
        role, written = launch.roles.get(own, "data"), own == case.overwritten or own in launch.reused
        if name != names[0] and case.setting_for("layout", own, role) == "shared" and call.could_share(x):
            yield f"{name} = {names[0]}.detach()"
        else:
            yield from _place(launch, name, own, role, x, partial(spell, f"input.{own}"), written=written)
    if case.form == "out":
        prefilled = torch.full(call.output_shapes[0], PREFILL, dtype=call.dtype)
        yield from _place(launch, "out", "out", "out", prefilled, _literal, written=True)
    variables = dict(zip((*call.names, "out"), (*names, "out"), strict=True))
    damage = result.evidence.observed.damage if result.evidence else []
    spoilt = [variables[each.tensor] for each in damage if not each.is_beside]
    body = [f"{name}_before = {name}.cpu().clone()" for name in spoilt] + list(
        _call(launch, names, bool(damage), spell)
    )
    for name in spoilt:
        body.append(f"assert torch.allclose({name}.cpu(), {name}_before, 0, 0, equal_nan=True), 'it overwrote {name}'")
    for name in (variables[each.tensor] for each in damage if each.is_beside):
        body += [f"{name}.fill_({-PREFILL})", f"assert ({name}_memory == {-PREFILL}).all(), 'written out of bounds'"]
    body += _checks(result, launch) if not damage else []
    if case.call_history:
        body = _with_history(body, launch, names)
    repeated = [f"for _ in range({10 * case.repeats}):", textwrap.indent("\n".join(body), "    ")]
    yield from ["", *(repeated if case.repeats > 1 else body), 'print("The fault does not show.")']


def _with_history(body: list[str], launch: Launch, names: list[str]) -> list[str]:
    """Another call comes first, or between the two passes. It has other values, as in `other_values`."""
    floats = [
        name for name, x in zip(names, launch.call.inputs, strict=True) if x is not None and x.is_floating_point()
    ]
    at = next(at for at, line in enumerate(body) if line.startswith("outputs = kernel("))
    other = "({0}.detach().float().flip(list(range({0}.dim()))) * 0.75).to({0}.dtype)"
    if launch.case.call_history == "same_memory":
        change = [f"with torch.no_grad(): {x}_real = {x}.clone(); {x}.copy_({other.format(x)})" for x in floats]
        restore = [f"with torch.no_grad(): {x}.copy_({x}_real)" for x in floats]
        return [*body[:at], *change, body[at], *restore, *body[at:]]
    others = ", ".join(f"{x}={other.format(x)}.requires_grad_({x}.requires_grad)" for x in floats)
    at, call = at + (launch.case.call_history == "interleaved"), body[at].removeprefix("outputs = ")
    return [*body[:at], f"(lambda {others}: {call})()", *body[at:]]


def _kernel(kernel: Kernel, named: object, variable: str = "kernel") -> str:
    """A user's kernel is imported, so that the script passes once it is mended. Ours are copied in."""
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


def _flat_kernel(flat: Flat, named: object, names: list[str]) -> str:
    """The user's kernel, called as it was and with its results in one list."""
    args, kwargs, state = flat.op.arguments.rebuilt(list(map(_Code, names)))
    args, kwargs = tree_map(_spelled_argument, (args, kwargs))
    if isinstance(flat.function, torch.nn.Module):
        own = {name: state_of(flat.function)[name][0] for name in state}
        state = {own[name]: x for name, x in state.items()}
        source, call = _module(flat.function), "torch.func.functional_call(function, state, args, kwargs)"
    else:
        own, source, call = {}, _kernel(flat.function, named, "function"), "function(*args, **kwargs)"
    renamed = {f"state[{name!r}]": f"state[{own[name]!r}]" for name in own}
    left = "".join(f", torch.as_tensor({renamed.get(place, place)})" for place in flat.op.places.values())
    given = {"args": args, "kwargs": kwargs, "state": state, "inputs": list(map(_Code, names))}
    given = {name: value for name, value in given.items() if name in call + left}
    body = f"    {', '.join(given)} = {', '.join(map(repr, given.values()))}\n    return [*flat({call}){left}]"
    return f"{source}\n{_FLATTEN}{_UNPICKLE * ('Loader(' in body)}\ndef kernel({', '.join(names)}):\n{body}\n\n"


def _spelled_argument(x: Any) -> Any:
    """An object is pickled without its tensors, which are the script's variables."""
    if x is None or type(x) in (_Code, bool, int, float, str, slice, torch.dtype):
        return x
    variables: list[_Code] = []

    class Saver(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, _Code):
                variables.append(part)
            return len(variables) - 1 if isinstance(part, _Code) else None

    try:
        Saver(saved := io.BytesIO()).dump(x)
    except Exception:
        return f"put your {type(x).__name__} here: it cannot be pickled"
    return _Code(f"Loader({base64.b64encode(saved.getvalue())!r}, {variables}).load()")


def _module(module: torch.nn.Module) -> str:
    """It is pickled, so its class is imported and the script passes once that is mended."""
    try:
        torch.save(module, saved := io.BytesIO())
    except Exception:
        return f"function = ...  # put your {type(module).__name__} here: it cannot be pickled\n"
    pickled = base64.b64encode(saved.getvalue())
    return f"function = torch.load(io.BytesIO(base64.b64decode({pickled!r})), weights_only=False)\n"


def _from_saved(key: str, x: Tensor) -> str:
    return f"saved({key!r}, {x.dtype})" if x.numel() else _literal(x)


def _period_of(x: Tensor) -> int:
    bits = bits_of(x.detach().reshape(-1).contiguous())
    return next((n for n in range(1, PERIOD + 1) if len(bits) > 2 * n and torch.equal(bits[n:], bits[:-n])), len(bits))


def _literal(x: Tensor) -> str:
    flat, period = x.detach().reshape(-1).contiguous(), _period_of(x)
    if period > _SPELLED_OUT:
        encoded = base64.b64encode(bits_of(flat).numpy().tobytes())
        spelled = f"torch.frombuffer(bytearray(base64.b64decode({encoded!r})), dtype={x.dtype})"
    else:  # nine digits bring back any float32
        numbers = (repr(float(f"{v:.9g}")) if x.is_floating_point() else repr(v) for v in flat[:period].tolist())
        spelled = f"torch.tensor([{', '.join(numbers)}], dtype={x.dtype})"
    if period < len(flat):
        spelled += f".repeat({math.ceil(len(flat) / period)})[:{len(flat)}]"
    return spelled if x.dim() == 1 else f"{spelled}.reshape({list(x.shape)})"


def _place(
    launch: Launch, variable: str, name: str, role: str, x: Tensor | None, spell: Spell, *, written: bool = False
) -> Iterator[str]:
    if x is None:
        yield f"{variable} = None"
        return
    layout, wanted = (launch.case.setting_for(key, name, role) for key in ("layout", "format"))
    view, gap = memory_for(x, layout, written=written, formatted=wanted is not None)
    if view is None:
        yield f"{variable} = {spell(x)}.to(device)"
    else:
        gap = gap if x.is_floating_point() else 0
        yield f"{variable}_memory = torch.full([{view.size}], {gap}, dtype={x.dtype}, device=device)"
        yield f"{variable} = {variable}_memory.as_strided{view.arguments}  # {layout or 'with room on both sides'}"
        once = "[:1]" if layout == "expanded" and x.dim() else ""
        yield f"{variable}{once}.copy_({spell(x[:1] if once else x)}{once})"
    if wanted is not None and launch.backend.device.type == "npu":
        yield f"{variable} = torch_npu.npu_format_cast({variable}, {wanted})"


class _Code(str):
    __repr__ = str.__str__


def _differentiated(launch: Launch) -> list[int]:
    call = launch.call
    floats = (at for at, x in enumerate(call.inputs) if x is not None and x.is_floating_point())
    return [at for at in floats if call.names[at] not in call.op.frozen]


def _call(launch: Launch, names: list[str], about_memory: bool, spell: Callable[..., str]) -> Iterator[str]:
    call, case = launch.call, launch.case
    floats = [names[at] for at in _differentiated(launch)]
    writes = case.overwritten or launch.reused
    backward = launch.differentiates and not (about_memory and writes)
    yield from (f"{name}.requires_grad_()" for name in floats if backward)
    inputs = [
        x if x is None else _Code(name + ".clone()" * (backward and own in (case.overwritten, *launch.reused)))
        for name, own, x in zip(names, call.names, call.inputs, strict=True)
    ]
    target = "out" if case.form == "out" else case.overwritten and names[call.names.index(case.overwritten)]
    arguments, keywords = launch.arguments(inputs, _Code(target))
    yield f"outputs = kernel({', '.join([*map(repr, arguments), *(f'{k}={v!r}' for k, v in keywords.items())])})"
    if target and not backward:
        yield f"outputs = [{target}]"
    elif call.op.written and not call.op.as_written:
        yield f"outputs = [{', '.join(names[call.names.index(name)] for name in call.op.written)}]"
    else:
        yield "outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]"
    if backward:
        seeded = [(at, grad) for at, grad in enumerate(call.grad_outputs or ()) if grad is not None]
        for at, grad in seeded:
            of = call.op.output_names[at]
            yield from _place(launch, f"upstream_{at}", f"grad {of}", "grad", grad, partial(spell, f"grad_output.{of}"))
        pairs = ", ".join(f"(outputs[{at}], upstream_{at})" for at, _ in seeded)
        yield f"ys, upstream = zip(*[(y, g.to(y)) for y, g in [{pairs}] if y.requires_grad])"
        yield f"grads = torch.autograd.grad(ys, [{', '.join(floats)}], upstream, materialize_grads=True)"


def _checks(result: Result, launch: Launch) -> Iterator[str]:
    call = launch.call
    floats = _differentiated(launch)
    if not result.evidence:
        dtypes = [dtype or call.inputs[0].dtype for dtype in call.output_dtypes]
        wanted = list(zip(call.output_shapes, dtypes, strict=True))
        yield f"assert [(tuple(y.shape), y.dtype) for y in outputs] == {wanted}"
    elif failing := result.evidence.assessment.failing:
        tensors = {name: f"outputs[{at}]" for at, name in enumerate(call.op.output_names)}
        tensors |= {f"grad {call.names[at]}": f"grads[{rank}]" for rank, at in enumerate(floats)}
        if failing[0].is_scaled and not failing[0].failed:
            yield from _scale_check(result, failing[0].name, tensors[failing[0].name])
            return
        yield "# `want` is the true value, from float64. `allowed` is what sound rounding can explain."
        yield from ["# Here it is what a typical element may be off by: too many exceed it."] * (not failing[0].failed)
        yield "for index, want, allowed in ["
        yield from (f"    {row}," for row in _expectations(result, failing[0].name))
        yield "]:"
        yield f"    got = {tensors[failing[0].name]}[index].item()"
        yield "    right = got == want or abs(got - want) <= allowed or (got != got and want != want)"
        yield f"    assert right, {failing[0].name!r} + f'{{list(index)}}: got {{got}}, want {{want}} +- {{allowed}}'"


def _scale_check(result: Result, name: str, variable: str) -> Iterator[str]:
    points, limit = result.points[name], result.figures[name].scale_limit
    usable = np.flatnonzero(points.telling)
    weights = points.want[usable] / (points.sigma[usable] ** 2 + points.ulp[usable] ** 2 / 12)
    rows = zip(
        map(tuple, points.index[usable].tolist()), (weights / (weights @ points.want[usable])).tolist(), strict=True
    )
    yield "# Weighted so, the true values, from float64, add up to 1."
    yield f"total = sum({variable}[index].item() * weight for index, weight in {list(rows)})"
    yield f"assert abs(total - 1) <= {limit:.3g}, {name!r} + f' is scaled by {{total}}'"


def _expectations(result: Result, name: str) -> list[tuple[Any, ...]]:
    figures, points = result.figures[name], result.points[name]
    statistical = points.ulp / 2 + (0 if figures.truncates else figures.rms_limit * points.sigma)
    allowed = points.allowed if figures.failed else statistical
    worst = [i for i in (-points.z).argsort(kind="stable") if points.z[i] or points.error[i] > allowed[i]]
    worst = [i for i in worst if not points.error[i] <= allowed[i]][:3]
    return [(tuple(points.index[i].tolist()), points.want[i].item(), float(f"{allowed[i]:.6g}")) for i in worst]
