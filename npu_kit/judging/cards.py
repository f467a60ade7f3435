"""Find the matrix units of the card that computed a result."""

import re
from typing import Any

from npu_kit.ascend.chips import CHIPS, NEW_CHIP
from npu_kit.backends import ACCELERATORS
from npu_kit.budget.matrix_unit import MatrixUnits
from npu_kit.devices import nvidia

UNKNOWN_UNIT = (
    "The products are too small by no more than the bias of a matrix unit that cuts its sums toward zero, as NVIDIA's "
    "V100 does. npu_kit has no record of this card's unit. Remedy: run `npu-kit survey` on the card to record it."
)


def units_on(environment: dict[str, Any]) -> MatrixUnits | None:
    """Return the matrix units of a result's device. A CPU has none. Return None for a card without a record."""
    kind, words = environment["device"].partition(":")[0], set(re.split(r"\W", str(environment.get("chip"))))
    if kind == "npu":
        return CHIPS.get(environment.get("family", ""), NEW_CHIP).matrix_units
    found = (units for names, units in nvidia.UNITS.items() if kind not in ("cpu", "emu") and words & set(names))
    return next(found, None if kind in ACCELERATORS else MatrixUnits())
