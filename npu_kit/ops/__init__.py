"""What is to be computed: the catalogue's ops, and users' own."""

from functools import lru_cache

from npu_kit.errors import BadInput, unknown
from npu_kit.ops.catalogue import CATALOGUE, MODES, OWN_OPS
from npu_kit.ops.importing import import_named
from npu_kit.ops.op import Op
from npu_kit.ops.own.example import Example


def find_op(name: str | Op) -> Op:
    """Return the op of this name, in any letter case. `module:name` gives a user's op or plain reference.

    A reference may name a function that makes an example of its arguments: `module:reference(module:example)`.
    """
    if isinstance(name, Op):
        return name
    if ":" in str(name):
        named = [import_named(part) for part in name.rstrip(") ").split("(", 1)]
        if not all(map(callable, named)) and not isinstance(named[0], Op):
            raise BadInput(f"{name} is no op and no function. Make an op with npu_kit.define_op.")
        return named[0] if isinstance(named[0], Op) else _example(*named)
    ops = {key.lower(): op for key, op in (CATALOGUE | OWN_OPS).items()}
    if not (found := (MODES | ops).get(str(name).strip().lower())):
        raise unknown("op", name, ops)
    return found


_example = lru_cache(maxsize=32)(Example.made)
