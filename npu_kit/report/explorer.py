"""The explorer: change a case with widgets, and see its verdict and plots follow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup
from ruamel.yaml import YAML

from npu_kit.backends import available_devices, find_backend
from npu_kit.case import FORMATS, FORMS, LAYOUTS, Case
from npu_kit.checking import run_case
from npu_kit.dtypes import DTYPES
from npu_kit.errors import BadInput
from npu_kit.ops import CATALOGUE, OWN_OPS, Op
from npu_kit.report.charts import Chart
from npu_kit.report.display import audit_html, macros, result_html
from npu_kit.report.notebook import size_of
from npu_kit.report.plots import draw
from npu_kit.report.story import overlay_of
from npu_kit.report.vary import USUAL_SETTINGS, parameters_of, read_settings, varied, vary
from npu_kit.result import Result
from npu_kit.zoo import specimens

LARGEST = 2**25  # elements of an input or an intermediate: the widgets are frozen while a case runs
_NOTHING, _WORST = "nothing", "the worst"
_RANGES = ("normal(0, 1)", "uniform(0, 1)", "normal(1000, 1)", "magnitudes(1e-6, 1e4)", "normal(0, 3) with (nan, inf)")
_COMMON = ("device", "dtype", "shape", "values", "kernel", "variant", "form", "layout", "format", "seed", "backward")


def explore(op: str | Op = "gelu", **keywords: Any) -> "Explorer":
    """Widgets for JupyterLab, starting from the case of these keywords of `check`."""
    return Explorer(Case.parse(op, **keywords))


def _control(kind: type, name: str, width: int = 230, **traits: Any) -> Any:
    if issubclass(kind, widgets.Text):
        traits["continuous_update"] = False  # on Enter or on leaving the field, not on half a shape
    return kind(description=name, layout={"width": f"{width}px"}, style={"description_width": "initial"}, **traits)


def _row(*controls: widgets.Widget) -> widgets.Box:
    return widgets.Box(controls, layout={"flex_flow": "row wrap", "grid_gap": "0 12px"})


class Explorer(widgets.VBox):
    """`results` holds what is shown: one result, two in an overlay, or one for each setting of a varied parameter."""

    def __init__(self, start: Case) -> None:
        self.results: list[Result] = []
        self._quiet = False
        self._ops = {**CATALOGUE, **OWN_OPS, start.keywords()["op"]: start.op}
        self._kernels = {start.keywords()["kernel"]: start.kernel} if start.kernel else {}
        self.controls: dict[str, Any] = {
            "op": _control(widgets.Dropdown, "op", 170, options=list(self._ops), value=start.keywords()["op"]),
            "device": _control(widgets.Dropdown, "device", 160, options=available_devices()),
            "dtype": _control(widgets.Dropdown, "dtype", 150, options=list(DTYPES)),
            "shape": _control(widgets.Text, "shape", 180),
            "values": _control(widgets.Combobox, "values", 290, options=_RANGES),
            "kernel": _control(widgets.Combobox, "kernel", 342, placeholder="the device's own, or module:function"),
            "variant": _control(widgets.Combobox, "variant", 190, placeholder="the default"),
            "form": _control(widgets.Dropdown, "form", 130, options=FORMS),
            "layout": _control(widgets.Combobox, "layout", 170, options=LAYOUTS, placeholder=LAYOUTS[0]),
            "format": _control(widgets.Combobox, "format", 160, options=list(FORMATS), placeholder="not cast"),
            "seed": _control(widgets.IntText, "seed", 110),
            "backward": _control(widgets.Checkbox, "gradients", 100, indent=False),
            "overlay": _control(
                widgets.Dropdown, "overlay another", 220, options=[_NOTHING, "device", "dtype", "kernel"]
            ),
            "other": _control(widgets.Combobox, "namely", 240),
            "vary": _control(widgets.Dropdown, "or vary", 200),
            "over": _control(widgets.Text, "over", 200),
            "tensor": _control(widgets.Dropdown, "plot", 150, options=[_WORST]),
        }
        self._settings = _row()  # the op's own options and sizes
        self.message, self.figures = widgets.HTML(), widgets.HTML()
        self.picture = widgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})
        self.python, self.grid = (_control(widgets.Textarea, name, 990, rows=2) for name in ("Python", "grid entry"))
        self._outcome = widgets.VBox([self.picture, self.figures, self.python, self.grid])
        controls = list(self.controls.values())
        rows = [_row(*controls[:5]), _row(*controls[5:10]), self._settings, _row(*controls[12:])]
        super().__init__([*rows, self.message, self._outcome])
        for control in controls:
            control.observe(self._changed, "value")
        with self._quietly():
            self._start_from(start.changed(device=find_backend(start.device).name))
        self._refresh()

    @property
    def result(self) -> Result | None:
        return self.results[0] if self.results else None

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """For changes to controls that should not each run the case."""
        self._quiet = True
        try:
            yield
        finally:
            self._quiet = False

    def _start_from(self, case: Case) -> None:
        op, keywords, controls = case.operator, case.keywords(), self.controls
        own = {**op.options, **op.sizes}
        self._unshown = {k: v for k, v in case.keywords(brief=True).items() if k not in ("op", *_COMMON, *own)}
        for name in _COMMON:
            _show(controls[name], keywords[name])
        for control in self._settings.children:
            if control not in controls.values():
                control.close()
        settings = []
        for name, option in own.items():
            chosen = isinstance(option.default, bool | str) and option.others
            kind = (
                {"kind": widgets.Dropdown, "options": [option.default, *option.others]}
                if chosen
                else {"kind": widgets.Text}
            )
            settings.append(control := _control(name=name, width=100 + 7 * len(name), **kind))
            _show(control, keywords[name])
            control.observe(self._changed, "value")
        self._own = dict(zip(own, settings, strict=True))
        self._settings.children = [controls["seed"], controls["backward"], *settings]
        controls["values"].placeholder = case.inputs[0].values
        examples = [specimen.path for specimen in specimens() if specimen.op == op.name]
        controls["kernel"].options = [*self._kernels, *examples]
        controls["vary"].options = [_NOTHING, *parameters_of(op)]
        controls["vary"].value, controls["tensor"].value = _NOTHING, _WORST

    def _changed(self, change: Any) -> None:
        if self._quiet:
            return
        controls, name = self.controls, next((k for k, c in self.controls.items() if c is change.owner), None)
        with self._quietly():
            if name == "op":
                kept = {key: controls[key].value for key in ("device", "dtype", "backward")}
                self._start_from(Case.parse(self._ops[change.new], **kept))
            if name in ("op", "overlay") and (key := controls["overlay"].value) != _NOTHING:
                controls["other"].options = choices = list(controls[key].options)
                controls["other"].value = next((c for c in choices if c != controls[key].value), "")
                controls["vary"].value = _NOTHING
            if name == "vary" and change.new != _NOTHING:
                controls["over"].value = ", ".join(map(str, USUAL_SETTINGS.get(change.new, (1, 2, 4, 8))))
                controls["overlay"].value = _NOTHING
        self._refresh()

    def _refresh(self) -> None:
        self.message.value, self._outcome.layout.display = "Running…", None
        self.controls["other"].disabled = self.controls["overlay"].value == _NOTHING
        self.controls["over"].disabled = self.controls["vary"].value == _NOTHING
        try:
            self.picture.value = draw(self._run()).png()
        except (Exception, KeyboardInterrupt) as error:  # JupyterLab would put it in a log that nobody has open
            text = str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
            self.results, self._outcome.layout.display = [], "none"  # the last verdict is not this case's
            self.message.value = str(Markup("{} {}").format(macros().badge("error", "Not run"), text))
        else:
            self.message.value = "&nbsp;"
            self.grid.value = _grid_entries(self.results)
            self.python.rows, self.grid.rows = (2 + min(box.value.count("\n"), 5) for box in (self.python, self.grid))

    def _case(self, **changes: Any) -> Case:
        keywords = {name: self.controls[name].value for name in _COMMON} | {k: c.value for k, c in self._own.items()}
        keywords = {name: value if str(value).strip() else None for name, value in (keywords | changes).items()}
        keywords["kernel"] = self._kernels.get(keywords["kernel"], keywords["kernel"])
        return Case.parse(self._ops[self.controls["op"].value], **self._unshown | keywords)

    def _run(self) -> Chart:
        case, overlay, parameter = self._case(), self.controls["overlay"].value, self.controls["vary"].value
        self.controls["variant"].options = find_backend(case.device).variants(case.operator.name)
        if parameter == _NOTHING:
            cases = [case] if overlay == _NOTHING else [case, self._case(**{overlay: self.controls["other"].value})]
            self.results = list(map(run_case, _small(cases)))
            self.figures.value = "<br>".join(map(result_html, self.results))
            self.python.value = "\n".join(result.as_python() for result in self.results)
            return overlay_of(self.results, self._tensor())
        settings = read_settings(parameter, self.controls["over"].value)
        _small(varied(case, parameter, settings))
        keywords = case.keywords(brief=True)
        trend = vary(parameter=parameter, over=settings, **keywords | {"op": case.op, "kernel": case.kernel})
        self.results, self.figures.value = trend.results, audit_html(trend)
        arguments = [
            *map(repr, (keywords.pop("op"), parameter, settings)),
            *(f"{k}={v!r}" for k, v in keywords.items()),
        ]
        self.python.value = f"nk.vary({', '.join(arguments)})"
        return trend.chart(self._tensor())

    def _tensor(self) -> str | None:
        control, names = self.controls["tensor"], dict.fromkeys(name for r in self.results for name in r.figures)
        chosen = control.value if control.value in names else None
        with self._quietly():
            control.options = [_WORST, *names]
            control.value = chosen or _WORST
        return chosen


def _show(control: Any, value: Any) -> None:
    if isinstance(control, widgets.Dropdown) and value not in control.options:
        control.options = [*control.options, value]
    control.value = ("" if value is None else str(value)) if isinstance(control, widgets.Text) else value


def _small(cases: list[Case]) -> list[Case]:
    for case in cases:
        if size_of(case) > LARGEST:
            raise BadInput(f"{case} is too large for the explorer, which stops at {LARGEST:,} elements. Use nk.check.")
    return cases


def _grid_entries(results: list[Result]) -> str:
    """To paste below `grids:`."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output, yaml.width = True, False, 10**6  # type: ignore[assignment]
    for result in results:
        text.write("- ")
        yaml.dump(result.case, text)
    return text.getvalue().rstrip()
