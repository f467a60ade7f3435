"""Tests of the stand-in from within. test_emulate.py runs them, since the stand-in cannot be taken out of a process."""

import copy
import inspect
import io
import math
import pickle
import unittest
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_npu
from fused_modes import MODES, built, run
from torch.nn import functional
from torch_npu.testing import common_utils, decorator, testcase

import npu_kit as nk
from npu_kit.ascend.fused import VARIANTS
from npu_kit.ascend.stand_in.state import PLAIN_CALLS, SWITCHES
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case

ASSERTS = testcase.TestCase()


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    before = copy.deepcopy(vars(SWITCHES))
    yield
    vars(SWITCHES).update(before)


def near(got, want, tolerance=1e-4):
    torch.testing.assert_close(got.detach().cpu(), want.detach().cpu(), atol=tolerance, rtol=tolerance)


def test_a_result_says_that_it_is_emulated():
    result = nk.check("relu")
    assert result.environment["device"] == "npu:0"
    assert result.environment["emulated"]
    assert "emulated" in str(result)


def test_the_backend_calls_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(torch_npu, "npu_swiglu", functional.glu)
    assert nk.check("swiglu", device="npu", variant="fused").verdict == "fail"
    assert nk.check("swiglu", device="npu", variant="torch").verdict == "pass"


def test_a_second_card_is_not_replaced_by_the_first():
    with pytest.raises(nk.BadInput, match="the last is npu:0"):
        nk.check("relu", device="npu:1")


def test_a_downgraded_format_is_read_back(monkeypatch):
    result = nk.check("relu", device="npu", format=29)
    assert result.formats == {"x": 2}
    assert "x was cast to format 29, but has format 2." in result.notes
    monkeypatch.setenv("NPU_KIT_INTERNAL_FORMAT", "1")
    assert nk.check("relu", device="npu", format=29).formats == {"x": 29}


def test_the_backend_reads_the_precision_switches():
    assert nk.check("conv2d", device="npu", hf32=False).verdict == "fail"
    torch.npu.matmul.allow_hf32 = True
    assert nk.check("matmul", device="npu").verdict == "pass"
    assert nk.check("matmul", device="npu", hf32=False).verdict == "fail"
    torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.KEEP_DTYPE
    assert nk.check("matmul", device="npu", hf32=False).verdict == "pass"
    assert nk.check("conv2d", device="npu", hf32=False).verdict == "fail"  # it does not read that switch
    assert nk.check("conv2d", device="npu").verdict == "pass"
    torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.USE_FP16
    assert nk.check("matmul", device="npu").known == ["ascend-float16-operands"]


def test_the_switch_for_convolutions_reaches_a_reference_and_an_own_op():
    def convolve(x, weight):
        return torch.nn.functional.conv2d(x, weight)

    given = torch.randn(2, 8, 9, 9).npu(), torch.randn(4, 8, 3, 3).npu()
    assert "switched on" in nk.verify(convolve, convolve, given).cause
    assert [nk.verify(convolve, convolve, given, hf32=hf32).verdict for hf32 in (None, True, False)] == [
        "known",
        "pass",
        "fail",
    ]
    assert nk.verify(lambda *both: convolve(*both) * 1.01, convolve, given).verdict == "fail"
    own = nk.define_op(x="n c h w", weight="k c 3 3")(convolve)
    assert nk.check(own, device="npu", inputs=[x.cpu() for x in given]).verdict == "pass"


def test_jit_compile_narrows_the_limits_of_rotary():
    torch.npu.set_compile_mode(jit_compile=True)
    assert "jit_compile" in nk.check("rotary", device="npu", variant="fused").cause


def test_the_gelu_switch_is_latched_at_the_first_call():
    SWITCHES.latched.clear()
    torch.npu.use_compatible_impl(True)
    assert nk.check("gelu", device="npu").verdict == "pass"
    torch.npu.use_compatible_impl(False)
    assert nk.check("gelu", device="npu").verdict == "pass"


def test_a_missing_dtype_in_the_runtime_is_unsupported():
    def kernel(x):
        raise RuntimeError("Tensor self not implemented for DT_FLOAT, should be in dtype support list")

    assert nk.check("relu", device="npu", kernel=kernel).verdict == "unsupported"


@pytest.mark.parametrize("form", ["inplace", "out", "aliased"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "stepped"])
def test_forms_and_layouts_reach_the_emulated_kernel(form, layout):
    assert nk.check("gelu", device="npu", form=form, layout=layout).verdict == "known"


def test_format_casts():
    x = torch.randn(2, 3).npu()
    assert torch_npu.npu_format_cast(x, 0) is x
    assert torch_npu.get_npu_format(x) is torch_npu.Format.NCHW
    torch.npu.config.allow_internal_format = True
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(torch.ones(4).npu(), 29)) == 2
    for tensor, wanted, complaint in [(torch_npu.npu_format_cast(x, 29), 3, "unsupported cast"), (x, -1, "unknown")]:
        with pytest.raises(RuntimeError, match=complaint):
            torch_npu.npu_format_cast(tensor, wanted)
    assert not hasattr(torch.npu.config, "allow_internal_format")


def test_plain_ops_are_counted_and_emulated_ones_are_not():
    x, before = torch.ones(3).npu(), PLAIN_CALLS.copy()
    assert x.relu().cumsum(0).tolist() == [1, 2, 3]
    assert PLAIN_CALLS - before == {"aten::cumsum": 1}


def test_views_resizing_and_bare_numbers():
    x = torch.arange(6.0).npu()
    x.view(2, 3)[0].neg_()
    assert (x % 2).tolist() == [0, 1, 0, 1, 0, 1]
    out = torch.empty(0).npu()
    assert torch.relu(x).tolist() == torch.ops.aten.relu.out(x, out=out).tolist() == [0, 0, 0, 3, 4, 5]
    assert torch.tensor([1j]).npu().conj().to("cpu", non_blocking=True).item() == -1j


def test_mistakes_get_torchs_own_complaints():
    x = torch.ones(2, 3).npu()
    for mistake, complaint in [
        (lambda: x + torch.ones(3), "same device"),
        (lambda: x.to("npu:1"), "one device"),
        (lambda: functional.glu(x), "must be even"),
        (lambda: functional.layer_norm(x, [2, 2]), "normalized_shape"),
        (lambda: torch.mm(x, x), "cannot be multiplied"),
        (lambda: torch_npu.npu_gelu(x, approximate="erf"), "none or tanh"),
        (lambda: torch_npu.npu_gelu(x.cpu()), "CPU"),
        (lambda: torch_npu.npu_rotary_mul(x, x, x, "both"), "should be half or interleave, but got both"),
        (lambda: torch_npu.npu_cross_entropy_loss(x, x[:, 0].long(), return_zloss=True), "zloss"),
        (lambda: torch_npu.npu_dynamic_quant(x), "not float32"),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            mistake()
    with pytest.raises(AttributeError, match="stand-in for torch_npu has no 'npu_iou'"):
        torch_npu.npu_iou(x, x)


def test_copies_and_files():
    x, file = torch.randn(3).npu(), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in (copy.deepcopy(x), torch.load(file), pickle.loads(pickle.dumps(x))):
        assert other.is_npu
        assert torch.equal(other, x)
        assert other.data_ptr() != x.data_ptr()


def test_a_data_loader_can_pin_its_batches():
    batch = next(iter(torch.utils.data.DataLoader([1.0, 2.0], batch_size=2, pin_memory=True)))
    torch.accelerator.synchronize()
    assert torch.equal(batch.float().npu(non_blocking=True), torch.npu.FloatTensor([1, 2]))


def test_an_error_in_a_backward_hook_is_raised():
    x = torch.ones(2).npu().requires_grad_()
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.exp().sum().backward()


def test_the_device_has_its_own_random_stream():
    on_cpu = torch.get_rng_state()
    torch.npu.manual_seed(3)
    first = torch.randn(4, device="npu")
    torch.npu.manual_seed(3)
    assert torch.equal(first, torch.randn(4, device="npu"))
    assert not torch.equal(first, torch.randn(4, device="npu"))
    assert torch.equal(on_cpu, torch.get_rng_state())


def test_a_model_trains_as_on_the_cpu():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    model, x, target = torch.nn.Sequential(torch.nn.Embedding(9, 16), layer), torch.randint(9, (5, 3)), torch.arange(15)
    losses = {}
    for device in ("cpu", "npu"):
        trained = copy.deepcopy(model).to(device)
        optimiser = torch.optim.SGD(trained.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimiser.zero_grad()
            losses[device] = functional.cross_entropy(trained(x.to(device)).flatten(0, 1), target.to(device))
            losses[device].backward()
            optimiser.step()
    near(losses["npu"], losses["cpu"])


def test_autocast_and_inference_mode():
    layer, x = torch.nn.Linear(4, 4).npu(), torch.randn(2, 4).npu()
    with torch.npu.amp.autocast(), torch.inference_mode():
        assert (layer(x).dtype, layer(x).softmax(-1).dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_packed_sequences(kind):
    layer, x = kind(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)
    want = layer(torch.nn.utils.rnn.pack_padded_sequence(x, [5, 2]))[0].data
    near(layer.npu()(torch.nn.utils.rnn.pack_padded_sequence(x.npu(), [5, 2]))[0].data, want)


def test_sequence_ops_match_torchs():
    x, h, steps = torch.randn(5, 2, 3), torch.randn(1, 2, 4), torch.tensor([5]).npu()
    gru, lstm, ignored = torch.nn.GRU(3, 4), torch.nn.LSTM(3, 4), (True, 1, 0.0, False, False, False)
    w_ih, w_hh, *biases = (p.npu() for p in gru.parameters())
    near(torch_npu.npu_gru(x.npu(), h[0].npu(), w_ih.t(), w_hh.t(), *biases, steps, *ignored)[0], gru(x, h)[0])
    w_ih, w_hh, b_ih, b_hh = (p.npu() for p in lstm.parameters())
    weight = torch.cat([w_ih, w_hh], 1).t()
    got = torch_npu.npu_lstm(x.npu(), weight, b_ih + b_hh, steps, h.npu(), h.npu(), *ignored, False, False)
    near(got[0], lstm(x, (h, h))[0])


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        ("BNSD", lambda x: x),
        ("BSND", lambda x: x.transpose(1, 2)),
        ("BSH", lambda x: x.transpose(1, 2).flatten(2)),
        ("SBH", lambda x: x.permute(2, 0, 1, 3).flatten(2)),
        ("TND", lambda x: x.transpose(1, 2).flatten(0, 1)),
    ],
)
@pytest.mark.parametrize(("sparse_mode", "diagonal"), [(2, 0), (3, 2)])
def test_fusion_attention_layouts_and_causal_modes(layout, arrange, sparse_mode, diagonal):
    q, k, v = (torch.randn(2, heads, tokens, 8, requires_grad=True) for heads, tokens in [(4, 3), (2, 5), (2, 5)])
    visible = torch.ones(3, 5, dtype=torch.bool).tril(diagonal)
    want = arrange(functional.scaled_dot_product_attention(q, k, v, visible, scale=1, enable_gqa=True))
    inputs = [arrange(x).detach().npu().requires_grad_() for x in (q, k, v)]
    options = {"atten_mask": torch.ones(64, 64).triu(1).bool().npu(), "sparse_mode": sparse_mode}
    options |= {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]} if layout == "TND" else {}
    got, top, *_ = torch_npu.npu_fusion_attention(*inputs, 4, layout, **options)
    near(got, want)
    assert top.shape == ((6, 4, 8) if layout == "TND" else (2, 4, 3, 8))
    grad = torch.randn_like(want)
    by_op = torch_npu.npu_fusion_attention_grad(*inputs, grad.npu(), 4, layout, attention_in=got, **options)
    by_autograd = torch.autograd.grad(got, inputs, grad.npu())
    for right, *found in zip(torch.autograd.grad(want, (q, k, v), grad), by_op, by_autograd, strict=False):
        near(found[0], arrange(right))
        near(found[1], arrange(right))


def test_fusion_attention_drops_what_its_mask_says():
    q, k, v = (torch.randn(1, 2, 8, 4) for _ in range(3))
    got, *_, seed, offset, count = torch_npu.npu_fusion_attention(q.npu(), k.npu(), v.npu(), 2, "BNSD", keep_prob=0.5)
    bits = torch_npu._npu_dropout_gen_mask(q.npu(), [1, 2, 8, 8], 0.5, seed, offset).cpu().numpy()
    kept = torch.from_numpy(np.unpackbits(bits, count=count, bitorder="little")).view(1, 2, 8, 8)
    assert 0.3 < kept.float().mean() < 0.7
    near(got, ((q @ k.mT).softmax(-1) * kept * 2) @ v)


def test_attention_v3_takes_lengths_seed_and_offset_as_cpu_tensors():
    q, k, v = (torch.randn(5, 2, 4).npu().requires_grad_() for _ in range(3))
    lists = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5]}
    options = {"keep_prob": 0.5, **{name: torch.tensor(ends) for name, ends in lists.items()}}
    y, _, _, _, seed, offset = torch_npu.npu_fusion_attention_v3(q, k, v, 2, "TND", **options)
    assert seed.is_cpu
    first = torch_npu.npu_fusion_attention(q, k, v, 2, "TND", keep_prob=0.5, seed=seed, offset=offset, **lists)
    near(y, first[0])
    dy = torch.randn(5, 2, 4).npu()
    found = torch_npu.npu_fusion_attention_grad_v3(
        q, k, v, dy, 2, "TND", attention_in=y, seed=seed, offset=offset, **options
    )
    for got, want in zip(found[:3], torch.autograd.grad(y, (q, k, v), dy), strict=True):
        near(got, want)


def test_a_causal_mask_from_the_end_zeroes_the_queries_that_have_no_key():
    q, k, mask = torch.randn(1, 1, 3, 4).npu(), torch.randn(1, 1, 2, 4).npu(), torch.ones(8, 8).bool().npu()
    y = torch_npu.npu_fusion_attention(q, k, k, 1, "BNSD", atten_mask=mask, sparse_mode=3)[0]
    near(y[0, 0, :2], torch.stack([torch.zeros(4), k[0, 0, 0].cpu()]))


@pytest.mark.parametrize(("reduction", "shape"), [("mean", (1,)), ("sum", (1,)), ("none", (3,))])
def test_fused_cross_entropy(reduction, shape):
    x, target, weight = torch.randn(3, 5).half().npu().requires_grad_(), torch.tensor([4, 1, 0]), torch.rand(5)
    loss, log_prob, *_ = torch_npu.npu_cross_entropy_loss(x, target.npu(), weight.npu(), reduction, 1)
    assert (loss.shape, loss.dtype, log_prob.requires_grad) == (shape, torch.float16, False)
    log_p = x.cpu().float().log_softmax(1)
    shares = weight[target] * torch.tensor([1, 0, 1])
    losses = -log_p[range(3), target] * shares
    want = {"mean": losses.sum() / shares.sum(), "sum": losses.sum(), "none": losses}[reduction]
    near(loss.float(), want.reshape(shape), 1e-3)
    near(log_prob.float(), log_p, 1e-3)
    near(*(torch.autograd.grad(y.sum(), x)[0] for y in (loss, want)), 1e-3)


def test_rotary_rounds_its_tables_to_the_dtype_of_x():
    x, cos, sin = torch.randn(1, 8, 2, 16).bfloat16().npu(), *torch.randn(2, 1, 8, 1, 16).npu()
    near(torch_npu.npu_rotary_mul(x, cos, sin), torch_npu.npu_rotary_mul(x, cos.bfloat16(), sin.bfloat16()), 0)


def test_tensor_types_construct_convert_and_recognise():
    for x in (torch.npu.HalfTensor([1, 2]), torch.tensor([1, 2]).type(torch.npu.HalfTensor)):
        assert (x.device.type, x.dtype, x.tolist()) == ("npu", torch.float16, [1, 2])
        assert isinstance(x, torch.npu.HalfTensor)
        assert not isinstance(x.cpu(), torch.npu.HalfTensor)


def test_a_fully_masked_row_of_scaled_masked_softmax_is_uniform():
    x, mask = torch.randn(2, 32), torch.tensor([[True], [False]])
    want = torch.stack([torch.full((32,), 1 / 32), (2 * x[1]).softmax(0)])
    near(torch_npu.npu_scaled_masked_softmax(x.npu(), mask.npu(), 2), want)


def test_dynamic_quant_smooths_by_group_and_packs_nibbles():
    x, smooth = torch.tensor([[7.0, -7, 1, 0, 0, 0, 0, 2]] * 2).half().npu(), torch.tensor([[1.0] * 8, [2] * 8]).half()
    groups = {"smooth_scales": smooth.npu(), "group_index": torch.tensor([1, 2]).npu()}
    y, scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.quint4x2, **groups)
    assert (y.tolist(), scale.tolist()) == ([[0x20000197]] * 2, [1, 2])


def test_an_op_takes_the_keywords_of_its_schema_and_refuses_those_that_it_does_not_compute():
    x = torch.randn(4, 8).half().npu()
    near(torch_npu.npu_gelu_backward(grad_output=x, input=x), torch.ops.npu.npu_gelu_backward(x, x))
    with pytest.raises(RuntimeError, match="takes 2 positional"):
        torch_npu.npu_gelu_backward(x, x, "tanh")
    defaults = {"bias": None, "input_ids": None, "k_group": 1, "group_count": 1, "out_flag": False, "eps": 1e-20}
    near(torch_npu.npu_moe_gating_top_k(x, 2, **defaults)[0], x.float().softmax(-1).topk(2).values.half(), 1e-3)
    with pytest.raises(RuntimeError, match="does not compute a call with routed_scaling_factor"):
        torch_npu.npu_moe_gating_top_k(x, 2, routed_scaling_factor=2.5)
    with pytest.raises(RuntimeError, match="does not compute a call with act_type"):
        run(built("grouped int8"), "npu")(act_type=1)
    with pytest.raises(RuntimeError, match="need a 950"):
        run(built("MX float4"), "npu")(x1_dtype=torch_npu.float4_e2m1fn_x2)


@pytest.mark.parametrize(
    "name", ["TND", "BNSD_NBSD, with rope", "rows to int4", "static int64", "grouped int4 weight", "routing to int8"]
)
def test_watch_and_drift_follow_a_servers_call(name):
    launch = run(built(name), "npu")
    with nk.watch(quiet=True) as found:
        if "workspace" in launch.keywords:
            torch_npu._npu_fused_infer_attention_score_get_max_workspace(*launch.args, num_heads=4)
        results = launch()
    assert [(r.op, r.verdict, r.emulated) for r in found.results] == [(MODES[name][0], "pass", True)], found
    assert not found.not_covered
    assert all(y is own for y, own in zip(results, launch.keywords.get("out", ()), strict=False))
    drifted = nk.drift(metric := lambda: launch()[0].float().square().mean())
    assert "could not be followed" not in str(drifted.notes) and abs(drifted.total) < 0.01 * metric(), drifted


def test_the_manuals_server_prints_what_the_manual_says(capsys):
    page = (Path(__file__).parents[1] / "docs" / "inference.md").read_text()
    exec(page.partition("stand-in. -->\n```python\n")[2].partition("```")[0], {})
    assert f"```text\n{capsys.readouterr().out}```" in page


def test_attention_gives_gradients_for_tokens_after_the_last_sequence():
    launch = run(built("training attention, with padded lengths"), "npu")
    for x in launch.args[:3]:
        x.requires_grad_()
    with nk.watch(quiet=True) as found:
        launch()[0].backward(torch.randn(12, 2, 32).bfloat16().npu())
    assert found.verdict == "pass" and "backward" in found.results[0].required, found


def _with_inf(count, dtype):
    return torch.ones(count, dtype=dtype), torch.tensor([math.inf] + [1] * (count - 1), dtype=dtype)


@pytest.mark.parametrize(
    ("x", "y", "passes"),
    [
        (*_with_inf(1000, torch.float16), True),
        (*_with_inf(999, torch.float16), False),
        (*_with_inf(10000, torch.float32), True),
        (*_with_inf(9999, torch.float32), False),
        (torch.zeros(5), torch.full((5,), 9e-5), True),
        (torch.tensor([0, 1000.0]), torch.tensor([1e-6, 1000.01]), False),
        (torch.tensor([math.inf, 1]), torch.tensor([math.inf, 1]), False),
        (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 1]), True),
        (torch.tensor([math.inf]).bfloat16(), torch.tensor([math.inf]).bfloat16(), True),
        (torch.tensor([1.0]).bfloat16(), torch.tensor([1 + 2**-7]).bfloat16(), False),
        (np.int32([100000]), np.int32([100009]), True),
        (np.int8([0]), np.int8([-128]), True),
        (torch.ones(2), np.ones(2, np.float32), False),
        (torch.ones(2), torch.ones(1, 2), False),
        ([torch.ones(1)], [], True),
        (1.0, 1.00001, True),
    ],
)
def test_assert_rtol_equal_has_torch_npus_blind_spots(x, y, passes):
    if passes:
        assert ASSERTS.assertRtolEqual(x, y) is None
    else:
        pytest.raises(AssertionError, ASSERTS.assertRtolEqual, x, y)


def test_assert_equal_is_absolute_and_recursive():
    ASSERTS.assertEqual({"a": [torch.tensor([1]).npu(), (2, "b")]}, {"a": [torch.tensor([1.9]), [2 + 1e-6, "b"]]})
    ASSERTS.assertEqual(torch.tensor([math.inf]), torch.tensor([-math.inf]), allow_inf=True)
    for x, y in [(torch.tensor([math.inf]),) * 2, ([1], [1, 2]), (1000.0, 1000.001), ("a", "b"), (None, torch.half)]:
        pytest.raises(AssertionError, ASSERTS.assertEqual, x, y)


def test_decorators_multiply_and_skip_tests():
    seen = []

    @decorator.instantiate_tests
    class Tests(testcase.TestCase):
        @decorator.Dtypes(torch.half, torch.int64)
        @decorator.Formats(2)
        def test_x(self, device, dtype, npu_format):
            seen.append(
                (self._testMethodName, device, common_utils.create_dtype_tensor([2], dtype, npu_format)[1].dtype)
            )

        @common_utils.SupportedDevices(["Ascend950"])
        def test_other_chip(self):
            seen.append("950")

        @common_utils.SupportedDevices(["Ascend910B"])
        @common_utils.SkipIfNotGteCANNVersion("8.3.RC1")
        def test_this_chip(self):
            seen.append("a2")

    outcome = unittest.defaultTestLoader.loadTestsFromTestCase(Tests).run(unittest.TestResult())
    assert seen == ["a2", ("test_x_float16_2", "npu", torch.half), ("test_x_int64_2", "npu", torch.int32)]
    assert (len(outcome.skipped), outcome.wasSuccessful()) == (1, True)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, {}) for op in ("dequant_swiglu_quant", "moe_permute", "moe_unpermute", "quant_matmul")),
        ("weight_quant_matmul", {"group_size": 32, "offsets": "drawn"}),
        *(("grouped_matmul", {"groups_are": kind}) for kind in ("counts", "ends")),
        *(("moe_gating", {"scores": kind, "renormalise": kind == "sigmoid"}) for kind in ("softmax", "sigmoid")),
        ("paged_attention", {"kv_heads": 2}),
        *(("varlen_attention", {"is_causal": causal, "window": n}) for causal in (True, False) for n in (None, 8)),
    ],
)
def test_watch_reads_an_inference_call_as_the_case_that_made_it(op, options):
    (launch,) = (fused.launch for fused in VARIANTS.values() if fused.op == op)
    exec(inspect.getsource(launch), program := {"torch": torch})  # watch skips the calls that npu_kit's own files make
    call = drawn_call(Case.parse(op, dtype="bfloat16", **options))
    inputs = [x.npu() for x in call.inputs]
    with nk.watch(quiet=True) as found:
        program[launch.__name__](*inputs, **call.options)
    (result,) = (result for result in found.results if result.op == op)
    assert found.verdict == "pass" and result.emulated, found
    assert all(result.case.get(key, call.options[key]) == call.options[key] for key in call.options.keys() - {"scale"})
