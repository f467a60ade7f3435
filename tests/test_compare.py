"""`nk.compare` on two modules."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import npu_kit as nk
from benchmarks.ports import FAULTS, SERVING, SIZES, SOUND, base_of, build, checkpoint, inputs
from npu_kit.judging.gaps import least_floor, measure

STATES = {kind: checkpoint(kind, s, 0) for kind, s in SIZES.items()}
TOO_SMALL_FOR_BFLOAT16 = ("rope angles in bfloat16", "tanh gelu")
X = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))


def model(kind="decoder", dtype=torch.float32, on=(), fault=None, at=None):
    return build(kind, SIZES[kind], STATES[kind], dtype, on, fault, at)


def compared(kind, dtype, /, *switches, reference=None, **keywords):
    x = inputs(kind, SIZES[kind], reference or dtype, 0, tokens=24)
    return nk.compare(model(kind, dtype, *switches), model(kind, reference or dtype), (x,), **keywords)


def square(y):
    return (y.float() - 1).square().sum()


class Net(nn.Module):
    """Three layers, which `forward` wires together."""

    def __init__(self, forward=None, **more):
        super().__init__()
        torch.manual_seed(1)
        self.wiring = forward or (lambda net, x: net.last(net.act(net.first(x))))
        for name, module in ({"first": nn.Linear(64, 64), "act": nn.ReLU(), "last": nn.Linear(64, 64)} | more).items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", SIZES)
@pytest.mark.slow
def test_sound_ports_pass_and_each_fault_is_named(kind, dtype):
    for on in SOUND[kind]:
        assert compared(kind, dtype, on).passed, on
    for fault, (at, culprit) in FAULTS[kind].items():
        if dtype is torch.float32 or fault not in TOO_SMALL_FOR_BFLOAT16:
            found = compared(kind, dtype, base_of(kind), fault, at)
            assert (found.verdict, found.first.module) == ("fail", culprit), fault
            later = {point.module for point in found.failures} - {culprit}
            assert all(name.startswith(f"layers.{at}.") for name in later), fault


def test_a_pass_says_what_it_would_have_seen_and_lists_what_had_no_partner():
    found = compared("decoder", torch.bfloat16, SERVING)
    assert found.passed and found.first is None and "only by rounding" in found.cause and found.sensitivity < 0.05
    assert {"layers.0.self_attn.q_proj", "layers.0.self_attn.qkv_proj"} <= set(found.unpaired)


@pytest.mark.parametrize(
    ("fault", "weights"),
    [
        ("weights stale by 2%", "differ"),
        ("norm with 1 + w", "same"),
        ("shards swapped", "rearranged"),
        ("packed as qvk", "regrouped"),
    ],
)
def test_the_cause_says_whether_the_weights_differ(fault, weights):
    on = ("fused qkv",) * (fault == "packed as qvk")
    found = compared("decoder", torch.bfloat16, on, fault, 1, reference=torch.float32)
    assert found.first.weights == weights
    assert ("weights differ" in found.cause) == (weights in ("differ", "rearranged"))


def test_later_faults_are_listed_too():
    port = Net(act=nn.GELU())
    port.last.bias.data += 0.01
    found = nk.compare(port, Net(), X)
    assert [(point.module, point.weights) for point in found.failures] == [("act", None), ("last", "differ")]
    assert "also differ in last" in str(found)


@pytest.mark.parametrize("convention", ["permuted q and k", "fused add and norm"])
@pytest.mark.parametrize("fault", ["weights stale by 2%", "mask off by one"])
@pytest.mark.slow
def test_a_tensor_that_means_something_else_excuses_no_fault(convention, fault):
    found = compared("decoder", torch.bfloat16, (convention,), fault, 1)
    assert found.first.module == FAULTS["decoder"][fault][1]
    assert "it means something else in the port" in found.not_compared.values()


def test_float32_parts_logic_from_rounding():
    switches = "decoder", torch.bfloat16, SERVING, "rope angles in bfloat16", 1
    assert compared(*switches).passed
    assert compared(*switches, dtype="float32").first.module == "layers.1.self_attn"
    found = compared("vision", torch.bfloat16, (), "tanh gelu", 1, dtype="float32")
    assert found.first.module == "layers.1.act" and found.sensitivity < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float32_reference_gives_a_floor_in_the_ports_dtype(dtype):
    assert compared("vision", dtype, ("16 shards",), reference=torch.float32).passed


def test_a_reference_may_check_the_dtype_of_its_weights():
    reference = nn.Sequential(nn.LSTM(64, 16))
    assert nk.compare(copy.deepcopy(reference).bfloat16(), reference, X).passed


def test_a_port_under_autocast_passes():
    port = Net(torch.autocast("cpu", torch.bfloat16)(Net().wiring))
    assert nk.compare(port, Net(), X).passed


def test_a_fault_of_the_backward_pass_needs_a_metric():
    switches = "decoder", torch.float32, SERVING, "norm's scale is detached", 1
    assert compared(*switches).passed
    found = compared(*switches, metric=square)
    assert found.first.is_gradient
    assert [point.module for point in found.failures] == [
        "layers.1.post_attention_layernorm",
        "layers.1.input_layernorm",
    ]


@pytest.mark.parametrize("kind", SIZES)
@pytest.mark.slow
def test_sound_gradients_pass(kind):
    for on in (base_of(kind), *{"decoder": [("permuted q and k",)], "vision": [("tokens first",)]}.get(kind, ())):
        found = compared(kind, torch.bfloat16, on, metric=square)
        assert found.passed and sum(point.is_gradient for point in found.points) > 40, str(found)


def test_a_weight_that_gets_no_gradient_fails():
    port = Net()
    port.first.forward = lambda x: F.linear(x, port.first.weight, port.first.bias.detach())
    assert "gradient of the bias of first" in nk.compare(port, Net(), X, metric=square).first.tensor


def test_neither_model_nor_the_arguments_nor_the_random_stream_is_changed():
    def wiring(net, x):
        return net.last(net.act(net.first(x.mul_(2)) + net.table(None)))

    nets = [Net(wiring, act=nn.BatchNorm1d(64), table=Lambda(None)).bfloat16() for _ in range(2)]
    for net, table in zip(nets, tables := [torch.ones(64).bfloat16(), torch.zeros(64).bfloat16()], strict=True):
        net.table.forward = lambda _, table=table: table
    x, before, stream = X.bfloat16(), copy.deepcopy(nets[0].state_dict()), torch.get_rng_state()
    for keywords in ({}, {"metric": square}, {"dtype": "float32"}):
        assert nk.compare(*nets, x, **keywords).first.module == "table"
    for net in nets:
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
        assert all(w.grad is None and not w._backward_hooks for w in net.parameters())
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in net.modules())
    assert x.equal(X.bfloat16()) and not tables[1].any() and stream.equal(torch.get_rng_state())


def test_other_names_pair_only_through_names():
    reference = Net()
    port = nn.Sequential(*copy.deepcopy(reference).children())
    found = nk.compare(port, reference, X)
    assert found.verdict == "inconclusive" and "names=" in found.cause and len(found.unpaired) == 6
    names = {"0": "first", "1": "act", "2": "last"}
    for each in (names, {b: a for a, b in names.items()}, names.get):
        assert nk.compare(port, reference, X, names=each).passed
    assert nk.compare(nn.Sequential(Net()), reference, X, names=lambda name: name[2:] or "net").passed
    with pytest.raises(nk.BadInput, match="Unknown module of the port 'frist'"):
        nk.compare(reference, port, X, names={"frist": "0"})


def test_a_module_that_is_called_twice_is_judged_at_each_call():
    calls = iter([1, 1.01])
    wiring = lambda net, x: net.act(net.last(net.act(net.first(x))))  # noqa: E731
    found = nk.compare(Net(wiring, act=Lambda(lambda x: x.relu() * next(calls))), Net(wiring), X)
    assert [point.tensor for point in found.failures] == ["the output of act (call 2)"]


@pytest.mark.parametrize(
    "pack", [lambda a, b: (a, b), lambda a, b: {"y": a, "more": [b]}, lambda a, b: (a, b.sum().item())]
)
def test_every_result_of_the_model_counts(pack):
    def net(scale):
        return Net(lambda net, x: pack(net.first(x), net.last(x).abs() * scale))

    assert nk.compare(net(1), net(1), X).passed
    assert nk.compare(net(1.001), net(1), X).first.module == ""


def test_another_signature_is_no_fault():
    port = Net(
        lambda net, x: {"y": net.last(net.act(torch.ones(6, 64), x=net.first(x))[1].t())},
        act=Lambda(lambda ones, x: (None, x.relu().t())),
    )
    found = nk.compare(port, Net(), X)
    assert found.passed and len(found.points) == 8


def test_a_result_of_another_size_is_no_pass():
    found = nk.compare(Net(lambda net, x: net.last(net.act(net.first(x)))[-1]), Net(), X)
    assert found.verdict == "inconclusive" and "another size" in found.cause


@pytest.mark.parametrize("metric", [None, square])
def test_a_module_may_write_to_its_input(metric):
    def wiring(net, x):
        net.act(y := net.first(x))
        return net.last(y)

    assert nk.compare(Net(), Net(wiring, act=nn.ReLU(inplace=True)), X, metric=metric).passed
    assert nk.compare(Net(wiring, act=nn.ReLU(inplace=True)), Net(), X, metric=metric).passed
    assert nk.compare(Net(wiring), Net(wiring, act=nn.ReLU(inplace=True)), X, metric=metric).first.module == ""


def test_dropout_is_no_fault_unless_only_the_port_has_it():
    other_masks = Net(act=Lambda(lambda x: F.dropout(x.flip(0)).flip(0)))
    found = nk.compare(other_masks, Net(act=nn.Dropout()), X)
    assert found.verdict == "inconclusive" and ".eval()" in found.cause
    assert nk.compare(other_masks, Net(act=nn.Dropout()).eval(), X).first.module == "act"


def test_nan_never_passes():
    def net(value):
        return Net(act=Lambda(lambda x: x.index_fill(1, torch.tensor([3]), value)))

    assert "NaN or Inf in the output of act" in nk.compare(net(math.nan), net(0.0), X).cause
    assert nk.compare(net(math.nan), net(math.nan), X).verdict == "inconclusive"


def test_a_mask_in_a_tensor_hides_no_fault():
    def net(scale):
        masked = Lambda(lambda x: (x * scale).masked_fill(X > 0, torch.finfo(x.dtype).min))
        return Net(lambda net, x: net.act(net.first(x)).softmax(-1), act=masked)

    assert nk.compare(net(1), net(1), X).passed
    assert nk.compare(net(1.01), net(1), X).first.module == "act"


def test_a_tie_may_be_broken_either_way_but_a_worse_pick_is_no_pass():
    def net(pick):
        return Net(lambda net, x: net.last(x)[torch.arange(6)[:, None], pick(net.first(x).mul(4).round())])

    reference = net(lambda scores: scores.topk(4).indices)
    nudged = net(lambda scores: (scores + torch.arange(64).flip(0) * 2e-7).topk(4).indices)
    assert not nudged(X).equal(reference(X)) and nk.compare(nudged, reference, X).passed
    assert not nk.compare(net(lambda scores: scores.topk(20).indices[:, -4:]), reference, X).passed


@pytest.mark.slow
def test_a_compiled_port_is_compared_as_written_and_as_compiled():
    def skewed(graph, _):
        return lambda *args: [y * 1.01 for y in graph(*args)]

    assert nk.compare(torch.compile(Net(), backend="eager"), Net(), X).passed
    assert nk.compare(torch.compile(Net(act=nn.GELU()), backend="eager"), Net(), X).first.module == "act"
    assert nk.compare(torch.compile(Net(), backend=skewed), Net(), X).first.tensor.endswith("compiled")


@pytest.mark.parametrize(
    ("sides", "keywords", "words"),
    [
        ((torch.relu, Net()), {}, "must be a torch.nn.Module"),
        ((Net(), "runs/b"), {}, "bitwise=True"),
        ((Net(), Net()), {"kwargs": [1]}, "as a dict"),
        ((Net(), Net()), {"dtype": "int8"}, "Unknown dtype"),
        ((Net(), Net()), {"metric": torch.relu}, "scalar"),
        ((Net(), Net()), {"names": {"first": "last"}}, "the same name"),
    ],
)
def test_bad_input_is_named(sides, keywords, words):
    with pytest.raises(nk.BadInput, match=words):
        nk.compare(*sides, X, **keywords)


@given(st.integers(0, 99), st.lists(st.integers(1, 40), max_size=3), st.sampled_from([torch.float16, torch.bfloat16]))
def test_one_rounding_passes_and_twice_the_sensitivity_fails(seed, shape, dtype):
    true = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    rounded = measure(true.to(dtype), true, true, least_floor(dtype))
    assert not rounded.is_beyond
    assert measure(true * (1 + 2 * rounded.sensitivity), true, true, least_floor(dtype)).is_beyond


def test_a_sum_of_shards_may_round_a_massive_activation_many_times():
    parts = torch.randn(16, 512, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    parts[0, :40, 7] = 3000 * parts[0, :40, 7].sign()
    parts[1:, :40, 7] *= 30
    true, least = parts.sum(0), least_floor(torch.bfloat16)
    assert not measure(sum(parts.bfloat16()), true.bfloat16(), true, least).is_beyond
