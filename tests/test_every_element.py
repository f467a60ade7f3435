"""A pass vouches for every element: also where the budget is lost, at exact ties, and behind aliases."""

import math

import pytest
import torch
import torch.nn.functional as F

import npu_kit as nk
from npu_kit.judging import judge
from npu_kit.judging.causes.explaining import Explanation

BF16 = torch.bfloat16
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded_and_without_causes(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(judge, "explain", lambda _: Explanation("Not sought, to save time.", []))


def changed(function, where, value):
    def kernel(*args):
        y = function(*args).clone()
        y[where] = value
        return y

    return kernel


def in_float32(function):
    return lambda *args: function(*(x.float() for x in args)).to(args[0].dtype)


# Near ties


def gathering(x, gate, experts):
    share, chosen = (x @ gate).softmax(-1).topk(2, -1)
    return (torch.einsum("td,tkde->tke", x, experts[chosen]) * share[..., None]).sum(1)


def looping(x, gate, experts):
    share, chosen = (x @ gate).softmax(-1).topk(2, -1)
    y = torch.zeros_like(x)
    for at, expert in enumerate(experts):
        rows, slots = torch.where(chosen == at)
        y.index_add_(0, rows, x[rows] @ expert * share[rows, slots, None])
    return y


def scattering(x, gate, experts):
    share, chosen = (scores := (x @ gate).softmax(-1)).topk(2, -1)
    return torch.einsum("te,etn->tn", torch.zeros_like(scores).scatter(1, chosen, share), x @ experts)


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
@pytest.mark.parametrize("moe", [gathering, looping, scattering])
def test_a_token_whose_experts_nearly_tie_holds_the_value_of_one_choice(moe):
    args = [
        (torch.randn(shape) / (4 if at else 1)).to(BF16) for at, shape in enumerate([(256, 16), (16, 8), (8, 16, 16)])
    ]
    scores = (args[0].float() @ args[1].float()).topk(3, -1).values
    token = int((scores[:, 1] - scores[:, 2]).argmin())

    def other_choice(x, gate, experts):
        shares = (x.float() @ gate.float()).softmax(-1)[token]
        chosen = shares.topk(3).indices[[0, 2]]
        return changed(in_float32(moe), token, shares[chosen] @ (x[token].float() @ experts[chosen].float()))(*args)

    for kernel in (moe, in_float32(moe), other_choice):
        nk.assert_correct(kernel, moe, args)
    for value in (1000, 0, math.nan):
        assert nk.verify(changed(moe, token, value), moe, args).verdict == "fail"


@pytest.mark.slow
def test_many_experts_are_judged_though_most_tokens_have_a_near_tie():
    def moe(x, gate, experts):
        share, chosen = (x @ gate).softmax(-1).topk(6, -1)
        return (experts[chosen] * x[:, None] * share[..., None]).sum(1)

    args = [each.to(BF16) for each in (torch.randn(256, 32), torch.randn(32, 64) / 6, torch.randn(64, 32))]
    assert nk.assert_correct(moe, moe, args).judged_share > 0.8 and nk.verify(in_float32(moe), moe, args).passed
    assert not any(nk.verify(lambda *args, f=f: moe(*args) * f, moe, args) for f in (1.01, 1.03))


def test_a_lookup_by_a_doubtful_argmax_gives_one_of_the_rivals():
    def greedy(x, table):
        return table[(x * 1.3).argmax(-1)]

    x, table = torch.randn(64, 9).to(BF16), torch.randn(9, 16).to(BF16)
    x[0, :3] = torch.tensor([4, 4.03125, -4])
    verdicts = [nk.verify(changed(greedy, 0, row), greedy, (x, table)).verdict for row in table[:3]]
    assert verdicts == ["pass", "pass", "fail"]


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_an_element_under_a_doubtful_mask_is_itself_or_the_fill(fill):
    def cut(x):
        return x.masked_fill(x * 1.7 < 1, fill)

    x = torch.randn(16, 64).to(BF16)
    x[0, 0] = 0.58984375
    verdicts = [nk.verify(changed(cut, (0, 0), y), cut, (x,)).verdict for y in (x[0, 0], fill, 123, math.nan)]
    assert verdicts == ["pass", "pass", "fail", "fail"]


def test_an_index_among_values_without_a_budget_is_not_any_index():
    def largest(x):
        return (x * 2).argmax(-1)

    x = torch.randn(16, 8)
    x[0, 3] = 1e38
    assert nk.verify(largest, largest, (x,)).passed and not nk.verify(changed(largest, 0, 5), largest, (x,)).passed


# Masks and overflow


def masked_softmax(x, mask):
    return (x + mask).softmax(-1)


@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.float32, -3.4e38), (torch.float32, -1e9), (BF16, -1e9), (torch.float16, -65504)]
)
def test_a_fully_masked_row_is_the_references_own_or_the_true_one(dtype, fill):
    x, mask = torch.randn(16, 64).to(dtype), torch.zeros(16, 64, dtype=dtype)
    mask[:4], mask[8:, :3] = fill, -math.inf
    nk.assert_correct(masked_softmax, masked_softmax, (x, mask))
    nk.assert_correct(in_float32(masked_softmax), masked_softmax, (x, mask))
    for value in (123, 0, math.nan, math.inf):
        assert not nk.verify(changed(masked_softmax, 1, value), masked_softmax, (x, mask)).passed


def test_so_it_is_for_an_op_of_ones_own():
    op = nk.define_op(x="n d", mask="n d")(masked_softmax)
    inputs = [torch.randn(16, 64), torch.zeros(16, 64).index_fill(0, torch.tensor(1), -1e9)]
    assert nk.judge(op, inputs, [masked_softmax(*inputs)]).verdict == "pass"
    assert not any(nk.judge(op, inputs, [changed(masked_softmax, 1, y)(*inputs)]) for y in (0, 123))


def test_a_row_in_which_the_formula_overflows_may_not_hold_any_number():
    x = torch.randn(16, 64)
    x[3] *= 1e20
    true = F.rms_norm(x.double(), (64,), eps=1e-6).float()
    verdicts = [nk.judge("rms_norm", [x], [changed(lambda: true, 3, y)()]).verdict for y in (true[3], 0, 7, math.nan)]
    assert verdicts == ["pass", "pass", "inconclusive", "inconclusive"]


def test_the_gradient_at_an_infinite_input_may_not_be_any_number():
    x, grad = torch.randn(2, 64)
    x[0] = math.inf

    def verdict(first):
        return nk.judge("relu", [x], [x.relu()], [grad], [changed(lambda: grad * (x > 0), 0, first)()]).verdict

    assert [verdict(first) for first in (grad[0], math.nan, 123)] == ["pass", "pass", "inconclusive"]


def test_a_slope_may_have_its_limit_at_an_infinite_input():
    x = torch.tensor([math.inf, -math.inf, *range(1, 30)])
    assert nk.check("silu", inputs=[x], grad_outputs=[torch.full_like(x, 1.5)], device="emu").verdict == "pass"


def test_the_scale_of_a_row_of_zeros_is_any_number_but_no_nan():
    x = torch.randn(8, 64).index_fill(0, torch.tensor(2), 0)
    scale = (x.abs().amax(-1) / 127).clamp_min(1e-12)
    levels = (x / scale[:, None]).round().to(torch.int8)
    outputs = [levels, scale], [levels, changed(scale.clone, 2, math.nan)()], [changed(levels.clone, 2, 77)(), scale]
    assert [nk.judge("dynamic_quant", [x], each).passed for each in outputs] == [True, False, False]


@pytest.mark.slow
def test_a_known_issue_does_not_hide_a_plain_fault():
    x, environment = torch.zeros(1, 151936).half(), nk.check("relu", shape=4, device="cpu").environment
    for op, y in (("log_softmax", -math.inf), ("softmax", 0)):
        assert nk.judge(op, [x], [torch.full_like(x, y)], environment=environment, grades=False).verdict == "fail"


# Subnormals


def flushed(x):
    return x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0)


def test_float16_subnormals_may_be_flushed_only_where_their_row_loses_nothing():
    x = (2 * torch.randn(2, 8192)).half()
    y = x.softmax(-1)
    assert flushed(y).sum(-1).max() < 0.95
    assert nk.judge("softmax", [x], [flushed(y)], grades=False).verdict == "fail"
    assert nk.verify(lambda x: flushed(x.softmax(-1)), lambda x: x.softmax(-1), (x,)).verdict == "fail"
    short = nk.judge("softmax", [x[:, :16] * 2], [flushed((x[:, :16] * 2).softmax(-1))])
    assert short.verdict == "pass" and short.figures["y"].flushed


def test_float16_subnormals_may_be_read_as_zero_only_then_too():
    x = (torch.rand(8, 512) * 2e-4).half()
    assert nk.judge("sum", [x], [flushed(x).sum(-1)], grades=False).verdict == "fail"


# Exact ties

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
EDGES = (FP4[1:] + FP4[:-1]) / 2
SCALES = {
    "floor": lambda top: 2 ** (top.log2().floor() - 2),
    "ceil": lambda top: torch.exp2((top / 6).log2().ceil()),
    "frexp": lambda top: torch.ldexp(torch.ones_like(top), top.frexp().exponent - 3),
}
ROUNDINGS = {  # the reference's, and one that takes ties the other way
    "bucketize": (lambda x: FP4[torch.bucketize(x, EDGES)], lambda x: FP4[torch.bucketize(x, EDGES, right=True)]),
    "compare": (lambda x: (x[..., None] > EDGES).sum(-1), lambda x: (x[..., None] >= EDGES).sum(-1)),
    "argmin": (lambda x: (x[..., None] - FP4).abs().argmin(-1), lambda x: torch.bucketize(x, EDGES, right=True)),
    "round": (lambda x: x.round().to(torch.int8), lambda x: (x + 0.5).floor().to(torch.int8)),
    "float8": (lambda x: x.to(torch.float8_e4m3fn), lambda x: (x * (1 + 2**-20)).to(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("scale", SCALES)
def test_an_exact_tie_of_exactly_known_values_goes_the_references_way(scale, rounding):
    def quantiser(to_nearest):
        return lambda x: to_nearest((size := x.float().abs()) / SCALES[scale](size.amax(-1, keepdim=True)))

    args, (right, wrong) = (torch.randn(256, 32).to(BF16),), map(quantiser, ROUNDINGS[rounding])
    assert [nk.verify(kernel, right, args).verdict for kernel in (right, wrong)] == ["pass", "fail"]


def test_a_tie_after_an_inexact_step_goes_either_way():
    x = torch.arange(1, 200.0) * 3 + 1.5
    nk.assert_correct(lambda x: (x / 3 + 0.5).int(), lambda x: (x / 3).round().int(), (x,))


@pytest.mark.parametrize("element", ["e2m1", "e4m3"])
def test_the_catalogues_mx_quant_takes_ties_to_even(element):
    from npu_kit.ops.quantisers import mx_quant

    x = torch.randn(16, 256).to(BF16)
    results = [nk.judge("mx_quant", [x], mx_quant(x, element, mode=mode), element=element) for mode in ("even", "away")]
    assert [result.verdict for result in results] == ["pass", "fail"]


# Aliases


def given_as_data(y):
    other = torch.empty_like(y)
    other.data = y
    return other


ALIASES = {
    "_unsafe_view": lambda y: aten._unsafe_view(y, [-1]),
    "unsafe_split": lambda y: y.unsafe_split(2)[1],
    "unsafe_chunk": lambda y: y.unsafe_chunk(2)[0],
    "_reshape_alias": lambda y: aten._reshape_alias(y, [32], [1]),
    "lift": aten.lift,
    "data": lambda y: y.data,
    "assigned data": given_as_data,
    "dropout": lambda y: F.dropout(y, training=False),
}


def writing_through(alias):
    def reference(x):
        alias(y := x * 2).add_(1)
        return y

    return reference


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_a_write_through_an_alias_is_part_of_the_reference(alias):
    reference, args = writing_through(alias), (torch.randn(4, 8),)
    assert [nk.verify(kernel, reference, args).verdict for kernel in (reference, lambda x: x * 2)] == ["pass", "fail"]


def test_a_write_that_the_budget_would_lose_or_invent_gives_no_pass():
    kept, x = torch.zeros(4, 8), torch.randn(4, 8)

    def through_a_closure(x):
        kept[:2] = 1
        return kept + x * 2

    for reference in (through_a_closure, writing_through(lambda y: torch.empty(0).set_(y))):
        assert not nk.verify(lambda x: x * 2, reference, (x,)).passed
        kept.zero_()
    copying = writing_through(torch.Tensor.contiguous)
    assert not nk.verify(lambda x: x.T * 2 + 1, lambda x: copying(x.T), (x,)).passed
