"""Find the code that a result depends on: this package, and a user's modules with all that they import."""

import ast
import hashlib
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

import numpy as np
import torch

from npu_kit.grids.bundled import PACKAGE
from npu_kit.judging.known import known_issue_files

_INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
_CODE = (*all_suffixes(), ".cpp", ".cc", ".c", ".h", ".cu", ".cuh", ".asc")  # kernels may be compiled on import
_ACCOUNTED_FOR = {"npu_kit", "torch", "numpy", "__main__", *sys.stdlib_module_names}
_BY_NAME = re.compile(rb"importlib|pkgutil|__import__")
_LARGE = 2**24  # bytes: such a file is known by its size and time


def digest(*parts: object) -> str:
    """Return a short hash of the parts: of their bytes, or else of their `repr`."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return hashed.hexdigest()[:16]


def own_code() -> str:
    """Return a digest of this package's source. It does not depend on where the package is installed."""
    return digest(*(path.read_bytes() for path in sorted(PACKAGE.rglob("*")) if path.suffix in (".py", ".yml")))


def judging_code() -> str:
    """Return a digest of what every verdict depends on: this package, Python, NumPy and the known issues."""
    known = [path.read_bytes() for path in known_issue_files()]
    return digest(own_code(), sys.version_info[:2], np.__version__, *known)


class UserCode:
    """The modules that `names` such as `my_kernels:glu` reach, found from their import statements."""

    def __init__(self, names: Iterable[str]) -> None:
        self.files: dict[str, Path] = {}  # of modules that are not installed, by their path from sys.path
        self._installed: list[Path] = []
        named = {name.replace(":", ".").partition(".")[0] for name in names}
        waiting, seen = sorted(named), {name for name in _ACCOUNTED_FOR if not Path(f"{name}.py").exists()}
        while waiting:
            if (module := waiting.pop()) not in seen:
                seen.add(module)
                waiting += self._add(module, whole=module in named)

    def _add(self, module: str, *, whole: bool) -> list[str]:
        """Note the files of a module, and return the names of the modules that it imports.

        Of an installed library that is only imported, one file is noted. That is enough to show a new installation.
        """
        try:
            spec = importlib.util.find_spec(module)
        except (ImportError, ValueError):
            return []
        folders = [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []
        origin = [Path(spec.origin)] if spec and spec.origin and spec.has_location else []
        imported: list[str] = []
        for root in folders or origin:
            is_installed = any(root.is_relative_to(folder) for folder in _INSTALLED)
            files = origin if not folders or (is_installed and not whole) else _code_in(root)
            if is_installed:
                self._installed += files
            else:
                self.files |= {path.relative_to(root.parent).as_posix(): path for path in files}
                imported += [name for path in files if path.suffix == ".py" for name in _imports(path)]
        return imported

    @property
    def imports_by_name(self) -> bool:
        """Whether the code may import modules in a way that no import statement shows."""
        return any(_BY_NAME.search(path.read_bytes()) for path in self.files.values() if path.suffix == ".py")

    @property
    def file_names(self) -> set[str]:
        """The names under which `Loads` lists these files, both here and on a Ray node that they were sent to."""
        return {*self.files, *(_path_text(path, Path.cwd()) for path in self.files.values())}

    def digest(self) -> str:
        built = [*self._installed, *map(Path, sorted(torch.ops.loaded_libraries))]
        stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in built if path.exists()]
        return digest(stats, *(part for name, path in sorted(self.files.items()) for part in (name, path.read_bytes())))


class Loads:
    """A log of what users' code has loaded in this process, in any way: by name, by path, late, or as data.

    A module is loaded only once, so every later result is taken to depend on all of it.
    """

    def __init__(self) -> None:
        self.is_on, self._here = False, Path.cwd()
        self._files: dict[str, str | None] = {}
        self._libraries: set[str] = set()
        self._seen: set[str] = set()
        sys.addaudithook(self._on_audit_event)

    def so_far(self) -> dict[str, Any]:
        return {"files": dict(self._files), "libraries": sorted(self._libraries)}

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.is_on or event not in ("exec", "import", "open", "ctypes.dlopen"):
            return
        given = getattr(arguments[0], "co_filename", None) if event == "exec" else arguments[event == "import"]
        if isinstance(given, str | Path) and (name := os.path.abspath(given)) not in self._seen:  # noqa: PTH100
            path = Path(name)
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._seen.add(name)  # the code's own output
            elif event != "open" or name.endswith(_CODE) or path.is_relative_to(self._here):
                self._seen.add(name)
                self._add(path)

    def _add(self, path: Path) -> None:
        if home := next((folder for folder in _INSTALLED if path.is_relative_to(folder)), None):
            self._libraries |= {path.relative_to(home).parts[0].partition(".")[0]} - _ACCOUNTED_FOR
        elif not path.is_relative_to(PACKAGE) and "__pycache__" not in path.parts and path.is_file():
            self._files[_path_text(path, self._here)] = state_of(path)


def _path_text(path: Path, here: Path) -> str:
    """Return the path as text. It is relative to `here` if it lies below that, so that a project can move."""
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def state_of(path: Path) -> str | None:
    """Return a digest of a file's content, or of its size and time if it is large. Return None if it is unreadable."""
    with suppress(OSError):
        status = path.stat()
        return digest(path.read_bytes() if status.st_size < _LARGE else (status.st_size, status.st_mtime_ns))
    return None


def _code_in(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return sorted(path for path in files if path.name.endswith(_CODE) and path.is_file())


def _imports(path: Path) -> Iterator[str]:
    """Yield the top-level name of each module that a file imports, even inside a function."""
    with suppress(SyntaxError, ValueError):  # a broken file cannot be imported either
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
