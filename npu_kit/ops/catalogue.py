"""The catalogue of ops."""

from typing import Any

from npu_kit.ops import (
    activations,
    attention,
    experts,
    gated,
    norms,
    optimizers,
    products,
    quantised_products,
    quantisers,
    recurrent,
    reductions,
    serving,
)
from npu_kit.ops.op import Op

_FAMILIES: tuple[Any, ...] = (activations, gated, recurrent, reductions, norms, products, attention)
_FAMILIES += (quantised_products, quantisers, experts, serving, optimizers)
CATALOGUE: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}
OWN_OPS: dict[str, Op] = {}  # filled by `define_op`
MODES: dict[str, Op] = {}  # references for further modes of fused ops, filled from their records. None can be drawn
