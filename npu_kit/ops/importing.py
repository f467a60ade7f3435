"""Import a user's kernel or op from `module:name`, find that name for a function, and intercept a function's calls."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from types import FunctionType
from typing import Any

from npu_kit.errors import BadInput


@contextmanager
def as_one_process() -> Iterator[None]:
    """End any child process that the user's code forks in the block, so that it does not go on as a second npu_kit."""
    process = os.getpid()
    try:
        yield
    finally:
        if os.getpid() != process:
            os._exit(0)


def migrated(stored: str) -> str:
    """Return a grid's kernel name or a notebook with today's name for the zoo. The release 8a00d13 stored another."""
    return stored.replace("npu_kit_zoo.", "npu_kit.zoo.")


@as_one_process()
def import_named(name: str) -> Any:
    """Import `module:name`, or raise `BadInput`. The working directory is searched first, as with `python -m`."""
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.append(here)  # for what the module imports later
    sys.path.insert(0, here)
    try:
        return pkgutil.resolve_name(migrated(name.strip()))
    except (Exception, SystemExit) as error:  # importing runs the user's module, which may raise anything
        hint = " Leave out the .py, and write / as a dot." if re.search(r"\.py\b|/", name) else ""
        raise BadInput(f"Cannot import {name!r} as module:name.{hint} {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(here)


def name_of(function: Any) -> str:
    """Return a function's `module:name`. It can be imported again only if it is at the top of an importable module."""
    module = getattr(function, "__module__", None) or type(function).__module__
    name = getattr(function, "__name__", type(function).__name__)
    is_top = getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name if is_top else getattr(function, '__qualname__', name)}"


def intercept(function: FunctionType, handler: Callable[[Any, Any, Any], Any]) -> Callable[[], None]:
    """Send each call of a function to `handler(original, args, kwargs)`, and return a function that undoes this.

    The function's own code is replaced, so that modules which have imported it by name are reached too.
    """
    code, defaults, attributes = function.__code__, function.__kwdefaults__, dict(vars(function))
    original = update_wrapper(
        FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__), function
    )
    original.__kwdefaults__, original.__dict__ = defaults, attributes  # type: ignore[attr-defined]
    cells, scope = "".join(f"c{at}, " for at in range(len(code.co_freevars))), dict[str, Any]()  # it must have as many
    entry = f"def entry(*args, _npu_kit, **kwargs): return _npu_kit(args, kwargs) if _npu_kit else ({cells})"
    exec(compile(f"def outer({cells}):\n {entry}\n return entry", __file__, "exec"), scope)
    function.__code__, function.__kwdefaults__ = (
        scope["outer"](*code.co_freevars).__code__,
        {"_npu_kit": partial(handler, original)},
    )
    function.__wrapped__ = original  # type: ignore[attr-defined]

    def undo() -> None:
        function.__code__, function.__kwdefaults__, function.__dict__ = code, defaults, attributes

    return undo
