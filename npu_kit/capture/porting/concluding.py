"""Turn the meetings of two runs into judged points, and list all that was left out."""

import math
from functools import cache
from typing import Any

from npu_kit.capture.porting.following import Followed
from npu_kit.capture.porting.pairing import Port, Weights
from npu_kit.capture.porting.points import Comparison, Point, describe
from npu_kit.capture.porting.traces import Key, lineage
from npu_kit.dtypes import dtype_name
from npu_kit.judging.gaps import BLIND, LIMIT, Gap
from npu_kit.judging.judge import judge_point

_WEIGHTS = {
    "same": " Its weights are the same on both sides.",
    "differ": " Its weights differ.",
    "rearranged": " Its weights differ: they hold the same values in another order or shape.",
    "regrouped": " Its weights hold the same values, fused or split in another way.",
    None: "",
}
TOO_LITTLE = "Too little was paired"
_NO_ROOT = "The dump lacks the whole model's call, so the code around its first and last module was not seen."


def conclude(found: Comparison, followed: Followed, port: Port, weights: Weights) -> None:
    """Add the points, the unpaired modules and the doubts to a comparison."""
    measured = {spot: (each, each.gap) for spot, each in followed.meetings.items() if each.gap}
    held = {spot for spot, each in followed.meetings.items() if each.held_at}
    paired = {"", *(key.module for key, _ in followed.meetings if key.side != "weight")}
    no_root = _NO_ROOT if port.trace.is_dump and not port.trace.calls else None
    found.notes += filter(None, [no_root])

    def innermost(modules: list[str] | tuple[str, ...]) -> str:
        return next((name for name in reversed(modules) if name in paired), "")

    @cache
    def state_of(module: str) -> str | None:
        """Compare the weights of a module, with those of its children that have no partner."""
        return port.weights_against(weights, lambda name: innermost(lineage(name)[:-1]) == module)

    for (key, slot), (each, gap) in measured.items():
        tensor, module = describe(key, slot), innermost(each.callers)
        if (
            key.side == "weight"
            and BLIND < gap.sensitivity < math.inf
            and gap.ratio < (100 if gap.floor > BLIND else LIMIT)
        ):
            found.not_compared[tensor] = "it cancels to nothing"  # as that of a bias on attention's keys does
        elif key.side == "weight" and gap.is_beyond and _is_kept_otherwise(key, slot, port, weights, held):
            found.not_compared[tensor] = "the port keeps that weight in another form"
        else:
            state = state_of(module) if gap.is_beyond else None
            case: dict[str, Any] = {"op": key.side + " gradient" * key.is_gradient, "dtype": dtype_name(each.dtype)}
            fault, doubt = _fault(tensor, gap) + _WEIGHTS[state], each.doubt or (None if key.module else no_root)
            case |= {"shape": list(each.shape)}
            result = judge_point(case, port.trace.environment, gap, fault, doubt, each.known)
            found.points.append(Point(module, tensor, key.is_gradient, gap, result, state))
    for key, slots in followed.visits.items():
        is_expected = key.side == "weight" or key.side == "output" and key.module in paired
        for slot in slots:
            if (key, slot) in held or (is_expected and (key, slot) not in measured):
                why = "it means something else in the port" if (key, slot) in held else "the port has no such tensor"
                found.not_compared[describe(key, slot)] = why
    ours, theirs = (
        dict.fromkeys(key.module for key in visits if key.side == "output" and key.module)
        for visits in (followed.visits, port.trace.visits)
    )
    extra = [key for key in port.trace.visits if key.side == "output" and not (key.is_gradient or port.joins)]
    extra = [key for key in extra if key.module in paired and key not in followed.visits]
    found.not_compared |= dict.fromkeys(map(describe, extra), "the reference makes no such call")
    found.unpaired = [name for name in ours | theirs if name not in paired]
    # A fused port has fewer modules, so the smaller side counts. A name on both sides needs no `names=`.
    strangers, count = min(len(ours.keys() - theirs), len(theirs.keys() - ours)), len(paired) - 1
    if count < strangers or (found.unpaired and not count):
        found.doubts.append(
            f"{TOO_LITTLE}: {count} modules, of the {len(ours)} and {len(theirs)} that ran. "
            "Pair the others with names=."
        )
    _check_results(found, followed, port, extra)


def _fault(tensor: str, gap: Gap) -> str:
    size = "NaN or Inf" if gap.error == math.inf else f"a relative error of {gap.error:.2g}"
    if not gap.floor:
        return f"There is {size} in {tensor}, though all that it was computed from has the same bits."
    times = f", which is {gap.ratio:.3g} times the reference's own rounding error" * (gap.ratio < 1e15)
    return f"There is {size} in {tensor}{times}."


def _is_kept_otherwise(key: Key, slot: str, port: Port, weights: Weights, held: set[tuple[Key, str]]) -> bool:
    """Return whether a weight is permuted in the port, or scaled so that its module's tensors mean something else."""
    state = port.weights_against(weights, f"{key.module}.{slot}".lstrip(".").__eq__)
    return state == "rearranged" or state == "differ" and any(each.module == key.module for each, _ in held)


def _check_results(found: Comparison, followed: Followed, port: Port, extra: list[Key]) -> None:
    """Add a doubt for each result of the whole model that was not compared. One side may return further tensors."""
    for key in (key for key in (*followed.visits, *extra) if key[:2] == ("", "output") and not key.is_gradient):
        meetings = [followed.meetings.get((key, slot)) for slot in followed.visits.get(key, ())]
        done = [each.partner[0] for each in meetings if each and each.gap]
        left = [f"{describe(key, slot)} in the port" for slot in port.slots(key) if slot not in done]
        found.not_compared |= dict.fromkeys(left, "the reference has no such tensor")
        if not done or (left and len(done) < len(meetings)):
            why = "one side lacks it, or has it in another size"
            found.doubts.append(f"Some of {describe(key)} could not be compared: {why}.")
