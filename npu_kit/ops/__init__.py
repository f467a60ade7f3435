"""What is to be computed: the catalogue's ops, and users' own."""

from functools import lru_cache

from npu_kit.errors import unknown
from npu_kit.ops.catalogue import CATALOGUE, OWN_OPS
from npu_kit.ops.importing import import_named
from npu_kit.ops.op import Op
from npu_kit.ops.own.example import Example


def find_op(name: str | Op) -> Op:
    """An op by its name in any letter case; or as `module:name`, a user's op or plain reference."""
    if isinstance(name, Op):
        return name
    if ":" in str(name):
        found = import_named(name.partition("(")[0])
        return found if isinstance(found, Op) else _example(name, found)
    ops = {key.lower(): op for key, op in (CATALOGUE | OWN_OPS).items()}
    if (key := str(name).strip().lower()) not in ops:
        raise unknown("op", name, ops)
    return ops[key]


@lru_cache(maxsize=32)
def _example(spelling: str, _: object) -> Op:
    """It is made again if its module is."""
    return Example.named(spelling)
