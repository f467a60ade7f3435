"""watch on the modes of torch_npu's inference ops. Each op has its real schema, and a kernel on the CPU."""

import inspect
import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fused_modes import BF16, E4M3, F16, MODES, attention, built, product, run
from test_emulate import needs_the_stand_in
from test_msprobe import Dump

import npu_kit as nk
from npu_kit.ascend.chips import CHIPS
from npu_kit.ascend.emu.core import Core
from npu_kit.ascend.fused import RECORDS
from npu_kit.ascend.stand_in.other_ops import OTHER_OPS
from npu_kit.ascend.stand_in.schemas import SCHEMAS
from npu_kit.capture.readers.names import read
from npu_kit.ops import CATALOGUE
from npu_kit.reading.reading import NotCovered

pytestmark = needs_the_stand_in


def watched(call, around=lambda launch: launch(), **keywords):
    """Return what watch finds of a kernel that gives the call's results."""

    def kernel(*args, out=None, **kwargs):
        return call.results if out is None else tuple(map(torch.Tensor.copy_, out, call.results))

    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define(next(schema for schema in SCHEMAS if schema.startswith(f"{call.op}(")))
        library.impl(call.op, kernel, "CPU")
        launch = run(call)
        with nk.watch(quiet=True, **keywords) as found:
            around(launch)
    return found


@pytest.mark.parametrize("name", MODES)
def test_a_sound_kernel_passes(name):
    found = watched(built(name))
    assert [(r.op, r.verdict) for r in found.results] == [(MODES[name][0], "pass")], found
    assert found.verdict == "pass" or "NaN or Inf" in found.cause, found  # NaN fills what the op leaves undefined


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize(("name", "fault"), [(name, fault) for name in MODES for fault in MODES[name][2]])
def test_a_faulty_kernel_fails(name, fault):
    found = watched(built(name, fault=fault))
    assert [(r.op, r.verdict) for r in found.results] == [(MODES[name][0], "fail")] and found.verdict == "fail", found


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("MX float4", "block", "weight_scale from the block before it"),
        ("grouped int4 weight", "offset", "subtracts the offset"),
        ("TND, with a window", "window", "one key too wide"),
        ("TND, with rope", "rope", "leaves out the rope"),
        ("rows to e4m3", "signed", "signed maximum"),
        ("MX, ties away", "mode", "ignores round_mode"),
        ("routing with MX scales", "bit", "rows is outside the budget at 1 of"),
        ("routing to MX", "exponent", "scales"),
    ],
)
def test_a_saved_call_shows_the_fault_again(name, fault, words, tmp_path):
    saved = watched(built(name, fault=fault), out=tmp_path).failures[0].saved
    assert words in nk.reopen(saved).cause
    with pytest.raises(AssertionError, match=words):
        exec(json.loads((tmp_path / "results.jsonl").read_text())["reproducer"])
    assert nk.reopen(saved, device="cpu").passed
    assert nk.reopen(saved, device="emu").verdict == "unsupported"  # and not a pass of some other kernel


@pytest.mark.slow
@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (partial(product, scales="int64", result=F16, size=(64, 7168, 64)), "scale"),
        (partial(product, "int4", along="n", counts=[9, 0, 3, 20], size=(40, 7168, 64), result=F16), "tail"),
        (partial(product, "e2m1", scales="mx", size=(32, 7168, 96)), "block"),
        (partial(attention, "TND", (1, 3), (2100, 40), heads=(32, 1), widths=(128, 128), sparse=3, lse=True), "lse"),
    ],
)
def test_a_call_of_a_models_width_is_judged(build, fault):
    torch.manual_seed(0)
    (sound,) = watched(build()).results
    is_mostly_cache = fault == "lse"  # so that leaving out queries would save nothing
    assert sound.passed and (not sound.sampled if is_mostly_cache else sound.sampled["y"] < 1)
    assert watched(build(fault=fault)).verdict == "fail"


@pytest.mark.parametrize(
    ("name", "changes", "why"),
    [
        ("static float16", {"output_dtype": None}, "a result of int8"),
        ("static float16", {"offset": torch.ones(16)}, "offset"),
        ("static float16", {"bias": torch.ones(16)}, "bias with a packed scale"),
        ("int32 bias", {"bias": torch.ones(6, 1, 16).int()}, "a bias for each sample"),
        ("int32 bias", {"x1_dtype": 290}, "hifloat8"),
        ("MX float4", {"group_sizes": [1, 1, 64]}, "group_sizes"),
        ("MX float4", {"scale_dtype": None}, "a scale of uint8"),
        ("grouped int8", {"act_type": 5}, "act_type"),
        ("grouped int8", {"group_type": 2}, "group_type"),
        ("grouped int8", {"group_list_type": 2}, "pairs"),
        ("grouped int8", {"group_list": torch.tensor([3, 1, 4])}, "do not divide"),
        ("grouped int8", {"weight": [torch.ones(3, 128, 2).int()]}, "int8 times int4"),
        ("grouped int8", {"weight": [torch.ones(128, 16, dtype=torch.int8)] * 3}, "several tensors"),
        ("TND, causal", {"inner_precise": 1}, "inner_precise"),
        ("TND, causal", {"atten_mask": None}, "without its mask"),
        ("TND, causal", {"atten_mask": torch.ones(2048, 2048).bool().triu(2)}, "without its mask"),
        ("TND, causal", {"sparse_mode": 9}, "sparse_mode 9"),
        ("TND, causal", {"sparse_mode": 0}, "a mask of its own"),
        ("TND, causal", {"actual_seq_lengths": [3, 4, 11]}, "do not fit"),
        ("TND, paged", {"block_table": torch.full((3, 3), -1).int()}, "outside the cache"),
        ("BSH, with a mask", {"pse_shift": torch.ones(1, 4, 6, 37).to(BF16)}, "pse_shift"),
        ("int8 cache", {"key_antiquant_mode": 1}, "key_antiquant_mode"),
        ("int8 cache", {"key_antiquant_offset": torch.ones(1)}, "key_antiquant_offset"),
        ("int8 cache", {"value_antiquant_scale": None}, "v must be bfloat16"),
        ("rows to e4m3", {"quant_mode": "pertensor"}, "quant_mode"),
        ("MX, down", {"dst_type": 297}, "float4_e1m2"),
        ("MX, down", {"dst_type": E4M3}, "round_mode"),
        ("routing of all rows", {"active_num": 5}, "a limit on the rows"),
        ("routing of all rows", {"drop_pad_mode": 1}, "drop_pad_mode"),
        ("routing of all rows", {"quant_mode": 9}, "quant_mode 9"),
        ("gating with one group", {"group_count": 4}, "group_count"),
    ],
)
def test_a_mode_that_is_not_read_gets_no_verdict(name, changes, why):
    call = built(name)
    found = watched(replace(call, kwargs=call.kwargs | changes))
    assert not found.results and found.verdict == "inconclusive" and why in str(found.not_covered), found


def test_4_bit_weights_in_a_blocked_format_are_not_read(monkeypatch):
    class OnCard(torch.Tensor):
        device = SimpleNamespace(type="npu")

    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(get_npu_format=lambda x: 29))
    x, weight, scale = (call := built("int4 along N")).args
    with pytest.raises(NotCovered, match="blocked format"):
        read(call.op, (x, weight.as_subclass(OnCard), scale), call.kwargs)


@pytest.mark.parametrize(
    "name", ["grouped int8", "TND, paged", "training attention, with padded lengths", "routing to some experts"]
)
def test_a_result_says_which_rows_the_op_leaves_undefined(name):
    assert any(note.startswith("Not judged: ") for note in watched(built(name)).results[0].notes)


@pytest.mark.parametrize(("keys", "value", "verdict"), [(3, 0.5, "pass"), (3, 50, "fail"), (0, 0.01, "fail")])
def test_a_query_that_sees_no_key_is_still_held_to_something(keys, value, verdict):
    """With all its keys hidden it may be any mean of the values. Without keys it must be zero."""
    torch.manual_seed(0)
    call = attention(queries=(5, 9), keys=(keys, 20), sparse=3)
    call.results[0][:2] = value
    assert watched(call).verdict == verdict


def test_on_a_310p_the_counts_are_running_totals_whatever_is_asked(monkeypatch):
    card = SimpleNamespace(is_initialized=lambda: True, get_soc_version=lambda: CHIPS["310p"].soc_version)
    monkeypatch.setattr(torch, "npu", card, raising=False)
    for name in ("routing of all rows", "routing without counts"):
        assert [watched(built(name, fault=fault)).verdict for fault in ("counts", None)] == ["pass", "fail"]


def test_a_call_that_only_updates_a_captured_graph_is_not_judged_by_its_stale_results(monkeypatch):
    card = SimpleNamespace(
        graph_task_update_begin=lambda stream, handle: None, graph_task_update_end=lambda stream: None
    )
    monkeypatch.setattr(torch, "npu", card, raising=False)

    def update_then_run(launch):
        torch.npu.graph_task_update_begin(None, None)
        launch()
        torch.npu.graph_task_update_end(None)
        launch()

    found = watched(built("TND", fault="tail"), update_then_run)
    assert [f.calls for f in found.failures] == [1] and "captured in a graph" in str(found.not_covered), found


def test_a_mode_is_judged_in_a_dump_but_makes_no_case(tmp_path, cli):
    for tensors, statuses in {True: [0, 1], False: [1, 1]}.items():
        for fault, status in zip((None, "expert"), statuses, strict=True):
            call, dump = built("grouped static", fault=fault), Dump(tmp_path / f"{tensors}{fault}", tensors=tensors)
            dump.put("NPU.npu_grouped_matmul.0.forward", input_args=[], input_kwargs=call.kwargs, output=call.results)
            dump.write()
            code, printed = cli("judge", dump.root, "--out", dump.root / "out")
            assert (code != 0) == status and ("needs the saved tensors" in printed) != tensors, printed


def test_a_mode_is_no_op_of_the_catalogue():
    assert not {mode.name for record in RECORDS.values() for mode in record.modes} & CATALOGUE.keys()
    with pytest.raises(nk.BadInput, match="No case can be drawn"):
        nk.check("scaled_matmul")


@pytest.mark.parametrize("name", MODES)
def test_the_stand_in_computes_what_a_sound_kernel_does(name):
    call = built(name)
    op, kwargs = call.op.removesuffix(".out"), {k: v for k, v in call.kwargs.items() if k not in ("out", "workspace")}
    if op == "npu_moe_gating_top_k":  # the dispatcher's wrapper leaves out arguments at their defaults
        kwargs = {"group_select_mode": 1}
    results = RECORDS[op].stand_in(Core.default(CHIPS["950"]), *call.args, **kwargs)
    got, want = (torch.utils._pytree.tree_leaves(each)[0] for each in (results, call.results))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert [r.verdict for r in watched(replace(call, op=op, kwargs=kwargs, results=results)).results] == ["pass"]


def test_each_function_of_the_stand_in_has_the_names_and_defaults_of_its_schema():
    functions = {name: record.stand_in for name, record in RECORDS.items() if record.stand_in} | OTHER_OPS
    functions |= {f.__name__: f for record in RECORDS.values() for f in (*record.other_ops, *record.wrappers)}
    del functions["_apply_adam_w"]  # a step of npu_apply_adam_w, which torch_npu lacks
    schemas = [*map(torch._C.parse_schema, SCHEMAS)]
    for name, function in functions.items():
        arguments = {a.name: a for schema in schemas if schema.name == name for a in schema.arguments}
        for key, own in inspect.signature(function).parameters.items():
            if key != "core" and own.kind is not own.VAR_KEYWORD:
                assert key in arguments, (name, key)
                assert not arguments[key].has_default_value() or own.default == arguments[key].default_value, (
                    name,
                    key,
                )
