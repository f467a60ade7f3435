"""The catalogue of ops."""

from npu_kit.errors import BadInput, unknown
from npu_kit.importing import import_named
from npu_kit.ops import activations, attention, gated, norms, products, recurrent, reductions
from npu_kit.ops.op import Op

_FAMILIES = (activations, gated, recurrent, reductions, norms, products, attention)
CATALOGUE: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}
OWN_OPS: dict[str, Op] = {}  # filled by `define_op`


def find_op(name: str | Op) -> Op:
    """An op by its name in any letter case, or a user's op as `module:name`."""
    if isinstance(name, Op):
        return name
    if ":" in str(name):
        found = import_named(name)
        if not isinstance(found, Op):
            raise BadInput(f"{name} is no op. Make one with npu_kit.define_op.")
        return found
    ops = {key.lower(): op for key, op in (CATALOGUE | OWN_OPS).items()}
    if (key := str(name).strip().lower()) not in ops:
        raise unknown("op", name, ops)
    return ops[key]
