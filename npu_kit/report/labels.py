"""Short names that tell the results of an overlay apart."""

import ast
import dis
import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from textwrap import shorten
from typing import Any

from npu_kit.judging.result import Result


def _source_of(function: Any) -> str:
    """Return a lambda's source text to name it by, or else its line. Another lambda may share that line."""
    code = function.__code__
    with suppress(OSError, SyntaxError):
        for node in ast.walk(ast.parse("".join(inspect.findsource(function)[0]))):
            if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
                own = compile(ast.Expression(node), "", "eval").co_consts[0]
                if inspect.iscode(own) and _words(own) == _words(code):
                    return shorten(ast.unparse(node), 48, placeholder=" …")
    return f"the lambda of line {code.co_firstlineno}"


def _words(code: Any) -> tuple[Any, ...]:
    """Return the names, constants and operators of compiled code.

    They identify a lambda better than its bytecode, which depends on the code around it.
    """
    operators = [step.argrepr or step.opname for step in dis.get_instructions(code) if "ARY_" in step.opname]
    return {*code.co_names, *code.co_freevars}, code.co_consts, operators


def _kernel_of(result: Result, *, in_full: bool) -> str:
    name, kernel = result.case.get("kernel", "the device's kernel"), result.launch and result.launch.case.kernel
    if isinstance(kernel, partial):
        settings = ", ".join([*map(repr, kernel.args), *(f"{key}={value!r}" for key, value in kernel.keywords.items())])
        return f"{getattr(kernel.func, '__name__', 'partial')}({shorten(settings, 40, placeholder='…')})"
    if name.endswith("<lambda>") and inspect.isfunction(kernel):
        return _source_of(kernel)
    return name if in_full else name.rpartition(":")[2]


def _facts(result: Result, *, in_full: bool) -> dict[str, str]:
    variant = result.launch.case.variant if result.launch else result.case.get("variant", "default")
    return {key: f"{key}={value}" for key, value in result.case.items()} | {
        "dtype": result.case["dtype"],
        "device": result.environment["device"] + " (emulated)" * result.emulated,
        "kernel": _kernel_of(result, in_full=in_full),
        "variant": f"variant={variant}",
    }


def labels_of(results: Sequence[Result]) -> list[str]:
    """Return a label for each result, made of the facts in which the results differ."""
    for in_full in (False, True):
        facts = [_facts(result, in_full=in_full) for result in results]
        keys = dict.fromkeys(key for fact in facts for key in fact if len({other.get(key) for other in facts}) > 1)
        labels = [", ".join(fact.get(key, f"default {key}") for key in keys) for fact in facts]
        if len(set(labels)) == len(labels):
            return labels
    return [f"#{n} {label}".strip() for n, label in enumerate(labels, 1)]
