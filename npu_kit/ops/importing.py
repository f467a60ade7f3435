"""Find a user's kernel or op from `module:name`, and spell it that way."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu_kit.errors import BadInput


@contextmanager
def as_one_process() -> Iterator[None]:
    """A child that the user's code forks ends with that code, and does not go on as a second npu_kit."""
    process = os.getpid()
    try:
        yield
    finally:
        if os.getpid() != process:
            os._exit(0)


@as_one_process()
def import_named(name: str) -> Any:
    """A module in the working directory comes before an installed one, as with `python -m`."""
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.append(here)  # for what the module imports later
    sys.path.insert(0, here)
    try:
        return pkgutil.resolve_name(name.strip())
    except (Exception, SystemExit) as error:  # importing runs the user's module, which may raise anything
        hint = " Leave out the .py, and write / as a dot." if re.search(r"\.py\b|/", name) else ""
        raise BadInput(f"Cannot import {name!r} as module:name.{hint} {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(here)


def name_of(function: Any) -> str:
    """`module:name`, which imports again only for a function at the top of an importable module."""
    module = getattr(function, "__module__", None) or type(function).__module__
    name = getattr(function, "__name__", type(function).__name__)
    is_top = getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name if is_top else getattr(function, '__qualname__', name)}"
