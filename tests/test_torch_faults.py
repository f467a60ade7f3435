"""The faults of torch's CPU kernels that docs/ops.md lists: each by hand, and then by our verdict."""

import mpmath
import pytest
import torch
import torch.nn.functional as F

import npu_kit as nk
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.ops import CATALOGUE

HALF, BF16 = torch.float16, torch.bfloat16


def half(values):
    return torch.tensor(values, dtype=HALF)


def bf16(values):
    return torch.tensor(values, dtype=BF16)


# op, inputs, options, upstream gradient, the tensor to look at, its first element's true value, verdict.
# Some of these are so small, or so far off, that the known issue's budget would hide anything: that is inconclusive.
FAULTS = {
    "cross_entropy overflows": (
        *("cross_entropy", [torch.zeros(20000, 100, dtype=HALF), torch.zeros(20000, dtype=torch.int64)], {}, None),
        *("loss", mpmath.log(100), "fail"),
    ),
    "log_softmax rounds its sum": (
        *("log_softmax", [bf16([0, -6])], {}, None),
        *("y", -mpmath.log1p(mpmath.exp(-6)), "known"),
    ),
    "softmax rounds its exponentials": (
        *("softmax", [bf16([[-2], [0]])], {"dim": 0}, None),
        *("y", 1 / (1 + mpmath.exp(2)), "known"),
    ),
    "layer_norm sums in the dtype": (
        *("layer_norm", [bf16([[0, 1]] * 3), bf16([1, 1]), bf16([0, 0])], {}, bf16([[256, 0], [1, 0], [1, 0]])),
        *("grad bias", 258, "inconclusive"),
    ),
    "linear adds its bias late": (
        *(
            "linear",
            [bf16([[[256, 0, 1, 0]] * 2] * 2).transpose(0, 1)[..., ::2], bf16([[1, 1]]), bf16([-256])],
            {},
            None,
        ),
        *("y", 1, "inconclusive"),
    ),
    "conv2d sums in the dtype": (
        *("conv2d", [half([[[[1]]]] * 3), half([[[[1]]]]), None], {}, half([2048, 1, 1]).view(3, 1, 1, 1)),
        *("grad weight", 2050, "known"),
    ),
    "a dilated conv2d sums its bias so too": (
        *("conv2d", [half([[[[1]]]] * 3), half([[[[1]]]]), half([0])], {"dilation": 2}),
        *(half([2048, 1, 1]).view(3, 1, 1, 1), "grad bias", 2050, "known"),
    ),
    "attention sums in the dtype": (
        *("attention", [torch.zeros(1, 1, n, 1, dtype=BF16) for n in (131072, 1, 1)] + [None], {}),
        *(torch.ones(1, 1, 131072, 1, dtype=BF16), "grad v", 131072, "inconclusive"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_listed_fault_is_real_and_gets_its_verdict(name):
    op, inputs, options, upstream, tensor, right, verdict = FAULTS[name]
    described, options = CATALOGUE[op], {key: o.default for key, o in CATALOGUE[op].options.items()} | options
    leaves = [x.detach().requires_grad_() if x is not None and x.is_floating_point() else x for x in inputs]
    y = TORCH_KERNELS[op](*leaves, **options)
    if upstream is not None:
        y.backward(upstream)
    grads = None if upstream is None else [None if x is None else x.grad for x in leaves]
    got = (grads[described.input_names.index(tensor[5:])] if grads else y).reshape(-1)[0]
    if got == torch.tensor(float(right)).to(got.dtype):
        pytest.skip("this CPU takes a kernel without the fault")
    result = nk.judge(op, inputs, [y], upstream, grads, environment={"device": "cpu"}, **options)
    assert result.verdict == verdict and bool(result.known) == (verdict != "fail"), result
    assert result.points[tensor].want[0] == pytest.approx(float(right), rel=1e-12)
    assert nk.judge(op, inputs, [y], upstream, grads, **options).verdict == "fail"  # from any other device


def test_a_known_weakness_of_one_gradient_excuses_no_other_tensor():
    x, upstream = torch.randn(2, 64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    x, weight, bias = (tensor.requires_grad_() for tensor in (x, bf16([1] * 32), bf16([0] * 32)))
    y = F.layer_norm(x, [32], weight, bias)
    grads = torch.autograd.grad(y, (x, weight, bias), upstream)
    result = nk.judge("layer_norm", [x, weight, bias], [y * 1.01], [upstream], grads, environment={"device": "cpu"})
    assert result.verdict == "fail"


@pytest.mark.slow
def test_the_audit_finds_the_float16_cross_entropy_that_overflows():
    if F.cross_entropy(*FAULTS["cross_entropy overflows"][1]).isfinite():
        pytest.skip("this CPU takes a kernel without the fault")
    found = nk.audit("cross_entropy", dtype="float16", device="cpu")
    assert found.verdict == "fail" and "overflow" in found.cause


def fused_sgd(weights):
    options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    torch._fused_sgd_([weights], [torch.ones_like(weights)], [], lr=0.25, is_first_step=True, **options)


def int8(values):
    return torch.tensor(values, dtype=torch.int8)


# function, arguments, an element of the result, and its true value
OTHER_FAULTS = {
    "linspace": (lambda x: x * torch.linspace(-1, 1, 50, dtype=BF16), [bf16([1])], 24, -1 / 49),
    "matrix_exp": (torch.matrix_exp, [bf16([[1, 2], [3, 4]])], 0, mpmath.expm(mpmath.matrix([[1, 2], [3, 4]]))[0, 0]),
    "pool": (lambda x: F.adaptive_avg_pool3d(x, 2), [torch.ones(1, 1, 32, 32, 32, dtype=BF16)], 0, 1),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        *([half([[[[0, 1] * 2050]]]), half([[[[0, 0]]]])], 0, 0.5),
    ),
    "conv_transpose": (F.conv_transpose1d, [half([[[2048, 1, 1, 1, 2048]]]), half([[[1, 1, 1]]])], 4, 2050),
    "polygamma": (lambda x: torch.polygamma(6, x), [bf16([-8.5])], 0, mpmath.polygamma(6, -8.5)),
    "soft_margin_loss": (
        lambda x, y: torch.ops.aten.soft_margin_loss_backward(y[0], x, y, 1),
        *([half([-12]), half([1])], 0, -1 / (1 + mpmath.exp(-12))),
    ),
    "fused SGD": (lambda x: (fused_sgd(y := x.clone()), y)[1], [torch.ones(64, dtype=BF16)], 0, 0.75),
    "_int_mm": (lambda x, w: torch._int_mm(x, w.t()), [int8([[127]]), int8([[-127], [127]])], 0, -16129),
}


@pytest.mark.parametrize("name", OTHER_FAULTS)
def test_another_op_that_is_wrong_gets_the_right_value(name):
    function, args, at, right = OTHER_FAULTS[name]
    result = nk.verify(function, function, args)
    points = result.points["y"]
    assert points.want[at] == pytest.approx(float(right), rel=1e-6)
    if abs(points.got[at] - points.want[at]) <= points.ulp[at] / 2:
        pytest.skip("this CPU takes a kernel without the fault")
    assert not result.passed, result


def test_layer_norms_known_sums_stay_known_over_many_rows():
    result = nk.check("layer_norm", shape=(256, 768), dtype="bfloat16", values="normal(0, 1)", device="cpu")
    assert result.verdict == "known" and not result.figures["grad weight"].passed, str(result)
