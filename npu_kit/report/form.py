"""Show a case as a form of widgets, and read it back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ipywidgets import Box, Checkbox, Combobox, Dropdown, IntText, Text, VBox, Widget

from npu_kit.backends import available_devices, find_backend
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import FORMATS, FORMS, LAYOUTS
from npu_kit.dtypes import DTYPES
from npu_kit.ops import CATALOGUE, OWN_OPS
from npu_kit.ops.op import Option
from npu_kit.zoo import specimens

DEFAULT = "default"  # a choice that stands for None, which to a dropdown means that nothing is chosen
_RANGES = ("normal(0, 1)", "uniform(0, 1)", "normal(1000, 1)", "magnitudes(1e-6, 1e4)", "normal(0, 3) with (nan, inf)")


def control(kind: type, name: str, width: int, **traits: Any) -> Any:
    """Return a widget of this kind with a label. It is `width` pixels wide where the screen has the room."""
    if issubclass(kind, Text):
        traits["continuous_update"] = False  # on Enter or on leaving the field, not on half a shape
    layout = {"width": f"{width}px", "max_width": "98%"}
    return kind(description=name, layout=layout, style={"description_width": "initial"}, **traits)


def row(*controls: Widget) -> Box:
    return Box(controls, layout={"flex_flow": "row wrap", "grid_gap": "0 10px"})


def offer(dropdown: Dropdown, choices: Sequence[Any]) -> None:
    """Set a dropdown's choices. It keeps its value if that is still among them, and otherwise takes the first."""
    chosen = dropdown.value
    dropdown.options = choices
    dropdown.value = chosen if chosen in choices else choices[0]


class CaseForm(VBox):
    """A form with a control for each keyword of a case.

    It calls `on_change` with the control's name, once for each change that the user makes.
    """

    def __init__(self, start: Case, on_change: Callable[[str], None]) -> None:
        named = start.keywords()
        self._on_change, self._quiet = on_change, False
        self._ops = {**CATALOGUE, **OWN_OPS, named["op"]: start.op}
        self._kernels = {named["kernel"]: start.kernel} if start.kernel else {}
        self._op = control(Dropdown, "op", 160, options=list(self._ops), value=named["op"])
        self._common = {
            "device": control(Dropdown, "device", 150, options=available_devices()),
            "dtype": control(Dropdown, "dtype", 140, options=list(DTYPES)),
            "shape": control(Text, "shape", 170),
            "values": control(Combobox, "values", 270, options=_RANGES),
            "kernel": control(Combobox, "kernel", 440, placeholder="the device's own, or module:function"),
            "variant": control(Dropdown, "variant", 170, options=[DEFAULT]),
            "form": control(Dropdown, "form", 120, options=FORMS),
            "layout": control(Dropdown, "layout", 150, options=[DEFAULT, *LAYOUTS[1:]]),
            "format": control(Dropdown, "format", 130, options=[DEFAULT, *FORMATS.values()]),
            "seed": control(IntText, "seed", 100),
            "backward": control(Checkbox, "backward", 100, indent=False),
        }
        self._own: dict[str, Any] = {}  # for the op's options and sizes
        super().__init__([row(), row(), row()])
        self.listen({"op": self._op, **self._common})
        with self.quietly():
            self._fill(start.changed(device=find_backend(start.device).name))

    @property
    def controls(self) -> dict[str, Any]:
        return {"op": self._op, **self._common, **self._own}

    def case(self, **changes: Any) -> Case:
        """Return the case that the form shows, with these changes. Raise `BadInput` if a field cannot be read."""
        typed = {name: each.value for name, each in {**self._common, **self._own}.items()} | changes
        keywords = {name: None if str(value).strip() in ("", DEFAULT) else value for name, value in typed.items()}
        keywords["kernel"] = self._kernels.get(keywords["kernel"], keywords["kernel"])
        return Case.parse(self._ops[self._op.value], **self._without_control | keywords)

    def listen(self, controls: dict[str, Any]) -> None:
        for name, each in controls.items():
            each.observe(lambda _, name=name: self._changed(name), "value")

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Suppress `on_change` during the block, for changes that the user did not make."""
        before, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = before

    def _changed(self, name: str) -> None:
        if self._quiet:
            return
        with self.quietly():
            if name == "op":
                kept = {key: self._common[key].value for key in ("device", "dtype", "backward")}
                self._fill(Case.parse(self._ops[self._op.value], **kept))
            if name == "device":
                self._offer_variants(self._common["device"].value)
            self._on_change(name)

    def _offer_variants(self, device: str) -> None:
        offer(self._common["variant"], [DEFAULT, *find_backend(device).variants(self.operator.name)])

    def _fill(self, case: Case) -> None:
        self.operator = op = case.operator
        outdated = self._own.values()
        self._own = {name: _control_for(name, option) for name, option in {**op.options, **op.sizes}.items()}
        self.listen(self._own)
        self._without_control = {k: v for k, v in case.keywords(brief=True).items() if k not in self.controls}
        self._offer_variants(case.device)
        for name, value in case.keywords().items():
            if name != "op" and name in self.controls:
                _show(self.controls[name], value)
        self._common["values"].placeholder = case.inputs[0].values
        self._common["kernel"].options = [*self._kernels, *(each.path for each in specimens() if each.op == op.name)]
        shown = list(self.controls.values())
        for line, controls in zip(self.children, (shown[:5], shown[5:9], shown[9:]), strict=True):
            line.children = controls
        for old in outdated:  # only now: a page that is reloaded would wait for ever for a closed widget in a box
            old.close()


def _control_for(name: str, option: Option) -> Any:
    if isinstance(option.default, bool | str) and option.others:
        return control(Dropdown, name, 110 + 7 * len(name), options=[option.default, *option.others])
    return control(Text, name, 80 + 7 * len(name))


def _show(shown: Any, value: Any) -> None:
    if isinstance(shown, Text):
        value = "" if value is None else str(value)
    elif isinstance(shown, Dropdown):
        value = DEFAULT if value is None else value
        shown.options = shown.options if value in shown.options else [*shown.options, value]
    shown.value = value
