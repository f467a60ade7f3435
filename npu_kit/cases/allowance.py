"""An allowance: how far a deliberate approximation may lie from the truth, and why."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from npu_kit.budget.score import Slack
from npu_kit.budget.sensitivity import BLIND
from npu_kit.budget.tally import Figures, Points
from npu_kit.errors import BadInput, first_complaint, unknown

Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_EXAMPLE = 'Write it as {"abs": 5e-4, "why": "a lookup table"}, with abs, rel or both.'
_PAIR = re.compile(r"""["']?(\w+)["']?\s*:\s*(?:"([^"]*)"|'([^']*)'|([^,{}]*))""")


class Allowance(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    abs: Bound = 0.0
    rel: Bound = 0.0
    why: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

    @classmethod
    def parse(cls, value: Any) -> "Allowance":
        """Read an allowance from a mapping, or from its text as `papermill -p` and `--set` send it."""
        if isinstance(value, str) and (pairs := _PAIR.findall(value)):
            value = {key: "".join(texts).strip() for key, *texts in pairs}
        if not isinstance(value, Mapping):
            raise BadInput(f"Cannot read the allowance {value!r}. {_EXAMPLE}")
        fields = {str(key).lower(): setting for key, setting in value.items() if setting is not None}
        for key in fields.keys() - cls.model_fields:
            raise unknown("key of an allowance", key, cls.model_fields)
        try:
            allowance = cls(**{key: str(setting) for key, setting in fields.items()})  # type: ignore[arg-type]
        except ValidationError as error:
            raise BadInput(f"Bad allowance: {first_complaint(error)} {_EXAMPLE}") from None
        if not allowance.slack:
            raise BadInput(f"An allowance needs a bound above zero. {_EXAMPLE}")
        return allowance

    @property
    def slack(self) -> Slack:
        return Slack(self.abs, self.rel)

    def __str__(self) -> str:
        bounds = [f"{bound:g} {kind}" for bound, kind in ((self.abs, "absolute"), (self.rel, "relative")) if bound]
        return f"Within the allowance of {' plus '.join(bounds)}: {self.why.rstrip('.')}."


def covering(failing: Iterable[Figures], points: Mapping[str, Points]) -> dict[str, float]:
    """Return an absolute and a relative bound, either of which would cover these errors.

    A relative bound that is too wide to be of use is left out. Return {} if a result is simply wrong: a NaN, an Inf,
    an index, a tensor that is about 1% off, or a value that is 5% off its own size and its tensor's.
    """
    figures = list(failing)
    if not figures or any(math.isinf(f.max_z + f.max_abs) or f.dtype in ("int64", "bool") for f in figures):
        return {}
    if any(f.correct_bits < 7 or (f.name in points and _is_simply_wrong(points[f.name])) for f in figures):
        return {}
    bounds = {"abs": max(f.max_abs for f in figures), "rel": max(f.max_rel for f in figures)}
    return {key: _rounded_up(bound) for key, bound in bounds.items() if bound and (key == "abs" or bound < BLIND / 2)}


def _is_simply_wrong(points: Points) -> bool:
    size = np.nan_to_num(np.abs(points.want), posinf=0)
    usual = np.sqrt(np.mean(size[points.typical] ** 2))
    return bool((points.error > np.maximum(size, usual) * BLIND / 2)[points.z > 0].any())


def _rounded_up(bound: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(bound)) - 1)
    return float(f"{math.ceil(bound / unit) * unit:.2g}")
