"""`nk.judge`, on tensors that were computed elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from core_helpers import DTYPES, drawn, run

import npu_kit as nk
from npu_kit.devices.torch_kernels import TORCH_KERNELS

X = torch.linspace(-4, 4, 96).view(8, 12)
Y = F.gelu(X)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "options"),
    [("gelu", {"approximate": "tanh"}), ("glu", {"dim": 0}), ("lstm_cell", {}), ("gru", {"bias": False})],
)
def test_judge_gives_the_figures_of_check(op, options, dtype):
    keywords = {"dtype": dtype, "shape": (4, 2, 6) if op == "gru" else (4, 6), **options}
    call = drawn(op, **keywords)
    outputs, grads = run(TORCH_KERNELS[op], call)
    result = nk.judge(op, call.inputs, outputs, call.grad_outputs, grads, **options)
    assert result.verdict == "pass"
    assert result.figures == nk.check(op, device="cpu", **keywords).figures


def test_options_choose_the_formula():
    y = F.gelu(X, approximate="tanh")
    assert nk.judge("gelu", inputs=[X], outputs=[y], approximate="tanh").passed
    result = nk.judge("gelu", inputs=[X], outputs=[y])
    assert result.verdict == "fail"
    assert "tanh" in result.cause


def test_gradients_are_optional_and_none_is_not_judged():
    call = drawn("linear", shape=(4, 6))
    outputs, (dx, dw, db) = run(F.linear, call)

    def judged(*grads):
        result = nk.judge("linear", call.inputs, outputs, call.grad_outputs, *grads)
        return {name: figures.passed for name, figures in result.figures.items()}

    assert judged() == {"y": True}
    assert judged([dx]) == {"y": True, "grad x": True}
    assert judged([None, dw * 1.001, db]) == {"y": True, "grad weight": False, "grad bias": True}


def test_an_output_without_a_gradient_counts_as_zero():
    call = drawn("lstm_cell", shape=(3, 5))
    call.grad_outputs[1].zero_()
    outputs, grads = run(TORCH_KERNELS["lstm_cell"], call)
    assert nk.judge("lstm_cell", call.inputs, outputs, [call.grad_outputs[0], None], grads).verdict == "pass"


@pytest.mark.parametrize(
    "as_given",
    [
        lambda x: x,
        lambda x: (x,),
        lambda x: [x.numpy()],
        lambda x: [x.T.contiguous().T],
        lambda x: [torch.nn.Parameter(x)],
    ],
    ids=["lone", "tuple", "numpy", "transposed", "parameter"],
)
def test_tensors_as_people_have_them(as_given):
    assert nk.judge("gelu", as_given(X), as_given(Y)).figures == nk.judge("gelu", [X], [Y]).figures


def test_the_tensors_are_left_alone():
    x, y, grad, dx = X.clone(), Y.clone(), X.clone(), Y.clone()
    assert nk.judge("gelu", [x], [y], [grad], [dx]).verdict == "fail"
    assert all(map(torch.equal, (x, y, grad, dx), (X, Y, X, Y)))
    assert not x.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    call = drawn("linear", shape=(4, 6))
    outputs, grads = run(F.linear, call)
    wanted = nk.judge("linear", call.inputs, outputs, call.grad_outputs, grads).figures
    with mode():
        assert nk.judge("linear", call.inputs, outputs, call.grad_outputs, grads).figures == wanted


def test_the_truth_is_of_the_inputs_as_the_device_saw_them():
    x = X.bfloat16()
    assert nk.judge("exp", [x], [x.float().exp().bfloat16()]).passed
    assert nk.judge("exp", [x], [X.exp().bfloat16()]).verdict == "fail"


def test_truncation_does_not_hide_in_the_last_rounding():
    x = drawn("silu", dtype="bfloat16", shape=(2000,)).inputs[0]
    cut = (F.silu(x.float()).view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()
    for grade in ("fused", "stepwise"):
        assert nk.judge("silu", [x], [cut], require=grade).verdict == "fail"


def test_mixed_dtypes_and_trailing_inputs_left_out():
    x, weight = X.bfloat16(), torch.linspace(0.5, 2, 12)
    y = F.layer_norm(x.float(), (12,), weight).bfloat16()
    assert nk.judge("layer_norm", [x, weight], [y]).verdict == "pass"
    assert nk.judge("layer_norm", [x], [y]).verdict == "fail"


@pytest.mark.parametrize(
    ("op", "arguments", "named"),
    [
        ("gelu", ([X], [Y.T]), r"y should have the shape \(8, 12\), not \(12, 8\)"),
        ("gelu", ([X], [Y.half()]), "dtype float32, not float16"),
        ("gelu", ([X], [Y, Y]), "outputs"),
        ("gelu", ([X], []), "outputs"),
        ("gelu", ([X], [None]), "should be a tensor"),
        ("gelu", ([X, X], [Y]), "2 were given"),
        ("gelu", ([], [Y]), "0 were given"),
        ("gelu", ([X.double()], [Y.double()]), "float64"),
        ("gelu", ([X.long()], [Y]), "floating-point"),
        ("gelu", ([[1.0]], [Y]), "list"),
        ("gelu", ([X], [Y], None, [X]), "grad_outputs"),
        ("gelu", ([X], [Y], [X[0]], [X]), "gradient of y"),
        ("gelu", ([X], [Y], [X], [X[0]]), "gradient of x"),
        ("gelu", ([X], [Y], [X], [X, X]), "grad_inputs"),
        ("glu", ([X[:, :11]], [Y[:, :5]]), "odd size 11"),
        ("linear", ([X, X.T], [Y]), "weight must have shape"),
        ("linear", ([X], [Y]), "weight"),
        ("layer_norm", ([X], [Y], [X], [X, X[0]]), "absent input weight"),
        ("cross_entropy", ([X, torch.full((8,), 12)], [X[0, 0]]), "outside 0..11"),
        ("dynamic_quant", ([X], [Y, Y], [X], [X]), "no gradients"),
    ],
)
def test_mismatched_tensors_name_their_cause(op, arguments, named):
    with pytest.raises(nk.BadInput, match=named):
        nk.judge(op, *arguments)


def test_an_unknown_keyword():
    with pytest.raises(nk.BadInput, match="Did you mean 'approximate'"):
        nk.judge("gelu", [X], [Y], aproximate="tanh")
