"""The colours and the words for numbers that every plot, table and page shares.

The colours are Okabe and Ito's, which colour-blind readers can tell apart. Shape or text always repeats the colour.
"""

import math
from dataclasses import dataclass

BLUE, SKY, GREEN, AMBER, VERMILION, PURPLE = "#0072b2", "#8fcbee", "#009e73", "#e69f00", "#d55e00", "#9a4d8e"
BROWN, GREY, INK = "#7a2e00", "#8a8a8a", "#1a1a1a"
EMULATED = "Emulated device: no evidence about hardware"
EMULATED_COLOUR = "#f0e442"

VERDICT_COLOURS = {  # the worst first; each is dark enough to carry white text
    "error": BROWN,
    "fail": "#b84a00",
    "inconclusive": PURPLE,
    "known": "#8a6500",
    "unsupported": "#666666",
    "pass": BLUE,
}


@dataclass(frozen=True)
class Style:
    colour: str
    label: str = ""  # in the legend
    marker: str = "o"
    dashed: bool = False

    @property
    def budget(self) -> "Style":
        """The style for the budget of these dots. It is darker, so that it shows on top of them."""
        darker = bytes(level // 2 for level in bytes.fromhex(self.colour[1:])).hex()
        return Style(f"#{darker}", f"budget of {self.label}", dashed=True)


# The status of an element, from harmless to worst, which is also the order of drawing.
UNJUDGED = Style(GREY, "not judged")
FAR_WITHIN = Style(SKY, "under 1/10 of the budget")
WITHIN = Style(BLUE, "within the budget")
OUTSIDE = Style(VERMILION, "outside it", "x")
FAR_OUTSIDE = Style(BROWN, "over 10 times it", "x")
NOT_FINITE = Style(INK, "wrong NaN or Inf", "^")
STATUSES = (UNJUDGED, FAR_WITHIN, WITHIN, OUTSIDE, FAR_OUTSIDE, NOT_FINITE)

WORST = Style(INK, "the worst element", "ring")
BUDGET = Style(INK, "budget", dashed=True)
BUDGET_RANGE = Style("#dddddd", "range of the budgets", "s")
BEYOND_BUDGET = Style("#fbeee4")
OVERLAY_COLOURS = (BLUE, AMBER, GREEN, PURPLE)


def share_of(part: float, whole: float) -> str:
    """Format a part as a percentage of a whole. Return an empty text if the whole is zero, NaN or Inf."""
    if not whole or not math.isfinite(whole) or not math.isfinite(percentage := 100 * part / whole):
        return ""
    return f"{round(percentage):,}%"


def number(value: float | str, digits: int = 3) -> str:
    """Format a number briefly, as 0.25, 1200 or 3e-8. It also takes the strings that records hold for NaN and Inf."""
    value = float(value)
    if not math.isfinite(value):
        return {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}[str(value)]
    if value == 0 or 1e-3 <= abs(value) < 10 ** max(5, digits):
        return f"{float(f'{value + 0.0:.{digits}g}'):.{max(5, digits)}g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.{digits}g}e{int(exponent)}"
