"""Expand a grid file into its cases. docs/grids.md describes the format."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from yaml import Node, ScalarNode, SequenceNode

from npu_kit.ascend.fused import VARIANTS
from npu_kit.cases.case import Case
from npu_kit.errors import BadInput, unknown
from npu_kit.grids.grid_file import GridFile, is_null
from npu_kit.ops import CATALOGUE, find_op

MAX_CASES = 1_000_000
_VARIANTS = ("torch", "fused", *VARIANTS)
_OF_A_REFERENCE = ("reference", "example")
_RANGE = re.compile(r"(-?\d{1,18})\s*\.\.\s*(-?\d{1,18})")
_NUMBER = re.compile(r"[-+]?([\d_]*\.?\d+\.?(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)

Pairs = dict[str, tuple[Node, Node]]


def read_grid(path: Path, check_device: Callable[[str], object] = str) -> Iterator[Case]:
    """Return a grid file's cases in order. Every key and single value is checked before the first case is made."""
    file = GridFile(path)
    top = file.pairs(file.root, "`grids` and `defaults`")
    for name, (key, _) in top.items():
        if name not in ("defaults", "grids"):
            raise file.error(key, unknown("key at the top of a grid file", key.value, ("defaults", "grids")))
    if "grids" not in top or is_null(top["grids"][1]) or not file.items(top["grids"][1]):
        raise file.error(file.root, "The file holds no case. It needs a list `grids`, each with an `op`.")
    defaults = file.pairs(top["defaults"][1], "the defaults") if "defaults" in top else {}
    grids, total = [], 0
    for node in file.items(top["grids"][1]):
        grids.append(_Grid(file, node, defaults))
        if (total := total + grids[-1].size) > MAX_CASES:
            raise file.error(
                node,
                f"With this grid there are {total:,} cases. The limit is {MAX_CASES:,}. Shorten a list, or split the "
                "file.",
            )
    defaults = {name: pair for name, pair in defaults.items() if name not in _OF_A_REFERENCE}
    _check_keys(file, defaults, [op for grid in grids for op in grid.ops])
    checked: set[tuple[str, str, str]] = set()
    for grid in grids:
        grid.check_values(check_device, checked)
    return itertools.chain.from_iterable(grid.cases() for grid in grids)


def _check_keys(file: GridFile, pairs: Pairs, ops: list[str]) -> None:
    """Raise `BadInput` for a key that none of the ops has. An op ignores the keys that only other ops have."""
    distinct = dict.fromkeys(ops)
    known = dict.fromkeys(key for op in distinct for key in Case.keys(find_op(op)))
    for name, (key, _) in pairs.items():
        if name not in known:
            raise file.error(key, unknown(f"key for {', '.join(distinct)}", key.value, known))


class _Grid:
    """One entry of `grids`: an axis for each key."""

    def __init__(self, file: GridFile, node: Node, defaults: Pairs) -> None:
        self.file, self.node = file, node
        own = file.pairs(node, "a grid")
        self.nodes = {name: value for name, (_, value) in (defaults | own).items()}
        own = {name: pair for name, pair in own.items() if name not in _OF_A_REFERENCE}
        self._name_reference_as_op()
        if "op" not in self.nodes or is_null(self.nodes["op"]):
            for name, (key, _) in own.items():
                if "Did you mean" in str(misspelt := unknown("key", key.value, ["op"])) and name != "op":
                    raise file.error(key, misspelt)
            raise file.error(node, "This grid has no `op`, and no `reference`. Add a line such as `op: gelu`.")
        self.axes = {name: self._axis(name, value) for name, value in self.nodes.items()}
        self.ops = [self._op(item) for item in self.axes.pop("op")]
        _check_keys(file, own, self.ops)
        sizes = {op: math.prod(map(len, self._axes_of(op).values())) for op in dict.fromkeys(self.ops)}
        self.size = sum(sizes[op] for op in self.ops)

    def _name_reference_as_op(self) -> None:
        """Replace the keys `reference` and `example` by an `op` that a worker can import.

        That op is named `module:reference(module:example)`.
        """
        reference, example = (self.nodes.pop(name, None) for name in _OF_A_REFERENCE)
        if reference is None and example is None:
            return
        if reference is None or "op" in self.nodes:
            raise self.file.error(
                self.node,
                "A grid has an `op` or a `reference`, but not both. An `example` goes only with a `reference`.",
            )
        examples = [f"({self._value(item)})" for item in self.file.items(example)] if example else [""]
        names = [
            ScalarNode("tag:yaml.org,2002:str", f"{self._value(item)}{given}", item.start_mark, item.end_mark)
            for item in self.file.items(reference)
            for given in examples
        ]
        self.nodes["op"] = SequenceNode("tag:yaml.org,2002:seq", names, reference.start_mark, reference.end_mark)

    def _op(self, item: Node | int) -> str:
        name = str(self._value(item))
        with self.file.at(item if isinstance(item, Node) else self.nodes["op"]):
            if find_op(name).name not in CATALOGUE and ":" not in name:
                raise BadInput(f"Name your own op as module:name, so that a worker can import it, not as {name!r}.")
        return name

    def _axis(self, name: str, node: Node) -> Sequence[Node | int]:
        if isinstance(node, ScalarNode) and (ends := _RANGE.fullmatch(node.value)):
            axis: Sequence[Node | int] = range(int(ends[1]), int(ends[2]) + 1)
        else:
            axis = self.file.items(node)
            numbers = (isinstance(item, ScalarNode) and _NUMBER.fullmatch(item.value) for item in axis)
            if isinstance(node, SequenceNode) and name in ("shape", "values", "absent") and all(numbers):
                return [node]
        if not axis:
            raise self.file.error(
                node, f"The axis {name!r} is empty, so this grid would hold no case. Give it a value, or remove it."
            )
        return axis

    def _axes_of(self, op: str) -> dict[str, Sequence[Node | int]]:
        known = Case.keys(find_op(op))
        return {name: axis for name, axis in self.axes.items() if name in known}

    def _value(self, item: Node | int) -> Any:
        return self.file.data(item) if isinstance(item, Node) else item

    def check_values(self, check_device: Callable[[str], object], checked: set[tuple[str, str, str]]) -> None:
        """Check each value of each axis alone. `checked` collects the values seen, so that none is checked twice."""
        for op in dict.fromkeys(self.ops):
            for name, axis in self._axes_of(op).items():
                for item in (axis[0], axis[-1]) if isinstance(axis, range) else axis:
                    value = self._value(item)
                    if (op, name, repr(value)) in checked:
                        continue
                    checked.add((op, name, repr(value)))
                    with self.file.at(item if isinstance(item, Node) else self.nodes[name]):
                        case = Case.parse_for_tensors(op, **{name: value})
                        if case.variant and case.variant not in _VARIANTS:
                            raise unknown("variant", value, _VARIANTS)
                        if name == "device":
                            check_device(case.device)

    def cases(self) -> Iterator[Case]:
        for op in self.ops:
            axes = {name: list(map(self._value, axis)) for name, axis in self._axes_of(op).items()}
            for values in itertools.product(*axes.values()):
                keywords = dict(zip(axes, values, strict=True))
                try:
                    yield Case.parse(op, **keywords)
                except BadInput as error:
                    case = Case.parse_for_tensors(op, **keywords)
                    raise self.file.error(self.node, f"{error} The case is: {case}.") from None
