"""The explorer: change a case with widgets, and see its verdict and plots follow."""

from collections.abc import Callable
from typing import Any

import yaml
from ipywidgets import HTML, Dropdown, Image, Text, Textarea, VBox
from markupsafe import Markup

from npu_kit.cases.case import Case
from npu_kit.errors import BadInput
from npu_kit.judging.checking import run_case
from npu_kit.judging.result import Result
from npu_kit.ops import Op
from npu_kit.report.charts import Chart
from npu_kit.report.display import audit_html, macros, result_html
from npu_kit.report.form import DEFAULT, CaseForm, control, offer, row
from npu_kit.report.notebook import size_of
from npu_kit.report.plots import draw
from npu_kit.report.result_charts import overlay_of
from npu_kit.report.vary import USUAL_SETTINGS, case_of_arguments, parameters_of, read_settings, trend_of, varied

LARGEST = 2**25  # elements of an input or an intermediate: the widgets are frozen while a case runs
_NOTHING, _WORST = "nothing", "the worst"
_OVERLAID = ("device", "dtype", "kernel", "variant")
# JupyterLab takes a key that is pressed in a dropdown for a shortcut of its own: an arrow moves to another cell, and
# "dd" deletes this one. It leaves the keys alone in an element with this attribute, which no widget can set.
_KEEP_THE_KEYS = """<style onload="this.closest('.nk-explorer').addEventListener('focusin', ({target}) =>
target.toggleAttribute('data-lm-suppress-shortcuts', target.matches('select, [type=checkbox]')))"></style>"""
_NOT_SHOWN = """<p><b>The explorer is not running. Run this cell (Shift+Enter) to start it.</b></p>
<p>Its controls need a running kernel. After a reload, JupyterLab also hides them in a notebook that it does not trust.
It trusts a notebook once you have run all its cells and saved it.</p>"""
_Shown = tuple[Chart, str, str]  # with the figures as HTML, and the Python that gives the same


def explore(
    op: str | Op = "gelu",
    *,
    dtype: Any = None,
    shape: Any = None,
    values: Any = None,
    seed: int | None = None,
    device: str | None = None,
    kernel: Callable[..., Any] | str | None = None,
    variant: str | None = None,
    backward: bool | str | None = None,
    form: str | None = None,
    format: Any = None,
    layout: Any = None,
    absent: Any = None,
    weight_dtype: Any = None,
    repeats: int | None = None,
    call_history: str | None = None,
    unused_values: str | None = None,
    reuses: Any = None,
    allow: Any = None,
    require: str | None = None,
    dtypes: str | None = None,
    normwise: bool | None = None,
    may_be_zero: bool | None = None,
    hf32: bool | None = None,
    prec: float | None = None,
    prec16: float | None = None,
    **options: Any,
) -> "Explorer":
    """Show widgets in JupyterLab that run a case again whenever you change it.

    The keywords describe the first case, and None means the default.

    Args:
        op: The name of the first op to show.
        dtype, shape, values, seed, device, kernel, variant, backward: These describe the case, as in `check`.
        form, format, layout, absent, weight_dtype: These change how the kernel is called, as in `check`.
        repeats, call_history, unused_values: These add calls or values that expose state, as in `check`.
        reuses, allow, require, dtypes, normwise, may_be_zero, hf32, prec, prec16: These set the demands, as in `check`.
        **options: The op's own options and sizes.

    Returns:
        The widgets. End a cell with them to show them. Their attribute `result` holds the `Result` that is shown.

    Example:
        >>> explorer = nk.explore("softmax", dtype="bfloat16", device="emu")
        >>> explorer.result.verdict
        'pass'
    """
    return Explorer(case_of_arguments(locals()))


class Explorer(VBox):
    """Widgets that run a case again whenever you change it, and show its verdict and plots.

    `results` holds what is shown: one result, two in an overlay, or one for each setting of a varied parameter.
    """

    def __init__(self, start: Case) -> None:
        self.results: list[Result] = []
        self._form = CaseForm(start, self._changed)
        self._view = {
            "overlay": control(Dropdown, "overlay another", 210, options=[_NOTHING, *_OVERLAID]),
            "other": control(Dropdown, "namely", 190),
            "vary": control(Dropdown, "or vary", 180),
            "over": control(Text, "over", 180),
            "tensor": control(Dropdown, "plot", 130, options=[_WORST]),
        }
        self.message, self.figures = HTML(), HTML()
        self.picture = Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})
        self.python, self.grid = (control(Textarea, name, 900) for name in ("Python", "grid entry"))
        self.outcome = VBox([self.picture, self.figures, self.python, self.grid])
        super().__init__([self._form, row(*self._view.values()), self.message, self.outcome, HTML(_KEEP_THE_KEYS)])
        self.add_class("nk-explorer")
        self._form.listen(self._view)
        with self._form.quietly():
            self._changed("op")

    def __repr__(self) -> str:
        return "<The explorer's widgets: run this cell in JupyterLab to see them>"

    def _repr_mimebundle_(self, **keywords: Any) -> dict[str, Any]:
        """Return the widgets, with a text that says why they are missing wherever they cannot be shown."""
        return super()._repr_mimebundle_(**keywords) | {"text/html": _NOT_SHOWN}

    @property
    def result(self) -> Result | None:
        return self.results[0] if self.results else None

    @property
    def controls(self) -> dict[str, Any]:
        return self._form.controls | self._view

    def _changed(self, name: str) -> None:
        overlay, other, vary, over, _ = self._view.values()
        if name == "op":
            offer(vary, [_NOTHING, *parameters_of(self._form.operator)])
        if name == "overlay" and overlay.value != _NOTHING:
            vary.value = _NOTHING
        if name == "vary" and vary.value != _NOTHING:
            overlay.value = _NOTHING
            over.value = ", ".join(map(str, USUAL_SETTINGS.get(vary.value, (1, 2, 4, 8))))
        offer(other, self._others(overlay.value))
        other.disabled, over.disabled = overlay.value == _NOTHING, vary.value == _NOTHING
        self._refresh()

    def _others(self, key: str) -> list[str]:
        if key == _NOTHING:
            return [""]
        chosen = self._form.controls[key]
        choices = [DEFAULT] * (key == "kernel") + list(chosen.options)
        same = {chosen.value or DEFAULT}
        if key == "variant" and chosen.value in choices[:2]:  # the default is the first of the variants
            same = set(choices[:2])
        return [choice for choice in choices if choice not in same] or [DEFAULT]

    def _refresh(self) -> None:
        self.message.value = "Running…"
        try:
            chart, figures, python = self._overlaid() if self._view["vary"].value == _NOTHING else self._varied()
            picture = draw(chart).png()
        except (Exception, KeyboardInterrupt) as error:  # JupyterLab would put it in a log that nobody has open
            text = str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
            self.message.value = str(Markup("{} {}").format(macros().badge("error", "Not run"), text))
            self.results, self.outcome.layout.display = [], "none"  # the last verdict is not this case's
            return
        self.picture.value, self.figures.value = picture, figures
        for box, text in ((self.python, python), (self.grid, _grid_entries(self.results))):
            box.value, box.rows = text, 2 + min(text.count("\n"), 5)
        self.message.value, self.outcome.layout.display = "&nbsp;", None

    def _overlaid(self) -> _Shown:
        key, cases = self._view["overlay"].value, [self._form.case()]
        cases += [] if key == _NOTHING else [self._form.case(**{key: self._view["other"].value})]
        self.results = _run(cases)
        python = self.results[0].as_python()
        if len(cases) > 1:
            lines = [f"    {result.as_python()}," for result in self.results]
            python = "\n".join(["results = [", *lines, "]", "nk.plot_results(results)"])
        figures = "<br>".join(result_html(result, result.as_python()) for result in self.results)
        chart = overlay_of(self.results, self._tensor())
        return chart.without_cause() if len(cases) == 1 else chart, figures, python

    def _varied(self) -> _Shown:
        case, parameter = self._form.case(), self._view["vary"].value
        settings = read_settings(parameter, self._view["over"].value)
        self.results = _run(varied(case, parameter, settings))
        trend, keywords = trend_of(parameter, settings, self.results), case.keywords(brief=True)
        arguments = [repr(keywords.pop("op")), repr(parameter), repr(settings)]
        arguments += [f"{key}={value!r}" for key, value in keywords.items()]
        return trend.chart(self._tensor()), audit_html(trend), f"nk.vary({', '.join(arguments)})"

    def _tensor(self) -> str | None:
        chosen = self._view["tensor"]
        offer(chosen, [_WORST, *dict.fromkeys(name for result in self.results for name in result.figures)])
        return None if chosen.value == _WORST else chosen.value


def _run(cases: list[Case]) -> list[Result]:
    for case in cases:
        if size_of(case) > LARGEST:
            raise BadInput(f"{case} is too large for the explorer, which stops at {LARGEST:,} elements. Use nk.check.")
    return list(map(run_case, cases))


def _grid_entries(results: list[Result]) -> str:
    """Return a line of YAML for each result's case, to paste below `grids:`."""
    style: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": 10**6, "allow_unicode": True}
    return "".join(f"- {yaml.safe_dump(result.case, **style)}" for result in results).rstrip()
