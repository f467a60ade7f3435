"""What holds for every `Fused` record, and that one record is all that a new fused op needs."""

import ast
import inspect
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from test_emulate import emulate, needs_the_stand_in

import npu_kit as nk
from npu_kit.ascend.chips import CHIPS
from npu_kit.ascend.emu.core import Core
from npu_kit.ascend.fused import RECORDS, VARIANTS
from npu_kit.capture.readers.names import read
from npu_kit.capture.readers.recording import record
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.ops import CATALOGUE

# watch reads the first as the dynamic_quant that it is made of, and has no reader for the second.
NOT_READ_BACK = ("npu_dynamic_quant__groups", "npu_apply_adam_w")
READ_BACK = [name for name in VARIANTS if name not in NOT_READ_BACK]


def draw(fused, **keywords):
    """Return a call within the op's limits, or None if `keywords` put it outside them."""
    case = Case.parse(fused.op, **{"dtype": "float16", "backward": False, **fused.survey, **keywords})
    call = drawn_call(case)
    limits = fused.limits.rules if fused.limits else lambda *inputs, **options: []
    rules = limits(*call.inputs, **call.options, chip=CHIPS["a2"], jit_compile=False, backward=False)
    return None if any(is_broken for is_broken, _ in rules) else call


def launch_and_read(fused, call, monkeypatch):
    """Return what the launch gave back, and the `Recorded` that watch makes of its call of torch_npu."""
    name, seen = fused.name.partition("__")[0], []

    def op(*args, **kwargs):
        results = RECORDS[name].stand_in(Core.default(CHIPS["950"]), *args, **kwargs)
        reading = read(name, args, kwargs)
        seen.append(record(reading, reading.returned(results, (), {}), autocast=None, strided=False))
        return results

    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(**{name: op}))
    returned = fused.launch(*call.inputs, **call.options)
    (recorded,) = seen
    return returned, recorded


def in_float64(call):
    inputs = [x.double() if x is not None and x.is_floating_point() else x for x in call.inputs]
    return call.op.formula(*inputs, **call.options)


def assert_same_values(got, want):
    def values(tensors):
        tensors = tensors if isinstance(tensors, tuple | list) else [tensors]
        return [x if x is None else x.double() for x in tensors]

    torch.testing.assert_close(values(got), values(want), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", READ_BACK)
def test_reading_back_a_launched_call_gives_the_original_call(name, monkeypatch):
    fused, op = RECORDS[name], CATALOGUE[RECORDS[name].op]
    call = draw(fused, **({"scale": 0.3} if "scale" in op.options else {}))
    returned, recorded = launch_and_read(fused, call, monkeypatch)
    assert (recorded.name, recorded.call.options) == (fused.op, call.options)
    if fused.op == "varlen_attention":  # the launch leaves out empty sequences
        call = replace(call, inputs=[*call.inputs[:3], call.inputs[3].unique()])
    assert_same_values(recorded.call.inputs, call.inputs)
    assert_same_values(recorded.outputs, returned)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        pytest.param(name, {key: value}, id=f"{name}-{key}={value}")
        for name in READ_BACK
        for op in [CATALOGUE[RECORDS[name].op]]
        for key, option in {**op.options, **op.sizes}.items()
        for value in option.others
        if draw(RECORDS[name], **{key: value})
    ],
)
def test_with_other_options_the_call_that_is_read_back_computes_the_same(name, keywords, monkeypatch):
    """It may be written in another way: `is_causal` comes back as a mask, and a default scale as its value."""
    call = draw(RECORDS[name], **keywords)
    assert_same_values(in_float64(launch_and_read(RECORDS[name], call, monkeypatch)[1].call), in_float64(call))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_launch_needs_only_torch_since_reproducers_copy_its_source(name):
    launch = VARIANTS[name].launch
    exec(inspect.getsource(launch), {"torch": torch})  # evaluates its annotations
    used = {node.id for node in ast.walk(ast.parse(inspect.getsource(launch))) if isinstance(node, ast.Name)}
    assert used & set(inspect.getclosurevars(launch).globals) <= {"torch"}
    assert "torch_npu" in launch.__code__.co_varnames


NEW_RECORD = """

def _launch_tanh(x):
    import torch_npu

    return torch_npu.npu_new_tanh(x)


RECORDS.append(
    Fused(
        "npu_new_tanh",
        "tanh",
        limits=Limits(NO_BFLOAT16),
        launch=_launch_tanh,
        read=partial(torch_ops.elementwise, "tanh"),
        stand_in=partial(_activate, "tanh"),
    )
)
"""
USES_IT = """
import pytest, torch, torch_npu, npu_kit as nk
from npu_kit.survey.surveying import kernels_of

for device in ("emu", "npu"):
    for dtype, verdict in {"float16": "pass", "bfloat16": "unsupported"}.items():
        result = nk.check("tanh", device=device, variant="npu_new_tanh", dtype=dtype)
        assert result.verdict == verdict, result
assert "npu_new_tanh" in {keywords["variant"] for keywords in kernels_of("npu", ["tanh"])}

x = torch.randn(8, 64).half().npu()
with nk.watch(quiet=True) as found:
    torch_npu.npu_new_tanh(x)
assert [(r.op, r.case["variant"], r.verdict) for r in found.results] == [("tanh", "npu_new_tanh", "pass")], found
with pytest.raises(RuntimeError, match="not bfloat16"):
    torch_npu.npu_new_tanh(x.bfloat16())

torch_npu.npu_new_tanh = torch.sigmoid
assert nk.check("tanh", device="npu", variant="fused").verdict == "fail"
"""


@pytest.mark.slow
@needs_the_stand_in
def test_a_new_fused_op_costs_one_record_in_one_file(tmp_path):
    package = shutil.copytree(Path(nk.__file__).parent, tmp_path / "npu_kit")
    with (package / "ascend" / "fused" / "activations.py").open("a") as file:
        file.write(NEW_RECORD)
    (tmp_path / "script.py").write_text(USES_IT)
    done = emulate("script.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
