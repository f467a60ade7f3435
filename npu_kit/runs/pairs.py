"""`npu_kit_pairs` in pytest's configuration: verify each call of a kernel against its golden, in unchanged tests."""

import ast
import re
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import pytest
import torch

from npu_kit.cases.case import Case
from npu_kit.core.records import UNKNOWN_DEVICE, Incident, Kind
from npu_kit.errors import BadInput
from npu_kit.judging.judge import unjudged
from npu_kit.judging.verifying import announced, verified
from npu_kit.ops.importing import import_named, intercept

_LINE = re.compile(r"([\w.]+:[\w.]+)\s*=\s*([\w.]+:[\w.]+)\s*(?:,(.*))?")
_KEYWORD = re.compile(r"""(\w+)\s*=\s*("[^"]*"|'[^']*'|\{[^}]*\}|[^,]*)""")
_FORM = 'Write it as: kernels:gelu = goldens:gelu, require="operands". The keywords are optional.'


@dataclass
class Pair:
    kernel: str
    golden: str
    keywords: dict[str, Any]

    @classmethod
    def parse(cls, line: str) -> "Pair":
        """Read one line of the option. Raise `BadInput` if it names no pair, or has a wrong keyword."""
        found = _LINE.fullmatch(re.sub(r"\s+[#;].*", "", line).strip())
        if not found or _KEYWORD.sub("", found[3] or "").strip(", "):
            raise BadInput(f"Cannot read {line!r}. {_FORM}")
        keywords = {key.lower(): value.strip() for key, value in _KEYWORD.findall(found[3] or "")}
        for key, value in keywords.items():
            with suppress(ValueError, SyntaxError):
                keywords[key] = ast.literal_eval(value)
        Case.parse_for_tensors("relu", **keywords)
        return cls(found[1], found[2], keywords)


class Pairs:
    """A plugin that verifies the calls of each pair's kernel, and fails the test in which one does not pass.

    It raises nothing inside the test, which could catch it. What was called travels on the tests' reports, which
    xdist sends from its workers.
    """

    def __init__(self, lines: Sequence[str]) -> None:
        self._pairs = [Pair.parse(line) for line in lines if not line.startswith(("#", ";"))]
        self._calls = dict.fromkeys((pair.kernel for pair in self._pairs), 0)
        self._called, self._failures, self._undo = list[str](), list[str](), list[Callable[[], None]]()
        self._thread = threading.local()

    def _install(self) -> None:
        for pair in self._pairs:
            kernel, golden = import_named(pair.kernel), import_named(pair.golden)
            if not isinstance(kernel, FunctionType):
                raise BadInput(
                    f"{pair.kernel} is no Python function. Name the Python function that launches it, or a module's "
                    "forward method."
                )
            self._undo.append(
                intercept(kernel, lambda *call, pair=pair, golden=golden: self._verified(pair, golden, *call))
            )

    def _verified(self, pair: Pair, golden: Any, kernel: Any, args: Any, kwargs: Any) -> Any:
        """Verify a call on copies of its arguments, and then run it for the test."""
        if getattr(self._thread, "is_verifying", False) or torch.compiler.is_compiling():
            return kernel(*args, **kwargs)
        self._thread.is_verifying, keywords = True, ({} if torch.is_grad_enabled() else {"backward": False})
        try:
            with torch.random.fork_rng([]):
                result = verified(kernel, golden, args, kwargs, {}, rules=True, **keywords | pair.keywords)
        except BadInput as error:
            named = {"op": pair.golden, "dtype": "unknown", "shape": [], "kernel": pair.kernel}
            result = unjudged(named, UNKNOWN_DEVICE, Incident(Kind.NOT_TESTED, str(error)))
        finally:
            self._thread.is_verifying = False
        returned = kernel(*args, **kwargs)  # if it raises, that is the test's own matter
        self._called.append(pair.kernel)
        if not announced(result).passed:
            self._failures.append(f"npu_kit: {pair.kernel} against {pair.golden}\n{result}")
        return returned

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:  # the tests are collected by now, so their folders can be imported from
            self._install() if session.items else None
        except BadInput as error:
            raise pytest.UsageError(f"npu_kit_pairs: {error}") from None
        try:
            return (yield)
        finally:
            while self._undo:
                self._undo.pop()()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        report.npu_kit_called, self._called, failures, self._failures = self._called, [], self._failures, []
        if failures and report.failed:
            report.sections.append(("npu_kit_pairs", failures[0]))
        elif failures:
            more = f"\n{len(failures) - 1} more calls in this test did not pass." * (len(failures) > 1)
            report.outcome, report.longrepr = "failed", failures[0] + more
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for kernel in getattr(report, "npu_kit_called", ()):
            self._calls[kernel] += 1

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for kernel, count in self._calls.items():
            words = f"verified in {count} call{'s' * (count > 1)}" if count else "never called, so it was not verified"
            terminalreporter.write_line(f"npu_kit_pairs: {kernel} was {words}.", yellow=not count)
