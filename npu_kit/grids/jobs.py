"""Turn cases into jobs that can be sent to a worker, and select some of them."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from npu_kit.cases.case import Case
from npu_kit.dtypes import parse_dtype
from npu_kit.errors import BadInput
from npu_kit.grids.sources import digest
from npu_kit.judging.memory import memory_needed
from npu_kit.runs.records import Record

BASE_SECONDS = SECONDS_PER_GIB = 300


@dataclass(frozen=True, slots=True)
class Job:
    """One case, in a compact form that can be sent to a worker."""

    id: str  # the same in every run of this case, and safe as a file name
    device: str
    memory: int  # bytes
    encoded: str  # the other keywords, as JSON: a tenth of the memory of a `Case`
    task: Callable[[Case], Record] | None = None  # what to do with the case, if not to check it. It is pickled

    @classmethod
    def of(cls, case: Case, device: str | None = None) -> "Job":
        """Return the job for a case. A `device` overrides the case's own, and is then no part of the job's id."""
        keywords = case.keywords(brief=True)
        named_device = keywords.pop("device", None)
        encoded = json.dumps(keywords, sort_keys=True)
        label = "-".join([case.operator.name, case.dtype, _as_text(case.shape)])
        suffix = digest(encoded, None if device else named_device)[:12]
        safe_label = re.sub(r"[^A-Za-z0-9_-]", "_", label)[:80]
        return cls(f"{safe_label}-{suffix}", device or case.device, memory_needed(case), encoded)

    @property
    def keywords(self) -> dict[str, Any]:
        return json.loads(self.encoded)

    def case(self, device: str | None = None) -> Case:
        return Case.parse(**self.keywords, device=device or self.device)

    @property
    def user_names(self) -> tuple[str, ...]:
        """The `module:name` of all that a worker must import: a user's op or reference, its example and the kernel."""
        keywords = self.keywords
        return tuple(
            name.strip() for name in re.split("[()]", f"{keywords['op']}({keywords.get('kernel')}") if ":" in name
        )

    def time_limit(self, given: float | None) -> float:
        """Return the limit in seconds: the given one, or else a default that grows with the job's memory."""
        return given or BASE_SECONDS + round(SECONDS_PER_GIB * min(self.memory / 2**30, 1000))


def jobs_of(cases: Iterable[Case], device: str | None) -> tuple[list[Job], int]:
    """Return one job for each distinct case, and the number of repeated cases that were left out."""
    jobs: dict[str, Job] = {}
    count = 0
    for case in cases:
        job, count = Job.of(case, device), count + 1
        jobs.setdefault(job.id, job)
    return list(jobs.values()), count - len(jobs)


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "scalar"
    return re.sub(r"\s", "", str(value)).lower()


def _word(word: str) -> str:
    key, equals, value = word.lower().rpartition("=")
    with suppress(BadInput):
        value = parse_dtype(value)
    return key + equals + value


def _matches(job: Job, patterns: list[list[str]]) -> bool:
    case = job.case()
    texts = {key: _as_text(value) for key, value in case.keywords().items()}
    words = {job.id.lower(), case.operator.name.lower(), *(texts[key] for key in ("op", "dtype", "shape"))}
    words |= {f"{key}={value}" for key, value in texts.items()}
    return any(all(any(fnmatchcase(word, part) for word in words) for part in pattern) for pattern in patterns)


def pick(jobs: list[Job], select: Sequence[str], exclude: Sequence[str], shard: str | None) -> list[Job]:
    """Return the jobs that `--select`, `--exclude` and `--shard` leave.

    A pattern matches a case if all its words do. One matching pattern is enough to select or exclude a case. Raise
    `BadInput` if the patterns leave no case.
    """
    for texts, wanted in ((select, True), (exclude, False)):
        if patterns := [[_word(word) for word in re.sub(r",\s+", ",", text).split()] for text in texts]:
            jobs = [job for job in jobs if _matches(job, patterns) is wanted]
            if not jobs:
                option = "--select" if wanted else "--exclude"
                raise BadInput(
                    f"{option} {' or '.join(map(repr, texts))} leaves no case. A word is an op, a dtype, a shape, "
                    "an id or key=value, and may hold *. --list shows the cases."
                )
    if shard is None:
        return jobs
    numbers = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]):
        raise BadInput(f"Bad --shard {shard!r}. Write 1/4 for the first of four parts, up to 4/4.")
    return jobs[int(numbers[1]) - 1 :: int(numbers[2])]
