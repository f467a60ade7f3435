"""The jobs of a survey: each assumption, and each of the device's kernels over some seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from npu_kit.ascend.fused import VARIANTS
from npu_kit.backends import find_backend
from npu_kit.capture.findings import CALLS
from npu_kit.capture.places import Place
from npu_kit.capture.recorded import Recorded
from npu_kit.capture.saved import SUFFIX, save
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.dtypes import DTYPES
from npu_kit.errors import Unsupported
from npu_kit.grids.jobs import Job
from npu_kit.hunt.lengths import resized
from npu_kit.judging.result import Result, Verdict
from npu_kit.runs.records import Record, record_of
from npu_kit.survey.assumptions import ASSUMPTIONS, Card
from npu_kit.survey.probes import PROBES

ASSUMPTION = "assumption"  # in place of an op
_ROWS = 4  # of the first input, so that the file is small enough to send


def kernels_of(device: str, ops: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each kernel as keywords of `check`. The variant `torch` is left out where it is only the formula."""
    for op in ops:
        variants = find_backend(device).variants(op)
        for variant in variants[len(variants) > 1 and op not in TORCH_KERNELS :]:
            own = VARIANTS[variant].survey if variant in VARIANTS else {}
            for dtype in [own["dtype"]] if "dtype" in own else DTYPES:
                yield {"op": op, "variant": variant, "dtype": dtype, **own}


def jobs_of_survey(device: str, ops: Sequence[str], seeds: int, folder: Path) -> Iterator[Job]:
    for name in {"npu": ASSUMPTIONS, "cpu": {}}.get(find_backend(device).device.type, PROBES):
        yield replace(Job.of(Case.parse("relu", device=device)), id=name, task=partial(_tested, name))
    for keywords in kernels_of(device, ops):
        for seed in range(seeds):
            case = Case.parse(**keywords, device=device, seed=seed)
            job = Job.of(resized(case, 0, min(case.shape[0], _ROWS)) or case)
            yield replace(job, task=partial(_saved, folder, f"{CALLS}/{job.id}{SUFFIX}"))


def named(record: Record, job: Job) -> Record:
    """Give a record its job's id and title, also if its worker died."""
    if job.id not in ASSUMPTIONS:
        return record | {"id": job.id, "case": job.case().keywords(brief=True)}
    return record | {"id": job.id, "op": ASSUMPTION, "title": f"The assumption that {job.id}", "reproducer": None}


def _tested(name: str, case: Case) -> Record:
    """Test one assumption about the card, and return its record."""
    backend = find_backend(case.device)
    about = {"op": ASSUMPTION, "dtype": "any", "shape": []}
    result = partial(Result, about, environment := backend.environment(), has_own_inputs=True)
    try:
        with backend.running():
            measured = ASSUMPTIONS[name](Card(environment))
    except Unsupported as error:
        return record_of(result(Verdict.UNSUPPORTED, str(error)))
    except Exception as error:
        return record_of(result(Verdict.FAIL if isinstance(error, AssertionError) else Verdict.ERROR, str(error)))
    return record_of(result(Verdict.PASS, notes=[measured] if measured else []))


def _saved(folder: Path, name: str, case: Case) -> Record:
    call = drawn_call(case)
    grads = list(call.grad_outputs) if call.grad_outputs else None
    drawn = Recorded(case.operator.name, case.options, list(call.inputs), [], grads, variant=str(case.variant))
    result, recorded = drawn.replay(case.device)
    if result.verdict is Verdict.UNSUPPORTED:
        return record_of(result)
    save(folder / name, recorded, Place(entry=f"seed {case.seed}"))
    return record_of(result, lambda _: None) | {"saved": name}
