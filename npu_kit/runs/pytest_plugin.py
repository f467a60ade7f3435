"""The pytest plugin. `--npu-kit-report DIR` writes a run folder of every `verify`, and `npu_kit_pairs` adds verifies.

pytest loads this into every run, so torch is imported only once one of these is given.
"""

from collections.abc import Generator
from typing import Any

import pytest

from npu_kit.errors import BadInput, path_of

_KIND = "pytest"  # in run.json


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--npu-kit-report", metavar="DIR", help="Write npu_kit's results and report.html to this folder.")
    parser.addini("npu_kit_pairs", "Lines of `module:kernel = module:golden`. Each call is verified.", type="linelist")


def pytest_configure(config: pytest.Config) -> None:
    if lines := config.getini("npu_kit_pairs"):
        from npu_kit.runs.pairs import Pairs

        try:
            config.pluginmanager.register(Pairs(lines))
        except BadInput as error:
            raise pytest.UsageError(f"npu_kit_pairs: {error}") from None
    if folder := config.getoption("npu_kit_report"):
        config.pluginmanager.register(_Reporter(folder, hasattr(config, "workerinput")))


class _Reporter:
    """A plugin that collects the record of each result, and writes the run folder when the session ends.

    The records are attached to the tests' reports, which xdist sends from its workers to the process that writes.
    """

    def __init__(self, folder: str, is_worker: bool) -> None:
        from npu_kit.judging.verifying import LISTENERS
        from npu_kit.runs.folder import ensure_usable, remove_reports
        from npu_kit.runs.records import record_of

        self._is_worker, self._lost_a_worker = is_worker, False
        self._waiting: list[dict[str, Any]] = []
        self._records: list[dict[str, Any]] = []
        self._listener = lambda result: self._waiting.append(record_of(result))
        self._listeners = LISTENERS
        try:
            self._folder = path_of(folder).absolute()
            ensure_usable(self._folder, _KIND)
        except (BadInput, OSError) as error:
            raise pytest.UsageError(str(error)) from None
        remove_reports(self._folder)  # in case this run is killed
        LISTENERS.append(self._listener)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        report.npu_kit_records, self._waiting = [record | {"module": item.nodeid} for record in self._waiting], []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._records += getattr(report, "npu_kit_records", ()) if not self._is_worker else ()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        results = f"{len(self._records)} result{'s' * (len(self._records) != 1)}"
        terminalreporter.write_line(f"npu_kit: {results} in {self._folder / 'report.html'}")

    @pytest.hookimpl(optionalhook=True)  # of xdist
    def pytest_testnodedown(self, error: object) -> None:
        self._lost_a_worker |= bool(error)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        from npu_kit.runs.folder import locked, write_results
        from npu_kit.runs.reporting import reporting

        self._listeners.remove(self._listener)
        if self._is_worker:
            return
        records = enumerate(sorted(self._records, key=lambda record: record["module"]), 1)
        stopped = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR) or session.shouldfail
        with locked(self._folder), reporting(self._folder, title="pytest", kind=_KIND) as about:
            write_results(self._folder, (record | {"id": f"{n:04}"} for n, record in records))
            about["unfinished"] = bool(stopped or self._lost_a_worker)
