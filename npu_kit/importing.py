"""Find a user's kernel or op from `module:name`, and spell it that way."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from npu_kit.errors import BadInput


def import_named(name: str) -> Any:
    """The module may lie in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name.strip())
    except Exception as error:  # importing runs the user's module, which may raise anything
        raise BadInput(f"Cannot import {name!r} as module:name. {type(error).__name__}: {error}") from error


def name_of(function: Any) -> str:
    """`module:name`, which imports again only for a function at the top of an importable module."""
    module = getattr(function, "__module__", None) or type(function).__module__
    name = getattr(function, "__name__", type(function).__name__)
    is_top = getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name if is_top else getattr(function, '__qualname__', name)}"
