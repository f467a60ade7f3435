"""`audit` picks the cases itself, and hunts for faults."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npu_kit.backends import find_backend
from npu_kit.budget.threads import torch_threads
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.core.records import Call
from npu_kit.devices.launch import Launch
from npu_kit.errors import BadInput, NoRoom, Unsupported, unknown
from npu_kit.hunt.arguments import changed
from npu_kit.hunt.cases import SWEEP, Hunt
from npu_kit.hunt.diagnosis import Failure, as_it_is, diagnose
from npu_kit.hunt.lengths import if_legal
from npu_kit.hunt.planning import TIERS
from npu_kit.hunt.sweeping import arity_of, subject_of
from npu_kit.hunt.trials import Trials
from npu_kit.judging.notes import notes_on
from npu_kit.judging.result import WORST_FIRST, Outcome, Result, Verdict, overall_verdict, seen
from npu_kit.judging.verifying import case_of
from npu_kit.ops import Op
from npu_kit.ops.op import Require
from npu_kit.ops.own.example import Example

_NOTES = 8  # of those that single cases have


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Outcome):
    """The verdict on a kernel over many cases. Like a `Result`, it has `passed` and `raise_on_failure`.

    Attributes:
        verdict: The `Verdict` on all cases together.
        cause: The sentence that explains the verdict.
        smallest: The `Result` of the simplest case that still fails, or None.
        reproducer: A script for that case, or None.
        families: The results of all cases, by the name of their family.
        unvaried: The arguments that had one value in all judged cases. The verdict says nothing of other values.
    """

    title: str
    verdict: Verdict
    cause: str | None
    families: dict[str, list[Result]]  # what was tried
    notes: list[str] = field(default_factory=list)
    smallest: Result | None = None  # the simplest case that still fails
    reproducer: str | None = None  # a script for it
    seconds: float = 0.0
    unvaried: list[str] = field(default_factory=list)  # the arguments that had one value in all the judged cases

    @property
    def results(self) -> list[Result]:
        """The results of all cases."""
        return [result for results in self.families.values() for result in results]

    @property
    def emulated(self) -> bool:
        return self.results[0].emulated

    @property
    def failures(self) -> list[Result]:
        """The results of the cases whose verdict is `fail` or `error`."""
        return [result for result in self.results if result.verdict in (Verdict.FAIL, Verdict.ERROR)]

    @property
    def unjudged(self) -> list[Result]:
        """The results of the cases that could not be judged."""
        return [result for result in self.results if result.verdict in (Verdict.INCONCLUSIVE, Verdict.UNSUPPORTED)]

    @property
    def left_out(self) -> list[str]:
        """A line for each reason why cases were not judged, with the first such case."""
        groups: dict[str, list[Result]] = {}
        for result in self.unjudged:
            groups.setdefault(re.sub(r"[\d.,]+", "", result.cause or ""), []).append(result)
        most = sorted(groups.values(), key=len, reverse=True)
        lines = [
            f"not judged: {first.title}{f' and {len(rest)} more' * bool(rest)}: {first.cause}"
            for first, *rest in most[:_NOTES]
        ]
        return lines + [f"not judged: {sum(map(len, most[_NOTES:]))} more, in .unjudged"] * (len(most) > _NOTES)

    @property
    def sensitivity(self) -> float | None:
        """The sensitivity of the op's ordinary case. Each of the others has its own."""
        return next((result.sensitivity for result in self.results if result.passed), None)

    def __repr__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.title}", *filter(None, [self.cause])]
        lines += [f"known means: {self.verdict.meaning}."] * (self.verdict is Verdict.KNOWN)
        judged = f"judged {len(self.results) - len(self.unjudged)} of {len(self.results)} cases"
        lines += [judged + (f"; on ordinary values {seen(self.sensitivity)}" if self and self.sensitivity else "")]
        lines += ["This ran on an emulated device: it is no evidence about hardware."] * self.emulated
        lines += [f"smallest case: {self.smallest.as_python()}"] if self.smallest else []
        for family, results in self.families.items():
            counts = Counter(result.verdict for result in results)
            lines.append(f"  {family}: {', '.join(f'{counts[v]} {v}' for v in WORST_FIRST if v in counts)}")
        lines += [f"never varied: {', '.join(self.unvaried)}"] * bool(self.unvaried)
        return "\n".join([*lines, *self.left_out, *(f"note: {note}" for note in self.notes)])


def audit(
    op: str | Op | Callable[..., Any],
    *,
    args: Any = None,
    kwargs: Any = None,
    keep: str | Iterable[str] | None = None,
    also: Mapping[str, Any] | None = None,
    tier: str = "quick",
    families: str | Iterable[str] | None = None,
    dtype: Any = None,
    shape: Any = None,
    values: Any = None,
    seed: int | None = None,
    device: Any = None,
    kernel: Any = None,
    variant: str | None = None,
    backward: bool | str | None = None,
    form: str | None = None,
    format: Any = None,
    layout: Any = None,
    absent: str | Sequence[str] | None = None,
    weight_dtype: Any = None,
    repeats: int | None = None,
    call_history: str | None = None,
    unused_values: str | None = None,
    reuses: str | Sequence[str] | None = None,
    allow: Any = None,
    require: Require | None = None,
    dtypes: str | None = None,
    normwise: bool | None = None,
    hf32: bool | None = None,
    prec: float | None = None,
    prec16: float | None = None,
    **options: Any,
) -> Audit:
    """Try a kernel on many hard cases, forward and backward, and shrink the first failure.

    A keyword of `check` that you give keeps its value in every case. The same seed gives the same cases.

    Args:
        op: The name of an op, or a reference as `verify` takes it.
        args, kwargs: For a reference, the arguments of an example call. The audit varies them.
        keep: The names of the arguments to hold fixed.
        also: More values to try for an argument, as in `{"target": [-100]}`.
        tier: "quick", or "deep" for many more sizes and mixtures.
        families: The only families of cases to try, such as "layouts". By default, the audit tries all.
        dtype, shape, values, seed, device, kernel, variant, backward: These describe the case, as in `check`.
        form, format, layout, absent, weight_dtype: These change how the kernel is called, as in `check`.
        repeats, call_history, unused_values: These add calls or values that expose state, as in `check`.
        reuses, allow, require, dtypes, normwise, hf32, prec, prec16: These set the demands, as in `check`.
        **options: The op's own options and sizes.

    Returns:
        An `Audit`, with the verdict, the cause, the smallest failing case and a script for it.

    Example:
        >>> def my_relu(x):
        ...     return torch.where(x > 0, x, 0)  # it turns NaN into 0
        >>> family = "NaN, Inf and subnormals"
        >>> found = nk.audit("relu", kernel=my_relu, device="cpu", families=family)
        >>> found.verdict, found.smallest.case["values"]
        ('fail', 'cycle(nan)')
    """
    keywords = lower_keys(Case.keywords_among(locals()) | options)
    started, only = time.perf_counter(), None if families is None else _listed(families)
    if isinstance(op, str | Op) == (args is not None or kwargs is not None):
        raise BadInput(
            "An audit takes an op, as in audit('gelu'). Or it takes a reference with args= as an example of a call, as "
            "in audit(reference, kernel=kernel, args=(x,))."
        )
    if isinstance(op, str | Op):
        case = Case.parse(op, **keywords)
    else:
        try:
            example = Example.of(op, keywords.get("kernel"), args or (), kwargs)
        except NoRoom as error:
            raise BadInput(f"The example is too large for an audit. {error}") from None
        case = case_of(example, keywords.get("kernel"), keywords)
    if str(tier).lower() not in TIERS:
        raise unknown("tier", tier, TIERS)
    if not isinstance(also or {}, Mapping):
        raise BadInput('Give also= as a dict from arguments to their values, as in {"target": [-100]}.')
    pinned = {key for key, value in keywords.items() if value is not None} - {"op", "kernel", "device"}
    with torch_threads(1):  # small cases run many times slower when their threads have to share cores
        trials = Trials(case, pinned, _listed(keep or ()), TIERS[tier.lower()].primitives)
        hunt = Hunt(trials, TIERS[tier.lower()], _forms(case), find_backend(case.device).has_formats, also)
        found = _hunted(hunt, only, f"{'partial' if only is not None else tier.lower()} audit")
    return replace(found, notes=found.notes + _notes(found, hunt), seconds=time.perf_counter() - started)


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _hunted(hunt: Hunt, only: list[str] | None, title: str) -> Audit:
    """Run the hunt's cases, and diagnose those that fail."""
    families: dict[str, list[Result]] = {}
    failed: list[Failure] = []
    counted: list[Result] = []  # a refusal of new arguments says nothing for the kernel, and nothing against it
    for family, case in _trials(hunt, only):
        if (result := hunt.trials.run(case)) is None:
            continue
        families.setdefault(family, []).append(result.without_tensors())
        counted += families[family][-1:] * (result.verdict is not Verdict.UNSUPPORTED or not hunt.trials.refusals(case))
        if result.verdict in (Verdict.FAIL, Verdict.ERROR):
            failed.append(Failure(family, case, result))
        if result.lost_device:
            break
    is_cut_short = bool(failed) and failed[-1].result.lost_device  # then nothing can be shrunk
    verdict, cause = (Verdict.ERROR, None) if is_cut_short else _verdict(counted, families["ordinary values"])
    found = Audit(f"{title} of {subject_of(counted[0])}", verdict, cause, families, unvaried=hunt.trials.unvaried)
    leads = [failure for failure in failed if failure.result.verdict is verdict]
    findings = [as_it_is(failed[-1])] if is_cut_short else list(diagnose(leads, families, hunt.trials))
    notes = [f"The audit ended at its case {len(found.results)}. The others were not tried."] * is_cut_short
    notes += [f"Only these families were tried: {', '.join(families)}."] * (only is not None)
    if findings:
        first, *others = findings
        found = replace(found, cause=first.cause, smallest=first.smallest, reproducer=first.reproducer)
        notes += [*first.hints, *(f"Another fault: {f.cause} See {f.smallest.as_python()}" for f in others)]
    return replace(found, notes=notes)


def _forms(case: Case) -> list[str]:
    """Return the forms besides the plain one for which the kernel has a parameter."""
    try:
        launch = Launch(case, Call(case.operator, case.placeholders, case.options), find_backend(case.device))
    except Unsupported:
        return []
    parameters = launch.interface.parameters
    return ["out", "aliased"] * ("out" in parameters) + ["inplace"] * ("inplace" in parameters)


def _trials(hunt: Hunt, only: list[str] | None) -> Iterator[tuple[str, Case]]:
    """Yield the hunt's cases with their families, and then a sweep if the op has one 16-bit input."""
    yield from hunt.cases(only)
    case = hunt.default
    if (
        case.dtype != "float32"
        and (only is None or SWEEP in only)
        and not case.operator.is_from_call
        and arity_of(case) == 1
        and not hunt.pinned & {"shape", "values"}
    ):
        options = [(name, other) for name, option in case.operator.options.items() for other in option.others]
        for changes in [{}, *({name: other} for name, other in options if name not in hunt.pinned)]:
            if swept := if_legal(case, shape=2**16, values="patterns(0, 1)", **changes):
                yield SWEEP, swept


def _verdict(results: list[Result], ordinary: list[Result]) -> tuple[Verdict, str | None]:
    """Return the audit's verdict, and the cause of the first case that has it."""
    verdict = overall_verdict(result.verdict for result in results)
    if verdict.passed and any(result.verdict is Verdict.INCONCLUSIVE for result in ordinary[:2]):
        return Verdict.INCONCLUSIVE, next(result.cause for result in ordinary if not result.passed)
    cause = next((result.cause for result in results if result.verdict is verdict), None)
    if verdict is Verdict.INCONCLUSIVE:
        why = Counter(result.cause for result in results if not result.passed).most_common(1)[0][0]
        cause = f"Only {sum(map(bool, results))} of {len(results)} cases could be judged. Most often: {why}"
    return verdict, cause


def _cases(count: int) -> str:
    return f"{count} case{'s' * (count != 1)}"


def _notes(found: Audit, hunt: Hunt) -> list[str]:
    """Return the notes on the audit as a whole, and the commonest notes of its cases."""
    results = found.results
    occurred = {name for result in results for name in result.known}
    absent = dict.fromkeys(name for result in results for name in result.known_absent if name not in occurred)
    notes = [
        f"The known issue {name} did not occur in any case. If it is fixed, limit its versions." for name in absent
    ]
    notes += [f"Not tried, since too large: {name} of {min(ns)} and more." for name, ns in hunt.too_large.items()]
    notes += ["Not tried: out= and in-place forms, since the kernel has no such parameter."] * (not hunt.forms)
    refused = [change for change in hunt.variations.wanted if not hunt.trials.is_legal(changed(hunt.base, change))]
    notes += [f"Not tried, since the reference refuses it or it changes what is kept: {change}." for change in refused]
    if names := hunt.trials.never_passed:
        notes.append(f"Not tried: {', '.join(names)}, which the example does not pass.")
    general = Counter(note for r in results for note in r.notes if note not in notes_on(r.figures))
    notes += [note for note, _ in general.most_common(_NOTES)]
    if ties := sum(any(f.other_choices for f in result.figures.values()) for result in results):
        notes.append(f"In {_cases(ties)} the kernel broke a tie in another way than torch does.")
    bounds = [result.covering_allowance for result in found.failures]
    if bounds and all(bounds) and (needed := max(bound["abs"] for bound in bounds)) < 1:
        notes.append(f'If these errors are deliberate, allow={{"abs": {needed:g}, "why": ...}} would cover them.')
    if excused := sum(any(f.excused for f in result.figures.values()) for result in results):
        notes.append(f"In {_cases(excused)} some elements differ where the formula itself overflows or is undefined.")
    if flushed := sum(any(f.flushed for f in result.figures.values()) for result in results):
        notes.append(f"In {_cases(flushed)} subnormal results were flushed to zero.")
    return notes
