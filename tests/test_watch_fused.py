"""watch on the stand-in torch_npu, which needs a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from npu_kit.capture.saved import reopen

pytestmark = pytest.mark.slow
FUSED_CALLS = Path(__file__).with_name("watch_fused_calls.py")


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", "npu_kit.cli", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode == 2 and "torch" in done.stderr:
        pytest.skip(done.stderr)  # a real torch_npu, or a torch that is too old for the stand-in
    return done


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    out = tmp_path_factory.mktemp("fused")
    done = run("watch", "--emulate", "--out", out, FUSED_CALLS)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return out, [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()], done.stdout


def test_every_fused_call_is_judged_once_and_passes(watched):
    _, records, printed = watched
    sound = [record for record in records if record["module"] == "Sound" and not record["node"]]
    got = sorted(f"{r['case']['variant']} {r['verdict']} {'backward' in r['required']}" for r in sound)
    assert got == sorted(printed.splitlines())
    assert all(record["emulated"] and record["environment"]["device"] == "npu:0" for record in sound)


def test_steps_of_the_emulated_kernels_are_not_taken_for_the_programs(watched):
    out, records, _ = watched
    assert all("watch_fused_calls.py" in record["source"] for record in records)
    listed = json.loads((out / "run.json").read_text())["not_covered"]
    assert listed == {"npu_fusion_attention (pse, padding_mask or sink)": 1, "exp (inconclusive)": 1}


def test_known_issue_of_the_device_applies(watched):
    assert [(r["op"], r["known"]) for r in watched[1] if r["verdict"] == "known"] == [("gelu", ["ascend-gelu-is-tanh"])]


def test_fallback_to_the_cpu_is_inconclusive_also_when_reopened(watched):
    out, records, _ = watched
    (record,) = (record for record in records if record["verdict"] == "inconclusive")
    assert "aten::exp.out fell back" in record["cause"] and reopen(out / record["saved"]).cause == record["cause"]


def test_faulty_fused_call_is_reopened_without_the_device(watched):
    out, records, _ = watched
    (failure,) = (record for record in records if record["verdict"] == "fail")
    result = reopen(out / failure["saved"])
    assert (failure["module"], result.op, result.verdict, result.emulated) == ("Faulty", "rms_norm", "fail", True)
    assert reopen(out / failure["saved"], device="emu").passed


INTEGERS = """
import torch, torch_npu, npu_kit as nk
from torch.utils._python_dispatch import TorchDispatchMode

class Miscounting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result + 1 if func is torch.ops.aten.sum.dim_IntList and result.is_npu else result

def lengths(mask, scale):
    with nk.watch(quiet=True) as found:
        (mask != 0).sum(-1) * scale
    print(found.verdict, *(failure.op for failure in found.failures))

mask = torch.randint(2, (8, 64)).npu()
lengths(mask, 0.5), lengths(mask, 2)
with Miscounting():
    lengths(mask, 0.5), lengths(mask, 2)
"""


def test_calls_on_integers_can_fail_but_make_no_pass_alone(tmp_path):
    (script := tmp_path / "integers.py").write_text(INTEGERS)
    done = run("emulate", script)
    assert done.stdout.splitlines() == ["pass", "inconclusive", "fail sum", "fail sum"], done.stderr
