"""Assemble a reproducer: the kernel, its tensors, the runner's own source, and the assertions that fail."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from npu_kit import graphs
from npu_kit.core import runner
from npu_kit.core.records import UPSTREAM, Kind, gradient_name
from npu_kit.devices.launch import Launch
from npu_kit.devices.placing import memory_for
from npu_kit.judging.result import Result
from npu_kit.reproducers.kernels import Code, kernel_source
from npu_kit.reproducers.tensors import READ_SAVED, WRITTEN_OUT, from_saved, literal, period_of

_RUNNER = {n: x for m in (graphs, runner) for n, x in vars(m).items() if getattr(x, "__module__", None) == m.__name__}
_MODULES = ("base64", "io", "json", "ml_dtypes", "pickle", "pkgutil", "sys")
_TAKEN = {*_RUNNER, *_MODULES, "kernel", "function", "flat", "call", "device", "outputs", "grads", "index", "want"}
_TAKEN |= {
    "allowed",
    "got",
    "right",
    "total",
    "torch",
    "inf",
    "nan",
    "saved",
    "header",
    "data",
    "file",
    "out",
    "options",
}
_MAX_LENGTH = 2**21  # characters, of a script in a report


def needs_npu_kit(result: Result) -> bool:
    """Return whether the kernel is the emulator's, and so a part of npu_kit."""
    return result.emulated and "kernel" not in result.case


def elements_in(launch: Launch) -> int:
    return sum(x.numel() for x in launch.call.tensors)


def fits_a_script(launch: Launch, max_length: float = _MAX_LENGTH) -> bool:
    return sum(period_of(x) * x.element_size() for x in launch.call.tensors) < max_length * 3 / 4


def reproducer(result: Result, max_length: float = _MAX_LENGTH, *, saved: Path | None = None) -> str:
    """Return a script that ends in an AssertionError, or in the kernel's own error, while the fault is there.

    It reads large tensors from the call that was `saved`, if one was. Where torch alone cannot show the fault (the
    emulator's kernel, a call too large to write out), the script is a line of npu_kit.
    """
    launch = result.launch
    if launch and not needs_npu_kit(result) and (saved or fits_a_script(launch, max_length)):
        body = "\n".join(_lines(result, launch, saved if elements_in(launch) > WRITTEN_OUT else None))
        return "\n".join([*_heading(result, launch, body), body, ""])
    if result.has_own_inputs and not saved:
        return "raise SystemExit('The call is too large for a page. `result.reproducer` is a script with it.')\n"
    line = f"nk.reopen({str(saved)!r})" if saved else result.as_python()
    return f"import npu_kit as nk\n\n{line}.raise_on_failure()\n"


def _heading(result: Result, launch: Launch, body: str) -> Iterator[str]:
    """Yield a comment that says what failed, and the imports."""
    for text in filter(None, (result.title, result.cause, str(result.environment["versions"]))):
        yield from (f"# {line}" for line in textwrap.wrap("".join(c if c.isprintable() else " " for c in text), 110))
    yield "from __future__ import annotations\n"
    yield from (f"import {module}" for module in _MODULES if f"{module}." in body)
    yield from ("from math import inf, nan", "", "import torch")
    yield from ["import torch_npu"] * (launch.backend.device.type == "npu")


def _lines(result: Result, launch: Launch, saved: Path | None) -> Iterator[str]:
    """Yield all that follows the imports."""
    case, call = launch.case, launch.call
    names = [
        name if name.isidentifier() and name not in _TAKEN else f"input_{at}" for at, name in enumerate(call.names)
    ]
    source = from_saved if saved else lambda key, x: literal(x)
    is_damage = any(i.kind is Kind.DAMAGE for i in result.evidence.observed.incidents) if result.evidence else False
    tensors, guards, operands = [], list[str](), [*names, "out"][: len(launch.operands)]
    for variable, (name, role, x, written) in zip(operands, launch.operands, strict=True):
        if x is None or launch.is_shared(name, role, x):
            tensors.append(f"{variable} = {'None' if x is None else f'{names[0]}.detach()'}")
            continue
        values = literal if role == "out" else partial(source, f"input.{name}")
        lines, guard = _place(launch, variable, (name, role, x, written), values, guarded=is_damage)
        tensors, guards = tensors + lines, guards + guard
    upstream = []
    for at, (name, g) in enumerate(zip(call.op.output_names, call.grad_outputs or (), strict=False)):
        upstream.append(Code("None" if g is None else f"upstream_{at}"))
        if g is not None and launch.differentiates:
            operand = gradient_name(name), "grad", g, False
            values, is_read_only = partial(source, f"grad_output.{name}"), UPSTREAM not in case.reuses
            lines, guard = _place(launch, upstream[-1], operand, values, guarded=is_damage and is_read_only)
            tensors, guards = tensors + lines, guards + guard
    checks = guards if is_damage else list(_checks(result, launch))
    body = "\n".join(
        [*_run(launch, operands, upstream if result.evidence or result.verdict == "error" else []), *checks]
    )

    yield from ['\nsys.path.insert(0, "")  # run this where the kernel can be imported'] * (case.kernel is not None)
    yield from [READ_SAVED.format(path=str(saved))] * bool(saved)
    yield from (f"\n\n{_source_of(name)}" for name in _used_by("\n".join([*tensors, body])))
    yield f"\n\n{kernel_source(launch.kernel, case.kernel, names, call.options)}"
    yield f"device = {str(launch.backend.device)!r}"
    yield from [*tensors, "", "", *_call(launch, operands), "", ""]
    yield from [*_call(launch.earlier, operands, "earlier_call"), "", ""] if launch.earlier else ()
    yield f"for _ in range({10 * case.repeats}):\n{textwrap.indent(body, '    ')}" if case.repeats > 1 else body
    yield 'print("The fault does not show.")'


@cache
def _source_of(name: str) -> str:
    return inspect.getsource(_RUNNER[name]).rstrip()


def _used_by(source: str) -> list[str]:
    """Return the runner's definitions that some source needs, directly or through each other."""
    used = [name for name in _RUNNER if re.search(rf"(?<![\w.]){name}[(.]", source)]
    used = [name for name in used if name != "partners" or "closed_over={" in source]  # else `run` never calls it
    missing = [_source_of(name) for name in used if _source_of(name) not in source]
    return _used_by("\n".join([source, *missing])) if missing else used


def _place(
    launch: Launch,
    variable: str,
    operand: tuple[str, str, Tensor, bool],
    values: Callable[[Tensor], str],
    guarded: bool,
) -> tuple[list[str], list[str]]:
    """Return the lines that put a tensor on the device, and the assertion that its memory stays as it should."""
    name, role, x, written = operand
    layout, wanted = (launch.case.setting_for(key, name, role) for key in ("layout", "format"))
    view, gap = memory_for(x, layout, written=written, formatted=wanted is not None)
    memory = f"{variable}_memory" if view else variable
    if view is None:
        lines = [f"{variable} = {values(x)}.to(device)"]
    else:
        lines = [f"{memory} = in_buffer({values(x)}, {view.size}, {view.arguments}, {gap}).to(device)"]
        lines += [f"{variable} = {memory}.as_strided{view.arguments}  # {layout or 'with room on both sides'}"]
    if wanted is not None and launch.backend.device.type == "npu":
        lines += [f"{variable} = torch_npu.npu_format_cast({variable}, {wanted})"]
    if not guarded or (written and not view):
        return lines, []
    outside, deed = (f", {view.arguments}", "wrote outside the bounds of") if written and view else ("", "overwrote")
    guard = f"assert not was_changed({memory}, {variable}_before{outside}), {f'it {deed} {name}'!r}"
    return [*lines, f"{variable}_before = {memory}.cpu().clone()"], [guard]


def _call(launch: Launch, operands: list[str], function: str = "call") -> Iterator[str]:
    """Yield the function that the runner calls, as `Launch.__call__` is."""
    variables = [
        None if x is None else Code(name) for name, (_, _, x, _) in zip(operands, launch.operands, strict=True)
    ]
    positional, keywords = launch.arguments(variables)
    called = f"kernel({', '.join([*map(repr, positional), *(f'{key}={value!r}' for key, value in keywords.items())])})"
    yield f"def {function}({', '.join(operands)}):"
    yield (
        f"    {called}\n    return {[variables[at] for at in launch.outputs_at]}"
        if launch.outputs_at
        else f"    return {called}"
    )


def _run(launch: Launch, operands: list[str], upstream: list[Code]) -> Iterator[str]:
    """Yield the call of the runner, with the launch's own options."""
    backward, history = bool(launch.differentiates and upstream), launch.case.call_history
    yield from (f"{operands[at]}.requires_grad_()" for at in launch.trained if backward)
    arguments = ["call", f"[{', '.join(operands)}]", *[f"lambda outputs: {upstream}"] * backward]
    arguments += [f"{key}={value!r}" for key, value in launch.options.items() if value]
    arguments += ["earlier=earlier_call"] * bool(launch.earlier)
    yield f"outputs, grads = {f'run_with_history({history!r}, ' if history else 'run('}{', '.join(arguments)})"


def _checks(result: Result, launch: Launch) -> Iterator[str]:
    """Yield the assertions that the results fail."""
    call = launch.call
    if not result.evidence:
        dtypes = [dtype or call.inputs[0].dtype for dtype in call.output_dtypes]
        wanted = list(zip(call.output_shapes, dtypes, strict=True))
        yield f"assert [(tuple(y.shape), y.dtype) for y in outputs] == {wanted}"
    elif failing := result.evidence.assessment.failing:
        at, outputs = call.result_names.index(failing[0].name), len(call.output_shapes)
        variable = f"outputs[{at}]" if at < outputs else f"grads[{at - outputs}]"
        if failing[0].is_scaled and not failing[0].failed:
            yield from _scale_check(result, failing[0].name, variable)
            return
        yield "# `want` is the true value, from float64. `allowed` is what sound rounding can explain."
        yield from ["# Here it is what a typical element may be off by: too many exceed it."] * (not failing[0].failed)
        yield "for index, want, allowed in ["
        yield from (f"    {row}," for row in _expectations(result, failing[0].name))
        yield "]:"
        yield f"    got = {variable}[index].item()"
        yield "    right = got == want or abs(got - want) <= allowed or (got != got and want != want)"
        yield f"    assert right, {failing[0].name!r} + f'{{list(index)}}: got {{got}}, want {{want}} +- {{allowed}}'"


def _scale_check(result: Result, name: str, variable: str) -> Iterator[str]:
    """Yield an assertion on the factor that a tensor's elements have in common."""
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
    """Return the index, the true value and the allowed error of the three worst elements."""
    figures, points = result.figures[name], result.points[name]
    statistical = points.ulp / 2 + (0 if figures.truncates else figures.rms_limit * points.sigma)
    allowed = points.allowed if figures.failed else statistical
    worst = [i for i in (-points.z).argsort(kind="stable") if points.z[i] or points.error[i] > allowed[i]]
    worst = [i for i in worst if not points.error[i] <= allowed[i]][:3]
    return [(tuple(points.index[i].tolist()), points.want[i].item(), float(f"{allowed[i]:.6g}")) for i in worst]
