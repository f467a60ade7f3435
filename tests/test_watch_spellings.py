"""Every way to write a catalogue op is judged, forward and backward, and gives the bits that it gives unwatched."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watch_helpers import Skewed, of_catalogue

from npu_kit import watch

CAUSAL = torch.ones(5, 5, dtype=torch.bool).tril()
TARGET = torch.tensor([1, -100, 3, 0])
QKV = [(2, 4, 5, 8)] * 3
sdpa = F.scaled_dot_product_attention


def additive(visible, fill):
    return torch.zeros(visible.shape).masked_fill(~visible, fill)


def module(kind, *arguments, **keywords):
    return lambda *inputs: kind(*arguments, **keywords)(*inputs)


# name -> op, function, shapes of its arguments
SPELLINGS = {
    "F.relu": ("relu", F.relu, [(4, 6)]),
    "relu in place": ("relu", lambda x: F.relu(x.clone(), inplace=True), [(4, 6)]),
    "relu_ on a view": ("relu", lambda x: x.clone()[1:, ::2].relu_(), [(4, 6)]),
    "aten overload": ("gelu", lambda x: torch.ops.aten.gelu.default(x, approximate="tanh"), [(4, 6)]),
    "nn.GELU": ("gelu", nn.GELU(), [(4, 6)]),
    "nn.SiLU in place": ("silu", lambda x: nn.SiLU(inplace=True)(x.clone()), [(4, 6)]),
    "expit": ("sigmoid", torch.special.expit, [(4, 6)]),
    "sigmoid_": ("sigmoid", lambda x: x.clone().sigmoid_(), [(4, 6)]),
    "Tensor.tanh of a scalar": ("tanh", torch.Tensor.tanh, [()]),
    "keyword input": ("exp", lambda x: torch.exp(input=x), [(4, 6)]),
    "log": ("log", lambda x: x.abs().log(), [(4, 6)]),
    "nn.Softplus": ("softplus", nn.Softplus(), [(4, 6)]),
    "nn.Mish": ("mish", nn.Mish(), [(4, 6)]),
    "nn.GLU": ("glu", nn.GLU(0), [(4, 6)]),
    "nn.Softmax": ("softmax", nn.Softmax(0), [(4, 6)]),
    "softmax, widened": ("softmax", lambda x: x.bfloat16().softmax(-1, dtype=torch.float32), [(4, 6)]),
    "log_softmax": ("log_softmax", lambda x: torch.log_softmax(x, 1), [(4, 6, 3)]),
    "sum of all": ("sum", torch.sum, [(4, 6)]),
    "sum, numpy's words": ("sum", lambda x: x.sum(axis=0, keepdims=True), [(4, 6)]),
    "mean over two": ("mean", lambda x: x.mean((2, 0)), [(4, 6, 3)]),
    "nn.LayerNorm over two": ("layer_norm", module(nn.LayerNorm, (6, 3)), [(4, 6, 3)]),
    "layer_norm, bare": ("layer_norm", lambda x: torch.layer_norm(x, [6]), [(4, 6)]),
    "nn.RMSNorm": ("rms_norm", lambda x: nn.RMSNorm(6)(x * 1e-3), [(4, 6)]),
    "F.linear": ("linear", F.linear, [(2, 4, 6), (5, 6), (5,)]),
    "linear, then written to": ("linear", lambda *xs: F.linear(*xs).mul_(2), [(2, 4, 6), (5, 6), (5,)]),
    "linear of a vector": ("linear", F.linear, [(6,), (5, 6)]),
    "addmm": ("linear", torch.addmm, [(6,), (4, 6), (6, 6)]),
    "operator @": ("matmul", lambda a, b: a @ b, [(2, 1, 4, 6), (3, 6, 5)]),
    "a @ its transpose": ("matmul", lambda a: a @ a.T, [(4, 6)]),
    "rmatmul": ("matmul", lambda a, b: b.__rmatmul__(a), [(4, 6), (6, 5)]),
    "bmm": ("matmul", lambda a, b: a.bmm(mat2=b), [(2, 4, 6), (2, 6, 5)]),
    "mv": ("matmul", torch.mv, [(4, 6), (6,)]),
    "dot": ("matmul", torch.dot, [(6,), (6,)]),
    "nn.Conv2d": ("conv2d", module(nn.Conv2d, 4, 6, 3, stride=(2, 1), padding=1, groups=2), [(2, 4, 7, 6)]),
    "conv2d, same, unbatched": ("conv2d", module(nn.Conv2d, 4, 6, 3, padding="same", dilation=2), [(4, 7, 6)]),
    "causal attention": ("attention", lambda *qkv: sdpa(*qkv, is_causal=True, scale=0.3), QKV),
    "bool mask": ("attention", lambda *qkv: sdpa(*qkv, CAUSAL), QKV),
    "mask of -Inf": ("attention", lambda *qkv: sdpa(*qkv, additive(CAUSAL, -math.inf)), QKV),
    "mask of -10000": ("attention", lambda *qkv: sdpa(*qkv, attn_mask=additive(CAUSAL, -1e4)), QKV),
    "left padding": ("attention", lambda *qkv: sdpa(*qkv, additive(CAUSAL.tril(-2), -3e38))[:, :, 2:], QKV),
    "attention of rank 3": ("attention", sdpa, [(4, 5, 8)] * 3),
    "grouped heads": ("attention", lambda *qkv: sdpa(*qkv, enable_gqa=True), [QKV[0], *[(2, 2, 7, 8)] * 2]),
    "nn.CrossEntropyLoss": ("cross_entropy", lambda x: nn.CrossEntropyLoss()(x, TARGET), [(4, 6)]),
    "loss by pixel": ("cross_entropy", lambda x: F.cross_entropy(x, TARGET.view(2, 2), reduction="none"), [(2, 6, 2)]),
    "nn.LSTMCell": ("lstm_cell", module(nn.LSTMCell, 6, 5), [(4, 6)]),
    "nn.LSTMCell, h alone": ("lstm_cell", lambda x: nn.LSTMCell(6, 5)(x)[0], [(4, 6)]),
    "nn.GRUCell": ("gru", module(nn.GRUCell, 6, 5), [(4, 6), (4, 5)]),
    "nn.GRU": ("gru", module(nn.GRU, 6, 5, batch_first=True, bidirectional=True), [(3, 2, 6)]),
    "nn.LSTM": ("lstm", module(nn.LSTM, 6, 5, 2, bias=False), [(2, 3, 6)]),
}


def run(function, shapes, between=lambda: None):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = torch.utils._pytree.tree_leaves(function(*inputs))
    grads = [torch.randn_like(y) for y in outputs]
    between()
    torch.autograd.backward(outputs, grads)
    return [*outputs, *(x.grad for x in inputs), torch.get_rng_state()]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_is_judged_and_left_alone(name):
    op, function, shapes = SPELLINGS[name]
    with watch(quiet=True) as found:
        watched = run(function, shapes)
    assert [(f.op, list(f.result.required)) for f in of_catalogue(found)] == [(op, ["forward", "backward"])]
    assert found.verdict == "pass" and found.coverage == 1
    assert all(map(torch.equal, watched, run(function, shapes)))


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_fault_in_backward_alone_is_caught(name):
    op, function, shapes = SPELLINGS[name]
    started = []
    with watch(quiet=True) as found, Skewed(when=lambda: started):
        run(function, shapes, lambda: started.append(True))
    (finding,) = of_catalogue(found)
    if op == "sum":  # its backward pass only makes a view, so there is no kernel to skew
        assert found.passed
    else:
        wrong = [figures for figures in finding.result.figures.values() if not figures.passed]
        assert wrong and all(figures.is_gradient for figures in wrong)


@pytest.mark.parametrize(
    ("kernel", "call"),
    [
        ("_scaled_dot_product_flash_attention_for_cpu", lambda x: sdpa(*[x[None, None]] * 4)),
        ("addmm", lambda x: torch.addmm(x[0], x, x, alpha=2)),
        ("softplus", lambda x: F.softplus(x, 2)),
        ("_log_softmax", lambda x: F.cross_entropy(x, x)),
        ("bmm", lambda x: sdpa(x[None], x[None], x[None], dropout_p=0.5)),
        ("exp", lambda x: x.double().exp()),
        ("exp", lambda x: torch.exp(x.half(), out=x)),
        ("tanh", torch.vmap(torch.tanh)),
        ("erf", torch.erf),
    ],
)
def test_what_the_catalogue_cannot_express_is_judged_kernel_by_kernel(kernel, call):
    with watch(quiet=True) as found:
        call(torch.randn(4, 4))
    assert found.verdict == "pass" and found.coverage == 1
    with Skewed(kernel), watch(quiet=True) as found:
        call(torch.randn(4, 4))
    assert {f.op for f in found.failures} == {"matmul" if kernel == "bmm" else kernel}


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("relu (sparse or nested)", lambda x: x.relu()),
        ("_fft_r2c (complex or quantised)", lambda x: torch.fft.rfft(torch.ones(8))),
        ("rrelu_with_noise (random)", lambda x: F.rrelu(torch.ones(8), training=True)),
    ],
)
def test_what_is_not_covered_is_listed_with_its_reason(reason, call):
    x = torch.randn(4, 4).to_sparse()
    with watch(quiet=True) as found:
        for _ in range(5):
            call(x)
    assert found.not_covered == {reason: 5} and reason in str(found).partition("\n")[0]
    assert not found.calls and not found.passed and found.coverage == 0


def test_out_may_be_the_input():
    x = torch.randn(4, 6)
    with watch(quiet=True) as found:
        torch.tanh(x, out=x)
    assert found.passed


def test_gradient_of_a_tensor_that_is_passed_twice_is_judged_at_its_kernel():
    x, v = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(2))
    with watch(quiet=True) as found:
        sdpa(x, x, v).backward(torch.randn_like(v))
    assert found.passed and list(of_catalogue(found)[0].result.figures) == ["y", "grad v"]
    assert any(f.op.endswith("attention_for_cpu_backward") for f in found.calls)


def test_gradient_at_a_row_hidden_by_a_finite_mask_is_not_judged():
    with watch(quiet=True) as found:
        run(lambda *qkv: sdpa(*qkv, additive(CAUSAL.tril(-2), -3e38)), QKV)
    assert not found.failures and list(of_catalogue(found)[0].result.required) == ["forward"]
    assert found.not_covered == {"scaled_dot_product_attention (gradients)": 1}
