"""Pieces, the screen and the limits of memory. Most tests shrink the piece, so that small calls count as large."""

import functools
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import npu_kit as nk
from npu_kit import memory
from npu_kit.core import pieces
from npu_kit.judging import assessment, comparison, cropping
from npu_kit.ops.own import outline
from npu_kit.ops.own.example import Example

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@contextmanager
def pieces_of(size, *, screen=True):
    with pytest.MonkeyPatch.context() as patch:
        for module in (assessment, cropping, outline):
            patch.setattr(module, "PIECE", size)
        patch.setattr(pieces.plan, "__defaults__", (size,))
        if not screen:
            patch.setattr(comparison, "screened", lambda *_: None)
        yield


def randn(*shape, dtype=F32, seed=0, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_(grad)


def axes_of(reference, *args):
    with pieces_of(64):
        op = Example.of(reference, None, args)
        return [(axis.inputs, axis.outputs) for axis in op.axes(op.arguments.tensors, {})]


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad / grad.norm()


def hooked(x):
    (y := x * 2).register_hook(lambda grad: grad - grad.mean(0))
    return y


COUPLED = {
    "a maximum": lambda x: x / x.abs().amax(),
    "a mean that is used again": lambda x: x - x.mean(),
    "a root of a sum": lambda x: x.square().sum().sqrt(),
    "a sum plus a constant": lambda x: x.sum() + 1,
    "a product of sums": lambda x: x.sum() * x.abs().sum(),
    "a quotient of sums": lambda x: x.sum() / x.abs().sum(),
    "a rounded sum": lambda x: x.bfloat16().sum() / 3,
    "the count of the rows": lambda x: x.softmax(1) / len(x),
    "a branch on that count": lambda x: x.softmax(1) if len(x) > 8 else x.softmax(1) * 2,
    "positions": lambda x: x.softmax(1) + torch.arange(len(x))[:, None],
    "a running sum": lambda x: x.softmax(1).cumsum(0),
    "a shift": lambda x: x.softmax(1).roll(1, 0),
    "a flip": lambda x: x.softmax(1).flip(0),
    "a reshape": lambda x: x.softmax(1).view(x.shape[::-1]).T,
    "a product of the rows": lambda x: x @ x.T,
    "the first row": lambda x: x.softmax(1) - x[0],
    "a loop over the rows": lambda x: torch.stack([row.softmax(0) for row in x]),
    "a convolution along the rows": lambda x: functional.conv1d(x.T[None], torch.ones(24, 24, 3), padding=1)[0].T,
    "batch statistics": lambda x: functional.batch_norm(x.softmax(1), None, None, training=True),
    "a fixed length": lambda x: x.softmax(1) * torch.ones(32, 1),
    "a value": lambda x: x.softmax(1) * x.max().item(),
    "its own backward pass": ClippedGradient.apply,
    "a hook": hooked,
}


@pytest.mark.parametrize("name", COUPLED)
def test_rows_that_meet_are_never_cut_apart(name):
    assert axes_of(COUPLED[name], randn(32, 24, grad=True)) == []


def test_a_formula_with_its_own_backward_pass_is_not_cut():
    op = nk.define_op(lambda x: ClippedGradient.apply(x), name="clipped_gradient", x="rows columns")
    assert op.axes([randn(8, 8)], {}) == []


def norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def add_in_place(x, residual, weight):
    return norm(residual.add_(x), weight)


def causal(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def loss(x, weight, target):
    return functional.cross_entropy(functional.linear(x, weight).flatten(0, 1), target.flatten())


@pytest.mark.parametrize(
    ("reference", "args", "first"),
    [
        (norm, [randn(32, 32), randn(32)], ((0, None), (0,))),
        (add_in_place, [randn(32, 32), randn(32, 32), randn(32)], ((0, 0, None), (0, 0))),
        (causal, [randn(1, 8, 16, 4), randn(1, 2, 16, 4), randn(1, 2, 16, 4)], ((1, 1, 1), (1,))),
        (loss, [randn(4, 8, 4), randn(50, 4), torch.zeros(4, 8).long()], ((0, None, 0), (None,))),
        (functional.conv2d, [randn(4, 2, 8, 8), randn(4, 2, 3, 3)], ((0, None), (0,))),
        (functional.embedding, [torch.zeros(32).long(), randn(5, 16)], ((None, 0), (0,))),
        (torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()), [randn(16, 16)], ((0, None, None), (0,))),
    ],
)
def test_the_axes_of_usual_references_are_found(reference, args, first):
    assert axes_of(reference, *args)[0] == first


def test_the_search_for_axes_leaves_a_references_cache_usable():
    tables = {}

    def reference(x):
        if len(tables.get("ones", ())) < len(x):
            tables["ones"] = torch.ones(len(x), 1, device=x.device)
        return x * tables["ones"][: len(x)]

    axes_of(reference, randn(32, 24))
    assert reference(torch.ones(3, 1)).tolist() == [[1]] * 3


STEPS = {
    "silu": lambda x, w: functional.silu(x),
    "scale": lambda x, w: x * w,
    "one plus": lambda x, w: x * (1 + w),
    "norm": norm,
    "layer norm": lambda x, w: functional.layer_norm(x, w.shape, w),
    "softmax": lambda x, w: x.softmax(-1),
    "relu": lambda x, w: (x + w).relu(),
    "product": lambda x, w: x @ (w[:, None] * w.flip(0) / 8 + torch.eye(len(w), dtype=w.dtype)),
    "centre the columns": lambda x, w: x - x.mean(0),
}
ENDS = {
    "": lambda y: y,
    "sum": lambda y: y.float().square().sum(),
    "mean": lambda y: y.square().mean(),
    "loss": lambda y: functional.mse_loss(y, torch.ones_like(y)),
}
FAULTS = {
    "": lambda y: y,
    "scaled": lambda y: y * 1.05,
    "one element": lambda y: y + (torch.arange(y.numel()) == y.numel() * 5 // 7).view(y.shape) * y.abs().max().detach(),
    "only the gradient": lambda y: y + (y - y.detach()) * 0.5,
}


def program(steps, end, fault, wide, x, w):
    dtype, (x, w) = x.dtype, (x.float(), w.float()) if wide else (x, w)
    return FAULTS[fault](ENDS[end](functools.reduce(lambda y, step: STEPS[step](y, w), steps, x))).to(dtype)


def judged(steps, end, fault, dtype, grad, seed, *, wide_reference=False):
    args = randn(96, 64, dtype=dtype, seed=seed, grad=grad), randn(64, dtype=dtype, seed=seed + 1, grad=grad)
    kernel = functools.partial(program, steps, end, fault, seed % 2 or wide_reference)
    return nk.verify(kernel, functools.partial(program, steps, end, "", wide_reference), args)


def assert_alike(a, b):
    assert a.verdict == b.verdict, f"{a}\n{b}"
    assert {name: f.count for name, f in a.figures.items()} == {name: f.count for name, f in b.figures.items()}
    if a.verdict == "pass" and a.figures["y"].count > 1:
        assert a.figures["y"].sensitivity >= b.figures["y"].sensitivity / 2, f"{a}\n{b}"


steps = st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3)
faults, seeds = st.sampled_from(["", "", *FAULTS]), st.integers(0, 999)


@settings(max_examples=25)
@given(steps, st.sampled_from(["", *ENDS]), faults, st.sampled_from([F32, F16, BF16]), st.booleans(), seeds)
def test_a_judgement_in_pieces_agrees_with_a_whole_one(without_causes, steps, end, fault, dtype, grad, seed):
    whole = judged(steps, end, fault, dtype, grad, seed)
    with pieces_of(1536, screen=False):
        assert_alike(judged(steps, end, fault, dtype, grad, seed), whole)


@settings(max_examples=25)
@given(steps, faults, st.sampled_from([F16, BF16]), seeds)
def test_the_screen_changes_no_verdict(without_causes, steps, fault, dtype, seed):
    with pieces_of(1024, screen=False):
        full = judged(steps, "", fault, dtype, False, seed, wide_reference=True)
    with pieces_of(1024):
        screened = judged(steps, "", fault, dtype, False, seed, wide_reference=True)
    assert_alike(screened, full)
    assert full.passed or screened.figures == full.figures


@pytest.mark.parametrize("wrong", [lambda y: y * (1 + 2**-6), lambda y: y * 0, lambda y: y + torch.nan])
def test_the_screen_misses_no_row(wrong, without_causes):
    def kernel(row, x, weight):
        y = norm(x, weight)
        y[row, 7] = wrong(y[row, 7])
        return y

    args = randn(40, 64, dtype=BF16), randn(64, dtype=BF16, seed=1)
    with pieces_of(512):
        sound = nk.verify(norm, norm, args)
        assert sound.verdict == "pass" and sound.figures["y"].screened > 0.8 * 40 * 64 and "any budget" in str(sound)
        for row in (0, 1, 17, 20, 33, 39):
            assert nk.verify(functools.partial(kernel, row), norm, args).figures["y"].failed_from == (row, 7)


def test_the_screen_leaves_rows_that_overflow_to_the_budget():
    def affine(x):
        return x * 1.7 + 1

    x = randn(64, 64, dtype=F16)
    x[8:] = 60000
    whole = nk.verify(affine, affine, x)
    with pieces_of(512):
        result = nk.verify(affine, affine, x)
    assert_alike(result, whole)
    assert result.figures["y"].judged == whole.figures["y"].judged and not result.figures["y"].screened


@pytest.mark.parametrize("op", ["glu", "silu", "rms_norm"])
def test_a_screened_check_states_the_sensitivity_that_it_has(op, without_causes):
    formula = nk.ops.CATALOGUE[op].formula

    def check(scale):
        def kernel(*inputs):
            return (formula(*(x.double() for x in inputs)) * scale).to(inputs[0].dtype)

        return nk.check(op, kernel=kernel, device="cpu", dtype="bfloat16", shape=(256, 256), backward=False)

    with pieces_of(4096):
        sound = check(1)
        assert sound.figures["y"].screened and sound.reached == {"forward": "fused"}
        assert [check(1 + sound.sensitivity * times).verdict for times in (0.5, 1.05)] == ["pass", "fail"]


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_loss_in_pieces_counts_the_targets_of_the_whole_call(dtype, without_causes):
    target = torch.arange(64).view(8, 8) % 50
    target[:3], target[5, 2:] = -100, -100
    args = randn(8, 8, 4, dtype=dtype, grad=True), randn(50, 4, dtype=dtype, grad=True), target

    def by_row(x, weight, target):
        return torch.stack([loss(x[at, None], weight, target[at, None]) for at in range(3, 8)]).mean()

    with pieces_of(400):
        assert [nk.verify(kernel, loss, args).verdict for kernel in (loss, by_row)] == ["pass", "fail"]


def test_a_loss_in_pieces_is_as_sharp_as_it_says(without_causes):
    args = randn(256, 64), torch.arange(256) % 64
    with pieces_of(4096):
        seen = nk.verify(functional.cross_entropy, functional.cross_entropy, args).sensitivity
        result = nk.verify(
            lambda *args: functional.cross_entropy(*args) * (1 + 2 * seen), functional.cross_entropy, args
        )
    assert seen < 1e-5 and result.verdict == "fail"


def test_one_long_accumulator_passes_in_pieces_as_it_does_whole():
    def one_by_one(x):
        return torch.as_tensor(x.abs().flatten().numpy().cumsum()[-1])

    x = randn(16, 8192).sign() * 0.1
    with pieces_of(8192):
        assert nk.verify(one_by_one, lambda x: x.abs().sum(), x).verdict != "fail"


def test_the_cause_of_a_large_failure_is_found_on_a_crop(monkeypatch):
    monkeypatch.setattr("npu_kit.judging.causes.fitting.MAX_WORK", 4096)
    with pieces_of(2048):
        result = nk.verify(lambda x: functional.gelu(x, approximate="tanh"), functional.gelu, randn(256, 64))
    assert result.verdict == "fail" and "tanh" in result.cause, result.cause


def test_the_largest_tensor_of_a_judgement_is_a_piece():
    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, primitive, types, args=(), kwargs=None):
            y = primitive(*args, **kwargs or {})
            sizes.append(y.numel() if torch.is_tensor(y) and not y.is_meta else 0)
            return y

    def reference(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    args, sizes = [randn(8, 64, 4, seed=seed) for seed in range(3)], []
    y = reference(*args)
    with pieces_of(4096), Sizes():
        assert nk.judge(reference, args, [y]).verdict == "pass"
    assert max(sizes) <= 2 * 4096 < 8 * 64 * 64


def test_a_call_that_cannot_fit_is_refused_before_the_reference_runs(monkeypatch):
    def reference(x):
        on_values.append(not x.is_meta)
        return (x @ x.T).softmax(0).softmax(1)

    on_values = []
    monkeypatch.setattr(memory, "free_memory", lambda: (2**30, "this container"))
    result = nk.verify(reference, reference, torch.zeros(2**17, 8))
    assert result.verdict == "unsupported" and not any(on_values)
    assert "needs about 1,024.0 GiB, and this container has 1.0 GiB free" in result.cause
    with pytest.raises(nk.BadInput, match="too large for an audit"):
        nk.audit(reference, kernel=reference, args=(torch.zeros(2**17, 8),))


def test_a_kernel_that_runs_out_of_memory_is_unsupported():
    result = nk.verify(lambda x: x + torch.ones(2**45).sum(), torch.exp, randn(4))
    assert result.verdict == "unsupported" and "allocate" in result.cause


def test_a_reference_that_runs_out_of_memory_is_unsupported():
    result = nk.verify(torch.exp, lambda x: x + torch.ones(2**45).sum(), randn(4))
    assert result.verdict == "unsupported" and "does not fit in memory" in result.cause


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/jobs/ours", "jobs", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/ours", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_containers_limit_counts(line, folder, names, tmp_path, monkeypatch):
    (tmp_path / folder / "ours").mkdir(parents=True)
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    for name, text in {names[0]: 1000, names[1]: 700, "memory.stat": f"anon 5\n{names[2]} 50"}.items():
        (tmp_path / folder / name).write_text(f"{text}\n")
    (tmp_path / folder / "ours" / names[0]).write_text("max\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert memory.free_memory() == (350, "this container")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_an_rlimit_counts():
    script = """
import psutil, resource, torch, npu_kit as nk
nk.verify(torch.exp, torch.exp, torch.ones(4))
resource.setrlimit(resource.RLIMIT_AS, (cap := psutil.Process().memory_info().vms + 2**29, cap))
q = torch.randn(16, 4096, 16)
for f in (lambda q: (q @ q.mT).softmax(-1) @ q, lambda q: (q @ q.mT).softmax(0) @ q):
    print(nk.verify(f, f, q))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count("UNSUPPORTED") == 2 and "The kernel raised" in printed and "RLIMIT_AS" in printed, printed
