import io
import json
import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

import npu_kit as nk
from npu_kit.ops import CATALOGUE
from npu_kit.report import style
from npu_kit.report.charts import Boxes, Dots
from npu_kit.report.labels import labels_of
from npu_kit.report.plots import plot_results
from npu_kit.report.result_charts import chart_of, overlay_of
from npu_kit.report.scales import index_scale, value_scale
from npu_kit.report.sketch import sketch_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning:matplotlib")
ANY_OPS = ("relu", "exp", "log", "softmax")


def check(op, **keywords):
    return nk.check(op, **{"device": "cpu", **keywords})


def one_wrong(at, by=1.0):
    def kernel(x):
        y = torch.tanh(x)
        y[at] += by
        return y

    return kernel


def marks(panel, look):
    return [mark for mark in panel.marks if mark.style == look]


def words(figure):
    return " ".join(text.get_text() for text in figure.texts)


def assert_all_is_in_view(chart):
    for panel in chart.panels:
        for mark in panel.marks:
            x, y = (mark.edges[:, :2], mark.edges[:, 2:]) if isinstance(mark, Boxes) else (mark.x, mark.y)
            for scale, values in ((panel.x, x), (panel.y, y)):
                low, high = sorted(scale.share(np.array(scale.limits)))
                assert ((scale.share(values) > low - 1e-6) & (scale.share(values) < high + 1e-6)).all(), scale.label
    json.dumps(sketch_of(chart), allow_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("op", CATALOGUE)
def test_every_tensor_of_every_op_has_a_chart_with_its_budget(op):
    result = check(op, dtype="bfloat16")
    for tensor in result.figures:
        chart = chart_of(result, tensor)
        assert_all_is_in_view(chart)
        assert all(marks(panel, style.BUDGET) for panel in chart.panels if "Where" not in panel.title)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "keywords"),
    [
        ("relu", {}),  # no error at all
        ("relu", {"values": "constant(0)"}),
        ("exp", {"values": "constant(nan)"}),
        ("exp", {"values": "uniform(-200, 200) with (nan, inf, -inf)"}),
        ("gelu", {"kernel": lambda x: x * math.nan}),
        ("tanh", {"values": "magnitudes(1e-44, 1e38)", "kernel": lambda x: x * 1}),
        ("gelu", {"shape": ()}),
        ("gelu", {"shape": (1,)}),
        ("gelu", {"shape": (2, 1, 3, 1, 2, 2)}),
        ("gru", {"shape": (40, 1, 4), "values": {"weight": "normal(0, 3)"}, "dtype": "bfloat16"}),  # mostly unjudged
    ],
)
def test_awkward_results_are_drawn(op, keywords):
    result = check(op, **keywords)
    assert_all_is_in_view(chart_of(result))
    figure = result.plot()
    assert isinstance(figure, Figure) and Image.open(io.BytesIO(figure.png())).width == 1000
    assert len(figure.axes) >= 2 and all(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"shape": (0, 3)}, "no elements"),
        ({"format": 29}, "no storage format"),
        ({"kernel": lambda x: 1 / 0}, "by zero"),
    ],
)
def test_a_result_without_elements_says_why(keywords, said):
    figure = check("gelu", **keywords).plot()
    assert said in words(figure) and figure.png()


@pytest.mark.slow
@pytest.mark.usefixtures("without_causes")
def test_one_outlier_in_millions_is_in_every_panel():
    chart = chart_of(check("tanh", shape=(1500, 2000), kernel=one_wrong((1234, 567)), backward=False))
    histogram, by_input, by_place, by_index = ([*marks(panel, style.FAR_OUTSIDE)][0] for panel in chart.panels)
    assert histogram.edges[0, 3] >= 1
    assert by_input.y == pytest.approx([1.0])
    left, right, top, bottom = by_place.edges[0]
    assert left < 567 < right and top < 1234 < bottom
    assert by_index.x.tolist() in ([567], [1234])
    assert "in [1234, 567]" in chart.summary[-1]


def test_a_billion_elements_are_drawn_from_their_sample():
    result = check("tanh", shape=(100, 200), kernel=one_wrong((99, 199)), backward=False)
    result.figures["y"] = replace(result.figures["y"], shape=(56_000, 20_000), count=1_120_000_000)
    result.points["y"].index *= (560, 100)
    chart = chart_of(result)
    assert_all_is_in_view(chart)
    bars = np.concatenate([mark.edges for mark in chart.panels[0].marks if mark.style in style.STATUSES])
    assert bars[:, 3].sum() == pytest.approx(1.12e9, rel=0.01)


def test_a_wrong_nan_has_a_place_and_a_name():
    by_input = chart_of(check("tanh", kernel=one_wrong((3, 4), math.nan), backward=False)).panels[1]
    assert (marks(by_input, style.NOT_FINITE)[0].y[0], "NaN/Inf") in by_input.y.labelled_ticks


def test_the_panels_choose_the_input_and_the_axis_that_explain_a_failure():
    def clamps_the_gate(x):
        a, b = x.chunk(2, -1)
        return a * b.clamp(-4, 4).sigmoid()

    assert chart_of(check("glu", kernel=clamps_the_gate)).panels[1].x.label == "input value: second half"
    wrong_head = check("tanh", shape=(3, 5, 7), kernel=one_wrong((slice(None), 2)), backward=False)
    assert chart_of(wrong_head).panels[3].x.label == "index along axis 1"


@pytest.mark.parametrize("tensor", [None, "h_n", "grad weight_hh_l0"])
def test_a_recurrent_op_is_drawn_against_time(tensor):
    last = chart_of(check("gru", shape=(2, 9, 4), batch_first=True), tensor).panels[-1]
    assert last.x.label.startswith("time step")
    assert {step for mark in last.marks if type(mark) is Dots for step in mark.x} == set(range(9))


def test_the_default_tensor_is_the_one_that_fails():
    result = check("tanh", kernel=lambda x: x.tanh().detach() + (x - x.detach()))
    assert chart_of(result).summary[-1].startswith("grad x:")
    with pytest.raises(nk.BadInput, match="Did you mean 'grad x'"):
        result.plot("grad_x")


def test_an_emulated_result_says_so_wherever_it_is_shown():
    emulated, real = check("relu", device="emu"), check("relu")
    for shown in (words(emulated.plot()), words(plot_results([real, emulated])), emulated._repr_html_()):
        assert style.EMULATED in shown
    assert "mulated" not in words(real.plot()) + real._repr_html_()


def test_the_html_of_a_watch_says_what_it_left_out():
    with nk.watch(quiet=True) as found:
        torch.ones(4, 8).tanh().nextafter(torch.tensor(2.0))  # the budget has no rule for nextafter
    html = found._repr_html_()
    assert "Coverage: " in html and "Left out: nextafter" in html


def test_an_overlay_names_what_differs_and_draws_both_budgets():
    chart = overlay_of([check("softmax", dtype=dtype) for dtype in ("float16", "bfloat16")])
    assert_all_is_in_view(chart)
    assert {"float16", "bfloat16", "budget of float16", "budget of bfloat16"} <= {s.label for s in chart.legend}
    with pytest.raises(nk.BadInput, match="one op and one shape"):
        plot_results([check("relu"), check("relu", shape=3)])


def test_a_users_text_stays_text():
    def kernel(x):
        raise ValueError(r"$\frac{$ <script>alert(1)</script>")

    result = check("relu", kernel=kernel)
    assert result.plot().png()
    assert "<script>" not in result._repr_html_() and "&lt;script&gt;" in result._repr_html_()


def test_the_html_of_a_result_tells_the_whole_story():
    html = check("tanh", kernel=one_wrong((3, 4)), backward=False)._repr_html_()
    parts = ("FAIL", "requires", "absolute", "relative", "ULP", "correct bits", "y[3, 4]", "x = ", "assertRtolEqual")
    assert [part for part in parts if part not in html] == []


@pytest.mark.slow
def test_the_html_of_an_audit_shows_its_smallest_case():
    audit = nk.audit("relu", kernel=lambda x: x.abs(), device="cpu", dtype="float32")
    html = audit._repr_html_()
    assert "FAIL" in html and "smallest case" in html and "import torch" in html


@given(st.lists(st.floats(width=32), min_size=1, max_size=30))
def test_every_value_has_a_place_on_its_scale(values):
    scale = value_scale("x", np.array(values))
    (low, high), placed = scale.limits, scale.place(np.array(values))
    assert low < high and ((low <= placed) & (placed <= high)).all()
    assert len({text for _, text in scale.ticks}) == len(scale.ticks)


@pytest.mark.slow
@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), min_size=1, max_size=6), st.sampled_from(ANY_OPS))
@example([(-3.4028234663852886e38, 1.0), (-3.4028234663852886e38, 1.0), (0.5, 0.0)], "softmax")  # a masked row
def test_any_inputs_and_outputs_can_be_charted(pairs, op):
    x, y = torch.tensor(pairs).T
    assert_all_is_in_view(chart_of(nk.judge(op, [x], [y], grades=False)))


@given(st.integers(1, 2**40))
def test_an_index_scale_labels_its_last_index(length):
    places = [at for at, _ in index_scale("i", length).ticks]
    assert places == sorted(set(places)) and places[-1] == length - 1 and len(places) <= 8


@given(st.floats(allow_nan=False, allow_infinity=False, min_value=-1e300, max_value=1e300), st.integers(2, 9))
def test_a_short_number_reads_back(value, digits):
    assert float(style.number(value, digits)) == pytest.approx(value, rel=10 ** (1 - digits), abs=1e-320)


def test_an_overlay_shows_which_dtype_is_more_accurate():
    chart = overlay_of([nk.check("gelu", dtype=dtype, device="cpu") for dtype in ("bfloat16", "float32")])
    assert re.search(r"most accurate first.*: float32 \(2\d.*then bfloat16", chart.summary[0])
    assert all("absolute error" in panel.x.label + panel.y.label for panel in chart.panels)


def test_an_overlay_names_lambdas_partials_and_variants():
    kernels = [lambda x: x.relu(), lambda x: x.relu() * 2, lambda x: x.relu() + 2, partial(torch.clamp, min=0)]
    assert labels_of([nk.check("relu", device="cpu", kernel=kernel, shape=8) for kernel in kernels]) == [
        *("lambda x: x.relu()", "lambda x: x.relu() * 2", "lambda x: x.relu() + 2", "clamp(min=0)")
    ]
    variants = [nk.check("gelu", device="emu", variant=variant, shape=8) for variant in (None, "fused")]
    assert labels_of(variants) == ["variant=torch", "variant=npu_gelu"]
