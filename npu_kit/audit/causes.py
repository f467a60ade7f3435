"""Say in one sentence why a kernel fails, from the evidence alone."""

from collections.abc import Sequence

import numpy as np

from npu_kit.audit import patterns
from npu_kit.audit.cropping import piece_of, where_it_fails
from npu_kit.audit.fitting import Suspect, wrong_points
from npu_kit.audit.suspects import suspects
from npu_kit.result import Evidence


def explain(failures: Sequence[Evidence], conditions: Sequence[str] = (), *, may_be_noise: bool = True) -> str:
    """The first failure is explained, and the others choose between its explanations.

    `conditions` are what the caller saw to matter, such as "with out=". It may also know that rounding is no cause.
    """
    first = failures[0]
    backward = first.assessment.failing[0].is_gradient
    alike = [e for e in failures if e.assessment.failing[0].is_gradient == backward]
    place = patterns.common_place(alike)
    counts = [e.assessment.failing[0].count for e in alike]
    enough = sum(counts) > 3 or not np.isfinite(wrong_points(first)[0].got).all()  # a wide budget fits any one number
    found = _best_suspect(list(map(piece_of, alike)), may_be_noise=may_be_noise and enough and not place)
    if place and not found:  # another formula may hold in just that part
        parts = [where_it_fails(e) for e in alike]
        found = (
            _best_suspect(parts, may_be_noise=False) if sum(e.assessment.failing[0].count for e in parts) > 8 else None
        )
    where = [place or (None if found else next(filter(None, map(patterns.inputs, alike)), None))]
    conditions = [
        words for words in conditions if not (place and "beyond a size" in place and "beyond a size" in words)
    ]
    where += [f"only {' and '.join(conditions)}" if conditions else None]
    pattern = ", and ".join(filter(None, where))
    if not found:
        opening = "Only the backward pass is wrong: " if backward else "The output "
        return f"{opening}{patterns.symptom(first)}{', ' if pattern else ''}{pattern}; no tested explanation fits."
    subject = "Only the gradient is wrong: in the backward pass the kernel" if backward else "The kernel"
    return f"{subject} {found.claim}{'; it fails ' if pattern else ''}{pattern}."


def _best_suspect(failures: list[Evidence], *, may_be_noise: bool) -> Suspect | None:
    """Of those that fit the first failure, the one that is refuted least. A loose one is a last resort."""
    best, fewest = None, (len(failures) + 1) // 2
    for suspect in suspects(failures[0]):
        if (suspect.loose and best) or (suspect.noise and not may_be_noise):
            continue
        if (fit := suspect.fits(failures[0])) is False:
            continue
        fits = [fit, *map(suspect.fits, failures[1:])]
        if True not in fits:
            continue
        if False not in fits:
            return suspect
        if fits.count(False) < fewest and (not suspect.loose or 4 * fits.count(False) < len(fits)):
            best, fewest = suspect, fits.count(False)
    return best
