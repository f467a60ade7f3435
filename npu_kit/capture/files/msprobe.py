"""Judge the calls in an msprobe dump. Those without saved tensors become the cases of a grid."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.fused import FUSED_READERS
from npu_kit.capture.files.cases_from_dump import case_like
from npu_kit.capture.files.dumps import Dump, Entry, Unreadable
from npu_kit.capture.findings import Finding, Findings
from npu_kit.capture.readers.names import READERS, computes, in_order, plain_name, read, tensors_in
from npu_kit.capture.readers.recording import add_backward, record
from npu_kit.capture.recorded import Recorded
from npu_kit.cases.case import Case
from npu_kit.core.records import Incident, Kind
from npu_kit.dtypes import dtype_name
from npu_kit.judging.judge import unjudged
from npu_kit.judging.result import Result
from npu_kit.reading.reading import NotCovered, Reading, only_if

_LIBRARIES = ("Functional", "Tensor", "Torch", "VF", "NPU", "Aten")
# A dump does not record a module's settings, so only the classes without any can be read.
_MODULES = {name: name.lower() for name in ("Linear", "ReLU", "SiLU", "Sigmoid", "Tanh", "Mish")}
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError, RecursionError)


class DumpJudge:
    """Judges the entries of dumps. `settings` holds fields of `Recorded` that a dump does not say."""

    def __init__(self, findings: Findings, **settings: Any) -> None:
        self._findings, self._settings = findings, settings
        self.cases: dict[str, Case] = {}

    def judge(self, dump: Dump) -> None:
        for entry in dump.entries():
            name = _MODULES.get(entry.name) if entry.library == "Module" else plain_name(entry.name)
            if name and name in READERS and entry.library in (*_LIBRARIES, "Module"):
                self._judge_entry(dump, entry, name)
            elif computes(name or entry.name):
                self._leave_out(name or f"module {entry.name}")

    def _leave_out(self, why: str) -> None:
        """Count an entry that is not judged. One of torch_npu's fused ops is enough to withhold the pass."""
        self._findings.not_covered[why] += 1
        if why.startswith("npu_"):
            self._findings.note_unseen(why)

    def _judge_entry(self, dump: Dump, entry: Entry, name: str) -> None:
        finding, reading = Finding(dump.place(entry), calls=1), None
        try:
            dump.statistics.clear()
            only_if("input_args" in entry.forward, "its inputs were not recorded")
            reading = read(name, *_arguments(dump, entry, load=False))
            returned = _returned(dump, entry, reading, load=False) if "output" in entry.forward else []
            if returned and all("data_name" in described for described in dump.statistics.values()):
                self._findings.judge(finding, self._recorded(dump, entry, name))
            else:
                result = (returned[reading.outputs[0].index] if returned else reading.first).dtype
                case = case_like(reading, result, dump, entry.backward, name if name in FUSED_READERS else None)
                self.cases.setdefault(str(case), case)
        except NotCovered as reason:
            self._leave_out(f"{name} ({reason})")
        except (Unreadable, *_MALFORMED) as error:
            why = error if isinstance(error, Unreadable) else f"it is malformed ({type(error).__name__}: {error})"
            self._findings.add(finding, self._lost(name, reading, f"The entry cannot be read: {why}."))

    def _lost(self, name: str, reading: Reading | None, cause: str) -> Result:
        case: dict[str, Any] = {"op": name, "dtype": "unknown", "shape": []}
        if reading:
            case = {"op": reading.op, "dtype": dtype_name(reading.first.dtype), "shape": list(reading.first.shape)}
        return unjudged(case, self._settings["environment"], Incident(Kind.RAISED, cause))

    def _recorded(self, dump: Dump, entry: Entry, name: str) -> Recorded:
        arguments, keywords = _arguments(dump, entry, load=True)
        reading = read(name, arguments, keywords)
        returned = _returned(dump, entry, reading, load=True)
        autocast = reading.looks_autocast(returned[reading.outputs[0].index].dtype)
        forward = record(reading, returned, autocast=autocast, strided=True)  # a dump has no strides
        forward = replace(forward, variant=name if name in FUSED_READERS else "torch", **self._settings)
        if not _has_tensors(entry.backward):
            return forward
        try:
            arriving, leaving = (_flat(dump.values(entry.backward[key], load=True)) for key in ("input", "output"))
        except Unreadable as error:
            cause = f"Its forward pass is within the budget, but its backward pass cannot be read: {error}."
            return replace(forward, incidents=[Incident(Kind.RAISED, cause)])
        given = in_order(name, arguments, keywords) if entry.library != "Module" else arguments[:1]
        in_place = name + "_" == entry.name or keywords.get("inplace") or any(value is True for value in given[1:2])
        attempts = []
        for by_id in (
            ()
            if in_place and _only_moved(arriving, leaving)
            else _attributions(name, reading, given, arriving, leaving)
        ):
            attempts.append(replace(forward, notes=list(forward.notes)))
            add_backward(reading, attempts[-1], {i: g for i, g in enumerate(arriving) if g is not None}, by_id)
        if not attempts:
            forward.notes.append("Judged forward only: msprobe saved the gradients of the call's last step alone.")
            return forward
        return attempts[0] if len(attempts) == 1 else next((a for a in attempts if a.judge().passed), attempts[0])


def _has_tensors(backward: Any) -> bool:
    sides = [_flat(backward.get(side) or []) for side in ("input", "output")] if backward else [[]]
    return all(any(described and "data_name" in described for described in side) for side in sides)


def _flat(values: Any) -> list[Any]:
    return [item for value in values for item in _flat(value)] if isinstance(values, list) else [values]


def _arguments(dump: Dump, entry: Entry, *, load: bool) -> tuple[list[Any], dict[str, Any]]:
    described = (entry.forward.get("input_kwargs") or {}) | (entry.forward.get("parameters") or {})
    keywords = {key: dump.values(value, load=load) for key, value in described.items() if key != "out"}
    return dump.values(entry.forward["input_args"], load=load), keywords


def _returned(dump: Dump, entry: Entry, reading: Reading, *, load: bool) -> list[Any]:
    described = enumerate(_flat(entry.forward["output"]))
    return [dump.values(y, load=load) if index in reading.used else None for index, y in described]


def _attributions(
    name: str, reading: Reading, given: list[Any], arriving: list[Any], leaving: list[Any]
) -> Iterator[dict[int, Tensor]]:
    """Yield the ways in which the saved gradients can be those of the arguments, each by the argument's `id`.

    msprobe hooks the last autograd node of a call. For an op of one node, that gives the arguments' gradients in
    order. For one that torch builds from several it gives something else, at times of the very same shapes.
    """
    tensors = tensors_in(given)
    needed = [x for x in tensors if any(x is operand.tensor and operand.has_gradient for operand in reading.operands)]
    needed = [x for x in needed if x.is_floating_point()]
    if name == "linear" and len(leaving) == len(tensors) > 1:  # the node is addmm(bias, x, weight.t()), or mm
        *bias, x, transposed = leaving
        yield from _fitting(tensors, [x, transposed if transposed is None else transposed.t(), *bias], needed)
    if not _is_last_step(name, tensors, arriving[0], leaving[0] if leaving else None):
        yield from _fitting(given if len(given) == len(leaving) else tensors, leaving, needed)


def _fitting(arguments: list[Any], grads: list[Any], needed: list[Tensor]) -> Iterator[dict[int, Tensor]]:
    pairs = list(zip(arguments, grads, strict=False))
    reaches_all = {id(x) for x in needed} <= {id(x) for x, _ in pairs}
    if reaches_all and all(grad is None or getattr(x, "shape", None) == grad.shape for x, grad in pairs):
        yield {id(x): grad for x, grad in pairs if grad is not None}


def _only_moved(arriving: list[Any], leaving: list[Any]) -> bool:
    """Return whether the gradient was only rearranged. After a write to a view, the last node is the view's."""
    if arriving[0] is None or leaving[0] is None:
        return False
    return torch.equal(*(grads[0].flatten().sort().values for grads in (arriving, leaving)))


def _is_last_step(name: str, tensors: list[Tensor], arriving: Tensor | None, first: Tensor | None) -> bool:
    if first is None or arriving is None:
        return False
    if name == "cross_entropy":  # the gradient of the log-probabilities is zero but at the target
        return bool((torch.atleast_2d(first).count_nonzero(1) <= 1).all())
    if name == "rms_norm":  # a multiplication by the weight, or a cast
        steps = [arriving, *(arriving * weight for weight in tensors[1:])]
        return any(torch.equal(first, grad.to(first.dtype)) for grad in steps)
    return False
