"""Vary one parameter of a case, and see the error and the budget grow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from npu_kit.cases.case import Case
from npu_kit.cases.values import parse_values
from npu_kit.errors import BadInput, unknown
from npu_kit.judging.checking import run_case
from npu_kit.judging.result import Outcome, Result, Verdict, title_of
from npu_kit.ops import Op
from npu_kit.report import style
from npu_kit.report.charts import Boxes, Chart, Dots, Line, Panel
from npu_kit.report.display import audit_html
from npu_kit.report.panels import Layer, absolute_scale, ratio_budget, ratio_scale
from npu_kit.report.plots import draw
from npu_kit.report.result_charts import chosen_tensor, layer_of, worst_verdict
from npu_kit.report.scales import log_scale, value_scale
from npu_kit.report.style import Style

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

USUAL_SETTINGS: dict[str, tuple[float, ...]] = {
    "reduction_length": (16, 64, 256, 1024, 4096),
    "sequence_length": (1, 4, 16, 64),
    "input_scale": (0.01, 0.1, 1, 10, 100),
}
_REDUCED_AXIS = {"conv2d": 1}  # where it is neither `dim` nor the last
_SUMMARIES = {"largest": (1.0, style.PURPLE), "median": (0.5, style.GREEN)}  # each with its quantile


@dataclass(repr=False)
class Trend(Outcome):
    """A result for each setting of the parameter. The verdict is the worst of those that ran."""

    parameter: str
    settings: list[float]
    results: list[Result]
    title: str

    def __post_init__(self) -> None:
        ran = [result for result in self.results if result.verdict is not Verdict.UNSUPPORTED] or self.results
        self.verdict = Verdict(worst_verdict(ran))
        at, first = next(
            pair for pair in zip(self.settings, self.results, strict=True) if pair[1].verdict is self.verdict
        )
        self.cause = first.cause and f"At {self.parameter}={at:g}: {first.cause}"

    def table(self, tensor: str | None = None) -> pd.DataFrame:
        """Return a row for each setting, with its verdict, and the absolute error and budget of one tensor."""
        import pandas as pd  # slow to import, and a plot does without it

        rows = (
            {self.parameter: at, "verdict": str(result.verdict), "emulated": result.emulated, **_measures(layer)}
            for at, result, layer in zip(self.settings, self.results, self._layers(tensor), strict=True)
        )
        return pd.DataFrame(rows)

    def plot(self, tensor: str | None = None) -> Figure:
        """Plot the error and the budget of one tensor against the parameter."""
        return draw(self.chart(tensor))

    def chart(self, tensor: str | None = None) -> Chart:
        drawn = [(at, layer) for at, layer in zip(self.settings, self._layers(tensor), strict=True) if layer]
        summary = [*filter(None, [self.cause]), self._verdicts()]
        panels = _panels(self.parameter.replace("_", " "), sorted(drawn, key=lambda pair: pair[0])) if drawn else []
        return Chart(self.title, str(self.verdict), summary, any(result.emulated for result in self.results), panels)

    def _layers(self, tensor: str | None) -> list[Layer | None]:
        tensor = chosen_tensor(self.results, tensor)
        return [layer_of(result, tensor) for result in self.results]

    def _verdicts(self) -> str:
        return ", ".join(f"{at:g}: {result.verdict}" for at, result in zip(self.settings, self.results, strict=True))

    def __repr__(self) -> str:
        return "\n".join([f"{self.verdict.upper()}: {self.title}", *filter(None, [self.cause]), self._verdicts()])

    def _repr_html_(self) -> str:
        return audit_html(self)


def vary(
    op: str | Op,
    parameter: str,
    over: Iterable[float] | None = None,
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
) -> Trend:
    """Check a case at several settings of one parameter, to see how the error grows.

    Args:
        op: The name of the op.
        parameter: "reduction_length", "sequence_length", "input_scale" (a factor on the data's range), "seed", or an
            option or size of the op that takes a number.
        over: The settings to try. The first three parameters have usual settings, so you can leave this out for them.
        dtype, shape, values, seed, device, kernel, variant, backward: These describe the case, as in `check`.
        form, format, layout, absent, weight_dtype: These change how the kernel is called, as in `check`.
        repeats, call_history, unused_values: These add calls or values that expose state, as in `check`.
        reuses, allow, require, dtypes, normwise, may_be_zero, hf32, prec, prec16: These set the demands, as in `check`.
        **options: The op's own options and sizes.

    Returns:
        A `Trend`, with `plot()`, `table()`, and a result for each setting in `results`.

    Example:
        >>> trend = nk.vary("sum", "reduction_length", [16, 256, 4096], device="cpu")
        >>> [result.verdict for result in trend.results]
        ['pass', 'pass', 'pass']
    """
    case = case_of_arguments(locals())
    if parameter not in parameters_of(case.operator):
        raise unknown("parameter to vary", parameter, parameters_of(case.operator))
    settings = read_settings(parameter, over)
    return trend_of(parameter, settings, list(map(run_case, varied(case, parameter, settings))))


def case_of_arguments(arguments: Mapping[str, Any]) -> Case:
    """Return the case from the arguments of a function that takes each field of a case, and the op's `options`."""
    fields = {name: arguments[name] for name in Case.model_fields if name != "settings"}
    return Case.parse(**fields, **arguments["options"])


def trend_of(parameter: str, settings: list[float], results: list[Result]) -> Trend:
    """Return the results as a trend, whose title names what their cases have in common."""
    first, rest = results[0], results[1:]
    fixed = {key: value for key, value in first.case.items() if all(other.case.get(key) == value for other in rest)}
    shapes = zip(*(result.case["shape"] for result in results), strict=True)
    fixed["shape"] = [sizes[0] if len(set(sizes)) == 1 else "N" for sizes in shapes]
    return Trend(parameter, settings, results, f"{title_of(fixed, first.environment)}, by {parameter}")


def parameters_of(op: Op) -> list[str]:
    """Return the names of the parameters that `vary` accepts for an op."""
    numeric = [name for name, o in {**op.options, **op.sizes}.items() if not isinstance(o.default, bool | str)]
    return [*USUAL_SETTINGS, "seed", *numeric]


def read_settings(parameter: str, over: Iterable[float] | str | None) -> list[float]:
    """Return the settings from numbers, from text such as "16, 64, 256", or for None the parameter's usual ones."""
    if isinstance(over, str):
        over = over.strip("()[] ").replace(",", " ").split() or None  # type: ignore[assignment]
    try:
        numbers = [float(number) for number in (USUAL_SETTINGS.get(parameter, ()) if over is None else over)]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise BadInput(f"Give the settings of {parameter} as numbers, such as 16, 64, 256.")
    return [int(number) if number.is_integer() else number for number in numbers]


def varied(case: Case, parameter: str, settings: list[float]) -> list[Case]:
    """Return the case at each setting. All are made before any runs, so that a bad setting wastes no time."""
    return [case.changed(**_change(case, parameter, setting)) for setting in settings]


def _change(case: Case, parameter: str, setting: float) -> dict[str, Any]:
    op = case.operator
    if parameter == "input_scale":
        op.expect(setting > 0, f"input_scale must be positive, not {setting}")
        return {"values": _scaled_values(case, setting)}
    if parameter not in USUAL_SETTINGS:
        return {parameter: setting}
    if parameter == "reduction_length":
        axis = case.options.get("dim", _REDUCED_AXIS.get(op.name, -1))
    else:
        axis = op.time_axis(case.options) if op.time_axis else -2
    op.expect(-len(case.shape) <= axis < len(case.shape), f"the shape {case.shape} has no {parameter}")
    return {"shape": [setting if at == axis % len(case.shape) else size for at, size in enumerate(case.shape)]}


def _scaled_values(case: Case, factor: float) -> dict[str, str]:
    """Return `values` with each data input scaled by `factor`, so that a result's own case draws the same again."""
    values = dict(case.values) if isinstance(case.values, dict) else {"state": case.values} if case.values else {}
    for spec in case.inputs:
        if spec.role == "data":
            drawn = parse_values(case.setting_for("values", spec.name, spec.role) or spec.values)
            values[spec.name] = str(
                replace(drawn, arguments=tuple(float(f"{a * factor:.12g}") for a in drawn.arguments))
            )
    return values


def _measures(layer: Layer | None) -> dict[str, float]:
    if layer is None:
        return {}
    judged = np.isfinite(layer.allowed) | layer.failed
    measures = {"error_over_budget": float(layer.ratio.max())}
    for name, (quantile, _) in _SUMMARIES.items():
        chosen = judged & (layer.points.typical | (name == "largest"))
        for what, values in {"error": layer.error[chosen], "budget": layer.allowed[chosen]}.items():
            values = values[~np.isnan(values)]
            measures[f"{name}_{what}"] = (
                float(np.quantile(values, quantile, method="higher")) if len(values) else math.nan
            )
    return measures


def _panels(label: str, drawn: list[tuple[float, Layer]]) -> list[Panel]:
    at, rows = np.array([setting for setting, _ in drawn], float), [_measures(layer) for _, layer in drawn]
    column = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    x = log_scale(label, at[0], at[-1]) if 0 < at[0] <= at[-1] / 10 else value_scale(label, at)
    x = replace(x, ticks=tuple((setting, style.number(setting, 6)) for setting in at)) if len(at) <= 7 else x
    errors, budgets = (np.hstack([column[f"{name}_{what}"] for name in _SUMMARIES]) for what in ("error", "budget"))
    y = absolute_scale(errors[~np.isnan(errors)], budgets, tails=0)
    lines: list[Dots | Boxes] = []
    for name, (_, colour) in _SUMMARIES.items():
        error, budget = column[f"{name}_error"], column[f"{name}_budget"]
        measured, known = ~np.isnan(error), np.isfinite(budget)
        points = Style(colour, f"{name} error"), at[measured], y.place(error[measured])
        allowed = Line(Style(colour, f"{name} budget", dashed=True), at[known], y.place(budget[known]))
        lines += [Line(*points), Dots(*points), allowed]
    ratios = column["error_over_budget"]
    worst = ratio_scale(ratios)
    zone, limit = ratio_budget(x, worst)
    dots = [
        Dots(style.STATUSES[layer.status.max()], at[n : n + 1], worst.place(ratios[n : n + 1]))
        for n, (_, layer) in enumerate(drawn)
    ]
    name = drawn[0][1].figures.name
    return [
        Panel(f"How do the error and the budget of {name} grow?", x, y, lines),
        Panel(
            "Does the worst element stay within it?",
            x,
            worst,
            [zone, Line(Style(style.GREY), at, worst.place(ratios)), *dots, limit],
        ),
    ]
