"""Render results as HTML, for notebooks and for the report. The templates escape all text."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from npu_kit.judging.result import Result, Verdict, percent, seen
from npu_kit.report import sketch, style
from npu_kit.report.next_steps import steps_after
from npu_kit.runs.records import Record, extremes, line_of, title_of

_WORST_ELEMENTS = 5
_LISTED_CASES = 8  # of an audit, for each verdict: many failures must not hide what could not be judged
_EXPONENTIAL = re.compile(r"[-+]?\b\d+(\.\d+)?e[-+]\d+")


def _with_whole_numbers(text: str) -> Markup:
    """Escape a text, and keep the browser from breaking a line inside a number such as 3e-8."""
    return Markup(_EXPONENTIAL.sub(r'<span class="whole">\g<0></span>', str(escape(text))))


TEMPLATES = Environment(
    loader=PackageLoader("npu_kit.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
)
TEMPLATES.globals.update(seen=seen, style=style, sketch=sketch, extremes=extremes, Verdict=Verdict)
TEMPLATES.filters.update(
    number=style.number,
    count="{:,}".format,
    percent=percent,
    whole=_with_whole_numbers,
    link=lambda path: quote(str(path), errors="replace").lstrip("/"),  # always a file, below the page
    page=lambda notebook: notebook.removesuffix(".ipynb") + ".html",
)


@dataclass(frozen=True, repr=False)
class Shown:
    """The output of a notebook's cell, as HTML and as plain text."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return str(self.html)

    def __repr__(self) -> str:
        return self.text


def macros() -> Any:
    """Return the macros of templates/parts.html as functions."""
    return TEMPLATES.get_template("parts.html").module


def outcome_html(outcome: Any) -> str:
    """Render one result, or the outcome of several cases."""
    return result_html(outcome) if isinstance(outcome, Result) else audit_html(outcome)


def result_html(result: Result, source: str = "_") -> str:
    """Render a result: its verdict, its figures, and what to do next unless it passed.

    `source` is Python that gives the result. The next steps use it if no variable of the notebook holds the result.
    """
    record, parts = shown_record(result), macros()
    steps = "" if result.passed else parts.next_steps(steps_after(result, source))
    return str(parts.styled(parts.verdict(record, result.title), parts.figures(record), steps))


def shown_record(result: Result) -> Record:
    """Return a result's record, with as many of its worst elements as a notebook shows."""
    return result.record() | {"worst": result.worst(_WORST_ELEMENTS)}


def audit_html(audit: Any) -> str:
    """Render the outcome of several cases, which is any object with a `verdict`, a `cause` and `results`."""
    results: list[Result] = list(audit.results)
    groups = {word: [result for result in results if result.verdict == word] for word in style.VERDICT_COLOURS}
    listed = [result for word, group in groups.items() if word != "pass" for result in group[:_LISTED_CASES]]
    smallest = getattr(audit, "smallest", None)
    return TEMPLATES.get_template("audit.html").render(
        audit=audit,
        emulated=any(result.emulated for result in results),
        counts=[(word, len(group)) for word, group in groups.items() if group],
        listed=listed,
        unlisted=len(results) - len(groups["pass"]) - len(listed),
        smallest=smallest and (smallest.record(), smallest.title),
    )


def card_html(record: Record, *, opened: bool) -> str:
    """Render all that a record of a run holds, with its plot and the ways to reproduce it."""
    return str(macros().card(record, title_of(record), line_of(record), opened))
