"""Causes in which the kernel's products come from a matrix unit that its budget does not have."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from npu_kit.budget.matrix_unit import MatrixUnit, MatrixUnits
from npu_kit.devices import nvidia
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.causes.fitting import CandidateCause, Fit, Kind, held_to

_NARROWEST = MatrixUnit(16, 13)


def _within(unit: MatrixUnit, evidence: Evidence, *, is_replayed: bool = False) -> Fit:
    fit = held_to(evidence, units=MatrixUnits.all_like(unit), arithmetic={"replays_unit": is_replayed})
    return fit is not False if is_replayed else fit  # a replay leaves no error that could fill the budget


def _claim(unit: MatrixUnit) -> str:
    if not unit.is_narrow:
        return "has the bias of a matrix unit that cuts its sums toward zero"
    moves = f"moves the sum to float32 every {unit.run} products" if unit.run else "does not move the sum to float32"
    return f"has a narrow accumulator: it adds in a matrix unit that keeps {unit.bits} bits, and {moves}"


def on_a_matrix_unit(evidence: Evidence) -> tuple[Iterator[CandidateCause], list[CandidateCause]]:
    """Return the recorded units, each to be replayed, and the same cause for a unit whose order of adding is unknown.

    A dropped tail may be as large as such a bias. Only the replay tells them apart.
    """
    call, settings = evidence.call, evidence.settings
    widest, dtype = _NARROWEST if call.float8_operands else nvidia.COARSEST, settings.coarsest(call.dtype)
    is_possible = evidence.assessment.longest_product > 8 and _within(widest, evidence) is not False
    chips: dict[MatrixUnit, str] = {}
    for (name, *_), units in nvidia.UNITS.items() if is_possible else ():
        if unit := units.of(call.float8_operands or dtype, hf32=settings.hf32):
            chips = {unit: name, replace(unit, run=0): name} | chips
    replays = (
        CandidateCause(
            f"{_claim(unit)}: a replay of the unit in NVIDIA's {name} gives the same results",
            partial(_within, unit, is_replayed=True),
            Kind.REPLAY,
        )
        for unit, name in sorted(chips.items(), key=lambda pair: pair[0].run)
    )
    claim = _claim(widest).partition(", and")[0]
    return replays, [CandidateCause(claim, partial(_within, widest), Kind.SETTING)] * is_possible
