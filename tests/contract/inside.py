"""Tests that run with the real torch_npu, on the mock of CANN. test_contract.py starts them."""

import inspect
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch_npu
import yaml
from fused_modes import MODES, built, run
from hypothesis import given, settings
from test_rules import results, streamed
from torch_npu.testing import testcase

import npu_kit as nk
from npu_kit.ascend.fused import VARIANTS, variants_of
from npu_kit.ascend.fused.dtype_codes import CODES
from npu_kit.ascend.stand_in.schemas import SCHEMAS
from npu_kit.backends import find_backend
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.core.records import Incident
from npu_kit.devices.launch import Launch
from npu_kit.errors import Unsupported
from npu_kit.ops import CATALOGUE

TABLE = yaml.safe_load(Path(__file__).with_name("launches.yml").read_text())
ACL_DTYPES = {"float32": 0, "float16": 1, "bfloat16": 27}
OF_THE_TABLE = ("forward", "backward", "backward_too", "lacks", "only", "widens", "falls_back", "chip")
LOG = Path(os.environ["MOCK_CANN_LOG"])
FAMILY = find_backend("npu").environment()["family"]


def logged(work):
    LOG.write_text("")
    work()
    torch.npu.synchronize()
    return [json.loads(line) for line in LOG.read_text().splitlines()]


def launched(**keywords):
    """Each entry point's launches. Most of them compute nothing, so nothing is judged."""
    case = Case.parse(**{"device": "npu", **keywords})
    backend, call, found = find_backend(case.device), drawn_call(case), {}
    launch = Launch(case, call, backend)
    observed = []
    for each in logged(lambda: observed.append(launch.observe())):
        found.setdefault(each["name"].removeprefix("aclnn"), []).append(each)
    return found, observed[0]


def argument(launch, position):
    word = launch["reals"][int(position[1:])] if isinstance(position, str) else launch["words"][position]
    return (word["mask"] or word["shape"]) if isinstance(word, dict) else word


def hold_to(row, dtype):
    keywords = {key: value for key, value in row.items() if key not in OF_THE_TABLE} | {"dtype": dtype}
    forward, observed = launched(**keywords, backward=False)
    both, _ = launched(**keywords, backward=row.get("backward_too", True))
    assert observed.incidents == [Incident.of_fallbacks([op]) for op in filter(None, [row.get("falls_back")])]
    for wanted, found in ((row["forward"], forward), (row.get("backward", {}), both)):
        for name, arguments in wanted.items():
            assert name in found, list(found)
            assert {at: argument(found[name][0], at) for at in arguments or {}} == (arguments or {})
    assert not row.get("backward", {}).keys() & forward.keys()
    assert "backward" in row or both.keys() == forward.keys()
    if (words := forward[next(iter(row["forward"]))][0]["words"]) and not row.get("widens"):
        assert words[0]["dtype"] == ACL_DTYPES[dtype]


def name_of(row):
    return "-".join(str(value) for key, value in row.items() if key not in OF_THE_TABLE)


def test_the_table_has_every_kernel():
    listed = {(row["op"], row.get("variant", "torch")) for row in TABLE}
    assert listed == {(op, "torch" if v == "torch" else "fused") for op in CATALOGUE for v in variants_of(op)}


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        pytest.param(row, dtype, id=f"{name_of(row)}-{dtype}")
        for row in TABLE
        for dtype in row.get("only", ACL_DTYPES)
        if row.get("chip", "a2") == FAMILY
    ],
)
def test_a_kernel_reaches_its_entry_point(row, dtype):
    if dtype in ([row["lacks"]] if isinstance(row.get("lacks"), str) else row.get("lacks", ())):
        with pytest.raises(Unsupported, match=f"not {dtype}"):
            hold_to(row, dtype)
    else:
        hold_to(row, dtype)


@pytest.mark.parametrize(
    ("op", "kernel", "right", "wrong"),
    [
        ("swiglu", "npu_swiglu", "(x, dim)", "(x, 1).reshape(32, -1)"),
        ("geglu", "npu_geglu", '== "tanh"', '!= "tanh"'),
        ("attention", "npu_fusion_attention", "(~visible)", "visible"),
        ("attention", "npu_fusion_attention", "** -0.5", "** 0"),
        ("rms_norm", "npu_rms_norm", "weight, eps)", "weight)"),
        ("rotary", "npu_rotary_mul", ", rotary_mode=mode", ""),
        ("varlen_attention", "npu_fusion_attention__tnd", '"pre_tockens": window - 1', '"pre_tockens": window'),
    ],
)
def test_a_planted_argument_is_noticed(monkeypatch, op, kernel, right, wrong):
    fused = VARIANTS[kernel]
    source, names = inspect.getsource(fused.launch), {"torch": torch}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), names)
    monkeypatch.setitem(VARIANTS, kernel, replace(fused, launch=names[fused.launch.__name__]))
    with pytest.raises(AssertionError):
        for row in TABLE:
            if (row["op"], row.get("variant")) == (op, "fused"):
                hold_to(row, "float16")


def test_the_stand_in_has_every_overload_of_its_ops_with_the_wheels_schema():
    ours = {str(torch._C.parse_schema(f"npu::{schema}")) for schema in SCHEMAS}
    names = {torch._C.parse_schema(schema).name for schema in ours}
    assert ours == {str(schema) for name in names for schema in torch._C._jit_get_schemas_for_operator(name)}
    assert {name: getattr(torch_npu, name) for name in CODES} == CODES


if FAMILY == "950":

    @pytest.mark.parametrize("name", MODES)
    def test_a_call_in_each_mode_reaches_cann_and_has_the_results_that_the_tests_give_it(name):
        launch, results = run(call := built(name), "npu"), []
        assert logged(lambda: results.append(launch()))
        got, want = (torch.utils._pytree.tree_leaves(each) for each in (results, call.results))
        for y, own in zip(got, want[:1] if call.op == "npu_fusion_attention" else want, strict=False):
            assert (y.shape, y.dtype) == (own.shape, own.dtype)


@pytest.fixture
def options():
    yield
    unset = {"CUBE_MATH_TYPE": "", "ALLOW_MATMUL_HF32": "disable", "ALLOW_CONV_HF32": "enable"}
    torch_npu._C._npu_setOption(unset | {"ACL_PRECISION_MODE": "must_keep_origin_dtype"})


@pytest.mark.parametrize("chosen", [None, 0, 1, 2, 3, 4])
@pytest.mark.parametrize("mode", ["must_keep_origin_dtype", "allow_fp32_to_fp16"])
@pytest.mark.parametrize("hf32", [False, True])
def test_the_budget_follows_the_math_type_that_cann_is_given(options, hf32, mode, chosen):
    if chosen is not None:
        if not hasattr(torch.npu, "CubeMathType"):
            pytest.skip("this torch_npu has no cube_math_type")
        torch.npu.matmul.cube_math_type = torch.npu.CubeMathType(chosen)
    torch.npu.matmul.allow_hf32 = torch.npu.conv.allow_hf32 = hf32
    torch.npu.set_option({"ACL_PRECISION_MODE": mode})
    backend = find_backend("npu")
    for op, name, at in [("matmul", "Matmul", 3), ("linear", "Addmm", 6), ("conv2d", "Convolution", 10)]:
        given = argument(launched(op=op, backward=False)[0][name][0], at)
        assert backend.hf32(op) == (given in (1, 3))
        assert backend.switches()["conv." * (op == "conv2d") + "float16_operands"] == (given == 2)
    assert not backend.hf32("relu")


@pytest.mark.parametrize("dtype", ACL_DTYPES)
@pytest.mark.parametrize("op", ["relu", "tanh", "sigmoid"])
def test_a_pass_and_a_fail_travel_the_whole_way(monkeypatch, op, dtype):
    result = nk.check(op, device="npu", dtype=dtype)
    assert result.verdict == "pass" and "backward" in result.required, result
    assert result.emulated and "no evidence about hardware" in str(result)
    monkeypatch.setenv("MOCK_CANN_SKEW", f"aclnn{op.capitalize()}")
    assert nk.check(op, device="npu", dtype=dtype).verdict == "fail"


def test_watch_names_the_entry_point_that_is_wrong(monkeypatch):
    def step():
        x = torch.randn(16, 64).npu().requires_grad_()
        with nk.watch(quiet=True) as found:
            torch.sigmoid(torch.tanh(x)).backward(torch.randn(16, 64).npu())
        return found

    sound = step()
    assert sound.verdict == "pass" and sound.coverage == 1, sound
    assert {finding.op for finding in sound.calls} >= {"tanh", "sigmoid"}
    for entry_point, op in {"aclnnTanh": "tanh", "aclnnSigmoidBackward": "sigmoid"}.items():
        monkeypatch.setenv("MOCK_CANN_SKEW", entry_point)
        assert [finding.op for finding in step().failures] == [op]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(results())
def test_our_assert_rtol_equal_says_what_the_real_one_does(pair):
    got, golden = pair
    try:
        testcase.TestCase().assertRtolEqual(golden.to(got.dtype), got)
    except AssertionError:
        assert streamed(got, golden)["assertRtolEqual"] == "fail"
    else:
        assert streamed(got, golden)["assertRtolEqual"] == "pass"


def test_a_strided_linear_adds_its_bias_apart():
    found, _ = launched(op="linear", shape=(2, 5, 16), layout={"x": "transposed"}, backward=False)
    assert "Matmul" in found and found.keys() & {"Add", "InplaceAdd"}
    assert "Addmm" in launched(op="linear", shape=(2, 5, 16))[0]


def test_a_fallback_is_inconclusive_every_time():
    for _ in range(2):
        result = nk.check(
            "relu", device="npu", kernel=lambda x: (torch.special.airy_ai(x), x.relu())[1], backward=False
        )
        assert result.verdict == "inconclusive" and "airy_ai" in result.cause


def test_gelu_is_known_and_the_remedy_says_if_the_switch_came_late():
    assert nk.check("gelu", device="npu", backward=False).known == ["ascend-gelu-is-tanh"]
    if not hasattr(torch.npu, "use_compatible_impl"):
        return
    try:
        torch.npu.use_compatible_impl(True)
        result = nk.check("gelu", device="npu", backward=False)
        assert result.verdict == "known" and "first call of gelu" in result.cause
    finally:
        torch.npu.use_compatible_impl(False)
