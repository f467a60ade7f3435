"""Find the keywords under which a kernel that failed would pass, so that its cause can quote them."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from npu_kit.core.records import Call, Observed
from npu_kit.dtypes import same_bits
from npu_kit.errors import InternalError, NoBudgetRule, NoRoom, own_code
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.comparison import compare
from npu_kit.judging.policy import Policy

# A keyword -> what it says of the kernel, and the fields of the policy that it sets.
_KEYWORDS: dict[str, tuple[str, dict[str, Any]]] = {
    'dtypes="kernel"': ("may return other dtypes than the reference", {"any_dtype": True}),
    'require="operands"': ("rounds the operands of its matrix products", {"rounds_operands": True, "require": None}),
    'require="stepwise"': ("rounds steps that the reference keeps wider", {"require": "stepwise"}),
    'require="fused"': ("computes in float32", {"require": "fused"}),
    "normwise=True": ("uses another algebraic form, which is less accurate in small elements", {"normwise": True}),
}
_DTYPES, _OPERANDS, _STEPWISE, _FUSED, _NORMWISE = _KEYWORDS


def advice(
    call: Call,
    observed: Observed,
    policy: Policy,
    *,
    has_other_dtypes: bool = False,
    may_be_rounding: bool = True,
    crop: Evidence | None = None,
) -> str:
    """Return sentences to add to a failure's cause. They quote keywords only if the kernel passes under those.

    A `crop` of the failure is tried first, which is quicker.
    """
    needed = [_DTYPES] * has_other_dtypes
    results, inputs = (
        dict(zip(call.result_names, observed.results, strict=False)),
        zip(call.names, call.inputs, strict=True),
    )
    scratch = [name for name, x in inputs if name in call.op.written and _is_left_alone(results, name, x, policy)]
    if scratch:  # the upstream gradients went through the reference's writes too
        policy = replace(policy, scratch=(*policy.scratch, *(f"{name.lower()} afterwards" for name in scratch)))
        observed = replace(observed, grads=None)
    if needed and call.grad_outputs:  # the kernel got them in its own dtype
        upstream = zip(call.grad_outputs, observed.outputs, strict=True)
        call = replace(call, grad_outputs=[g if g is None else g.to(y.dtype) for g, y in upstream])

    def passes(keywords: list[str]) -> bool | None:
        """Return None where the results are within that budget, but it is too wide for a pass."""
        changes = {field: value for keyword in keywords for field, value in _KEYWORDS[keyword][1].items()}
        with suppress(NoBudgetRule, NoRoom, InternalError), own_code():
            wider = replace(policy, rules=False, explains=False, deviations=(), **changes)
            if crop and crop.call is not call and not (scratch or compare(crop.call, crop.observed, wider).is_within):
                return False
            found = compare(call, observed, wider)
            return found.is_within and (not found.doubts or None)
        return False

    said = f" The reference wrote to its argument {', '.join(scratch)}, and the kernel did not." * bool(scratch)
    has_products = not crop or crop.assessment.longest_product > 0
    choices = [list[str]()] * bool(needed or scratch) + _choices(call, policy, may_be_rounding, has_products)
    if len(choices) > 2 and passes([*needed, *choices[-1]]) is False:  # the widest, so no other will do
        choices = choices[: bool(needed or scratch)]
    if (chosen := next(([*needed, *more] for more in choices if passes([*needed, *more])), None)) is None:
        return said
    meanings = [*["need not leave the reference's scratch values"] * bool(scratch), *(_KEYWORDS[k][0] for k in chosen)]
    quoted = ", ".join([*[f'reuses="{", ".join(scratch)}"'] * bool(scratch), *chosen])
    return f"{said} The kernel passes with {quoted}. Add that if it {' and '.join(meanings)}, as you intend."


def _is_left_alone(results: dict[str, Any], name: str, x: Any, policy: Policy) -> bool:
    """Return whether the kernel left as it was an argument that the reference wrote to."""
    after = results.get(result := f"{name} afterwards")
    is_judged = name.isidentifier() and result.lower() not in policy.scratch
    return is_judged and after is not None and after.shape == x.shape and same_bits([after], [x])


def _choices(call: Call, policy: Policy, may_be_rounding: bool, has_products: bool) -> list[list[str]]:
    """Return the sets of keywords that widen a reference's own budget, the narrowest first."""
    grades = (
        [*[_OPERANDS] * (has_products or policy.rounds_operands), *[_STEPWISE] * may_be_rounding]
        if call.dtype.itemsize == 2
        else []
    )
    grades = [_FUSED] if call.op.float64_steps() else grades
    grades = [] if policy.require else grades[policy.rounds_operands :]
    sets = [*([grade] for grade in grades[:1]), [_NORMWISE], *([grade, _NORMWISE] for grade in grades[:1])]
    sets += [each for grade in grades[1:] for each in ([grade], [grade, _NORMWISE])]
    return [each for each in sets if call.op.arithmetic.as_written and not (policy.normwise and _NORMWISE in each)]
