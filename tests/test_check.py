"""`nk.check`, as a user with a kernel of their own meets it."""

import json
import math

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from core_helpers import DTYPES

import npu_kit as nk

FOUNDING = ("relu", "gelu", "glu", "lstm_cell", "gru")


def check(op="gelu", **keywords):
    small = {"shape": (8, 66)} if op in ("relu", "gelu", "glu", "silu", "tanh", "exp") else {}
    return nk.check(op, **{"device": "cpu", **small, **keywords})


def in_steps(x):
    return x * (1 / (1 + torch.exp(-x)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", FOUNDING)
def test_torchs_kernels_pass_with_every_gradient(op, dtype):
    result = check(op, dtype=dtype)
    assert (result.verdict, result.passed, result.cause) == ("pass", True, None)
    call = result.evidence.call
    assert list(result.figures) == [*call.op.output_names, *(f"grad {name}" for name in call.names)]
    assert result.judged_share > 0.9
    result.raise_on_failure()


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_wrong_element_fails_and_is_pointed_at(dtype):
    def kernel(x):
        bump = torch.ones_like(x)
        bump[3, 17] = 1 + 32 * torch.finfo(x.dtype).eps
        return F.silu(x) * bump

    result = check("silu", dtype=dtype, kernel=kernel, values="uniform(1, 2)", backward=False)
    assert (result.verdict, result.passed, result.figures["y"].failed) == ("fail", False, 1)
    worst = result.worst(1)[0]
    assert worst["index"] == [3, 17]
    assert worst["inputs"] == {"x": result.evidence.call.inputs[0][3, 17].item()}
    assert worst["error"] > worst["allowed"]
    with pytest.raises(AssertionError, match=r"y\[3, 17\]: got") as raised:
        result.raise_on_failure()
    assert result.cause in str(raised.value)


def test_the_usual_figures():
    x = torch.tensor([1.0, 2.0, 4.0, 8.0], dtype=torch.float16)
    result = nk.check("relu", device="cpu", inputs=[x], kernel=lambda x: x + torch.tensor([0, 0, 3 * 2**-8, 0]).half())
    figures = result.figures["y"]
    assert (figures.max_abs, figures.max_rel, figures.max_ulp) == (3 * 2**-8, 3 * 2**-10, 3)
    assert figures.correct_bits == pytest.approx(math.log2(math.sqrt(85) / (3 * 2**-8)))


def test_other_rules_are_shown_beside_the_verdict_and_do_not_decide_it():
    def slightly_off(x):
        return F.silu(x) * (1 + 2e-5)

    result = check("silu", kernel=slightly_off, backward=False)
    assert (result.verdict, result.rules["assertRtolEqual"], result.rules["assert_close"]) == ("fail", "pass", "fail")
    assert check("silu", kernel=slightly_off, backward=False, prec=1e-7).rules["assertRtolEqual"] == "fail"


def test_the_seed_decides_the_inputs():
    first, again, other = (check(seed=seed).evidence.call.inputs[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_options_reach_the_kernel_and_the_reference():
    def always_tanh(x, approximate):
        return F.gelu(x, approximate="tanh")

    assert check(kernel=always_tanh, approximate="tanh").passed
    assert "tanh" in check(kernel=always_tanh).cause
    assert check(kernel=lambda x: F.gelu(x)).passed
    assert check(kernel=lambda x: F.gelu(x), approximate="tanh").verdict == "unsupported"


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (2, 1, 3, 1, 2)])
def test_scalars_and_empty_tensors(shape):
    result = check(shape=shape)
    assert result.passed
    assert result.figures["y"].count == math.prod(shape)


# Forms and layouts


@pytest.mark.parametrize("form", ["inplace", "out", "aliased"])
@pytest.mark.parametrize("op", ["relu", "gelu"])
def test_forms(op, form):
    assert check(op, form=form, dtype="bfloat16").verdict == "pass"


def test_out_is_tried_only_on_a_kernel_that_has_it():
    result = check("relu", form="out", kernel=lambda x: x.relu())
    assert (result.verdict, result.passed) == ("unsupported", False)
    assert "'out'" in result.cause


@pytest.mark.parametrize(
    ("form", "kernel"),
    [
        ("out", lambda x, out: x.relu()),
        ("out", lambda x, out: out.add_(x.relu())),
        ("inplace", lambda x: x.relu()),
        ("aliased", lambda x, out: out.zero_().add_(x.relu())),
    ],
)
def test_a_form_is_judged_by_what_lands_in_its_target(form, kernel):
    assert check("relu", form=form, kernel=kernel).verdict == "fail"


def test_a_write_past_the_end_of_out_fails():
    def kernel(x, out):
        out.as_strided((out.numel() + 1,), (1,)).zero_()
        return out.copy_(x.relu())

    assert "outside the bounds of out" in check("relu", form="out", kernel=kernel).cause


@pytest.mark.parametrize("layout", ["transposed", "chunked", "stepped", "offset", "expanded"])
def test_layouts_show_a_kernel_that_assumes_plain_memory(layout):
    def reads_from_the_start(x):
        rows = x.as_strided(x.shape, x.stride() if layout == "expanded" else (x.shape[1], 1), 0)
        return rows.relu() if layout != "expanded" or x.stride(0) else rows.relu() * 0

    assert check("relu", layout=layout).passed
    assert check("relu", kernel=reads_from_the_start, backward=False).passed
    assert check("relu", kernel=reads_from_the_start, backward=False, layout=layout).verdict == "fail"


def test_a_layout_for_one_input():
    seen = []
    kernel = lambda x, weight, bias: seen.append((x.is_contiguous(), weight.is_contiguous())) or x @ weight.T + bias  # noqa: E731
    assert check("linear", kernel=kernel, layout={"weight": "transposed"}).passed
    assert seen == [(True, False)]


def test_an_overwritten_input_fails_though_the_numbers_are_right():
    result = check("relu", kernel=lambda x: x.relu_(), backward=False)
    assert result.verdict == "fail"
    assert "overwrote its input x" in result.cause
    assert result.figures["y"].passed


def test_a_kernel_that_is_wrong_only_now_and_then():
    calls = []
    flaky = lambda x: calls.append(1) or x.relu() + (len(calls) == 3)  # noqa: E731
    assert "not repeatable" in check("relu", kernel=flaky, repeats=4).cause


# Inputs


def test_an_absent_input_is_none_and_has_no_gradient():
    seen = []
    kernel = lambda x, weight, bias: seen.append(bias) or F.linear(x, weight)  # noqa: E731
    result = check("linear", kernel=kernel, absent="bias")
    assert (result.verdict, seen, list(result.figures)) == ("pass", [None], ["y", "grad x", "grad weight"])
    assert check("linear", kernel=kernel).verdict == "fail"


def test_a_float32_weight_for_a_bfloat16_norm():
    def kernel(x, weight, eps):
        assert (x.dtype, weight.dtype) == (torch.bfloat16, torch.float32)
        return F.rms_norm(x.float(), x.shape[-1:], weight, eps).to(x.dtype)

    result = check("rms_norm", kernel=kernel, dtype="bfloat16", weight_dtype="float32")
    assert result.verdict == "pass"
    assert result.figures["grad weight"].dtype == "float32"


def test_given_inputs_are_used_and_left_alone():
    x = torch.tensor([-1.0, 2.0])
    result = nk.check("relu", device="cpu", inputs=[x], form="inplace")
    assert result.passed
    assert (x.tolist(), result.points["y"].got.tolist()) == ([-1, 2], [0, 2])


# Gradients


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0].sigmoid()


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return F.silu(x)


def test_a_wrong_gradient_fails_unless_backward_is_off():
    result = check("silu", kernel=WrongSlope.apply)
    assert (result.verdict, result.figures["y"].passed, result.figures["grad x"].passed) == ("fail", True, False)
    assert check("silu", kernel=WrongSlope.apply, backward=False).passed


@pytest.mark.parametrize(
    "kernel",
    [lambda x: F.silu(x.detach()), lambda x: F.silu(torch.from_numpy(x.numpy())), NoBackward.apply],
    ids=["detached", "numpy", "no backward"],
)
def test_a_kernel_without_gradients_is_judged_forward_only(kernel):
    result = check("silu", kernel=kernel)
    assert (result.verdict, list(result.figures)) == ("pass", ["y"])
    assert any("forward only" in note for note in result.notes)


def test_one_missing_gradient_counts_as_zero():
    result = check("linear", kernel=lambda x, weight, bias: F.linear(x, weight, bias.detach()))
    assert [name for name, figures in result.figures.items() if not figures.passed] == ["grad bias"]


def test_gradients_are_judged_under_no_grad_and_the_mode_is_kept():
    with torch.no_grad():
        assert check("silu", kernel=WrongSlope.apply).verdict == "fail"
        assert not torch.is_grad_enabled()


# Kernels that do not answer


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (NotImplementedError("no such tiling"), "unsupported"),
        (RuntimeError("no such tiling"), "error"),
        (ValueError("no such tiling"), "error"),
        (SystemExit("no such tiling"), "error"),
    ],
)
def test_a_raising_kernel_gets_a_verdict(error, verdict):
    def kernel(x):
        raise error

    result = check(kernel=kernel)
    assert (result.verdict, result.passed) == (verdict, False)
    assert "no such tiling" in result.cause
    with pytest.raises(AssertionError, match="no such tiling"):
        result.raise_on_failure()


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        (lambda x: x.relu().T, "shape"),
        (lambda x: x.relu().float(), "dtype"),
        (lambda x: None, "NoneType"),
        (lambda x: (x.relu(), x), "outputs"),
    ],
)
def test_results_of_the_wrong_kind_fail(kernel, named):
    result = check("relu", dtype="float16", kernel=kernel)
    assert result.verdict == "fail"
    assert named in result.cause


# NaN, Inf and zero


@pytest.mark.parametrize(
    ("op", "x", "returned", "verdict"),
    [
        ("relu", math.nan, math.nan, "pass"),
        ("relu", math.nan, 0, "fail"),
        ("relu", 1, math.nan, "fail"),
        ("relu", -1, -0.0, "pass"),
        ("relu", math.inf, math.inf, "pass"),
        ("relu", math.inf, 65504, "fail"),
        ("relu", math.inf, -math.inf, "fail"),
        ("exp", 12, math.inf, "pass"),
        ("exp", 12, 65504, "fail"),
        ("exp", 11, math.inf, "fail"),
        ("gelu", -math.inf, math.nan, "pass"),
        ("gelu", -math.inf, 0, "pass"),
    ],
)
def test_special_values(op, x, returned, verdict):
    def kernel(x):
        y = getattr(F if op == "gelu" else torch, op)(x.float()).half()
        y[0] = returned
        return y

    inputs = [torch.tensor([x, 0.5, 1, 2], dtype=torch.float16)]
    assert nk.check(op, device="cpu", inputs=inputs, kernel=kernel).verdict == verdict


def test_where_the_formula_itself_overflows_there_is_a_note():
    x = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    x[0] = 1e19
    result = nk.check("rms_norm", device="cpu", inputs=[x])
    assert result.verdict == "pass"
    assert any("overflows" in note for note in result.notes)


def test_a_naive_kernel_that_overflows_where_the_formula_does_not_fails():
    def naive(x, dim):
        return x.exp() / x.exp().sum(dim, keepdim=True)

    assert check("softmax", kernel=naive, shape=(4, 33), backward=False).passed
    assert check("softmax", kernel=naive, shape=(4, 33), values="normal(100, 1)", backward=False).verdict == "fail"


def test_flushing_subnormals_is_a_note():
    def flushing(x):
        return torch.where(x < 2**-126, 0, x)

    result = check("relu", kernel=flushing, values="magnitudes(1e-42, 1e-30)", backward=False)
    assert result.verdict == "pass"
    assert any("subnormal" in note for note in result.notes)


# Grades


def test_the_best_grade_is_reported():
    assert check("relu", dtype="float16").grade == "exact"
    assert check("silu", dtype="float16").grade == "fused"
    assert check("glu", dtype="float16", kernel=lambda x: F.glu(x.float()).half()).grade == "fused"


def test_a_kernel_of_a_lower_grade_fails_with_that_as_its_cause():
    keywords = {"dtype": "bfloat16", "kernel": in_steps, "backward": False}
    result = check("silu", **keywords)
    assert (result.verdict, result.grade, result.required) == ("fail", "stepwise", {"forward": "fused"})
    assert "stepwise" in result.cause
    assert check("silu", require="stepwise", **keywords).verdict == "pass"


def test_a_higher_grade_can_be_required():
    keywords = {"dtype": "bfloat16", "kernel": lambda x: x[:, :33] * x[:, 33:].sigmoid()}
    assert check("glu", **keywords).passed
    assert check("glu", require="fused", **keywords).verdict == "fail"


def test_reduced_operands_pass_only_with_hf32():
    def tf32(a, b):
        a, b = (((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in (a, b))
        return a @ b

    assert check("matmul", kernel=tf32, backward=False).verdict == "fail"
    assert check("matmul", kernel=tf32, backward=False, hf32=True).verdict == "pass"


def test_a_budget_as_large_as_the_values_is_inconclusive():
    result = check("gru", dtype="bfloat16", shape=(30, 2, 8), values={"weight": "normal(0, 3)"})
    assert (result.verdict, result.passed) == ("inconclusive", False)
    assert result.judged_share < 0.5
    assert "could be judged" in result.cause


# Limits, bad input and records


@pytest.mark.parametrize("shape", [(10**6, 10**6), (10**9, 10**9)])
def test_a_case_too_large_is_refused_before_it_allocates(shape):
    before = psutil.Process().memory_info().rss
    result = check(shape=shape, kernel=lambda x: pytest.fail("the kernel ran"))
    assert result.verdict == "unsupported"
    assert "does not fit in memory" in result.cause
    assert psutil.Process().memory_info().rss - before < 2**28


@pytest.mark.parametrize(
    ("op", "keywords", "named"),
    [
        ("gelo", {}, "Did you mean 'gelu'"),
        ("gelu", {"aproximate": "tanh"}, "Did you mean 'approximate'"),
        ("gelu", {"approximate": "erf"}, "approximate 'erf'"),
        ("gelu", {"dtype": "int8"}, "dtype 'int8'"),
        ("gelu", {"dtype": torch.float64}, "dtype"),
        ("gelu", {"device": "tpu"}, "device 'tpu'"),
        ("gelu", {"device": "npu:63"}, "npu"),
        ("gelu", {"shape": (4, -1)}, "negative"),
        ("gelu", {"values": "gauss(0, 1)"}, "gauss"),
        ("gelu", {"values": {"y": "normal(0, 1)"}}, "'y'"),
        ("gelu", {"kernel": "no_such_module:f"}, "no_such_module"),
        ("gelu", {"kernel": 3}, "3"),
        ("gelu", {"require": "best"}, "require 'best'"),
        ("gelu", {"seed": -1}, "seed"),
        ("gelu", {"absent": "x"}, "cannot be absent"),
        ("gelu", {"grad_outputs": [torch.ones(1)]}, "needs inputs"),
        ("glu", {"shape": (4, 7)}, "odd size 7"),
        ("glu", {"dim": 2}, "out of range"),
        ("glu", {"form": "inplace"}, "cannot replace its input"),
        ("gru", {"shape": (4, 7)}, "steps, batch, inputs"),
        ("gru", {"num_layers": 0}, "num_layers"),
    ],
)
def test_bad_input_names_its_cause(op, keywords, named):
    with pytest.raises(nk.BadInput, match=named):
        check(op, **keywords)


@pytest.mark.parametrize("dtype", ["fp16", "Half", torch.float16, np.float16, "torch.float16"])
def test_spellings_of_a_dtype(dtype):
    assert check("relu", dtype=dtype).case["dtype"] == "float16"


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"kernel": lambda x: x * math.nan},
        {"kernel": lambda x: x / 0},
        {"kernel": lambda x: 1 / 0},
        {"values": "normal(0, 1) with (nan, inf, -inf)", "dtype": "bfloat16"},
        {"shape": (0,)},
    ],
)
def test_a_record_is_strict_json(keywords):
    result = check(**keywords)
    record = json.loads(json.dumps(result.record(), allow_nan=False))
    assert (record["op"], record["verdict"], record["format_version"]) == ("gelu", result.verdict, 1)
    assert record["environment"]["versions"]["torch"] == torch.__version__


def test_as_python_runs_the_same_case_again():
    result = check("glu", dtype="bf16", shape="6x4", dim=0, values={"x": "uniform(-2, 2)"}, seed=5, layout="stepped")
    again = eval(result.as_python())
    assert (again.case, again.figures) == (result.case, result.figures)
