"""Wrong kernels whose numbers look right at first sight, each with a sound twin; and words that must be true."""

import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_kit as nk
from npu_kit.report import notebook


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def verdict(kernel, reference, *args, **keywords):
    return nk.verify(kernel, reference, args, **keywords).verdict


def shows(result):
    with pytest.raises(AssertionError):
        exec(result.reproducer, {"__name__": "__main__"})


# A reference's buffers


class Angles(nn.Module):
    """Rotary's cosines, after a norm whose buffers must have the dtype of its weights."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(32).eval()
        self.norm.running_mean.normal_()
        self.register_buffer("inv_freq", 1e4 ** (-torch.arange(0, 64, 2) / 64))

    def forward(self, x):
        return self.norm(x), (torch.arange(len(x))[:, None] * self.inv_freq.float()).cos().to(x.dtype)


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_reference_keeps_its_float32_frequencies(dtype):
    reference, x = Angles(), torch.randn(256, 32).to(dtype)
    kernel = copy.deepcopy(reference).to(dtype)
    result = nk.verify(kernel, reference, (x,), backward=False)
    assert result.verdict == "fail" and result.figures["y0"].passed and "inv_freq" in result.notes[0]
    kernel.inv_freq = reference.inv_freq.clone()
    assert verdict(kernel, reference, x, backward=False) == "pass"


def test_running_statistics_that_the_kernel_does_not_keep_are_no_pass():
    reference, x = nn.BatchNorm1d(64), torch.randn(16, 64)
    for kernel in (nn.BatchNorm1d(64, track_running_stats=False), lambda x: F.batch_norm(x, None, None, training=True)):
        result = nk.verify(kernel, reference, (x,))
        assert result.verdict == "inconclusive" and "running_mean" in result.cause
    assert verdict(nn.BatchNorm1d(64), reference, x) == "pass"
    assert verdict(lambda x: x / (1 + 1e-5) ** 0.5, reference.eval(), x) == "pass"


# The upstream gradient


class Thrifty(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.sigmoid())
        return y

    @staticmethod
    def backward(context, upstream):
        (y,) = context.saved_tensors
        return upstream.mul_(y * (1 - y))


def thrifty(x):
    return Thrifty.apply(x)


def test_a_backward_pass_may_overwrite_the_upstream_gradient_only_if_reuses_says_so():
    x, case = torch.randn(16, 64).requires_grad_(), {"kernel": thrifty, "device": "cpu", "dtype": "float32"}
    for run in (partial(nk.verify, thrifty, torch.sigmoid, (x,)), partial(nk.check, "sigmoid", **case)):
        result = run()
        assert result.verdict == "fail" and 'reuses="grad"' in result.cause
        shows(result)
        assert run(reuses="grad").verdict == "pass"


def test_a_rotary_function_may_return_none_for_its_tables():
    def rotated(x):
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)

    class Rotary(torch.autograd.Function):
        @staticmethod
        def forward(context, x, cos, sin):
            context.save_for_backward(cos, sin)
            return x * cos + rotated(x) * sin

        @staticmethod
        def backward(context, upstream):
            cos, sin = context.saved_tensors
            return upstream * cos - rotated(upstream * sin), None, None

    assert nk.check("rotary", kernel=Rotary.apply, device="cpu").verdict == "pass"
    assert nk.check("rotary", kernel=Rotary.apply, device="cpu", backward="all").verdict == "fail"


# Parameters that are no arguments


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, factor):
        context.save_for_backward(x, weight)
        context.factor = factor
        return x * weight

    @staticmethod
    def backward(context, upstream):
        x, weight = context.saved_tensors
        return upstream * weight, context.factor * (upstream * x).sum(0), None


class Scaling(nn.Module):
    def __init__(self, weight, factor=None):
        super().__init__()
        self.weight, self.factor = weight, factor

    def forward(self, x):
        return x * self.weight if self.factor is None else Scale.apply(x, self.weight, self.factor)


HOLDERS = {
    "closure": lambda weight, factor: lambda x: x * weight if factor is None else Scale.apply(x, weight, factor),
    "partial": lambda weight, factor: partial(lambda x, w: HOLDERS["closure"](w, factor)(x), w=weight),
    "module": Scaling,
}


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize("holds_kernel", HOLDERS)
@pytest.mark.parametrize("holds_reference", HOLDERS)
def test_a_parameters_gradient_is_judged_wherever_it_is_held(holds_reference, holds_kernel, is_copy):
    weight, x = nn.Parameter(torch.randn(64)), torch.randn(16, 64).requires_grad_()
    own, reference = copy.deepcopy(weight) if is_copy else weight, HOLDERS[holds_reference](weight, None)
    sound, wrong = (nk.verify(HOLDERS[holds_kernel](own, factor), reference, (x,)) for factor in (1, -3))
    assert (sound.verdict, wrong.verdict) == ("pass", "fail") and list(sound.figures)[-1] in ("grad weight", "grad w")
    assert weight.grad is None and own.grad is None


def test_a_tensor_with_a_history_and_equal_parameters_are_judged_too():
    x, half = torch.randn(16, 64).requires_grad_(), torch.randn(64, requires_grad=True) / 2
    assert [verdict(HOLDERS["closure"](half, f), HOLDERS["closure"](half, None), x) for f in (1, 2)] == ["pass", "fail"]
    layers = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.LayerNorm(64))
    twin = copy.deepcopy(layers)
    result = nk.verify(lambda x: twin(x), lambda x: layers(x), (x,))
    assert (
        result.verdict == "pass" and len(result.figures) == 8 and "grad layers._modules['0'].weight" in result.figures
    )


WEIGHT = nn.Parameter(torch.linspace(1, 2, 64))


def wrongly_scaled(x):
    return Scale.apply(x, WEIGHT, -3)


def test_the_reproducer_finds_the_kernels_own_parameter():
    shows(nk.verify(wrongly_scaled, lambda x: x * WEIGHT, (torch.randn(4, 64).requires_grad_(),)))


def test_a_parameter_without_a_partner_is_no_pass():
    x, constant = torch.randn(16, 64).requires_grad_(), WEIGHT.detach()
    for kernel, reference in (
        (lambda x: x * constant, lambda x: x * WEIGHT),
        (lambda x: x * WEIGHT, lambda x: x * constant),
        (wrongly_scaled, lambda x: Scale.apply(x, WEIGHT, 1)),
    ):
        result = nk.verify(kernel, reference, (x,))
        assert result.verdict != "pass" and (result.verdict == "fail" or "backward=False" in result.cause)
        assert verdict(kernel, reference, x, backward=False) == verdict(kernel, reference, x.detach()) == "pass"


@pytest.mark.slow
def test_an_audit_judges_a_parameter_in_a_closure():
    example = {
        "args": (torch.randn(3, 64).requires_grad_(),),
        "families": ["ordinary values", "value range", "backward passes"],
    }
    assert nk.audit(lambda x: x * WEIGHT, kernel=wrongly_scaled, **example).verdict == "fail"
    assert nk.audit(lambda x: x * WEIGHT, kernel=lambda x: Scale.apply(x, WEIGHT, 1), **example).verdict == "pass"


# Zeros


def test_outputs_that_are_all_zero_are_no_pass_unless_they_are_meant():
    x, w = torch.randn(16, 64), torch.zeros(64, 8)
    for run in (
        partial(nk.verify, lambda x, w: 7 * x @ w, torch.matmul, (x, w)),
        partial(nk.verify, torch.matmul, torch.matmul, (x, w.clone().requires_grad_())),
        partial(nk.check, "matmul", inputs=[x, w], device="cpu"),
        partial(nk.judge, "matmul", [x, w], [x @ w]),
        partial(nk.check, "relu", values="uniform(-2, -1)", device="cpu"),
    ):
        assert run().verdict == "inconclusive" and "may_be_zero=True" in run().cause
        assert run(may_be_zero=True).verdict == "pass"
    with nk.watch(quiet=True) as found:
        x @ w
    assert found.verdict == "pass"


def test_zeros_from_zeros_and_an_empty_call_pass_and_a_zero_argument_gets_a_note():
    assert verdict(torch.sin, torch.sin, torch.zeros(4)) == verdict(torch.exp, torch.exp, torch.empty(0, 8)) == "pass"
    result = nk.verify(torch.add, lambda x, bias: x + bias, (torch.randn(8), torch.zeros(8)))
    assert result.verdict == "pass" and "Every value of bias is zero" in " ".join(result.notes)


# One reference, one verdict


def rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def narrow_rms_norm(x, weight):
    return (x * torch.rsqrt(x.square().float().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def test_define_op_and_verify_agree_on_a_row_that_overflows():
    x, weight = torch.randn(8, 512).half(), torch.randn(512).half()
    x[0, 0] = 300
    op = nk.define_op(rms_norm, name="wide_norm", x="... d", weight="d")
    for kernel, expected in ((rms_norm, "pass"), (narrow_rms_norm, "fail")):
        assert verdict(kernel, rms_norm, x, weight) == expected
        assert nk.check(op, kernel=kernel, inputs=[x, weight], device="cpu").verdict == expected


def variance(x):
    return (x - x.mean(-1, keepdim=True)).square().mean(-1)


@pytest.mark.parametrize("reference", [torch.exp, variance, lambda x: variance(x).float(), lambda x: (x * x).sum(-1)])
def test_float64_arguments_get_the_accuracy_of_float64(reference):
    x = torch.randn(8, 64, dtype=torch.float64) + (1 if reference is torch.exp else 1e4)
    dtype = reference(x).dtype
    in_another_order = (lambda x: 1 / torch.exp(-x)) if reference is torch.exp else lambda x: reference(x.flip(-1))
    assert verdict(in_another_order, reference, x) == "pass"
    result = nk.verify(lambda x: reference(x.float()).to(dtype), reference, (x,))
    assert result.verdict == "fail" and 'require="fused"' in result.cause


# The device


@pytest.mark.slow
def test_auto_does_not_take_the_emulator_where_torch_npu_is_broken(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (tmp_path / "grid.yml").write_text("grids:\n  - {op: relu, dtype: float16}\n")
    command = [sys.executable, "-m", "npu_kit.cli", "run", "grid.yml", "--no-notebooks", "--out", "run"]
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 2 and "libhccl.so" in done.stderr + done.stdout


# Words


def test_a_cause_that_fits_trivially_is_not_named():
    x, weight = 100 * torch.randn(16, 512).half(), torch.randn(512).half()
    assert "ignores" not in nk.verify(narrow_rms_norm, rms_norm, (x, weight)).cause
    assert "ignores its input weight" in nk.verify(lambda x, w: rms_norm(x, 1), rms_norm, (x, weight)).cause
    ones = nk.verify(lambda x: x - torch.inf, lambda x: x.exp() / x.exp(), (torch.randn(8, 8),))
    assert ones.verdict == "fail" and "precision" not in ones.cause


def test_rounding_is_not_blamed_for_a_scale_or_a_tail():
    def tanh_in_tail(x):
        return torch.cat([F.gelu(x[:-6]), F.gelu(x[-6:], approximate="tanh")])

    x = torch.randn(16, 512).bfloat16()
    scaled = nk.verify(lambda x: x * x.sigmoid() * 1.02, lambda x: F.silu(x.float()).bfloat16(), (x,))
    tail = nk.verify(tanh_in_tail, F.gelu, (torch.randn(70).sub(2).half(),))
    assert "constant factor of 1.02" in scaled.cause and "allow=" not in str(scaled)
    assert tail.verdict == "fail" and not any(word in scaled.cause + tail.cause for word in ("stepwise", "round"))


def test_a_result_claims_nothing_about_what_was_not_judged():
    assert "gradient" not in nk.verify(torch.exp, torch.exp, (torch.randn(16, 64),))._repr_html_()
    lost = nk.verify(torch.log, torch.log, (-1 - torch.rand(8),))
    assert lost.verdict == "inconclusive" and "correct bits" not in str(lost) and "<td>all" not in lost._repr_html_()


def test_the_notebook_says_that_no_kernel_was_given():
    case = notebook.reference_case_from({"reference": lambda x: x.tanh() * x, "kernel": None, "device": "cpu"})
    assert "No kernel was given" in notebook.verdict_in_words(notebook.device_path(case))


def test_the_page_of_a_diff_says_that_the_runs_share_no_case(cli, project):
    for name, function in (("before", torch.relu), ("after", torch.tanh)):
        with nk.watch(name, quiet=True):
            function(torch.randn(4, 8))
    assert cli("diff", "before", "after", "--html", "diff.html")[0] == 1
    page = (project / "diff.html").read_text()
    assert "Regressions: none" not in page and "share no case" in page


@pytest.mark.parametrize("entry", ["device: 'emu:9500'", "device: 'npu:9500'", "device: npu, when: {family: 9500}"])
def test_a_known_issue_for_a_chip_that_does_not_exist_gets_a_warning(entry, project):
    (project / "known-issues.yml").write_text(f"- {{name: ours, {entry}, summary: s, source: s, remedy: r}}")
    with pytest.warns(UserWarning, match="9500"):
        nk.check("relu", device="cpu", shape=(4, 8))
