"""Allowances, the ways a kernel may be given, and requests that must not be dropped."""

import functools
import math
import xml.etree.ElementTree as xml

import pytest
import torch
import torch.nn.functional as F

import npu_kit as nk

check = functools.partial(nk.check, device="cpu")
audit = functools.partial(nk.audit, device="cpu")
TABLE = {"abs": 4e-3, "why": "a lookup table"}


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def test_an_allowance_is_bounded_and_explained():
    within = check("gelu", kernel=tanh_gelu, allow=TABLE)
    assert within.verdict == "known" and "a lookup table" in within.cause and within.sensitivity > 1e-4
    assert check("gelu", kernel=tanh_gelu, allow=TABLE | {"abs": 1e-5}).verdict == "fail"
    assert check("gelu", kernel=lambda x: tanh_gelu(x).masked_fill(x > 9, math.nan), allow=TABLE).verdict == "fail"
    assert check("gelu", allow=TABLE).verdict == "pass"
    assert check("gelu", kernel=lambda x: x * 0, allow={"rel": 1, "why": "anything"}).verdict == "inconclusive"


def test_a_failure_says_which_allowance_would_cover_it():
    failed = check("exp", kernel=lambda x: x.exp() * 1.001)
    assert "allow=" in str(failed) and failed.covering_allowance["rel"] == pytest.approx(1e-3, rel=0.11)
    for key, bound in failed.covering_allowance.items():
        assert check("exp", kernel=lambda x: x.exp() * 1.001, allow={key: bound, "why": "as told"}).verdict == "known"


@pytest.mark.parametrize(
    "allow", [{"abs": 1e-3}, {"why": "none"}, {"abs": -1, "why": "a"}, {"abs": "inf", "why": "a"}, {"atol": 1}, 1e-3]
)
def test_a_bad_allowance_is_refused(allow):
    with pytest.raises(nk.BadInput, match="allowance"):
        check("gelu", allow=allow)


@pytest.mark.slow
def test_an_allowance_in_a_grid_and_an_emulated_junit(cli, project):
    (project / "fast.py").write_text("import torch\ndef gelu(x):\n    return torch.nn.GELU('tanh')(x)\n")
    grid = "grids:\n- {op: gelu, kernel: 'fast:gelu', allow: {ABS: 4e-3, why: 'a table, from 2020'}}\n- {op: relu}"
    (project / "grid.yml").write_text(grid)
    assert cli("run", "grid.yml", "--out", "out", "--no-notebooks", "--device", "emu")[0] == 0
    rows = nk.load_results("out")
    assert list(rows.verdict) == ["known", "pass"] and "from 2020" in rows.cause[0] and rows.sensitivity[1] < 1e-6
    assert "emulated" in xml.parse("out/junit.xml").find("testsuite").get("name")


def test_ci_can_say_what_auto_must_be(monkeypatch):
    monkeypatch.setenv("NPU_KIT_DEVICE", "npu")
    with pytest.raises(nk.BadInput, match="no device npu"):
        nk.check("relu")


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        return *torch.func.vjp(lambda x, w: F.rms_norm(x, w.shape, w, ctx.eps), *ctx.saved_tensors)[1](grad), None


@torch.library.custom_op("npu_kit_tests::add_rms_norm", mutates_args=["residual"])
def reusing(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> list[torch.Tensor]:
    return [F.rms_norm(residual.add_(x), weight.shape, weight, eps), residual.clone()]


@pytest.mark.parametrize(
    ("op", "kernel", "keywords"),
    [
        ("rms_norm", RmsNorm.apply, {"eps": 0.01}),
        ("gelu", F.gelu, {"approximate": "tanh"}),
        ("gelu", torch.ops.aten.gelu, {"approximate": "tanh"}),
        ("gelu", torch.ops.aten.gelu.default, {}),
        ("sum", torch.sum, {}),
        ("softmax", torch.softmax, {"dim": 0}),
        ("relu", torch.relu, {}),
        ("attention", F.scaled_dot_product_attention, {"is_causal": True}),
        ("attention", lambda q, k, v: F.scaled_dot_product_attention(q, k, v), {}),
        ("add_rms_norm", reusing, {"backward": False}),
        ("add_rms_norm", torch.ops.npu_kit_tests.add_rms_norm, {"backward": False}),
    ],
)
def test_a_kernel_of_any_kind_gets_its_options(op, kernel, keywords):
    assert (result := check(op, kernel=kernel, **keywords)).verdict == "pass", result


def test_an_input_may_be_reused_only_if_that_is_declared():
    def kernel(x, residual, weight):
        return F.rms_norm(residual.add_(x), weight.shape, weight, 1e-6), residual

    assert "overwrote its input residual" in check("add_rms_norm", kernel=kernel).cause
    assert check("add_rms_norm", kernel=kernel, reuses="residual", backward="required").verdict == "pass"
    assert check("add_rms_norm", kernel=kernel, reuses="x").verdict == "fail"


def test_a_kernel_without_a_backward_pass_is_told_from_one_whose_backward_raises():
    class Bare(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.relu()

    class Declining(Bare):
        @staticmethod
        def backward(ctx, grad):
            raise NotImplementedError("to do")

    assert check("relu", kernel=Bare.apply).verdict == "pass"
    assert check("relu", kernel=Bare.apply, backward="required").verdict == "inconclusive"
    assert check("relu", kernel=Declining.apply).verdict == "unsupported"
    assert check("tanh", kernel=lambda x: torch.from_numpy(x.numpy()).tanh()).verdict == "pass"


def test_each_looser_judgement_has_a_note_and_a_strict_form():
    def llama(x, weight):
        return weight * F.rms_norm(x.float(), weight.shape, eps=1e-6).to(x.dtype)

    def rotary(x, cos, sin):
        return x * cos.detach() + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin.detach()

    loose = check("rms_norm", kernel=llama, dtype="bfloat16")
    assert loose.verdict == "pass" and loose.grade == "stepwise" and "Llama" in loose.notes[0]
    assert check("rms_norm", kernel=llama, dtype="bfloat16", require="fused").verdict == "fail"
    assert check("rms_norm", kernel=lambda x, w: llama(x, w) * 1.004, dtype="bfloat16").verdict == "fail"
    assert "cos" in check("rotary", kernel=rotary, backward="required").notes[0]
    assert check("rotary", kernel=rotary, backward="all").verdict == "fail"


def test_autocast_loosens_only_what_it_changes():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert check("gelu", kernel=lambda x: F.gelu(x) * 1.0001).verdict == "fail"
        assert "autocast" in check("linear", kernel=F.linear).notes[0]


def test_a_tie_may_go_either_way_but_only_to_a_tied_place():
    op, x = nk.define_op(lambda x: x.topk(2), name="top_two", x="n d"), torch.tensor([[1.0, 5, 5, 5]])
    values = x[:, 1:3]

    def verdict(*places, **keywords):
        return nk.judge(op, [x], [values, torch.tensor([places])], **keywords).verdict

    assert [verdict(1, 2), verdict(3, 1), verdict(0, 1), verdict(2, 2), verdict(1, 4)] == ["pass"] * 2 + ["fail"] * 3
    assert verdict(3, 1, require="exact") == "fail"


def test_keywords_beside_given_inputs():
    x = torch.randn(8, 8)
    for keywords in ({"dtype": "float16"}, {"shape": (4, 4)}, {"backward": False, "grad_outputs": [x]}):
        with pytest.raises(nk.BadInput, match="contradicts"):
            check("exp", inputs=[x], **keywords)
    assert "grad x" in check("exp", inputs=[x], dtype="fp32", backward=True).figures
    assert "values" in check("exp", inputs=[x], values="normal(0, 9)").notes[0]
    assert check("exp", inputs=[x], layout="expanded").verdict == "pass"
    assert "not tried" in check("exp", inputs=[x[0]], layout="transposed").notes[0]
    assert check("exp", inputs=[x.t()], kernel=lambda x: x.as_strided((8, 8), (8, 1)).exp()).verdict == "fail"
    assert not nk.judge("exp", [x], [x.exp()], backward="required").passed


@pytest.mark.parametrize("shape", ["1,000", "[1,024, 8]", "4²x8"])
def test_an_ambiguous_shape_is_refused(shape):
    with pytest.raises(nk.BadInput, match="shape"):
        check("relu", shape=shape)


@pytest.mark.slow
def test_a_weight_that_is_cached_by_its_address_is_found():
    def caching(keyed_by_version):
        kept = {}

        def kernel(x, weight, bias):
            key = id(weight), weight._version * keyed_by_version
            if key not in kept:
                kept.clear()
                kept[key] = weight, weight.detach().clone()
            return F.linear(x, kept[key][1], bias)

        return kernel

    assert audit("linear", kernel=caching(True), backward=False).verdict == "pass"
    assert "same addresses" in audit("linear", kernel=caching(False), backward=False).cause


@pytest.mark.slow
def test_state_that_a_call_between_the_two_passes_overwrites_is_found():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Exp.saved = x.exp()
            return Exp.saved.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * Exp.saved

    assert "between the forward and the backward" in audit("exp", kernel=Exp.apply).cause


@pytest.mark.slow
def test_a_row_that_a_finite_mask_hides_is_judged():
    found = audit("softmax", kernel=lambda x, dim: (x - x.logsumexp(dim, keepdim=True)).exp(), backward=False)
    assert found.verdict == "fail"


@pytest.mark.slow
def test_a_mask_that_is_dropped_at_long_lengths_is_found():
    def kernel(q, k, v, mask, is_causal=False, scale=None):
        mask = None if k.shape[2] > 1024 else mask
        if is_causal:
            mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() & (True if mask is None else mask)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)

    assert audit("attention", kernel=kernel, backward=False).verdict == "fail"


HAND_WRITTEN = {
    "erf form": ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.41421356))),
    "tanh approximation": ("gelu", lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))),
    "sigmoid approximation": ("gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    "silu as": ("silu", lambda x: x / (1 + (-x).exp())),
    "2·sigmoid": ("tanh", lambda x: 2 * torch.sigmoid(2 * x) - 1),
    "log(1 + exp(x))": ("softplus", lambda x: (1 + x.exp()).log()),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("words", HAND_WRITTEN)
def test_a_hand_written_activation_is_recognised(words, dtype):
    op, kernel = HAND_WRITTEN[words]
    cause = check(op, kernel=kernel, dtype=dtype).cause
    assert words in cause and "stepwise" in cause


@pytest.mark.slow
def test_explanations_that_the_inputs_cannot_tell_apart_are_not_chosen_between():
    cause = check("mean", kernel=lambda x: x.sum(-1) / (x.shape[-1] - 1)).cause
    assert "n - 1" in cause and "constant factor" in cause and "cannot tell" in cause
    assert "cannot tell" not in audit("mean", kernel=lambda x, dim: x.sum(dim) / (x.shape[dim] - 1)).cause


def test_noise_of_the_size_of_a_narrow_accumulator_is_not_called_one():
    def noisy(x):
        return (x.float().sum(-1) + torch.linspace(-0.4, 0.4, len(x))).to(x.dtype)

    assert "accumul" not in check("sum", kernel=noisy, dtype="bfloat16", backward=False).cause


@pytest.mark.slow
def test_a_place_is_given_in_the_ops_own_terms():
    def late(x, h0, *weights):
        y, h = torch.gru(x, h0, weights, True, 1, 0.0, False, False, False)
        return y + (torch.arange(len(y)) == 5)[:, None, None] * torch.linspace(0.1, 0.3, y.shape[2]), h

    def half(x):
        return F.glu(
            x * torch.tensor([1.0] * 129 + [1.5] * 129) - (x * torch.tensor([0.0] * 129 + [0.5] * 129)).detach()
        )

    assert "time step 5" in check("gru", kernel=late, backward=False).cause
    assert "second half" in check("glu", kernel=half).cause
