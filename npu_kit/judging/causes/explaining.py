"""Say in one sentence why a kernel fails, from the evidence alone.

A cause is named only if it reproduces the kernel's results and no rival does. Else the sentence says what was seen.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_kit.judging.assessment import Evidence
from npu_kit.judging.causes import patterns
from npu_kit.judging.causes.candidates import candidates
from npu_kit.judging.causes.fitting import CandidateCause, Kind, breaks_down, looks_like_rounding, wrong_points
from npu_kit.judging.cropping import piece_of, where_it_fails

_NUMBER = re.compile(r"(\d[\d.e-]*\d|\d)")
_MOST_NAMED = 3
_WITNESSES_OF_A_SIZE = 3  # an explanation that predicts only the size of the errors must do so this often


@dataclass(frozen=True)
class Explanation:
    cause: str
    hints: list[str]  # for the notes: what fits, but was not shown to be the cause
    may_be_rounding: bool = False  # the errors have no pattern and no explanation that rounding lacks
    may_be_meant: bool = True  # nobody drops a tile or ignores an input on purpose


def explain(
    failures: Sequence[Evidence], conditions: Sequence[str] = (), *, may_be_noise: bool = True, has_size: bool = False
) -> Explanation:
    """Explain the first failure. The others choose between its explanations.

    `conditions` are what the caller saw to matter, such as "with out="; `has_size` says that one is a least size. The
    caller may also know that rounding is no cause.
    """
    first = failures[0]
    backward = first.assessment.failing[0].is_gradient
    alike = [e for e in failures if e.assessment.failing[0].is_gradient == backward]
    place = patterns.common_place(alike, but_for_size=has_size)
    counts = [e.assessment.failing[0].count for e in alike]
    enough = sum(counts) > 3 or not np.isfinite(wrong_points(first)[0].got).all()  # a wide budget fits any one number
    is_confined = bool(place or patterns.common_place(alike))
    may_be_noise = may_be_noise and enough and not is_confined
    claims, unproven, kind = _fitting(list(map(piece_of, alike)), may_be_noise=may_be_noise)
    may_be_rounding = may_be_noise and kind in (None, Kind.REPLAY, Kind.UNSTABLE, Kind.NOISE)
    facts = (
        may_be_rounding and looks_like_rounding(first),
        not is_confined and kind is not Kind.SETTING,
    )
    if is_confined and not claims:  # another formula may hold in just that part
        parts = [where_it_fails(e) for e in alike]
        if sum(e.assessment.failing[0].count for e in parts) > 8:
            claims = _fitting(parts, may_be_noise=False)[0]
    where = [place or (None if claims else patterns.inputs(alike))]
    where += [f"only {' and '.join(conditions)}" if conditions else None]
    pattern = ", and ".join(filter(None, where))
    hints = [f"Not confirmed, but the errors would also come about if the kernel {claim}." for claim in unproven]
    if not claims:
        opening = "Only the backward pass is wrong: " if backward else "The output "
        ending = "no explanation was confirmed" if hints else "no tested explanation fits"
        return Explanation(
            f"{opening}{patterns.symptom(first)}{', ' if pattern else ''}{pattern}; {ending}.", hints, *facts
        )
    subject = "Only the gradient is wrong: in the backward pass the kernel" if backward else "The kernel"
    claim = claims[0] if len(claims) == 1 else f"either {'; or '.join(claims)} (these inputs cannot tell which)"
    return Explanation(f"{subject} {claim}{'; it fails ' if pattern else ''}{pattern}.", [], *facts)


def _fitting(failures: list[Evidence], *, may_be_noise: bool) -> tuple[list[str], list[str], Kind | None]:
    """Return the claims that no failure refutes, and those that fit too loosely or too seldom to be named.

    The last item is the kind of the first claim.
    """
    found: list[CandidateCause] = []
    unproven: list[str] = []
    for candidate in candidates(failures[0]):
        if (found and not _is_rival(candidate, found[0])) or (candidate.kind is Kind.NOISE and not may_be_noise):
            continue
        if (fit := candidate.fits(failures[0])) is False:
            continue
        fits = [fit, *map(candidate.fits, failures[1:])]
        confirmed, refuted = fits.count(True), fits.count(False)
        needed = _WITNESSES_OF_A_SIZE if candidate.kind >= Kind.UNSTABLE and not breaks_down(failures[0]) else 1
        was_seen = candidate.kind is Kind.OUTPUT and fit and confirmed > refuted  # a small failure may not show it
        if (confirmed >= needed and not refuted) or was_seen:
            found.append(candidate)
        elif confirmed > refuted:
            unproven.append(candidate.claim)
    claims = _merged([candidate.claim for candidate in found])
    if 0 < len(claims) <= _MOST_NAMED:
        return claims, [], found[0].kind
    return [], (claims or _merged(unproven))[:_MOST_NAMED], None


def _is_rival(later: CandidateCause, first: CandidateCause) -> bool:
    """Return whether a later cause contradicts the first. Any other says the same in other words, or says less."""
    return later.kind is first.kind is Kind.FORMULA or (later.kind is Kind.CONSTANT and first.kind <= Kind.SETTING)


def _merged(claims: list[str]) -> list[str]:
    """Merge the claims that differ only in a number: "a tile of 8 or 16"."""
    families: dict[tuple[str, ...], list[list[str]]] = {}
    for parts in map(_NUMBER.split, claims):
        families.setdefault(tuple(parts[::2]), []).append(parts)
    return [
        "".join(" or ".join(dict.fromkeys(choices)) for choices in zip(*family, strict=True))
        for family in families.values()
    ]
