"""The catalogue of ops."""

from npu_kit.ops import activations, attention, gated, norms, products, recurrent, reductions
from npu_kit.ops.op import Op

_FAMILIES = (activations, gated, recurrent, reductions, norms, products, attention)
CATALOGUE: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}
OWN_OPS: dict[str, Op] = {}  # filled by `define_op`
