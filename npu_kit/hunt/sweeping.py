"""`sweep` tries every bit pattern of an op's input."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from npu_kit.backends import find_backend
from npu_kit.budget.threads import map_ahead, torch_threads
from npu_kit.cases.call import Call
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.devices.base import Backend
from npu_kit.devices.launch import Launch, launching
from npu_kit.dtypes import DTYPES, bits_of
from npu_kit.errors import BadInput
from npu_kit.hunt.lengths import if_legal
from npu_kit.judging.checking import check, judge, kernel_for, run_case, variant_of
from npu_kit.judging.result import Outcome, Result, Verdict, seen
from npu_kit.judging.verdicts import notes_on
from npu_kit.ops import Op
from npu_kit.ops.op import Formula

CHUNK = 2**16  # inputs judged in full before the rest is streamed
_STEP = (
    106039  # odd, so its multiples visit all 2^32 patterns. Each chunk spans the range, and falls between the others
)
_ONCE = {"repeats", "call_history"}
_BATCH = 16  # chunks at most: small tensors that wait any longer pin the heap between the large ones


@dataclass(repr=False, eq=False)
class Sweep(Outcome):
    title: str
    results: list[Result]  # of the first 65,536 inputs; and of the worst batch of the rest, if one did not pass
    total: int  # bit patterns that there are
    count: int = 0  # that were tried
    failed: int = 0  # results outside the budget
    max_z: float = 0.0
    max_ulp: float = 0.0
    verdict: Verdict = Verdict.PASS
    cause: str | None = None
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def emulated(self) -> bool:
        return self.results[0].emulated

    @property
    def sensitivity(self) -> float | None:
        return self.results[0].sensitivity

    def plot(self, tensor: str | None = None) -> Any:
        return self.results[-1].plot(tensor)

    def add(self, result: Result) -> None:
        """Errors in a batch were picked for being errors, so only single elements count, not their rms."""
        failed = sum(figures.failed for figures in result.figures.values())
        is_first = result is self.results[0]
        is_excused = result.verdict is Verdict.INCONCLUSIVE and result.figures  # a batch of the hardest inputs
        verdict = Verdict.KNOWN if is_excused and self.verdict is Verdict.KNOWN else result.verdict
        if is_first or ((failed or not result.figures) and self.passed and verdict is not self.verdict):
            self.verdict, self.cause = result.verdict, result.cause
            self.results[1:] = [] if is_first else [result]
        self.failed += failed
        self.max_z = max(self.max_z, result.max_z)
        self.max_ulp = max([self.max_ulp, *(figures.max_ulp for figures in result.figures.values())])

    def __repr__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.title}", *filter(None, [self.cause])]
        lines += [f"passed; {seen(self.sensitivity)}"] if self and self.sensitivity else []
        lines += ["This ran on an emulated device: it is no evidence about hardware."] * self.emulated
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def subject_of(result: Result) -> str:
    kernel = f" by {result.case['kernel']}" if "kernel" in result.case else ""
    device = result.environment["device"] + " (emulated)" * result.emulated
    return f"{result.op}{kernel} in {result.case['dtype']} on {device}"


def arity_of(case: Case) -> int | None:
    """1 for an op of one input, element by element; 2 for one that pairs the halves of its input."""
    for arity, changes in ((1, {}), (2, {"dim": 0})):
        probe = if_legal(case, shape=(2, 4), **changes) if len(case.inputs) == 1 else None
        if probe and probe.output_shapes == [(2 // arity, 4)]:
            independent = len(probe.operator.axes(probe.placeholders, probe.options))
            if independent == 3 - arity:
                return arity
    return None


def sweep(op: str | Op, *, limit: int | None = None, progress: bool = True, **keywords: Any) -> Sweep:
    """Judge a unary op on every input of its dtype, or a gated op on every pair of 16-bit inputs.

    The keywords are those of `check`, but for shape and values. A sweep of 2^32 patterns is forward only unless
    `backward=True`, and ends at its first failure. `limit` ends it after about that many, spread over the whole range.
    """
    keywords = {key: value for key, value in lower_keys(keywords).items() if value is not None}
    started, case = time.perf_counter(), Case.parse(op, **{"dtype": "float16", **keywords})
    arity, bits = arity_of(case), 8 * DTYPES[case.dtype].itemsize
    if fixed := sorted({"shape", "values", "unused_values", "layout", "form", "format", "dim"} & {*keywords}):
        raise BadInput(f"A sweep chooses its own inputs, so it takes no {fixed[0]}.")
    case.operator.expect(arity, "only an op of one input, element by element, or a gated op can be swept")
    case.operator.expect((arity or 0) * bits <= 32, "there are 2^64 pairs of float32; sweep float16 or bfloat16")
    if limit is not None and limit < 1:
        raise BadInput(f"The limit must be at least 1, not {limit}.")
    total = 2 ** (bits * (arity or 1))
    with torch_threads(1):
        if total == CHUNK:
            first = run_case(case.changed(shape=CHUNK, values="patterns(0, 1)"), grades=False)
        else:
            case = case.changed(backward=keywords.get("backward") or False, **({"dim": 0} if arity == 2 else {}))
            x = _inputs(case, 0, CHUNK, torch.device("cpu"))
            grad = _upstream(case, x)
            first = check(**_keywords(case), inputs=x, grad_outputs=grad, grades=False)
    found = Sweep(
        f"sweep of {subject_of(first)}",
        [first],
        total,
        CHUNK * bool(first.figures),
        notes=[note for note in first.notes if note not in notes_on(first)],
    )
    found.add(first)
    if found.passed and total > CHUNK:
        try:
            _stream(found, case, min(limit or total, total), progress)
        except Exception as error:  # the kernel's, or the judge's refusal of what it returned
            found.verdict = Verdict.UNSUPPORTED if isinstance(error, NotImplementedError) else Verdict.ERROR
            found.cause = f"After {found.count:,} inputs: {type(error).__name__}: {error}"
        found.notes += [f"{key} applies to the first {CHUNK:,} inputs only." for key in keywords.keys() & _ONCE]
    found.notes.insert(
        0,
        f"{found.count:,} of {total:,} inputs were tried, and {found.failed:,} results are outside the budget. "
        f"The largest z is {found.max_z:.3g}, and the largest error {found.max_ulp:.3g} ulp.",
    )
    found.seconds = time.perf_counter() - started
    return found


def _keywords(case: Case) -> dict[str, Any]:
    return case.keywords(brief=True) | {"op": case.op, "kernel": case.kernel, "shape": None}


def _inputs(case: Case, start: int, count: int, device: torch.device) -> Tensor:
    """(1, count) inputs, or (2, count) for pairs."""
    bits = torch.arange(start, start + count, device=device).mul_(_STEP).to(torch.int32)
    return bits.view(DTYPES[case.dtype]).view(count, -1).t().contiguous()


def _upstream(case: Case, x: Tensor) -> Tensor | None:
    random = torch.Generator().manual_seed(case.seed)
    return torch.randn(1, x.shape[1], generator=random).to(x) if case.backward else None


def _stream(found: Sweep, case: Case, end: int, progress: bool) -> None:
    """Only results that are not the float64 formula's, correctly rounded, need a budget. Most are."""
    backend, first = find_backend(case.device), found.results[0]
    case = case.model_copy(update={"backward": "backward" in first.required, "variant": variant_of(case, backend)})
    keywords = {key: getattr(case, key) for key in ("require", "kernel", "variant")}  # they select the known issues
    keywords["allow"] = case.keywords()["allow"]
    keywords |= {"environment": first.environment, "grades": False, **case.options}
    screen = partial(_doubtful, partial(case.operator.formula, **case.options))
    batch: list[list[Tensor]] = []
    with torch_threads(1) as cores:
        for count, columns in map_ahead(screen, _launches(case, backend, end, progress), cores):
            found.count += count
            batch.append(columns)
            if found.count >= end or len(batch) == _BATCH or sum(x.shape[1] for x, *_ in batch) >= CHUNK:
                found.add(judge(case.op, *(torch.cat(parts, 1) for parts in zip(*batch, strict=True)), **keywords))
                batch.clear()
            if not found.passed:
                return


def _launches(case: Case, backend: Backend, end: int, progress: bool) -> Iterator[list[Tensor]]:
    """For each chunk x and y, then the gradients of y and of x. They stay on a device that has float64."""
    where = backend.device if backend.device.type in ("cuda", "xpu") else torch.device("cpu")
    size = 2 * CHUNK if where.type == "cpu" else 2**24
    call = Call(case.operator, [_inputs(case, 0, size, torch.device("cpu"))], case.options)
    launch, upstream = Launch(case, call, backend, kernel_for(case, call, backend)), _upstream(case, call.inputs[0])

    def kernel(x: Tensor) -> Tensor:
        arguments, keywords = launch.arguments([x.clone() if x.requires_grad and launch.reused else x], None)
        return torch.as_tensor(launch.kernel(*arguments, **keywords))

    console = Console(stderr=True)
    shown = progress and (console.is_terminal or console.is_jupyter)
    for start in track(range(CHUNK, end, size), "Sweeping", console=console, transient=True, disable=not shown):
        x = _inputs(case, start, min(size, 2**32 - start), where)
        grads = [] if upstream is None else [upstream[:, : x.shape[1]].to(where)]
        # Copied, since a kernel may hand out the same buffer again while another thread reads it.
        with launching(case), backend.running():
            y, *dx = (t.to(where, copy=True) for t in _both_passes(kernel, backend.to_device(x.clone()), *grads))
        yield [x, y, *grads, *dx]


def _doubtful(formula: Formula, tensors: list[Tensor]) -> tuple[int, list[Tensor]]:
    x, got = tensors[0], tensors[1::2]
    wanted = [y.to(x.dtype) for y in _both_passes(formula, x.double(), *tensors[2:3])]
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(got, wanted, strict=True)):
        raise TypeError("the kernel's result has another shape or dtype than before")
    unequal = torch.cat([bits_of(a) != bits_of(b) for a, b in zip(got, wanted, strict=True)])
    at = (unequal[0] if len(unequal) == 1 else unequal.any(0)).nonzero()[:, 0]
    return x.shape[1], [tensor[:, at].cpu() for tensor in tensors]


def _both_passes(function: Any, x: Tensor, grad: Tensor | None = None) -> list[Tensor]:
    if grad is None:
        return [function(x)]
    y = function(x.requires_grad_())
    return [y.detach(), *torch.autograd.grad(y, x, grad.to(y))]
