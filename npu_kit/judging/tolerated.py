"""Every second chance that a failed result gets: the variants of sound kernels, known issues and allowances."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial, reduce

import torch

from npu_kit.budget.adding import in_sorted_order
from npu_kit.budget.estimate import Z_LIMIT
from npu_kit.budget.tally import Figures, may_flush
from npu_kit.core.records import Call
from npu_kit.dtypes import DTYPES, flush_subnormals
from npu_kit.judging.assessment import Assessment, BudgetSettings, Evidence, assess
from npu_kit.judging.blindness import doubts_about
from npu_kit.judging.cropping import piece_of
from npu_kit.judging.known import AllowedDeviation
from npu_kit.judging.memory import fits_whole

_SORTED_BITS = 4  # a result with fewer correct bits is wrong, whichever order of adding led to it


def under_sound_variant(evidence: Evidence) -> tuple[str, Evidence] | None:
    """Find a sound variant of the formula under which the failed pass is right. Return its note, and the new evidence.

    A variant that explains the outputs holds for the gradients too, whether they are right or wrong.
    """
    if evidence.assessment.failing[0].fails_without_budget or _fails_on_a_crop(evidence):
        return None
    for note, call, settings in _sound_variants(evidence, evidence.call, _torch_rounds_more):
        if _of_failed_pass(evidence, call, settings).passed:
            return note, Evidence(call, evidence.observed, settings, assess(call, evidence.observed, settings))
    return None


def _of_failed_pass(evidence: Evidence, call: Call, settings: BudgetSettings) -> Assessment:
    backward = evidence.assessment.failing[0].is_gradient
    return assess(call, evidence.observed.of_pass(backward=backward), settings, stop_early=True)


def _fails_on_a_crop(evidence: Evidence) -> bool:
    """Return whether, under each variant, an element near the worst one still fails. That spares the whole call."""
    if (crop := piece_of(evidence)) is evidence:
        return False
    variants = _sound_variants(evidence, crop.call, lambda _: True)
    return all(any(f.failed for f in _of_failed_pass(crop, call, settings).failing) for _, call, settings in variants)


def _sound_variants(
    evidence: Evidence, call: Call, torch_rounds_more: Callable[[Evidence], bool]
) -> Iterator[tuple[str, Call, BudgetSettings]]:
    """Yield what sound kernels do otherwise than the formula: a note, the call as they read it, and their budget."""
    settings = shakable = evidence.settings
    if _may_read_zeros(call):
        flushing = replace(settings, on_input=lambda x: flush_subnormals(x, x.dtype))
        grads = call.grad_outputs and [g if g is None else flush_subnormals(g, g.dtype) for g in call.grad_outputs]
        # A backward pass that only selects among the upstream gradient does no arithmetic that could flush it.
        for as_read in [replace(call, grad_outputs=grads), *[call] * bool(grads)]:
            yield "The kernel reads subnormal inputs as zero.", as_read, flushing
    if settings.require is None and call.dtype.itemsize == 2:
        for words, options in call.op.sound_variants.items():
            yield f"The kernel {words}. require='fused' refuses that.", call, replace(settings, options=options)
        if call.op.arithmetic.as_written and torch_rounds_more(evidence):
            note = "torch's own kernels for the reference round between their inner steps, so the kernel may too."
            yield note, call, (shakable := replace(settings, arithmetic={"rounds_inside": True}))
    worst = evidence.assessment.failing[0]
    # Errors that n terms share add up to at most √n times what the rules allow.
    work = call.op.work(evidence.call.inputs, evidence.call.options)
    if call.op.arithmetic.sees_dtypes and worst.max_z < Z_LIMIT * math.sqrt(work):
        note = "The reference's own errors add up, as over equal values. The budget was measured by running it."
        yield note, call, replace(shakable, shaken="if wider")
    whole = settings.whole or worst.name in evidence.assessment.summed  # no piece shows the order of the whole sum
    may_sort = call.op.may_sort and not worst.is_gradient and worst.correct_bits > _SORTED_BITS
    if may_sort and (not whole or fits_whole(call)):
        for key in (torch.clone, torch.neg):
            arithmetic = {"on_sum": partial(in_sorted_order, key=key)}
            yield "The kernel sorts the terms of its sums.", call, replace(settings, arithmetic=arithmetic, whole=whole)


def _may_read_zeros(call: Call) -> bool:
    """Return whether the inputs hold subnormals, and a kernel may take them all as zero."""
    floats = [x for x in call.tensors if x.dtype in DTYPES.values()]
    blocks = (block for x in floats for block in x.reshape(-1).split(2**20))
    has_some = any(((block != 0) & (block.abs() < torch.finfo(block.dtype).tiny)).any() for block in blocks)
    return has_some and all(may_flush(x, x.dtype).all() for x in floats)


def _torch_rounds_more(evidence: Evidence) -> bool:
    """Return whether the reference, as torch runs it on the CPU, is itself outside the budget of one rounding an op."""
    call = evidence.call
    with suppress(RuntimeError):  # the CPU lacks the dtype
        own = call.run_plainly(call.op.formula, evidence.observed.grads)
        return not assess(call, own, evidence.settings).figures[evidence.assessment.failing[0].name].passed
    return False


def under_deviations(
    evidence: Evidence, deviations: Sequence[AllowedDeviation]
) -> tuple[dict[str, Figures], list[AllowedDeviation]]:
    """Judge each failed tensor by the one deviation that explains it, or by all of them together.

    Return the figures by which each tensor is then judged, and the deviations that were used. If a tensor stays
    outside them all, the figures are the evidence's own.
    """
    figures, used = dict(evidence.assessment.figures), dict[AllowedDeviation, None]()

    @cache
    def under(*chosen: AllowedDeviation) -> Assessment:
        settings = reduce(lambda settings, each: each.behaves.applied_to(settings), chosen, evidence.settings)
        return assess(evidence.call, evidence.observed, settings)

    for name in (each.name for each in evidence.assessment.failing):
        usable = tuple(deviation for deviation in deviations if deviation.reaches(name))
        fitting = []
        for chosen in (each for each in [*zip(usable), usable] if each and _explains(under(*each), figures[name])):
            if name not in doubts_about(under(*chosen), is_widened=True):
                fitting = [chosen]
                break
            fitting.append(chosen)
        if not fitting:
            return evidence.assessment.figures, []
        figures[name], used = under(*fitting[0]).figures[name], used | dict.fromkeys(fitting[0])
    return figures, list(used)


def _explains(wider: Assessment, failed: Figures) -> bool:
    """Return whether a tensor passes under a deviation, and not just because its wrong elements lose their budget."""
    now = wider.figures[failed.name]
    return now.passed and not (now.excused > failed.excused and (now.unvouched or 2 * now.judged < now.count))


def absent_issues(evidence: Evidence, deviations: Sequence[AllowedDeviation]) -> list[str]:
    """Return the names of the known issues that a passing result shows not to have occurred.

    On some inputs another formula gives the same numbers, and then a pass says nothing about that issue.
    """

    def could_be(deviation: AllowedDeviation) -> bool:
        settings = deviation.behaves.applied_to(evidence.settings)
        return assess(evidence.call, evidence.observed, settings, stop_early=True).passed

    return [each.name for each in deviations if each.name and not (each.behaves.options and could_be(each))]
