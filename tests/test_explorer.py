"""The explorer's logic and `vary`, without a browser."""

import inspect

import pytest
import torch

import npu_kit as nk
from npu_kit.cases.case import Case
from npu_kit.grids.grids import read_grid
from npu_kit.report import style


@pytest.fixture
def explorer():
    return nk.explore("softmax", device="cpu", shape=(4, 33))


def change(explorer, **settings):
    for name, value in settings.items():
        explorer.controls[name].value = value


def test_the_result_and_the_picture_follow_the_controls(explorer):
    before = bytes(explorer.picture.value)
    change(explorer, dtype="bfloat16", shape="5x7", values="uniform(0, 1)", dim="0", device="emu:950")
    assert explorer.result.case == {
        **{"op": "softmax", "dtype": "bfloat16", "shape": [5, 7]},
        **{"values": "uniform(0, 1)", "dim": 0, "device": "emu:950"},
    }
    assert bytes(explorer.picture.value) != before and style.EMULATED in explorer.figures.value


def test_it_displays_as_a_widget(explorer):
    assert "application/vnd.jupyter.widget-view+json" in explorer._repr_mimebundle_()


def test_another_op_brings_its_own_shape_and_options(explorer):
    change(explorer, dtype="float16", op="attention", is_causal=True, mask="padding")
    assert "dim" not in explorer.controls
    assert explorer.result.title == "attention float16 2x4x37x32 is_causal=True mask=padding on cpu"


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("shape", "<b>", "Cannot read the shape &#39;&lt;b&gt;&#39;"),
        ("shape", "100000x100000", "too large for the explorer"),
        ("values", "gauss(0, 1)", "Unknown distribution"),
        ("dim", "7", "out of range"),
        ("kernel", "no_such:thing", "Cannot import"),
    ],
)
def test_bad_input_shows_a_message_and_hides_the_old_verdict(explorer, name, text, said):
    good = explorer.controls[name].value
    change(explorer, **{name: text})
    assert said in explorer.message.value and explorer.result is None and explorer.outcome.layout.display == "none"
    change(explorer, **{name: good})
    assert explorer.result.passed and said not in explorer.message.value and explorer.outcome.layout.display is None


@pytest.mark.parametrize(("key", "other"), [("device", "emu:a2"), ("kernel", "npu_kit.zoo.softmax:online")])
def test_an_overlay_runs_on_the_same_inputs(explorer, key, other):
    change(explorer, overlay=key, other=other)
    first, second = explorer.results
    assert second.case == first.case | {key: other}
    assert torch.equal(first.evidence.call.inputs[0], second.evidence.call.inputs[0])


def test_the_state_copies_out_as_python_and_as_a_grid(explorer, tmp_path):
    change(explorer, values="normal(0, 1) with (nan)", dim="0", overlay="dtype")
    cases = [result.case for result in explorer.results]
    *made, shown = explorer.python.value.splitlines()
    exec("\n".join(made), names := {"nk": nk})
    assert [result.case for result in names["results"]] == cases
    assert eval(shown, names).png() == explorer.picture.value  # a notebook shows only the last line's value
    (tmp_path / "grid.yml").write_text(f"grids:\n{explorer.grid.value}")
    assert [case.keywords(brief=True) for case in read_grid(tmp_path / "grid.yml")] == cases


def test_the_explorer_varies_a_parameter(explorer):
    change(explorer, vary="reduction_length", over="8, 80")
    assert [result.case["shape"] for result in explorer.results] == [[4, 8], [4, 80]]
    assert [r.case for r in eval(explorer.python.value, {"nk": nk}).results] == [r.case for r in explorer.results]


def test_it_starts_from_any_keywords_of_check():
    explorer = nk.explore(
        "layer_norm", device="cpu", kernel=lambda x, w, b: x, absent="bias", values={"x": "ramp(0, 1)"}
    )
    assert explorer.result.verdict == "fail"
    assert (explorer.result.case["absent"], explorer.result.case["values"]) == ("bias", {"x": "ramp(0, 1)"})


def test_error_and_budget_grow_with_a_sums_length():
    trend = nk.vary("matmul", "reduction_length", [16, 256, 4096], device="cpu", backward=False)
    table = trend.table()
    assert trend.passed and table.reduction_length.tolist() == [16, 256, 4096]
    assert table.median_error.is_monotonic_increasing and table.median_budget.is_monotonic_increasing
    assert (table.largest_error < table.largest_budget).all()
    assert trend.plot().axes[0].get_xlabel() == "reduction length"


def test_a_trend_names_the_setting_where_a_kernel_fails():
    trend = nk.vary("softplus", "input_scale", [1, 100], device="cpu", kernel=lambda x: (1 + x.exp()).log())
    assert [result.verdict for result in trend.results] == ["pass", "fail"]
    assert trend.verdict == "fail" and trend.cause.startswith("At input_scale=100") and trend.plot().png()
    assert trend.results[1].case["values"] == {"x": "normal(0, 300)"}


@pytest.mark.parametrize(
    ("op", "parameter", "keywords", "changed"),
    [
        ("sum", "reduction_length", {"dim": 0, "shape": (2, 3)}, {"shape": [5, 3]}),
        ("conv2d", "reduction_length", {"shape": (1, 2, 4, 4)}, {"shape": [1, 5, 4, 4]}),
        ("gru", "sequence_length", {"shape": (2, 3, 4), "batch_first": True}, {"shape": [2, 5, 4]}),
        ("attention", "sequence_length", {"shape": (1, 2, 3, 4)}, {"shape": [1, 2, 5, 4]}),
        ("attention", "kv_len", {"shape": (1, 2, 3, 4)}, {"kv_len": 5}),
    ],
)
def test_each_parameter_changes_what_it_names(op, parameter, keywords, changed):
    trend = nk.vary(op, parameter, [5], device="cpu", **keywords)
    assert changed.items() <= trend.results[0].case.items() and trend.plot().png()


@pytest.mark.parametrize(
    ("parameter", "over", "said"),
    [
        ("reduction_lenght", None, "Did you mean 'reduction_length'"),
        ("reduction_length", [], "as numbers"),
        ("reduction_length", [1.5], "whole numbers"),
        ("input_scale", [-1], "positive"),
        ("sequence_length", [2], "has no sequence_length"),
    ],
)
def test_vary_refuses_bad_input(parameter, over, said):
    with pytest.raises(nk.BadInput, match=said):
        nk.vary("sum", parameter, over, shape=(5,), device="cpu")


@pytest.mark.parametrize("name", ["vary", "explore"])
def test_signature_lists_every_keyword_of_a_case(name):
    assert Case.model_fields.keys() - inspect.signature(getattr(nk, name)).parameters.keys() == {"settings"}


def test_keywords_and_options_reach_each_case():
    trend = nk.vary("softmax", "seed", [3], DTYPE="bf16", shape=(4, 5), device="cpu", backward=False, dim=0)
    wanted = {"dtype": "bfloat16", "shape": [4, 5], "backward": False, "dim": 0, "seed": 3}
    assert {key: trend.results[0].case[key] for key in wanted} == wanted
