"""Run a grid: decide which earlier results still hold, and compute the others."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from npu_kit.grids.bundled import bundled_template
from npu_kit.grids.cluster import Cluster
from npu_kit.grids.jobs import Job
from npu_kit.grids.pool import ThisMachine, run_jobs
from npu_kit.grids.sources import UserCode, digest, judging_code, state_of
from npu_kit.grids.workers import Done, JobSettings, Record
from npu_kit.runs.folder import Results

Place = ThisMachine | Cluster  # where jobs run


class Run:
    """One run of a grid in a folder.

    `grid` is every case of the file, and `chosen` are those to run now. The results of the other cases are kept if they
    still hold.
    """

    def __init__(
        self, folder: Path, grid: Sequence[Job], chosen: Sequence[Job], settings: JobSettings, place: Place
    ) -> None:
        self._folder, self._settings, self._place = folder, settings, place
        self._grid, self._chosen = {job.id: job for job in grid}, {job.id: job for job in chosen}
        self._results = Results(folder)
        self.environments = {device: place.environment(device) for device in dict.fromkeys(j.device for j in grid)}
        # All of it is read now, before anything runs, so that a file edited meanwhile cannot pass for what ran.
        code = judging_code()
        users = {names: UserCode(names) for names in {job.user_names for job in grid}}
        digests = {names: user.digest() if names else "" for names, user in users.items()}
        # A file that any kernel imports by a statement is in that kernel's digest. Other kernels need not
        # depend on it, unless they import by name.
        stated = {name for user in users.values() for name in user.file_names}
        self._stated = {names: user.file_names if user.imports_by_name else stated for names, user in users.items()}
        self._file, self._library = cache(state_of), cache(lambda name: UserCode([name]).digest())
        self._basis = cache(lambda device, names: digest(code, digests[names], self.environments[device]))
        self._bundled = cache(lambda op: bundled_template(op).read_text(encoding="utf-8"))
        self._digest = cache(digest)

    def _stamp(self, job: Job, record: Record) -> str:
        """Return a digest of all that a result depends on.

        The time limit counts only for an error, which might not happen under another limit.
        """
        limit = job.time_limit(self._settings.timeout) if record["verdict"] == "error" else None
        libraries = map(self._library, record.get("loaded", {}).get("libraries", ()))
        return digest(job.encoded, self._basis(job.device, job.user_names), limit, *libraries)

    def _notebook_stamp(self, job: Job, record: Record) -> str:
        """Return a digest of the notebook that this job would use now.

        If it would use none, the bundled notebook is taken, since that changes no result.
        """
        op, verdict = job.keywords["op"], record["verdict"]
        template = self._settings.templates[op] if self._settings.wants_notebook(verdict) else self._bundled(op)
        gives_the_result = not self._settings.failures_only and self._settings.wants_notebook(verdict)
        may_differ = gives_the_result and (template != self._bundled(op) or verdict == "error")
        return digest(self._digest(template), may_differ, self._settings.strict and verdict == "known")

    def _is_current(self, job: Job, record: Record) -> bool:
        files, stated = record.get("loaded", {}).get("files", {}), self._stated[job.user_names]
        return (
            record.get("stamp") == self._stamp(job, record)
            and all(self._file(Path(name)) == state for name, state in files.items() if name not in stated)
            and ("notebook" not in record or record.get("notebook_stamp") == self._notebook_stamp(job, record))
        )

    def resume(self, redo: Callable[[Record], bool]) -> int:
        """Set aside the earlier results that no longer hold or that `redo` selects, and return their number."""

        def still_holds(record: Record) -> bool:
            job = self._grid.get(str(record.get("id")))
            if job is None or not self._is_current(job, record):
                return False
            if job.id not in self._chosen:
                return True
            if redo(record) or record.get("lacked_memory"):
                return False
            return not self._settings.wants_notebook(record["verdict"]) or (
                "notebook" in record and (self._folder / record["notebook"]).is_file()
            )

        return self._results.resume(still_holds)

    @property
    def waiting(self) -> list[Job]:
        return [job for job in self._chosen.values() if job.id not in self._results]

    def execute(self, workers: int | None, on_record: Callable[[Record], None]) -> None:
        """Run the waiting jobs, store each record, and pass it to `on_record`."""

        def keep(done: Done) -> None:
            record = done.record | {"id": done.job.id, "stamp": self._stamp(done.job, done.record)}
            if done.notebook is not None:
                record["notebook_stamp"] = self._notebook_stamp(done.job, record)
            self._results.add(record, done.notebook)
            on_record(record)

        for device in self.environments:
            if jobs := [job for job in self.waiting if job.device == device]:
                run_jobs(jobs, self._place.slots(device, jobs, workers, self._settings), keep)
        self._results.put_in_order(list(self._grid))
