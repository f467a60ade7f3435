"""Properties of values, layouts and cases."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.cases.layouts import view_for
from npu_kit.cases.parsing import FORMATS, LAYOUTS, parse_shape
from npu_kit.cases.values import parse_values
from npu_kit.core.runner import in_buffer
from npu_kit.dtypes import DTYPES, bits_of
from npu_kit.errors import BadInput
from npu_kit.ops import CATALOGUE

shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)
dtypes = st.sampled_from(list(DTYPES.values()))
seeds = st.integers(0, 2**32)
ends = st.lists(st.floats(2**-10, 2**10), min_size=2, max_size=2).map(sorted)
kinds = st.sampled_from(["uniform", "normal", "loguniform", "magnitudes", "ramp", "cycle", "choice"])
values = st.builds(
    lambda kind, ends, planted: f"{kind}({ends[0]}, {ends[1]}){planted}",
    kinds,
    ends,
    st.sampled_from(["", " with (nan)", " with (-inf, -0)"]),
)


def draw(text, shape, dtype, seed):
    return parse_values(text).draw(shape, dtype, np.random.default_rng(seed))


@given(values)
def test_values_are_read_back_from_their_own_spelling_in_any_case_and_spacing(text):
    spelled = str(parse_values(text))
    assert str(parse_values(spelled)) == spelled
    assert str(parse_values(f" {text.upper().replace(', ', ' ,')} ")) == spelled


@given(values, shapes, dtypes, seeds)
def test_a_draw_has_its_shape_and_dtype_and_follows_from_the_seed(text, shape, dtype, seed):
    first, again = (draw(text, shape, dtype, seed) for _ in range(2))
    assert (first.shape, first.dtype) == (shape, dtype)
    assert torch.equal(bits_of(first), bits_of(again))


@given(st.sampled_from(["uniform", "loguniform", "magnitudes", "ramp"]), ends, dtypes, seeds)
def test_a_draw_stays_between_its_ends(kind, ends, dtype, seed):
    sizes = draw(f"{kind}({ends[0]}, {ends[1]})", (200,), dtype, seed).abs().double()
    slack = 1 + 2 * torch.finfo(dtype).eps
    assert ends[0] / slack <= sizes.min() <= sizes.max() <= ends[1] * slack


@given(st.integers(3, 300), dtypes, seeds)
def test_planted_values_all_appear(count, dtype, seed):
    x = draw("uniform(1, 2) with (nan, inf, -inf)", (count,), dtype, seed)
    assert x.isnan().any()
    assert {math.inf, -math.inf} <= set(x.tolist())


def test_a_long_draw_runs_on_across_its_blocks():
    count = 200_000
    assert torch.equal(draw(f"ramp(0, {count - 1})", (count,), torch.float32, 0), torch.arange(count).float())
    assert torch.equal(draw("cycle(0, 1, 2)", (count,), torch.float32, 0), (torch.arange(count) % 3).float())
    x = draw("normal(5, 3)", (count,), torch.float32, 0)
    assert (x.mean().item(), x.std().item()) == pytest.approx((5, 3), abs=0.05)
    assert len(x.unique()) > 0.95 * count


@given(
    st.text("unifrom(), .-e019", max_size=16) | st.builds("{}({})".format, kinds, st.text("-, .e019naif", max_size=9))
)
def test_any_text_is_values_or_bad_input(text):
    try:
        parse_values(text)
    except BadInput as error:
        assert "values" in str(error) or "distribution" in str(error)
    else:
        assert draw(text, (3,), torch.float32, 0).shape == (3,)


@given(shapes, st.sampled_from(LAYOUTS), st.sampled_from([0, 32]))
def test_a_layout_shows_its_values_and_leaves_the_rest_as_gaps(shape, layout, guard):
    x = torch.arange(math.prod(shape)).float().view(shape)
    x = x[:1].expand(shape) if layout == "expanded" and shape else x
    view = view_for(shape, layout, guard)
    buffer = in_buffer(x, view.size, view.arguments, math.nan)
    assert torch.equal(view.of(buffer), x)
    assert (~buffer.isnan()).sum() == len(x.unique())
    assert buffer[:guard].isnan().all()
    assert buffer[len(buffer) - guard :].isnan().all()


@given(st.lists(st.integers(2, 5), min_size=2, max_size=4).map(tuple), st.sampled_from(LAYOUTS))
def test_only_the_contiguous_layout_is_plain_memory(shape, layout):
    view = view_for(shape, layout)
    x = view.of(torch.empty(view.size))
    assert (x.is_contiguous() and x.storage_offset() == 0) == (layout == "contiguous")


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=5))
def test_spellings_of_a_shape(sizes):
    spellings = (sizes, tuple(sizes), torch.Size(sizes), str(sizes), str(tuple(sizes)), "x".join(map(str, sizes)))
    assert {parse_shape(spelling) for spelling in spellings} == {tuple(sizes)}


@st.composite
def cases(draw):
    op = CATALOGUE[draw(st.sampled_from(sorted(CATALOGUE)))]
    layouts = st.sampled_from(LAYOUTS)
    choices = {
        "dtype": st.sampled_from(["fp16", "bfloat16"]),
        "values": values | st.fixed_dictionaries({op.input_names[0]: values, "grad": values}),
        "seed": seeds,
        "backward": st.booleans(),
        "layout": layouts | st.fixed_dictionaries({"all": layouts}),
        "format": st.sampled_from([*FORMATS, *FORMATS.values()]),
        "require": st.sampled_from(["fused", "stepwise"]),
        "hf32": st.booleans(),
        "weight_dtype": st.just("float32"),
        "kernel": st.just("torch:relu"),
        **{name: st.sampled_from([o.default, *o.others]) for name, o in {**op.options, **op.sizes}.items()},
    }
    try:
        return Case.parse(op.name, **draw(st.fixed_dictionaries({}, optional=choices)))
    except BadInput:
        assume(False)


@given(cases(), st.booleans())
def test_a_case_survives_json(case, brief):
    assert Case.parse(**json.loads(json.dumps(case.keywords(brief=brief)))) == case


@given(cases())
def test_a_case_survives_being_sent_as_strings(case):
    assert Case.parse(**{name: str(value) for name, value in case.keywords().items()}) == case


@given(seeds)
def test_each_input_has_a_stream_of_its_own(seed):
    whole = drawn_call(Case.parse("add_rms_norm", shape=(2, 3), seed=seed, values="normal(0, 1)"))
    other = drawn_call(
        Case.parse("add_rms_norm", shape=(2, 3), seed=seed, values={"x": "constant(1)"}, absent="weight")
    )
    assert torch.equal(whole.inputs[1], other.inputs[1])
    assert torch.equal(whole.grad_outputs[0], other.grad_outputs[0])
    assert not torch.equal(*whole.inputs[:2])
    assert not torch.equal(*whole.grad_outputs)
