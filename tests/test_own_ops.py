"""`nk.define_op`: formulas as people write them pass, faults in their kernels fail, and mistakes are named."""

import json
import math
from typing import Literal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from core_helpers import DTYPES, as_list, drawn, is_cut, run, truth_of

import npu_kit as nk
from npu_kit.core.records import Observed
from npu_kit.judging.assessment import BudgetSettings, assess
from npu_kit.ops import OWN_OPS


@pytest.fixture(autouse=True)
def forget_ops():
    before = dict(OWN_OPS)
    yield
    OWN_OPS.clear()
    OWN_OPS.update(before)


def define(formula, **described):
    return nk.define_op(formula, name="own", **described)


def check(op, **keywords):
    return nk.check(op, **{"device": "cpu", "grades": False, **keywords})


def capped_norm(x, weight, bias=None, cap=5.0, eps=1e-6):
    wide = x.float()
    y = weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return cap * torch.tanh((y if bias is None else y + bias) / cap)


CAPPED = {"x": "... d", "weight": "d", "bias": "d", "shape": (16, 65)}


def softmax_by_hand(x):
    terms = (x - x.max(-1, keepdim=True).values).exp()
    return terms / terms.sum(-1, keepdim=True)


def rotary_with_angles(x):
    tokens, width = x.shape[-2:]
    angles = torch.outer(torch.arange(tokens).float(), 10000 ** (-torch.arange(0, width, 2) / width))
    cos, sin, y = angles.cos().to(x.dtype), angles.sin().to(x.dtype), torch.empty_like(x)
    y[..., ::2] = x[..., ::2] * cos - x[..., 1::2] * sin
    y[..., 1::2] = x[..., ::2] * sin + x[..., 1::2] * cos
    return y


def in_place(x):
    y = x * 3
    y[x < 0] = 0
    y += 1
    return F.silu(y.mul_(x), inplace=True)


def writes_into_a_view(x):
    y = x * 2
    y[0].mul_(3)
    return y


def quantise(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale


def lowest(x):
    return torch.finfo(x.dtype).min


ROWS, SCALED = {"x": "... d"}, {"x": "... d", "w": "d"}
MASKED, LABELLED = {"x": "... d", "m": "... d: bool"}, {"x": "n c", "t": "n: index(c)"}
POSITIVE = {"x": "...: uniform(0.1, 0.9)"}
FORMULAS = {
    "capped norm": (capped_norm, CAPPED),
    "bias gelu residual": (lambda x, b, r: F.gelu(x + b) + r, {"x": "... d", "b": "d"}),
    "gelu by hand": (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), {}),
    "clamped swiglu": (lambda x: F.silu(x[..., ::2].clamp(max=0.7)) * x[..., 1::2].clamp(-0.3, 1), {"x": "... 2*d"}),
    "squared relu": (lambda x, w: F.relu(x * w) ** 2, SCALED),
    "other activations": (lambda x: F.elu(x) + F.hardswish(x) + F.logsigmoid(x) * F.softplus(x, 2), {}),
    "other functions": (lambda x: x.asin() * x.cosh() + x.logit() + torch.atan2(x, 0.5 - x), POSITIVE),
    "a constant": (lambda x: torch.where(x > 0.1, x, 0.1 * x), {}),
    "maximum": (lambda x, y: torch.maximum(3 * x, y), {}),
    "in place": (in_place, {}),
    "into a view": (writes_into_a_view, {}),
    "softmax by hand": (softmax_by_hand, ROWS),
    "filled mask": (lambda x, m: F.softmax((x * 0.3).masked_fill(~m, lowest(x)), dim=-1), MASKED),
    "added mask": (lambda x, m: (x + (1 - m.to(x.dtype)) * lowest(x)).softmax(-1), MASKED),
    "layer_norm": (lambda x, w: F.layer_norm(x, x.shape[-1:]) * w, SCALED),
    "group_norm": (lambda x: F.silu(F.group_norm(x, 2)), {"x": "n 2*c l", "shape": (3, 4, 9)}),
    "statistics": (lambda x: (x.var(-1), x.std(-1, correction=0), x.norm(dim=-1), x.logsumexp(-1)), ROWS),
    "scans": (lambda x: (x.cumsum(-1), x[..., :4].cumprod(-1), x[..., :3].prod(-1)), {"x": "n 9"}),
    "einsum": (lambda x, w: torch.einsum("bd,dk->bk", x, w), {"x": "b d", "w": "d k"}),
    "mlp on a vector": (lambda x, w, v: F.linear(F.gelu(F.linear(x, w)), v), {"x": "d", "w": "h d", "v": "d h"}),
    "attention": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), {"q": "2 2 s 8"}),
    "biased attention": (lambda q, k, v, b: F.scaled_dot_product_attention(q, k, v, b), {"q": "2 s 8", "b": "s s"}),
    "causal filter": (lambda x, w: (F.pad(x, (3, 0)).unfold(-1, 4, 1) * w).sum(-1), {"x": "c l", "w": "c 1 4"}),
    "rotary": (rotary_with_angles, {"x": "s 2*d", "sizes": {"s": 300, "d": 4}}),
    "lookup": (lambda x, i: 3 * x[i] + F.embedding(i, x), {"x": "v d", "i": "n: index(v)"}),
    "capped loss": (lambda x, t: F.cross_entropy(30 * torch.tanh(x / 30), t), LABELLED),
    "picked loss": (lambda x, t: x.logsumexp(-1) - x.gather(1, t[:, None]).squeeze(1), LABELLED),
    "router": (lambda x: tuple(x.softmax(-1).topk(2)), {"x": "n 6"}),
    "largest product": (lambda x, w: ((x * w).amax(-1), *(x * w).min(-1)), SCALED),
    "any": (lambda x, y: (x + y) * (x * y > 1.1).any(-1, keepdim=True), {"x": "n 4", "shape": (1000, 4)}),
    "narrower inside": (lambda x: (x.bfloat16() * 3).sin().to(x.dtype), {}),
    "quantise": (quantise, ROWS),
    "dequantise": (lambda x, q, s: x @ (q.to(x.dtype) * s), {"x": "n d", "q": "d k: int8", "s": "k: uniform(0, 0.01)"}),
}


def small(name):
    formula, described = FORMULAS[name]
    first = next(iter(described.values()), "...").partition(":")[0]
    shapes = {"shape": (12, 34)} if first in ("...", "... d", "... 2*d", "n c", "n d", "b d", "v d") else {}
    return define(formula, **{**shapes, **described})


def float32_inside(op):
    def kernel(*inputs, **options):
        wide = as_list(op(*(x.float() if x is not None and x.is_floating_point() else x for x in inputs), **options))
        return [y.to(own or inputs[0].dtype) for y, own in zip(wide, op.output_dtypes, strict=True)]

    return kernel


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("name", FORMULAS)
def test_sound_kernels_pass_and_a_slightly_wrong_one_fails(name):
    op = small(name)
    for dtype, kernel in [*((dtype, None) for dtype in DTYPES), ("bfloat16", float32_inside(op))]:
        result = check(op, dtype=dtype, kernel=kernel)
        assert result.verdict == "pass", result
        assert "grad " + op.input_names[0] in result.figures
    call = drawn(op, backward=False)
    outputs = [
        y * (1.2 if name == "narrower inside" else 1.001) if y.is_floating_point() else y for y in run(op, call)[0]
    ]
    assert not assess(call, Observed(outputs), BudgetSettings()).passed


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"capped norm", "rotary", "quantise", "narrower inside"}))
def test_the_truth_is_the_formula_in_float64(name):
    call = drawn(small(name))
    outputs, grads = run(call.op, call, torch.float64)
    for got, want in zip(truth_of(call)[0], outputs + grads, strict=True):
        torch.testing.assert_close(got, want if want is None else want.double(), rtol=1e-9, atol=1e-12)


def test_an_error_that_a_whole_row_shares_does_not_average_out():
    """The gradient that should cancel in the maximum, and equal queries whose errors add up in each key."""
    assert check(small("softmax by hand"), dtype="float16", shape=(3, 4099)).verdict == "pass"
    op = define(lambda q, k: (30 * torch.tanh(q @ k.T / 30)).softmax(-1) @ k, q="s d", k="t d")
    same = dict.fromkeys(("all", "grad"), "constant(0.7)")
    assert check(op, dtype="bfloat16", shape=(5000, 3), t=3, values=same).verdict == "pass"


def test_the_decorator_in_both_forms():
    @nk.define_op
    def softcap(x, cap=30.0):
        return cap * torch.tanh(x / cap)

    @nk.define_op(x="... d", gain="d", outputs="y, total")
    def Scaled(x, gain):
        return x * gain, x.float().sum(-1)

    assert check("softcap", cap=2, shape=7).passed
    assert softcap(torch.zeros(2)).tolist() == [0, 0]
    result = check("scaled", dtype="float16", shape=(2, 3, 4))
    assert {name: f.dtype for name, f in result.figures.items()} == {
        "y": "float16",
        "total": "float32",
        "grad x": "float16",
        "grad gain": "float16",
    }
    assert result.required == {"forward": "stepwise", "backward": "stepwise"}
    assert json.loads(json.dumps(result.record(), allow_nan=False))["op"] == "Scaled"


def test_defining_again_replaces_the_op_but_a_failed_definition_does_not():
    define(lambda x: x + 1)
    assert check("own", kernel=lambda x: x + 2, shape=9).verdict == "fail"
    define(lambda x: x + 2)
    with pytest.raises(nk.BadInput):
        define(lambda x: x + x.max().item())
    assert check("own", kernel=lambda x: x + 2, shape=9).verdict == "pass"


def test_options_sizes_and_absent_inputs_are_keywords():
    def project(x, weight, bias=None, act: Literal["relu", "tanh"] = "relu", gain=1, negate=False, limit=None):
        y = getattr(torch, act)(F.linear(x, weight, bias)) * (-gain if negate else gain)
        return y if limit is None else y.clamp(max=limit)

    op = define(project, x="... d", weight="out_width d", bias="out_width", gain=[2], shape=(4, 9))
    result = check(op, out_width=5, act="tanh", gain="2.5", negate="true", limit="0.25", absent="bias")
    assert result.evidence.call.options == {"act": "tanh", "gain": 2.5, "negate": True, "limit": 0.25}
    assert (result.verdict, result.figures["y"].shape, "grad bias" in result.figures) == ("pass", (4, 5), False)
    assert {name: option.others for name, option in op.options.items()} == {
        "act": ("tanh",),
        "gain": (2,),
        "negate": (True,),
        "limit": (),
    }
    with pytest.raises(nk.BadInput, match="act 'gelu'"):
        check(op, act="gelu")


def test_the_formula_sees_the_dtype_of_the_case():
    op = define(lambda x: x / (x.abs() + torch.finfo(x.dtype).eps) + torch.finfo((x * x.float()).dtype).eps, shape=99)
    call = drawn(op, dtype="bfloat16", backward=False)
    x = call.inputs[0].double()
    torch.testing.assert_close(truth_of(call)[0][0], x / (x.abs() + 2**-7) + 2**-23, rtol=1e-12, atol=0)


def test_fused_allows_the_roundings_that_the_formula_writes_and_no_others():
    def norm(x):
        return x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()

    def twice(x, w):
        return norm(x).to(x.dtype) * w

    keywords = {"dtype": "bfloat16", "backward": False, "shape": (16, 65), "kernel": twice}
    assert check(define(twice, **SCALED, grade="fused"), **keywords).verdict == "pass"
    once = define(lambda x, w: (norm(x) * w).to(x.dtype), **SCALED, grade="fused")
    assert check(once, **keywords | {"kernel": None}).verdict == "pass"
    assert "stepwise" in check(once, **keywords).cause


def test_judge_and_plot():
    op, x, weight = define(capped_norm, **CAPPED), torch.linspace(-3, 3, 40).view(2, 4, 5), torch.ones(5)
    result = nk.judge("own", [x, weight], [op(x, weight, cap=2.0)], cap=2)
    assert result.verdict == "pass"
    assert result.plot().axes
    assert nk.judge("own", [x, weight], [op(x, weight, cap=2.0)]).verdict == "fail"
    with pytest.raises(nk.BadInput, match=r"weight must be \(d\) with d = 5, but has the shape \(4,\)"):
        nk.judge(op, [x, weight[:4]], [x])
    with pytest.raises(nk.BadInput, match="weight is missing"):
        nk.judge(op, [x], [x])


def test_a_rival_becomes_the_cause():
    def uncapped(x, cap=3.0):
        return x * 1

    op = define(lambda x, cap=3.0: cap * torch.tanh(x / cap), rivals={"forgets the cap": uncapped}, shape=99)
    assert "forgets the cap" in check(op, kernel=uncapped).cause


def test_an_option_that_is_left_out_or_ignored_becomes_the_cause():
    op, tiny = define(capped_norm, **CAPPED), "normal(0, 0.001)"
    assert "leaves out eps" in check(op, values=tiny, kernel=lambda x, w, b: op(x, w, b, eps=0)).cause
    assert "ignores the option cap" in check(op, cap=2, kernel=lambda x, w, b, cap: op(x, w, b)).cause


def test_the_catalogues_faults_are_recognised_in_a_formulas_layers():
    op = define(lambda x, w: F.layer_norm(F.gelu(x), w.shape) * w, **SCALED, shape=(6, 20))

    def n_minus_one(x, w):
        return (F.gelu(x) - F.gelu(x).mean(-1, keepdim=True)) * (F.gelu(x).var(-1, keepdim=True) + 1e-5).rsqrt() * w

    cause = check(op, kernel=lambda x, w: F.layer_norm(F.gelu(x, approximate="tanh"), w.shape) * w).cause
    assert "tanh approximation of gelu (in the formula's gelu)" in cause
    assert "n - 1" in check(op, kernel=n_minus_one).cause


@pytest.mark.slow
def test_an_audit_passes_the_formula_and_finds_a_fault_at_an_awkward_size():
    def drops_the_tail(x):
        return x[..., : x.shape[-1] // 16 * 16 or None].logsumexp(-1)

    op = define(lambda x: x.logsumexp(-1), x="... d", shape=(4, 64))
    assert nk.audit(op, device="cpu", dtype="bfloat16").verdict == "pass"
    assert check(op, kernel=drops_the_tail).passed
    audit = nk.audit(op, device="cpu", kernel=drops_the_tail)
    assert audit.verdict == "fail"
    assert audit.smallest.case["shape"][-1] == 17


@pytest.mark.slow
def test_a_module_named_in_a_grid(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grid_ops.py").write_text(
        "import npu_kit as nk\n"
        "@nk.define_op(x='... d', w='d k')\n"
        "def project(x, w, gain=2.0): return gain * (x @ w).tanh()\n"
        "def ignores_gain(x, w, gain): return 2 * (x @ w).tanh()\n"
    )
    (tmp_path / "grid.yml").write_text(
        "grids: [{op: 'grid_ops:project', kernel: 'grid_ops:ignores_gain', shape: [4, 9], k: 3, gain: [2, 3]}]"
    )
    status, printed = cli("run", "grid.yml", "--out", "run", "--device", "cpu", "--no-notebooks", "--workers", 1)
    records = [json.loads(line) for line in (tmp_path / "run" / "results.jsonl").read_text().splitlines()]
    assert status == 1, printed
    assert {record["case"].get("gain", 2): record["verdict"] for record in records} == {2: "pass", 3: "fail"}


# Pieces

CUBE = {"x": "a b c", "shape": (6, 8, 10)}


@pytest.mark.parametrize(
    ("formula", "axes"),
    [
        (lambda x: F.gelu(x) * 2, [0, 1, 2]),
        (lambda x: x.softmax(-1), [0, 1]),
        (lambda x: x - x.mean(0), [1, 2]),
        (lambda x: x / x.abs().max(), []),
        (lambda x: x.cumsum(1), [0, 2]),
        (lambda x: x.sum(1).T, [0, 2]),
        (lambda x: x + x.flip(0), [1, 2]),
        (lambda x: x + x.roll(1), []),
        (lambda x: x @ x.mT, [0]),
        (lambda x: x.tril(), []),
        (lambda x: x[:5], [1, 2]),
        (lambda x: x[:500000], [1, 2]),
        (lambda x: x / len(x), [1, 2]),
        (lambda x: x * 2 if len(x) > 4 else x * 3, [1, 2]),
        (lambda x: x * 2 if len(x) == 6 else x * 3, [1, 2]),
        (lambda x: x + torch.arange(x.shape[-1]), [0, 1]),
        (lambda x: x.flatten(0, 1).softmax(-1).view(x.shape), [0, 1]),
        (lambda x: x.reshape(x.shape[1], len(x), -1).transpose(0, 1) * 1, [2]),
        (lambda x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view(x.shape), [2]),
        (lambda x: x.squeeze() * 2, []),
        (lambda x: (x * 2, x.sum(0)), [1, 2]),
    ],
)
def test_a_formula_is_cut_only_along_independent_axes(formula, axes):
    call = drawn(define(formula, **CUBE))
    assert [axis.inputs[0] for axis in call.op.axes(call.inputs, call.options)] == axes
    assert is_cut(call, 100) == bool(axes)
    torch.testing.assert_close(truth_of(call, piece=100)[0], truth_of(call)[0], rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", ["capped norm", "einsum", "filled mask", "picked loss", "dequantise"])
def test_pieces_of_several_inputs(name):
    call = drawn(small(name))
    assert is_cut(call, 100)
    torch.testing.assert_close(truth_of(call, piece=100)[0], truth_of(call)[0], rtol=1e-11, atol=1e-13)


def test_an_op_too_large_to_judge_whole_is_refused():
    result = check(define(lambda x: x - x.mean(), shape=9), shape=(10**6, 10**6))
    assert (result.verdict, "does not fit" in result.cause) == ("unsupported", True)


# Mistakes


@pytest.mark.parametrize(
    ("formula", "described", "named"),
    [
        (lambda x: x.nextafter(x + 1), {}, "cannot follow the primitive aten.nextafter"),
        (lambda x: torch.fft.rfft(x.float()).real, {}, "cannot follow the primitive aten._fft_r2c"),
        (lambda x: x / x.max().item(), {}, r"cannot follow \.item\(\)"),
        (lambda x: torch.from_numpy(x.numpy()), {}, r"cannot follow \.numpy\(\)"),
        (lambda x: torch.tensor(x.tolist()), {}, r"cannot follow \.tolist\(\)"),
        (lambda x: np.tanh(x), {}, "passed to numpy"),
        (lambda x: x * math.exp(x.mean()), {}, r"float\(\) of a tensor"),
        (lambda x: x if x.sum() > 0 else -x, {}, "`if` on a tensor"),
        (lambda x: x[x > 0], {}, "values decide the result's shape"),
        (lambda x: x.flatten().long().bincount() * 1.0, {}, "bincount where values decide the result's shape"),
        (lambda x: x + torch.randn_like(x), {}, "randn_like, whose result is random"),
        (lambda x: F.dropout(x, 0.1), {}, "random"),
        (lambda x: x.mul_(2), {}, "writes into its input x"),
        (lambda x: x.no_such_method(), {}, "raised AttributeError"),
        (lambda x: x.double(), {}, "float64"),
        (lambda x: x.float().view(torch.int32), {}, r"view\(dtype\)"),
        (lambda x: {"y": x}, {}, "must return a tensor"),
        (lambda x, w: x @ w, {}, r"shapes x \(64, 257\), w \(64, 257\)"),
        (lambda x, weight: x, {"wieght": "d"}, "Did you mean 'weight'"),
        (lambda x: x, {"x": "n d/2"}, "axis 'd/2'"),
        (lambda x: x, {"x": (4, 8)}, "by its axes"),
        (lambda x: x, {"x": "... d ..."}, "twice"),
        (lambda x: x, {"x": "n: gauss(0, 1)"}, "gauss"),
        (lambda x: x, {"x": "n: int64"}, "floating-point one first"),
        (lambda x: x, {"x": "n 2*d", "shape": (4, 7)}, r"x must be \(n 2\*d\)"),
        (lambda x: x, {"x": "n", "sizes": {"m": 3}}, "axis of own 'm'"),
        (lambda x, y: x, {"x": "n", "y": "..."}, "only if the first"),
        (lambda x, t: x, {"x": "n", "t": "n: index(c)"}, "axis of own 'c'"),
        (lambda x: x, {"grade": "best"}, "grade 'best'"),
        (lambda x: x, {"outputs": "a, b"}, "distinct names"),
        (lambda x, seed=1: x, {}, "rename 'seed'"),
        (lambda x, *rest: x, {}, r"\*rest"),
        (lambda x, *, cap: x, {}, "options need a default"),
        (lambda: 1, {}, "no input"),
        (torch.tanh, {}, "Wrap it"),
        ("own", {}, "needs a function"),
    ],
)
def test_a_mistake_is_named_when_the_op_is_defined(formula, described, named):
    with pytest.raises(nk.BadInput, match=named):
        define(formula, **described)
    assert "own" not in OWN_OPS


@pytest.mark.parametrize(("name", "named"), [("GELU", "catalogue has"), ("my op", "letters"), (None, "<lambda>")])
def test_names_that_are_refused(name, named):
    with pytest.raises(nk.BadInput, match=named):
        nk.define_op(lambda x: x, name=name)
