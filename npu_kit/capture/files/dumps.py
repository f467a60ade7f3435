"""Read the files of an msprobe dump as data: nothing in them is executed, and no name in them leads outside."""

import json
import pickle
import re
import stat
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.capture.places import Place, source_line
from npu_kit.errors import BadInput

_API_KEY = re.compile(r"(?P<library>\w+)\.(?P<name>.+)\.\d+\.forward")
_MODULE_KEY = re.compile(r"Module\.(?:(?P<path>.+)\.)?(?P<name>\w+)\.forward\.\d+")
_FRAME = re.compile(r"File (.+?), line (\d+),")


class Unreadable(Exception):
    """One entry of a dump cannot be read. The others may still be judged."""


@dataclass(frozen=True)
class Entry:
    """A forward call, with its backward pass if the dump has one."""

    key: str
    library: str  # Functional, Tensor, Torch, VF, NPU, ... or Module
    name: str  # of the function, or of the module's class
    forward: Any
    backward: Any


class Dump:
    """One dump.json, which holds one step of one rank. `root` is the folder that the user named."""

    def __init__(self, path: Path, root: Path) -> None:
        self._folder, self._root = path.parent, root.resolve()
        self._prefix = "".join(f"{part}/" for part in path.parent.relative_to(root).parts)
        try:
            content = json.loads(self._inside(path).read_bytes())
        except (OSError, ValueError, RecursionError, Unreadable) as error:
            raise BadInput(f"Cannot read {path} as JSON: {error}") from None
        if not isinstance(content, dict) or not isinstance(content.get("data"), dict):
            raise BadInput(f"{path} is no msprobe dump: it has no `data`. Name a dump.json that msprobe wrote.")
        self._data: dict[str, Any] = content["data"]
        self.statistics: dict[int, dict[str, Any]] = {}  # by the `id` of each placeholder that `values` made last

    def entries(self) -> list[Entry]:
        """Return the calls of functions, or of modules if the dump has no others.

        A module's entry repeats its calls.
        """
        for pattern in (_API_KEY, _MODULE_KEY):
            if matches := [match for key in self._data if (match := pattern.fullmatch(key))]:
                return [self._entry(match) for match in matches]
        return []

    def module_calls(self) -> Iterator[tuple[str, int, Entry]]:
        """Yield each call of a module, with the module's name and the number of its earlier calls."""
        counts = Counter[str]()
        for match in filter(None, map(_MODULE_KEY.fullmatch, self._data)):
            yield match["path"] or "", counts[match["path"]], self._entry(match)
            counts[match["path"]] += 1

    def saved_tensors(self, described: Any, slot: str = "") -> dict[str, tuple[torch.dtype, Callable[[], Tensor]]]:
        """Return the dtype of each saved tensor within a description, and a function that loads it, by its path."""
        if isinstance(described, dict) and "data_name" in described:
            like = self.values(described, load=False)
            return {slot or "0": (like.dtype, partial(self._tensor, described["data_name"], like))}
        parts = dict(enumerate(described)) if isinstance(described, list) else described
        found = (
            (self.saved_tensors(parts[at], f"{slot}.{at}".lstrip(".")) for at in parts) if type(parts) is dict else ()
        )
        return {path: each for tensors in found for path, each in tensors.items()}

    def _entry(self, match: re.Match[str]) -> Entry:
        key = match.string
        backward = self._data.get(".backward".join(key.rsplit(".forward", 1)))
        return Entry(key, key.partition(".")[0], match["name"], self._data[key], backward)

    def values(self, described: Any, *, load: bool) -> Any:
        """Build arguments from their description in dump.json.

        Without `load`, a tensor is a placeholder without values.
        """
        if isinstance(described, list):
            return [self.values(item, load=load) for item in described]
        if not isinstance(described, dict):
            return described
        if not isinstance(described.get("type"), str):
            return {key: self.values(item, load=load) for key, item in described.items()}
        if "shape" not in described:
            return dtype_named(described["value"]) if described["type"] == "torch.dtype" else described.get("value")
        placeholder = torch.empty(described["shape"], dtype=dtype_named(described["dtype"]), device="meta")
        if load:
            return self._tensor(described.get("data_name"), placeholder)
        self.statistics[id(placeholder)] = described
        return placeholder

    def _inside(self, path: Path) -> Path:
        """Return the resolved path. Raise `Unreadable` unless it is a plain file inside the dump."""
        resolved = path.resolve()
        if not resolved.is_relative_to(self._root):
            raise Unreadable(f"{path.name} leads outside the dump")
        if not stat.S_ISREG(resolved.stat().st_mode):
            raise Unreadable(f"{path.name} is no plain file")
        return resolved

    def _tensor(self, name: Any, like: Tensor) -> Tensor:
        """Load a saved tensor from the folder beside dump.json.

        The dump's own `dump_data_dir` is not used, since it names a folder on the machine that made the dump.
        """
        if not isinstance(name, str):
            raise Unreadable("one of its tensors was not saved")
        try:
            path = self._inside(self._folder / "dump_tensor_data" / name)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if path.suffix == ".npy":
                    found = torch.from_numpy(np.load(path, allow_pickle=False))
                else:
                    found = torch.load(path, map_location="cpu", weights_only=True)
        except Unreadable:
            raise
        except FileNotFoundError:
            raise Unreadable(f"{name} is missing") from None
        except pickle.UnpicklingError:
            raise Unreadable(f"{name} is damaged, or holds a pickle of more than a tensor") from None
        except Exception as error:  # a damaged archive raises errors of many kinds
            raise Unreadable(f"{name} is truncated or damaged ({type(error).__name__})") from None
        if not isinstance(found, Tensor) or found.is_meta or found.layout is not torch.strided:
            raise Unreadable(f"{name} holds no plain tensor")
        if found.shape != like.shape:
            raise Unreadable(f"{name} has the shape {tuple(found.shape)}, but dump.json says {tuple(like.shape)}")
        return found.detach().to(like.dtype)

    def _beside(self, name: str) -> dict[str, Any]:
        """Return a JSON file beside dump.json, or {} if it is unreadable. These files only name places."""
        try:
            return dict(json.loads(self._inside(self._folder / name).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError, Unreadable):
            return {}

    @cached_property
    def _parents(self) -> dict[str, Any]:
        return self._beside("construct.json")

    @cached_property
    def _stacks(self) -> dict[str, Any]:
        """The frames of each entry, from stack.json.

        That file maps a key to its frames, or a number to [keys, frames].
        """
        stacks: dict[str, Any] = {}
        for key, value in self._beside("stack.json").items():
            is_shared = isinstance(value, list) and len(value) == 2 and isinstance(value[0], list)
            stacks.update(dict.fromkeys(map(str, value[0]), value[1]) if is_shared else {key: value})
        return stacks

    def place(self, entry: Entry) -> Place:
        """Return the module and the source line of an entry, as far as the dump gives them."""
        frames = _FRAME.findall(str(self._stacks.get(entry.key)))
        stack = tuple(source_line(*frame) for frame in frames if not re.search("/(torch|torch_npu|msprobe)/", frame[0]))
        module = _MODULE_KEY.search(entry.key if entry.library == "Module" else str(self._parents.get(entry.key)))
        name = module and (module["path"] or module["name"])
        return Place(name, stack[0] if stack else None, stack[:8], self._prefix + entry.key)


def dtype_named(name: Any) -> torch.dtype:
    dtype = vars(torch).get(str(name).lower().removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise Unreadable(f"it names the unknown dtype {name!r}")
    return dtype
