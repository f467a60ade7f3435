"""References as their authors write them: in numpy, with complex numbers, in other dtypes and in other forms."""

import math
import sys
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_kit as nk

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import goldens  # noqa: E402
import references  # noqa: E402

del sys.path[0]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def verdict(kernel, reference, *args, **keywords):
    return nk.verify(kernel, reference, args, **keywords).verdict


def too_large(kernel, factor=1.01):
    return lambda *args: kernel(*args) * factor


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, g in goldens.GOLDENS.items() if g.kernel is not goldens.chunked])
def test_a_sound_kernel_passes_with_the_keywords_that_are_quoted_and_a_wrong_one_fails(name, request):
    keywords, result, _ = references.trial(name, faults=())
    assert result.verdict == "pass", result
    request.getfixturevalue("without_causes")
    wrong, golden = references.spoilt(goldens.GOLDENS[name].kernel, references.scaled), goldens.GOLDENS[name]
    assert verdict(wrong, golden.reference, *golden.draw(), **keywords) == "fail"


# numpy


def written_into(x):
    y = np.empty(x.shape, np.float32)
    y[:, ::2], y[:, 1::2] = x[:, 3:], x[:, :3]
    y[0] *= 2
    first = y[1, 0]
    y[1, 0], y[1, 1] = y[1, 1], first
    np.add(y, 1, out=y)
    y[y > 2] = 0.5
    return y


def running(x):
    total = before = np.float32(0)
    for value in x[0]:
        before, total = total, total + value * value
    return np.array([before, total, np.float32(x.max()), float(x.min())], dtype=np.float32)


STEPS = [
    *(written_into, running),
    lambda x: np.tanh(x) * np.log1p(np.exp(-np.abs(x))) ** 2 / np.sqrt(x * x + 1),
    lambda x: np.var(x, axis=-1, keepdims=True) + x.std(0, ddof=1) - np.linalg.norm(x, axis=1)[:, None],
    lambda x: np.einsum("ij,kj->ik", x, x) + np.dot(x, x.T) + x @ x.transpose(1, 0) + np.tensordot(x, x, (1, 1)),
    lambda x: np.clip(x, -1, 0.5) + np.maximum(x, 0) + np.where(x > 0, x, np.zeros_like(x)) * np.sign(x),
    lambda x: np.cumsum(x, 1) + np.roll(x, 2, -1) + np.flip(x, 0) + np.triu(np.ones(x.shape, x.dtype), 1),
    lambda x: np.take_along_axis(x, np.argsort(-x, axis=-1)[:, :2], -1) + np.sort(x)[:, -2:],
    lambda x: np.pad(x, ((0, 0), (1, 1))).reshape(2, -1).repeat(2, 0) + np.tile(x[:1], (4, 3))[:, :16],
    lambda x: np.stack([x, -x], -1).swapaxes(0, 2).sum((0, 1)) + np.expand_dims(x.mean(1), 0).flatten(),
    lambda x: x[np.arange(len(x)), np.argmax(x, 1)] + x[[3, 0, 1, 2], 1] * np.bincount(np.array([0, 1, 2, 3, 3])),
    lambda x: x * np.cos(np.arange(6) * 10000.0 ** -np.linspace(0, 1, 6)).astype("float32") * np.float32(0.3),
    lambda x: np.asarray(x, dtype=np.float64).prod(-1) if isinstance(x, np.ndarray) and x.dtype == np.float32 else 0,
    lambda x: ((x[:, ::2] + 1j * x[:, 1::2]) * np.exp(1j * x[:, :3])).real,
    lambda x: (np.round(x * 8).astype(np.int8) & 3) * x.astype(ml_dtypes.bfloat16).astype(np.float32),
    lambda x: torch.from_numpy(np.exp(x)).softmax(-1).numpy() + torch.tensor(x).sin().numpy(),
]


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("step", STEPS)
def test_the_budget_follows_what_numpy_computes(step):
    x = torch.randn(4, 6).numpy()
    result = nk.verify(lambda x: step(x), step, (x,))
    assert result.verdict == "pass", result
    assert verdict(too_large(step, 1.02), step, x) == "fail"


SLICES = st.builds(slice, *[st.none() | st.integers(-5, 5)] * 2, st.sampled_from([None, 2, -1, -2]))


@settings(max_examples=40)
@given(st.lists(SLICES | st.integers(-3, 2) | st.none(), max_size=3), st.integers(0, 4))
def test_an_index_means_what_it_means_to_numpy(items, where):
    index, x = (*items[:where], *[...] * (where < 4), *items[where:]), np.arange(1, 61, dtype="f4").reshape(3, 4, 5)
    assert nk.judge(lambda x: x[index], [x], [x[index]]).verdict == "pass"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_numpy_golden_gets_the_budget_of_its_torch_twin(dtype):
    def golden(x, gain):
        wide = x.astype(np.float32)
        return (wide / np.sqrt(np.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain

    def twin(x, gain):
        wide = x.float()
        return (wide / (torch.mean(wide * wide, -1, keepdim=True) + 1e-6).sqrt()).to(x.dtype) * gain

    tensors = [torch.randn(shape).to(getattr(torch, np.dtype(dtype).name)) for shape in ((6, 200), 200)]
    arrays = [x.float().numpy().astype(dtype) for x in tensors]
    results = [nk.verify(twin, golden, tensors), nk.verify(golden, twin, arrays), nk.verify(twin, twin, tensors)]
    assert all(result.verdict == "pass" for result in results), results
    for result in results[:2]:
        assert np.allclose(result.points["y"].sigma, results[2].points["y"].sigma, rtol=0.05)
    failure = nk.verify(scaled_array, golden, arrays)
    with pytest.raises(AssertionError, match="got|scaled"):
        exec(failure.reproducer, {"__name__": "__main__"})


def scaled_array(x, gain):
    return (x.astype("f4") * 1.1 * gain.astype("f4")).astype(x.dtype)


def test_float8_arrays_are_inputs_and_results():
    def golden(codes, scale):
        return (codes.astype(np.float32) * scale).astype(ml_dtypes.float8_e4m3fn)

    codes, scale = torch.randn(8, 32).numpy().astype(ml_dtypes.float8_e5m2), torch.rand(32).numpy() + 1
    assert [nk.judge(golden, [codes, scale], [golden(codes, scale * f)]).verdict for f in (1, 1.1)] == ["pass", "fail"]


def test_an_array_that_is_written_in_place_is_judged():
    def step(weight, grad):
        weight -= 0.1 * grad

    args = torch.randn(2, 32).numpy()
    assert verdict(step, step, *args) == "pass"
    assert verdict(lambda weight, grad: None, step, *args) == "fail"
    assert verdict(lambda x, y: np.add(x, y, out=y), np.add, *args) == "fail"


@pytest.mark.parametrize(
    ("golden", "name"),
    [
        (lambda x: np.interp(x, [-9, 9], [0, 1]), "interp"),
        (lambda x: np.maximum.accumulate(x), "maximum.accumulate"),
        (lambda x: np.vectorize(math.erf)(x), "vectorize"),
    ],
)
def test_a_numpy_function_that_cannot_be_followed_is_named(golden, name):
    result = nk.verify(lambda x: golden(x), golden, (torch.randn(8).numpy(),))
    assert result.verdict == "inconclusive" and name in result.cause
    assert type(np.zeros(1)) is np.ndarray and type(np.zeros) is type(np.frombuffer)


# Complex numbers


def as_complex(x):
    return torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))


TURNS = torch.polar(torch.ones(16, 8), goldens.angles(16, 16))


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize(
    "turned",
    [
        lambda x: as_complex(x) * TURNS[: len(x)],
        lambda x: TURNS.to(x.device).conj().conj() * as_complex(x).unsqueeze(0)[0],
        lambda x: as_complex(x) * torch.polar(torch.ones(16, 8), goldens.angles(16, 16)),
        lambda x: torch.complex(x[:, ::2].float(), x[:, 1::2].float()) / torch.exp(-1j * goldens.angles(16, 16)),
        lambda x: torch.cat([(as_complex(x) * TURNS)[:5], (as_complex(x) * TURNS.to(torch.complex64))[5:]]),
    ],
)
def test_complex_numbers_inside_a_reference_are_followed_in_both_passes(turned):
    def reference(x):
        return torch.view_as_real(turned(x)).flatten(-2).type_as(x)

    x, kernel = torch.randn(16, 16).half().requires_grad_(), partial(goldens.rotated_pairs, cos=TURNS.real)
    result = nk.verify(partial(kernel, sin=TURNS.imag), reference, (x,))
    assert result.verdict == "pass" and "grad x" in result.figures, result
    assert verdict(partial(kernel, sin=-TURNS.imag), reference, x) == "fail"


def test_a_complex_step_without_a_rule_is_named():
    result = nk.verify(torch.abs, lambda x: as_complex(x).sqrt().real.repeat(1, 2), (torch.randn(4, 4),))
    assert result.verdict == "inconclusive" and "sqrt of complex numbers" in result.cause


# Keywords


def test_another_result_dtype_is_quoted_and_then_judged_in_the_kernels_own():
    def golden(x):
        gate, up = x.float().chunk(2, -1)
        return F.silu(gate) * up

    x = torch.randn(8, 256).bfloat16().requires_grad_()
    assert 'dtypes="kernel"' in nk.verify(goldens.swiglu, golden, (x,)).cause
    assert verdict(goldens.swiglu, golden, x, dtypes="kernel") == "pass"
    wrong = too_large(goldens.swiglu)
    assert (
        verdict(wrong, golden, x, dtypes="kernel") == "fail" and "dtypes=" not in nk.verify(wrong, golden, (x,)).cause
    )
    assert verdict(lambda x: golden(x).int(), golden, x, dtypes="kernel") == "fail"


def test_scratch_is_not_judged_only_if_reuses_names_it():
    def golden(q, k):
        q *= 0.25
        return q @ k.T

    args = torch.randn(5, 16).requires_grad_(), torch.randn(7, 16)
    cause = nk.verify(lambda q, k: q @ k.T * 0.25, golden, args).cause
    assert "The reference wrote to its argument q" in cause and 'reuses="q"' in cause
    assert [verdict(lambda q, k, s=s: q @ k.T * s, golden, *args, reuses="q") for s in (0.25, 1)] == ["pass", "fail"]
    with pytest.raises(nk.BadInput, match="nothing"):
        verdict(lambda x: None, lambda x: x.mul_(2) is None or None, args[1], reuses="x")


@pytest.mark.slow
def test_stepwise_leaves_a_float32_argument_its_accuracy():
    def attention(q, k, v, gate, probabilities=torch.float32, sums=torch.float32):
        total = gate.cumsum(0).to(sums).float()
        scores = q.float() @ k.float().T / 4 + total[:, None] - total
        p = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf).softmax(-1)
        return (p.to(probabilities).float() @ v.float()).to(q.dtype)

    args, flash = (*torch.randn(3, 128, 16).bfloat16(), F.logsigmoid(torch.randn(128))), torch.bfloat16
    assert 'require="operands"' in nk.verify(partial(attention, probabilities=flash), attention, args).cause
    for require in ("stepwise", "operands"):
        kernels = partial(attention, probabilities=flash), partial(attention, sums=flash), too_large(attention, 1.02)
        assert [verdict(kernel, attention, *args, require=require) for kernel in kernels] == ["pass", "fail", "fail"]


def test_operands_allows_no_other_rounding():
    def reference(x, w):
        return (x.float() @ w.float()).tanh().mul(3).exp().to(x.dtype)

    args = torch.randn(32, 64).bfloat16(), (torch.randn(64, 32) / 8).bfloat16()
    assert verdict(lambda x, w: (x @ w).tanh().mul(3).exp(), reference, *args, require="operands") == "fail"


def recurrence(x, log_decay):
    state, states = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        states.append(state := state * log_decay[t].exp() + x[t])
    return torch.stack(states)


def one_chunk(x, log_decay):
    total, steps = log_decay.cumsum(0), torch.arange(len(x))
    return ((total[:, None] - total).masked_fill((steps[:, None] < steps)[..., None], -math.inf).exp() * x).sum(1)


@pytest.mark.parametrize(
    ("length", "decay"), [(8, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((64, 4), (256, 1)))]
)
def test_a_chunked_scan_passes_against_its_recurrence_normwise(length, decay, request):
    args = torch.randn(length, 24).requires_grad_(), (decay * F.logsigmoid(torch.randn(length, 24))).requires_grad_()
    assert length > 8 or "normwise=True" in nk.verify(one_chunk, recurrence, args).cause
    request.getfixturevalue("without_causes")
    assert verdict(one_chunk, recurrence, *args, normwise=True) == "pass"
    assert verdict(too_large(one_chunk, 1.0001), recurrence, *args, normwise=True, backward=False) == "fail"


def test_normwise_holds_a_small_row_to_its_own_size():
    x = torch.randn(8, 64) * torch.logspace(-6, 0, 8)[:, None]
    assert verdict(lambda x: torch.cat([x[:1] * 1.001, x[1:]]), torch.clone, x, normwise=True) == "fail"


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
def test_a_chunked_kernel_in_16_bits_passes_with_operands_and_normwise():
    args, keywords = goldens.scan_arguments(torch.bfloat16, (), delta=True, length=32), {"require": "operands"}
    kernel = partial(goldens.chunked, size=16)
    assert verdict(kernel, goldens.recurrence, *args, normwise=True, **keywords) == "pass"
    assert verdict(too_large(kernel), goldens.recurrence, *args, normwise=True, backward=False, **keywords) == "fail"


def test_an_allowance_is_not_offered_for_a_result_that_is_simply_wrong():
    x = torch.randn(16, 64)
    for kernel in (torch.cos, lambda x: x.sin().index_fill(0, torch.tensor(3), 0.5)):
        result = nk.verify(kernel, torch.sin, (x,))
        assert "allow=" not in str(result) and not result.covering_allowance
    assert "allow=" in str(nk.verify(lambda x: (x * 1024).round().div(1024).sin(), torch.sin, (x,)))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1), (torch.float16, 3)])
def test_torchs_flash_attention_passes_with_operands_in_both_passes(dtype, size):
    def reference(*qkv):
        return goldens.parallel_attention(*qkv).to(dtype)

    args = [goldens.normal(1, 1, 128, 128, dtype=dtype, grad=True, scale=size) for _ in "qkv"]
    assert (
        verdict(partial(F.scaled_dot_product_attention, is_causal=True), reference, *args, require="operands") == "pass"
    )
