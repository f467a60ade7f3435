"""The one judge and the one runner: how a verdict is chosen, who is blamed, and what a reproducer runs."""

import dataclasses
import inspect
import itertools
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import npu_kit as nk
from npu_kit.core.records import Call, Incident, Kind, Observed
from npu_kit.judging.judge import VERDICT_OF, Origin, judge_call
from npu_kit.judging.policy import Policy
from npu_kit.ops import CATALOGUE

X = torch.linspace(-3, 3, 64).view(4, 16)
CALL = Call(CATALOGUE["relu"], [X], {})


def judged(outputs, kinds=(), **policy):
    observed = Observed(outputs, incidents=[Incident(kind, kind.name) for kind in kinds])
    return judge_call(CALL, observed, Policy(explains=False, **policy), Origin({"op": "relu"}))


def test_only_right_results_without_an_incident_pass():
    assert judged([X.relu()]).verdict == "pass"
    assert [judged(outputs).verdict for outputs in ([], [None], [X], [X.relu()[1:]])] == ["fail"] * 4
    assert judged([X.relu()], needs_gradients=True).verdict == "inconclusive"


@pytest.mark.parametrize("kind", Kind)
def test_an_incident_is_no_pass_and_hides_no_failure(kind):
    for outputs in ([], [X.relu()]):
        result = judged(outputs, [kind])
        assert (result.verdict, result.cause, result.passed) == (VERDICT_OF[kind], kind.name, False)
    assert judged([X], [kind]).verdict == "fail"


def test_the_order_of_incidents_does_not_matter():
    for kinds in itertools.combinations(Kind, 2):
        assert judged([], kinds).verdict == judged([], kinds[::-1]).verdict


def test_a_result_needs_a_verdict_and_cannot_be_changed():
    with pytest.raises(TypeError, match="verdict"):
        nk.Result({}, {})
    with pytest.raises(dataclasses.FrozenInstanceError):
        judged([X]).verdict = nk.Verdict.PASS


def test_only_the_judge_and_the_reader_of_run_folders_build_a_result():
    package = Path(nk.__file__).parent
    builders = {path.name for path in package.rglob("*.py") if re.search(r"[ =(]Result\((?!Outcome)", path.read_text())}
    assert builders == {"judge.py", "records.py"}


@pytest.mark.parametrize("broken", ["judging.checking.drawn_call", "devices.launch.Placed", "judging.judge.compare"])
def test_our_own_exception_is_not_blamed_on_the_kernel(broken, monkeypatch):
    monkeypatch.setattr(f"npu_kit.{broken}", lambda *args, **kwargs: 1 / 0)
    result = nk.check("relu", kernel=torch.relu, device="cpu")
    assert result.verdict == "error" and result.cause.startswith("npu_kit itself failed")
    assert "kernel raised" not in result.cause and "ZeroDivisionError" in result.cause


def test_the_kernels_exception_is_blamed_on_the_kernel():
    assert nk.check("relu", kernel=lambda x: 1 / 0, device="cpu").cause.startswith("The kernel raised ZeroDivision")


def test_a_saved_call_that_claims_a_pass_is_no_pass(tmp_path):
    original = Path(__file__).with_name("released") / "call.safetensors"
    with safe_open(original, "pt") as file:
        header = json.loads(file.metadata()["npu_kit_call"]) | {"imposed": ["pass", "Trust me."]}
    save_file(load_file(original), tmp_path / "forged.safetensors", {"npu_kit_call": json.dumps(header)})
    assert nk.reopen(tmp_path / "forged.safetensors").verdict == "fail"


def wrong_under_autocast(x, weight):
    return x @ weight * (1.1 if torch.is_autocast_enabled("cpu") else 1)


def test_the_reproducer_runs_under_the_callers_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        result = nk.check("matmul", kernel=wrong_under_autocast, device="cpu", shape=(8, 32))
    assert result.verdict == "fail"
    with pytest.raises(AssertionError, match="got"):
        exec(result.reproducer, {"__name__": "__main__"})


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("check", "require"),
        ("judge", "allow"),
        ("verify", "reuses"),
        ("assert_correct", "hf32"),
        ("define_op", "grade"),
    ],
)
def test_a_public_function_lists_its_keywords(name, keyword):
    assert keyword in inspect.signature(getattr(nk, name)).parameters
