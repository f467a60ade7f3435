"""Read a YAML or JSON file as nodes that know their line, and rejoin values such as `(4, 8)` that YAML splits."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yaml import CBaseLoader, MappingNode, Node, ScalarNode, SequenceNode
from yaml.composer import Composer

from npu_kit.cases.text_files import as_yaml, place_of, plain, read_text
from npu_kit.errors import BadInput

_MAX_ITEMS = 100_000  # in one value; aliases can make a small file hold billions
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d{0,30})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map", "int", "float", "bool", "null")}


class _Loader(Composer, CBaseLoader):
    """A loader that parses with libyaml, for speed, and composes in Python, so that deep nesting cannot crash it."""

    def __init__(self, text: str) -> None:
        CBaseLoader.__init__(self, text)
        Composer.__init__(self)


class GridFile:
    """The nodes of a grid file. Every error that comes from it names a line and a column."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._merged: dict[int, dict[str, tuple[Node, Node]]] = {}
        self.root = self._compose()

    def _compose(self) -> Node:
        text = plain(read_text(self.path))
        with as_yaml(self.path, text):
            root = _Loader(text).get_single_node()
        if root is None:
            raise BadInput(f"{self.path} is empty. It needs a list `grids`, as in `grids: [{{op: gelu}}]`.")
        return root

    def error(self, node: Node, complaint: object) -> BadInput:
        return BadInput(f"{place_of(self.path, node.start_mark)}: {complaint}")

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Add the node's line and column to any `BadInput` that is raised in the block."""
        try:
            yield
        except BadInput as error:
            raise self.error(node, error) from None

    def items(self, node: Node) -> list[Node]:
        """Return the items of a list. Any other node counts as a list of one."""
        return _rejoined(node.value) if isinstance(node, SequenceNode) else [node]

    def pairs(self, node: Node, what: str) -> dict[str, tuple[Node, Node]]:
        """Return a mapping's key and value nodes, by the key in lower case. Its own keys override those from `<<`."""
        if id(node) in self._merged:
            return self._merged[id(node)]
        self._check_tag(node)
        if is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise self.error(node, f"Expected {what}, written as `key: value` with a space after the colon.")
        found: dict[str, tuple[Node, Node]] = {}
        for key, value in _rejoined_pairs(node.value):
            if not isinstance(key, ScalarNode):
                raise self.error(key, "A key must be a name, such as `dtype`.")
            name = key.value.strip().lower()
            if name in found:
                first = found[name][0].start_mark.line + 1
                raise self.error(key, f"The key {key.value!r} is repeated from line {first}. For both, use a list.")
            found[name] = key, value
        bases = self.items(found.pop("<<")[1]) if "<<" in found else []
        self._merged[id(node)] = found
        for base in bases:
            found |= self.pairs(base, what) | found
        return found

    def data(self, node: Node, depth: int = 2) -> Any:
        """Return a node as plain Python data, nested at most `depth` deep.

        Only text that JSON would read as a number or a bool becomes one. The rest stays text, so `0x8` is a shape and
        not 8.
        """
        self._check_tag(node)
        if isinstance(node, ScalarNode):
            is_json = not node.style and _JSON_SCALAR.fullmatch(node.value)
            return None if is_null(node) else json.loads(node.value) if is_json else node.value
        if not depth or len(node.value) > (_MAX_ITEMS if all(map(_is_scalar, node.value)) else 64):
            raise self.error(node, "This value is nested too deeply, or too long. Write it as a plain list.")
        if isinstance(node, SequenceNode):
            return [self.data(item, depth - 1) for item in self.items(node)]
        return {name: self.data(value, depth - 1) for name, (_, value) in self.pairs(node, "a mapping").items()}

    def _check_tag(self, node: Node) -> None:
        if node.tag not in _PLAIN_TAGS:
            raise self.error(node, f"The tag {node.tag} is not allowed: a grid is plain data. Remove the tag.")


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in ("", "~", "null")


def _is_scalar(node: Any) -> bool:
    return isinstance(node, ScalarNode)


def _is_open(node: Node) -> bool:
    return _is_scalar(node) and len(node.value) < 10_000 and node.value.count("(") > node.value.count(")")


def _joined(first: Node, second: Node) -> Node:
    return ScalarNode(first.tag, f"{first.value}, {second.value}", first.start_mark, second.end_mark)


def _rejoined(nodes: list[Node]) -> list[Node]:
    """Join the list items that YAML made of one value: within [...], it cuts `uniform(0, 1)` at the comma."""
    whole: list[Node] = []
    for node in nodes:
        whole.append(_joined(whole.pop(), node) if whole and _is_open(whole[-1]) and _is_scalar(node) else node)
    return whole


def _rejoined_pairs(pairs: list[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
    """Join the pairs that YAML made of one value: within {...}, what follows the comma becomes an empty key."""
    whole: list[tuple[Node, Node]] = []
    for key, value in pairs:
        if whole and _is_open(whole[-1][1]) and _is_scalar(key) and is_null(value):
            whole[-1] = whole[-1][0], _joined(whole[-1][1], key)
        else:
            whole.append((key, value))
    return whole
