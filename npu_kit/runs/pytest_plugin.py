"""`pytest --npu-kit-report DIR` writes a run folder of every `verify` and `assert_correct`.

pytest loads this into every run, so torch is imported only once that option is given.
"""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from npu_kit import view

_KIND = "pytest"  # in run.json


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--npu-kit-report", metavar="DIR", help="Write npu_kit's results and report.html to this folder.")


def pytest_configure(config: pytest.Config) -> None:
    if folder := config.getoption("npu_kit_report"):
        config.pluginmanager.register(_Reporter(Path(folder).expanduser().absolute(), hasattr(config, "workerinput")))


class _Reporter:
    """Records travel on the tests' reports, which xdist sends from its workers to the process that writes."""

    def __init__(self, folder: Path, is_worker: bool) -> None:
        from npu_kit.errors import BadInput
        from npu_kit.judging.verifying import LISTENERS
        from npu_kit.runs.folder import ensure_kind
        from npu_kit.runs.records import record_of

        self._folder, self._is_worker = folder, is_worker
        self._waiting: list[dict[str, Any]] = []
        self._records: list[dict[str, Any]] = []
        self._listener = lambda result: self._waiting.append(record_of(result))
        self._listeners = LISTENERS
        try:
            ensure_kind(folder, _KIND)
        except BadInput as error:
            raise pytest.UsageError(str(error)) from None
        LISTENERS.append(self._listener)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        report.npu_kit_records, self._waiting = [record | {"module": item.nodeid} for record in self._waiting], []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._records += getattr(report, "npu_kit_records", ()) if not self._is_worker else ()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"npu_kit: {len(self._records)} results in {self._folder / 'report.html'}")

    def pytest_sessionfinish(self) -> None:
        from npu_kit.runs.folder import locked, replacing, write_about
        from npu_kit.runs.junit import write_junit

        self._listeners.remove(self._listener)
        if self._is_worker:
            return
        records = enumerate(sorted(self._records, key=lambda record: record["module"]), 1)
        with locked(self._folder):
            with replacing(self._folder / "results.jsonl") as file:
                file.writelines(json.dumps(record | {"id": f"{n:04}"}).encode() + b"\n" for n, record in records)
            write_about(self._folder, title="pytest", kind=_KIND)
            write_junit(self._folder)
            view("report")(self._folder)
