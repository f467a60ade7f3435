"""Where in a program a call was made: its module and its source line."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
from torch.utils.weak import WeakIdKeyDictionary

OWN_CODE = f"{Path(__file__).parents[1]}/"
_PLUMBING = (f"{Path(torch.__file__).parent}/", OWN_CODE, "<frozen ")
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_STACK_DEPTH = 8
_KEY_DEPTH = 3  # outside any module, a helper function's callers tell its uses apart


@dataclass(frozen=True)
class Place:
    module: str | None = None  # as in `named_modules`
    source: str | None = None  # file:line
    stack: tuple[str, ...] = ()  # from `source` outward
    entry: str | None = None  # in an msprobe dump

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.module, self.entry, self.source)))


def source_line(file: str, line: int | str, home: Path | None = None) -> str:
    """An installed package is named from its own folder, and the user's code from `home`."""
    for folder in ("/site-packages/", "/dist-packages/"):
        file = file.rpartition(folder)[2]
    return f"{file.removeprefix(f'{home}/') if home else file}:{line}"


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _of_the_program(frames: Iterable[FrameType]) -> Iterator[FrameType]:
    return (f for f in frames if not f.f_code.co_filename.startswith(_PLUMBING) and not _is_torch_npu(f))


def _is_torch_npu(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] == "torch_npu"


def is_own_work(frame: FrameType) -> bool:
    """Whether npu_kit made the call, for a reference or as a step of an emulated kernel."""
    files = (f.f_code.co_filename for f in _outward(frame))
    outside = (file for file in files if not file.startswith((_PLUMBING[0], f"{OWN_CODE}capture/")))
    return next(outside, "").startswith(OWN_CODE)


class Places:
    """Modules are found on the stack. Hooks would do too, but torch takes other kernels for a module with hooks."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()  # module -> its name, and a number that tells models apart
        self._home = Path.cwd()
        self._numbers = itertools.count(1)

    def key(self, frame: FrameType) -> Hashable:
        """Equal for calls at the same place, and quick."""
        module = self._module(frame)
        lines = itertools.islice(_of_the_program(_outward(frame)), 1 if module else _KEY_DEPTH)
        return module, *((f.f_code.co_filename, f.f_lineno) for f in lines)

    def place(self, frame: FrameType) -> Place:
        frames = itertools.islice(_of_the_program(_outward(frame)), _STACK_DEPTH)
        stack = tuple(source_line(f.f_code.co_filename, f.f_lineno, self._home) for f in frames)
        module = self._module(frame)
        return Place(module[0] if module else None, stack[0] if stack else None, stack)

    def _module(self, frame: FrameType) -> tuple[str, int] | None:
        inner = next((f.f_locals["self"] for f in _outward(frame) if f.f_code is _MODULE_CALL), None)
        if inner is None:
            return None
        if inner not in self._known:
            callers = [f.f_locals.get("self") for f in _outward(frame) if f.f_code.co_name in ("_call_impl", "forward")]
            for caller in reversed(callers):
                if isinstance(caller, torch.nn.Module) and caller not in self._known:
                    self._learn(caller)
        return self._known[inner]

    def _learn(self, model: torch.nn.Module) -> None:
        # Without a number, `nn.Softmax()(x)` in a loop is one place.
        number = 0 if next(model.parameters(), None) is None else next(self._numbers)
        for name, module in model.named_modules():
            self._known.setdefault(module, (name or type(module).__name__, number))
