"""`sweep` tries every bit pattern of an op's input."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from npu_kit.backends import find_backend
from npu_kit.budget.threads import map_ahead, torch_threads
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.core.records import Call, Incident, Observed
from npu_kit.core.runner import run
from npu_kit.devices.base import Backend
from npu_kit.devices.launch import Launch, launching
from npu_kit.dtypes import DTYPES, bits_of
from npu_kit.errors import BadInput, own_code
from npu_kit.hunt.lengths import if_legal
from npu_kit.judging.checking import check, run_case
from npu_kit.judging.judge import VERDICT_OF, Origin, judge_call
from npu_kit.judging.notes import notes_on
from npu_kit.judging.policy import Policy
from npu_kit.judging.result import Outcome, Result, Verdict, seen
from npu_kit.ops import Op
from npu_kit.ops.op import Formula, Grade

CHUNK = 2**16  # inputs judged in full before the rest is streamed
# It is odd, so its multiples visit all 2^32 patterns. Each chunk spans the range, and falls between the others.
_STEP = 106039
_ONCE = {"repeats", "call_history"}
_BATCH = 16  # chunks at most: small tensors that wait any longer pin the heap between the large ones


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Outcome):
    """The verdict on a kernel over the bit patterns of its input.

    Attributes:
        verdict: The `Verdict` on all inputs together.
        cause: The sentence that explains the verdict.
        total: How many bit patterns there are.
        count: How many of them were tried.
        failed: How many results are outside the budget.
        max_z: The largest error, in units of σ.
        max_ulp: The largest error, in ULPs.
    """

    title: str
    verdict: Verdict
    cause: str | None
    results: list[Result]  # of the first 65,536 inputs; and of the worst batch of the rest, if one did not pass
    total: int  # bit patterns that there are
    count: int  # that were tried
    failed: int  # results outside the budget
    max_z: float
    max_ulp: float
    notes: list[str]
    seconds: float

    @property
    def emulated(self) -> bool:
        return self.results[0].emulated

    @property
    def sensitivity(self) -> float | None:
        return self.results[0].sensitivity

    def plot(self, tensor: str | None = None) -> Any:
        """Plot the errors of one output or gradient, as `Result.plot` does."""
        return self.results[-1].plot(tensor)

    def __repr__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.title}", *filter(None, [self.cause])]
        lines += [f"passed; {seen(self.sensitivity)}"] if self and self.sensitivity else []
        lines += ["This ran on an emulated device: it is no evidence about hardware."] * self.emulated
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


class _Progress:
    """The running figures of a sweep. The last of `results` decides its verdict."""

    def __init__(self, first: Result) -> None:
        self.results, self.count = [first], CHUNK * bool(first.figures)
        self.failed, self.max_z, self.max_ulp = 0, 0.0, 0.0
        self.add(first)

    def add(self, result: Result) -> None:
        """Count a batch. Its errors were picked for being errors, so only single elements count, and not their rms."""
        failed, so_far = sum(figures.failed for figures in result.figures.values()), self.results[-1].verdict
        is_hard = result.verdict is Verdict.INCONCLUSIVE and result.figures and so_far is Verdict.KNOWN
        if (failed or not result.figures) and so_far.passed and result.verdict is not so_far and not is_hard:
            self.results[1:] = [result]
        self.failed += failed
        self.max_z = max(self.max_z, result.max_z)
        self.max_ulp = max([self.max_ulp, *(figures.max_ulp for figures in result.figures.values())])


def subject_of(result: Result) -> str:
    """Name a result's op, kernel, dtype and device."""
    kernel = f" by {result.case['kernel']}" if "kernel" in result.case else ""
    device = result.environment["device"] + " (emulated)" * result.emulated
    return f"{result.op}{kernel} in {result.case['dtype']} on {device}"


def arity_of(case: Case) -> int | None:
    """Return 1 for an op of one input, element by element; 2 for one that pairs the halves of its input."""
    for arity, changes in ((1, {}), (2, {"dim": 0})):
        probe = if_legal(case, shape=(2, 4), **changes) if len(case.inputs) == 1 else None
        if probe and probe.output_shapes == [(2 // arity, 4)]:
            independent = len(probe.operator.axes(probe.placeholders, probe.options))
            if independent == 3 - arity:
                return arity
    return None


def sweep(
    op: str | Op,
    *,
    limit: int | None = None,
    progress: bool = True,
    dtype: Any = None,
    seed: int | None = None,
    device: Any = None,
    kernel: Any = None,
    variant: str | None = None,
    backward: bool | str | None = None,
    repeats: int | None = None,
    call_history: str | None = None,
    reuses: str | Sequence[str] | None = None,
    allow: Any = None,
    require: Grade | None = None,
    hf32: bool | None = None,
    prec: float | None = None,
    prec16: float | None = None,
    **options: Any,
) -> Sweep:
    """Judge an op of one input on every value of its dtype, or a gated op on every pair of 16-bit values.

    A sweep of 2^32 patterns ends at its first failure. It judges the gradient only with `backward=True`.

    Args:
        op: The name of the op, such as "gelu" or "glu".
        limit: The sweep ends after about this many inputs, which are spread over the whole range.
        progress: Whether a long sweep shows its progress.
        dtype: "float16", which is the default, "bfloat16" or "float32".
        seed, device, kernel, variant, backward, repeats, call_history: These describe the call, as in `check`.
        reuses, allow, require, hf32, prec, prec16: These set the demands, as in `check`.
        **options: The op's own options.

    Returns:
        A `Sweep`, with the verdict, the counts and the largest error.

    Example:
        >>> found = nk.sweep("relu", dtype="float16", device="cpu")
        >>> found.verdict, found.count
        ('pass', 65536)
    """
    keywords = lower_keys(Case.keywords_among(locals()) | options)
    keywords = {key: value for key, value in keywords.items() if value is not None}
    started, case = time.perf_counter(), Case.parse(op, **{"dtype": "float16", **keywords})
    arity, bits = arity_of(case), 8 * DTYPES[case.dtype].itemsize
    if fixed := sorted({"shape", "values", "unused_values", "layout", "form", "format", "dim"} & {*keywords}):
        raise BadInput(
            f"A sweep chooses its own inputs, so it takes no {fixed[0]}. Leave that out, or use check for inputs of "
            "your own."
        )
    case.operator.expect(arity, "only an op of one input, element by element, or a gated op can be swept")
    case.operator.expect((arity or 0) * bits <= 32, "there are 2^64 pairs of float32; sweep float16 or bfloat16")
    if limit is not None and limit < 1:
        raise BadInput(f"The limit must be at least 1, not {limit}.")
    total = 2 ** (bits * (arity or 1))
    with torch_threads(1):
        if total == CHUNK:
            first = run_case(case.changed(shape=CHUNK, values="patterns(0, 1)"), grades=False, may_be_zero=True)
        else:
            case = case.changed(backward=keywords.get("backward") or False, **({"dim": 0} if arity == 2 else {}))
            x = _inputs(case, 0, CHUNK, torch.device("cpu"))
            grad = _upstream(case, x)
            first = check(**_keywords(case), inputs=x, grad_outputs=grad, grades=False, may_be_zero=True)
    done, notes = _Progress(first), [note for note in first.notes if note not in notes_on(first.figures)]
    stop = None
    if first.passed and total > CHUNK:
        try:
            _stream(done, case, min(limit or total, total), progress)
        except Exception as error:
            stop = Incident.of_error(error)
        notes += [f"{key} applies to the first {CHUNK:,} inputs only." for key in keywords.keys() & _ONCE]
    tried = (
        f"{done.count:,} of {total:,} inputs were tried, and {done.failed:,} results are outside the budget. "
        f"The largest z is {done.max_z:.3g}, and the largest error {done.max_ulp:.3g} ulp."
    )
    return Sweep(
        f"sweep of {subject_of(first)}",
        VERDICT_OF[stop.kind] if stop else done.results[-1].verdict,
        f"After {done.count:,} inputs: {stop.words}" if stop else done.results[-1].cause,
        total=total,
        notes=[tried, *notes],
        seconds=time.perf_counter() - started,
        **vars(done),
    )


def _keywords(case: Case) -> dict[str, Any]:
    return case.keywords(brief=True) | {"op": case.op, "kernel": case.kernel, "shape": None}


def _inputs(case: Case, start: int, count: int, device: torch.device) -> Tensor:
    """Return inputs of the shape (1, count), or (2, count) for pairs."""
    bits = torch.arange(start, start + count, device=device).mul_(_STEP).to(torch.int32)
    return bits.view(DTYPES[case.dtype]).view(count, -1).t().contiguous()


def _upstream(case: Case, x: Tensor) -> Tensor | None:
    random = torch.Generator().manual_seed(case.seed)
    return torch.randn(1, x.shape[1], generator=random).to(x) if case.backward else None


def _stream(done: _Progress, case: Case, end: int, progress: bool) -> None:
    """Judge the inputs after the first chunk. Only those whose result is not correctly rounded need a budget."""
    backend, first = find_backend(case.device), done.results[0]
    case = backend.with_variant(case).model_copy(update={"backward": "backward" in first.required})
    policy, origin = Policy.of(case, first.environment, grades=False, may_be_zero=True), Origin(first.case)
    screen = partial(_doubtful, partial(case.operator.formula, **case.options))
    batch: list[list[Tensor]] = []
    with torch_threads(1) as cores:
        for count, columns in map_ahead(screen, _launches(case, backend, end, progress), cores):
            done.count += count
            batch.append(columns)
            if done.count >= end or len(batch) == _BATCH or sum(x.shape[1] for x, *_ in batch) >= CHUNK:
                x, y, *grads = (torch.cat(parts, 1) for parts in zip(*batch, strict=True))
                call = Call(case.operator, [x], case.options, grads[:1] or None)
                of_batch = replace(origin, case=origin.case | {"shape": list(x.shape)})
                done.add(judge_call(call, Observed([y], grads[1:] or None, first.environment), policy, of_batch))
                batch.clear()
            if not done.results[-1].passed:
                return


def _launches(case: Case, backend: Backend, end: int, progress: bool) -> Iterator[list[Tensor]]:
    """Yield each chunk's x and y, and then the gradients of y and of x. They stay on a device that has float64."""
    where = backend.device if backend.device.type in ("cuda", "xpu") else torch.device("cpu")
    size = 2 * CHUNK if where.type == "cpu" else 2**24
    call = Call(case.operator, [_inputs(case, 0, size, torch.device("cpu"))], case.options)
    launch, upstream = Launch(case, call, backend), _upstream(case, call.inputs[0])
    console = Console(stderr=True)
    shown = progress and (console.is_terminal or console.is_jupyter)
    for start in track(range(CHUNK, end, size), "Sweeping", console=console, transient=True, disable=not shown):
        x = _inputs(case, start, min(size, 2**32 - start), where)
        grads = [] if upstream is None else [upstream[:, : x.shape[1]].to(where)]
        with launching(case), backend.running():  # without memory guards, which the first chunk had
            results = _results(launch, backend.to_device(x.clone()), *grads, **launch.options)
            # Copied, since a kernel may hand out the same buffer again while another thread reads it.
            y, *dx = (torch.as_tensor(t).to(where, copy=True) for t in results)
        if any((t.shape, t.dtype) != ((1, x.shape[1]) if t is y else x.shape, x.dtype) for t in (y, *dx)):
            raise TypeError("its result has another shape or dtype than before")
        yield [x, y, *grads, *dx]


@own_code()
def _doubtful(formula: Formula, tensors: list[Tensor]) -> tuple[int, list[Tensor]]:
    """Return the size of a chunk, and those of its columns in which a result is not correctly rounded."""
    x, got = tensors[0], tensors[1::2]
    wanted = [y.to(x) for y in _results(formula, x.double(), *tensors[2:3])]
    unequal = torch.cat([bits_of(a) != bits_of(b) for a, b in zip(got, wanted, strict=True)])
    at = (unequal[0] if len(unequal) == 1 else unequal.any(0)).nonzero()[:, 0]
    return x.shape[1], [tensor[:, at].cpu() for tensor in tensors]


def _results(function: Formula, x: Tensor, *upstream: Tensor, **options: Any) -> list[Any]:
    """Return y, and with an upstream gradient also that of x."""
    seeds = (lambda _: [grad.to(x.device) for grad in upstream]) if upstream else None
    outputs, grads = run(function, [x.requires_grad_(bool(upstream))], seeds, **options)
    return [*outputs, *(grads or ())]
