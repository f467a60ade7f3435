"""Find where in a program a call was made: its module and its source line."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from weakref import finalize

import torch
from torch.nn import Module

MAX_SITES = 20_000  # further places count as one
_OWN_CODE, _TORCH = f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/"
_STACK_DEPTH = 8
_KEY_DEPTH = 3  # outside any module, a helper function's callers tell its uses apart
_NODES = 2**17  # autograd nodes whose place is remembered


@dataclass(frozen=True)
class Place:
    """Where a call was made."""

    module: str | None = None  # as in `named_modules`
    source: str | None = None  # file:line
    stack: tuple[str, ...] = ()  # from `source` outward
    entry: str | None = None  # in an msprobe dump
    node: str | None = None  # of autograd, in a backward pass. The rest is then the forward call's

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.module, self.entry, self.source, self.node)))


@dataclass(frozen=True, eq=False)
class Site:
    """A place that is compared by identity, for use as a key. Two models at one line have a site each."""

    place: Place


_UNKNOWN = Site(Place())


class _Frame(Enum):
    PROGRAM = auto()
    PLUMBING = auto()
    OWN_WORK = auto()  # a reference, or a step of an emulated kernel
    MODULE = auto()
    ENGINE = auto()


@lru_cache(maxsize=2**14)
def _kind_by_name(file: str, function: str) -> _Frame:
    if file.startswith(_OWN_CODE):
        return _Frame.PLUMBING if file.startswith(f"{_OWN_CODE}capture/") else _Frame.OWN_WORK
    if file.startswith(_TORCH):
        return {"_call_impl": _Frame.MODULE, "_engine_run_backward": _Frame.ENGINE}.get(function, _Frame.PLUMBING)
    is_plumbing = file.startswith("<frozen ") or "/torch_npu/" in file or function == "__torch_dispatch__"
    return _Frame.PLUMBING if is_plumbing else _Frame.PROGRAM


def _kind(code: CodeType) -> _Frame:
    return _kind_by_name(code.co_filename, code.co_name)


def source_line(file: str, line: int | str, home: Path | None = None) -> str:
    """Return `file:line`, with an installed file named from its package's folder, and a user's file from `home`."""
    for folder in ("/site-packages/", "/dist-packages/"):
        file = file.rpartition(folder)[2]
    return f"{file.removeprefix(f'{home}/') if home else file}:{line}"


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


class Places:
    """The sites of a program's calls, found by reading the Python stack.

    Module hooks would find the modules too, but torch takes other kernels for a module with hooks. `on_model` is called
    with each outermost module when it is first seen.
    """

    def __init__(self, on_model: Callable[[Module], None] = lambda model: None) -> None:
        self._modules: dict[int, tuple[str, int] | None] = {}  # by `id`: its name, and a number that tells models apart
        self._sites: dict[Hashable, Site] = {}
        self._of_nodes: dict[int, tuple[int, Site | None]] = {}
        self._home, self._numbers, self._on_model = Path.cwd(), itertools.count(1), on_model

    def site(self, frame: FrameType) -> tuple[Site | None, Any]:
        """Return the site of the call in this frame, or None for npu_kit's own work.

        The second result is the autograd node, if a node and not the program made the call.
        """
        module, lines, node = None, [], torch._C._current_autograd_node()
        number = None if node is None else node._sequence_nr()
        known, of_node = self._of_nodes.get((number or 0) % _NODES, (-1, None))
        for each in _outward(frame):
            kind = _kind(each.f_code)
            if kind is _Frame.PROGRAM:
                lines.append((each.f_code.co_filename, each.f_lineno))
            elif kind is _Frame.MODULE:
                module = module or self._module(each)
            elif kind is _Frame.OWN_WORK and not lines:
                return None, None
            elif kind is _Frame.ENGINE and (module or lines or known == number):
                break
            if module and lines:
                break
        if not module and known == number:
            return of_node, node
        key = module, *lines[: 1 if module else _KEY_DEPTH]
        if key not in self._sites and len(self._sites) < MAX_SITES:
            self._sites[key] = Site(self._place(frame, module))
        return self._sites.get(key, _UNKNOWN), None if module else node

    def has_new_node(self) -> bool:
        """Return whether autograd's latest node has no site yet.

        Autograd makes a call's node before the call reaches a kernel, so such a node belongs to the current call.
        """
        number = torch._C._autograd._get_sequence_nr() - 1
        return self._of_nodes.get(number % _NODES, (None,))[0] != number

    def note_node(self, site: Site | None) -> None:
        """Remember the site of autograd's latest node, so that its backward calls can be traced to it."""
        if self.has_new_node():
            number = torch._C._autograd._get_sequence_nr() - 1
            self._of_nodes[number % _NODES] = number, site

    def _place(self, frame: FrameType, module: tuple[str, int] | None) -> Place:
        frames = itertools.islice((f for f in _outward(frame) if _kind(f.f_code) is _Frame.PROGRAM), _STACK_DEPTH)
        stack = tuple(source_line(f.f_code.co_filename, f.f_lineno, self._home) for f in frames)
        return Place(module[0] if module else None, stack[0] if stack else None, stack)

    def _module(self, frame: FrameType) -> tuple[str, int] | None:
        inner = frame.f_locals["self"]
        if id(inner) not in self._modules:
            callers = [f.f_locals.get("self") for f in _outward(frame) if f.f_code.co_name in ("_call_impl", "forward")]
            modules = [caller for caller in reversed(callers) if isinstance(caller, Module)]
            for caller in (caller for caller in modules if id(caller) not in self._modules):
                self._learn(caller, is_inside=caller is not modules[0])
        return self._modules[id(inner)]

    def _learn(self, model: Module, *, is_inside: bool) -> None:
        """Note the name of each module of a model.

        A module without parameters that a model calls, but does not hold, counts as a function of its caller.
        """
        # Without a number, `nn.Softmax()(x)` in a loop is one place.
        number = 0 if next(model.parameters(), None) is None else next(self._numbers)
        for name, module in model.named_modules():
            if id(module) not in self._modules:
                self._modules[id(module)] = (name or type(module).__name__, number) if number or not is_inside else None
                finalize(module, self._modules.pop, id(module), None)
        self._on_model(model)
