"""torch_npu's fused ops. To add one, add a `Fused` record to `RECORDS` in the file of its family."""

from npu_kit.ascend.fused import (
    activations,
    attention,
    experts,
    linear,
    norms,
    optimizers,
    paged_attention,
    quantised,
    recurrent,
    rotary,
)
from npu_kit.ascend.limits import TORCH_LIMITS, Limits
from npu_kit.ops import MODES

_FAMILIES = (activations, attention, experts, linear, norms, optimizers, paged_attention, quantised, recurrent, rotary)
RECORDS = {record.name: record for family in _FAMILIES for record in family.RECORDS}
VARIANTS = {name: record for name, record in RECORDS.items() if record.launch}  # those that `check` can run
FUSED_READERS = {name: record.read for name, record in RECORDS.items() if record.read}
MODES.update({mode.name: mode for record in RECORDS.values() for mode in record.modes})


def variants_of(op: str) -> list[str]:
    """Return the names of Ascend's kernels for a catalogue op. The first is the default."""
    fused = [name for name, record in VARIANTS.items() if record.op == op]
    return [*fused, "torch"] if fused and VARIANTS[fused[0]].is_default else ["torch", *fused]


def limits_of(kernel: str) -> Limits | None:
    """Return the limits of a fused op, or of torch's kernel for a catalogue op. Return None if none are documented."""
    return RECORDS[kernel].limits if kernel in RECORDS else TORCH_LIMITS.get(kernel)
