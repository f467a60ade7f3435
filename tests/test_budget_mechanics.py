"""The budget's machinery: pieces, the last rounding, and the rules for variance against real rounding."""

import math

import pytest
import torch
from core_helpers import DTYPES, drawn, is_cut, truth_of
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.budget.estimate import Z_LIMIT, Arithmetic, Estimate
from npu_kit.budget.score import score, ulp_of
from npu_kit.budget.tensor import BudgetTensor
from npu_kit.ops import CATALOGUE

SMALL = {
    "conv2d": {"shape": (9, 2, 6, 6), "out_channels": 2},
    "attention": {"shape": (2, 4, 9, 4), "kv_heads": 2, "is_causal": True, "mask": "random"},
    "rotary": {"shape": (3, 2, 5, 4)},
    "linear": {"shape": (40, 6), "out_features": 5},
    "matmul": {"shape": (3, 20, 4), "columns": 5},
    "lstm_cell": {"shape": (30, 2), "hidden_size": 2},
    "gru": {"shape": (3, 30, 2), "hidden_size": 2},
    "lstm": {"shape": (3, 30, 2), "hidden_size": 2},
    "paged_attention": {"shape": (2, 6, 4), "max_len": 9, "block_size": 4},
    "varlen_attention": {"shape": (9, 4, 4)},
    "grouped_matmul": {"shape": (9, 4), "num_experts": 3, "out_features": 20},
    "moe_unpermute": {"shape": (12, 14)},
    **dict.fromkeys(("quant_matmul", "weight_quant_matmul"), {"shape": (20, 8), "out_features": 30}),
}


def small(op, **keywords):
    return drawn(op, **SMALL.get(op, {"shape": (11, 14)}), **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("op", CATALOGUE)
@settings(max_examples=2)
@given(piece=st.integers(30, 100), seed=st.integers(0, 1000), dtype=st.sampled_from(DTYPES))
def test_cutting_into_pieces_changes_no_truth_and_hardly_a_budget(op, piece, seed, dtype):
    call = small(op, seed=seed, dtype=dtype)
    assert is_cut(call, piece) or op == "moe_permute"  # its counts need every row
    for whole, of_whole, cut, of_cut in zip(*truth_of(call), *truth_of(call, piece=piece), strict=True):
        if whole is not None:
            torch.testing.assert_close(cut, whole, rtol=1e-11, atol=1e-13)
            floor = (ulp_of(whole, call.dtype) / 64) ** 2
            ratio = ((of_cut + floor) / (of_whole + floor)).sqrt().nanmedian()
            most = 2.5 if op in ("cross_entropy", "linear", "matmul", "conv2d") else 1.5  # they add over the pieces
            assert 1 / most < ratio < most or not whole.any()  # a frozen input's gradient is zero in every piece


@pytest.mark.slow
@settings(max_examples=4)
@given(st.integers(0, 299), st.integers(0, 1000))
def test_one_wrong_element_is_found_in_whichever_piece_it_lies(row, column):
    call = drawn("relu", shape=(300, 1001), dtype="float16", backward=False)
    assert is_cut(call, 2**17)
    y = call.inputs[0].relu()
    y[row, column] += 1
    result = nk.judge("relu", call.inputs, [y])
    assert (result.figures["y"].count, result.figures["y"].failed) == (y.numel(), 1)
    assert result.worst(1)[0]["index"] == [row, column]


@pytest.mark.slow
@pytest.mark.parametrize("op", CATALOGUE)
@settings(max_examples=4)
@given(
    st.integers(0, 1000), st.sampled_from(DTYPES), st.sampled_from([1e-3, 1, 30, 1e4]), st.sampled_from(["fused", None])
)
def test_a_correctly_rounded_result_never_fails(op, seed, dtype, scale, grade):
    call = small(op, seed=seed, dtype=dtype, values=f"normal(0, {scale})")
    values, count = truth_of(call)[0], len(call.output_shapes)
    types = [own or call.dtype for own in call.output_dtypes]
    outputs = [y.to(dtype) for y, dtype in zip(values, types, strict=False)]
    grads = call.grad_outputs and [dx if dx is None else dx.to(call.dtype) for dx in values[count:]]
    result = nk.judge(op, call.inputs, outputs, call.grad_outputs, grads, require=grade, grades=False, **call.options)
    assert result.verdict in ("pass", "inconclusive"), result
    assert result.max_z < 0.1  # torch rounds to 16 bits by way of float32


@given(st.floats(-6e4, 6e4), st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))
def test_an_ulp_is_the_gap_to_the_next_number(number, dtype):
    x = torch.tensor([abs(number)]).to(dtype)
    gap = torch.nextafter(x, x.new_tensor([math.inf])).double() - x.double()
    assert ulp_of(x.double() * math.copysign(1, number), dtype) == gap


@given(st.floats(1, 2, exclude_max=True), st.floats(0, 1e-4))
def test_z_is_the_error_beyond_half_an_ulp_in_sigmas(want, sigma):
    truth = Estimate(torch.tensor([want], dtype=torch.float64), torch.tensor([sigma**2], dtype=torch.float64))
    wanted = max(0, abs(1.5 - want) - 2**-11) / math.hypot(sigma, 2**-16)
    assert score(torch.tensor([1.5], dtype=torch.float16), truth).z.item() == pytest.approx(wanted)


def one_by_one(x):
    return sum(x.unbind(-1))


STEPS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "square": lambda a, b: a * a,
    "div": lambda a, b: a / b,
    "scale": lambda a, b: 0.3 * a,
    "exp": lambda a, b: a.exp(),
    "log": lambda a, b: a.log(),
    "sqrt": lambda a, b: a.sqrt(),
    "rsqrt": lambda a, b: a.rsqrt(),
    "pow": lambda a, b: a**b,
    "cube": lambda a, b: a**3,
    "tanh": lambda a, b: (a - b).tanh(),
    "sigmoid": lambda a, b: (a - b).sigmoid(),
    "erf": lambda a, b: (a - b).erf(),
    "sin": lambda a, b: (2 * a).sin(),
    "sinh": lambda a, b: a.sinh(),
    "maximum": torch.maximum,
    "moves": lambda a, b: torch.cat([a.T.flip(0), b.T[::2]]),
    "chain": lambda a, b: (a * b - a) / (a + b) * b,
    "terms": lambda a, b: one_by_one(a - b),
    "sum": lambda a, b: (a - b).sum(-1),
    "cumsum": lambda a, b: (a - b).cumsum(-1),
    "var": lambda a, b: ((a - a.mean(-1, keepdim=True)) ** 2).mean(-1),
    "prod": lambda a, b: a[:, :4].prod(-1),
    "matmul": lambda a, b: (a - b) @ (a - b)[:16],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_rule_predicts_the_error_of_real_rounding(name, dtype):
    """The operands are products, so that each comes with a rounding of its own."""
    random, arithmetic = torch.Generator().manual_seed(0), Arithmetic(dtype, dtype)
    inputs = (0.5 + torch.rand(4, 400, 16, generator=random)).to(dtype)

    def formula(p, q, r, s):
        return STEPS[name](p * q, r * s)

    truth = formula(*(BudgetTensor(Estimate(x.double()), arithmetic) for x in inputs)).estimate
    z = (formula(*inputs).double() - truth.value) / truth.noise(arithmetic).sqrt()
    assert 0.2 < z.square().mean().sqrt() < 1.1  # below 1, since σ takes each ulp at its largest
    assert z.abs().max() < Z_LIMIT * 0.75


@pytest.mark.parametrize("values", ["constant(0.7)", "uniform(0.5, 1)", "ramp(-10, 10)", "normal(0, 1)"])
def test_a_sum_may_be_taken_in_any_order(values):
    x = drawn("sum", shape=(4, 20000), values=values).inputs[0]
    in_turn = torch.from_numpy(x.numpy().cumsum(-1)[:, -1].copy())
    in_blocks = torch.from_numpy(x.view(4, -1, 16).numpy().cumsum(1)[:, -1].sum(-1))
    for y in (in_turn, in_blocks, x.sum(-1)):
        assert nk.judge("sum", [x], [y]).verdict == "pass"
