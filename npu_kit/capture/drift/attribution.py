"""`nk.drift`: measure how far a metric lies from its float64 value, and find the calls that this comes from."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from npu_kit.capture.drift.float64_copies import WideCopies
from npu_kit.capture.drift.reruns import Halfway, Rerun, Widened
from npu_kit.capture.findings import Findings
from npu_kit.capture.live.session import watching_into
from npu_kit.capture.places import Place
from npu_kit.errors import BadInput
from npu_kit.judging.result import Verdict
from npu_kit.ops.own.argument_state import copy_if_mutable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Program = Callable[[], Any]
_SHOWN = 8
_AIMS = (0.3, 0.1, 0.02, 0.0)  # for each try, how much of the shares' size is left to the other modules
_ENOUGH = 0.5
_KINDS = {Verdict.PASS: "rounding", Verdict.KNOWN: "known issue", Verdict.FAIL: "fault"}


@dataclass(frozen=True)
class Share:
    """What the calls of one op in one module add to the metric."""

    op: str
    module: str | None
    source: str | None
    share: float
    kind: str  # "rounding", "fault", "known issue", "choice", "other ranks" or "not judged"
    cause: str | None = None

    @property
    def is_fault(self) -> bool:
        return self.kind == "fault"

    def __str__(self) -> str:
        return f"{self.share:+.2e}  {self.op} in {self.module or self.source or 'the metric'}: {self.kind}"


@dataclass(frozen=True)
class Advice:
    """The modules to keep in float32, where None is the code outside any module.

    `remaining` is the drift that was measured in a run that did so, and `of_all` counts all modules with a share.
    """

    modules: list[str | None]
    remaining: float
    of_all: int

    def __str__(self) -> str:
        names = [name or "the code outside the modules" for name in self.modules]
        listed = ", ".join(names[:_SHOWN]) + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
        return f"With {listed} in float32 ({len(names)} of {self.of_all}), the drift was {self.remaining:+.2e}."


@dataclass(repr=False)
class Drift:
    """How far a metric lies from its float64 value, and each op's share of that.

    Attributes:
        value: The metric as the model computed it.
        true_value: The metric in float64.
        shares: One item for each op in each module, largest first.
        advice: The modules to keep in float32, with the drift that then remained. It may be None.
        findings: The verdicts on the model's calls, as `watch` gives them.
    """

    value: float  # the metric as computed
    true_value: float  # in float64
    shares: list[Share]  # largest first
    findings: Findings  # the verdicts on its calls
    advice: Advice | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def total(self) -> float:
        """The metric as computed, less its float64 value."""
        return self.value - self.true_value

    @property
    def explained(self) -> float:
        """The sum of the shares."""
        return math.fsum(each.share for each in self.shares)

    @property
    def modules(self) -> dict[str | None, float]:
        """The summed shares of each module's own calls, largest first."""
        return _summed((each.module, each.share) for each in self.shares)

    @property
    def ops(self) -> dict[str, float]:
        """The summed shares of each op, largest first."""
        return _summed((each.op, each.share) for each in self.shares)

    def __repr__(self) -> str:
        lines = [
            f"drift {self.total:+.2e}: {self.value:.7g} as computed, {self.true_value:.7g} in float64; "
            f"the shares add up to {self.explained:+.2e}",
            *(f"  {each.share / self.total if self.total else 0:4.0%}  {each}" for each in self.shares[:_SHOWN]),
            *([str(self.advice)] if self.advice else []),
            *(f"note: {note}" for note in self.notes),
        ]
        return "\n".join([*lines, str(self.findings)])

    def plot(self, count: int = 12) -> Figure:
        """Plot the `count` largest shares, by op and by module."""
        from npu_kit.report.shares import plot_shares

        return plot_shares(self, count)


def _summed(pairs: Iterable[tuple[Any, float]]) -> dict[Any, float]:
    sums: dict[Any, float] = defaultdict(float)
    for key, share in pairs:
        sums[key] += share
    return dict(sorted(sums.items(), key=lambda pair: -abs(pair[1])))


def drift(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    metric: Callable[[Any], Tensor] | None = None,
    out: str | os.PathLike[str] | None = None,
    advice: bool = True,
) -> Drift:
    """Measure how far a loss lies from its float64 value, and find each call's share of that distance.

    The model runs three times where it is, and up to four more times to test the advice. All float64 work is done on
    the CPU. The random streams and the model's buffers are left as they were.

    Args:
        model: Any module or function.
        args, kwargs: The model's arguments.
        metric: A function that turns the model's result into a scalar. Leave it out if the result is that scalar.
        out: A folder for the report.
        advice: Whether to find the modules to keep in float32, and to test that advice.

    Returns:
        A `Drift`, with the total, the shares and the advice.

    Example:
        >>> model = torch.nn.Linear(64, 8).bfloat16()
        >>> x = torch.randn(8, 64).bfloat16()
        >>> found = nk.drift(model, (x,), metric=lambda y: y.float().square().mean())
        >>> found.shares[0].op, found.shares[0].kind
        ('addmm', 'rounding')
    """
    args = (args,) if isinstance(args, Tensor) else args
    if not callable(model) or not callable(metric or model):
        raise BadInput("The model and the metric must each be a function or a module.")
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise BadInput("Give the arguments as a tuple, as in (batch,), and the keyword arguments as a dict.")

    def program() -> Any:
        own, named = tree_map(
            lambda x: x if isinstance(x, Tensor) else copy_if_mutable(x), (tuple(args), dict(kwargs or {}))
        )
        returned = model(*own, **named)
        return metric(returned) if metric else returned

    findings = Findings(out, f"Drift of {getattr(model, '__name__', type(model).__name__)}", None, whole=False)
    found, is_distributed = _measured(program, findings)
    faults = math.fsum(each.share for each in found.shares if each.is_fault)
    is_narrow = any(result.case["dtype"] != "float32" for result in findings.results)
    if advice and is_distributed:  # each rank would try other advice, and they would wait for each other for ever
        found.notes.append("No advice was tried, since the program runs on several ranks.")
    elif advice and is_narrow and abs(faults) < abs(found.total) / 2:
        found.advice = _advice(program, found)
        found.notes += ["Keeping modules in float32 did not halve the drift."] * (not found.advice)
    if findings.out:
        findings.add_drift(found.modules, str(found).removesuffix(str(findings)).splitlines(), found.plot().png())  # type: ignore[attr-defined]
    return found


def _measured(program: Program, findings: Findings) -> tuple[Drift, bool]:
    """Return the drift, and whether the program calls collectives."""
    halfway, exact = Halfway(), Widened(WideCopies(torch.float64, on_cpu=True))
    value, wide = halfway.run(program)
    slopes = halfway.slopes(wide)
    watched = Rerun(halfway.copies).run(watching_into(findings, 1, None)(program))[0]
    found = Drift(value, exact.run(program)[1].item(), [], findings)
    places: dict[tuple[str, str | None], Place] = {}
    for each in halfway.sources:
        places.setdefault((each.op, each.place.module), each.place)
    sums = _summed(((each.op, each.place.module), slope) for each, slope in zip(halfway.sources, slopes, strict=True))
    found.shares = [_judged(op, places[op, module], share, findings) for (op, module), share in sums.items()]
    pairs = zip(halfway.choices, exact.choices, strict=False)
    if flipped := next((call for (own, call), true in pairs if not own.equal(true)), None):
        rest, cause = (
            found.total - found.explained,
            "It picks otherwise in float64. Its share is all that is left over.",
        )
        found.shares.append(Share(flipped.op, flipped.place.module, flipped.place.source, rest, "choice", cause))
    elif halfway.has_collectives:
        cause = "Its share is all that is left over: the errors that arise on other ranks, or pass through them."
        found.shares.append(Share("collectives", None, None, found.total - found.explained, "other ranks", cause))
    found.shares.sort(key=lambda each: -abs(each.share))
    found.notes += _notes(found, halfway.unfollowed, is_repeatable=watched == value)
    return found, halfway.has_collectives


def _judged(op: str, place: Place, share: float, findings: Findings) -> Share:
    """Return a share whose kind comes from the worst verdict on that op in that module.

    If the op is a step of a call that was judged as a whole, the verdict on that call counts.
    """
    own = (f for f in findings.calls if f.module == place.module and (op in f.kernels or op == f.op))
    result = next((finding.result for finding in own), None)
    kind = _KINDS.get(result.verdict, "not judged") if result is not None else "not judged"
    return Share(op, place.module, place.source, share, kind, None if result is None else result.cause)


def _notes(found: Drift, unfollowed: Counter[str], *, is_repeatable: bool) -> Iterable[str]:
    if not math.isfinite(found.total):
        yield (
            "The metric is NaN or Inf, so it cannot be split into shares. `findings.first_non_finite` names the call "
            "that made it."
        )
        return
    if unfollowed:
        yield (
            f"{', '.join(unfollowed)} could not be followed in float64. Its results count as true, and earlier calls "
            "lose the part of their shares that passes through it. Give it a reference with `nk.register`."
        )
    if not is_repeatable:
        yield "Two runs gave different values, so the drift holds that difference too."
    if abs(found.total - found.explained) > abs(found.total) / 4:
        yield "The shares do not add up: they mostly cancel, or errors pass through Python numbers or comparisons."


def _advice(program: Program, found: Drift) -> Advice | None:
    """Return a few modules that at least halve the drift when they are kept in float32, or None if no try does.

    Once some roundings change, all later ones change too. So shares count by their size, and not by how they cancel
    now.
    """
    squares = _summed((each.module, each.share**2 * (each.kind != "choice")) for each in found.shares)
    best = None
    for aim in _AIMS if found.total and math.isfinite(found.total) else ():
        kept, left = list[str | None](), math.fsum(squares.values())
        for module, square in squares.items():
            if kept and left <= aim**2 * math.fsum(squares.values()):
                break
            kept, left = [*kept, module], left - square
        if best and kept == best.modules:
            continue
        remaining = (
            Widened(WideCopies(torch.float32, on_cpu=False), set(kept)).run(program)[1].item() - found.true_value
        )
        best = Advice(kept, remaining, len(squares))
        if abs(remaining) <= _ENOUGH * abs(found.total):
            return best
    return None
