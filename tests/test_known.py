"""Known issues: a documented deviation is `known` only on its device, and only where it explains the numbers."""

import pytest
import torch
import torch.nn.functional as F

import npu_kit as nk
from npu_kit.judging.known import known_issues

ENTRY = """\
- name: our-gelu-is-tanh
  device: cpu
  op: gelu
  when: {kernel: any}
  behaves: {options: {approximate: tanh}}
  summary: Our gelu is the tanh form
  source: the kernel's manual
  remedy: ask for the erf form
"""


@pytest.fixture(autouse=True)
def issues(tmp_path, monkeypatch):
    """The user's file, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NPU_KIT_KNOWN", raising=False)
    return tmp_path / "known-issues.yml"


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def check(kernel=tanh_gelu, op="gelu", **keywords):
    return nk.check(op, **{"device": "cpu", "shape": (8, 66), "kernel": kernel, **keywords})


def test_ascends_gelu_is_known_with_its_source_and_remedy():
    result = check(None, device="emu:a2")
    assert (result.verdict, result.passed, result.known) == ("known", True, ["ascend-gelu-is-tanh"])
    assert all(word in result.cause for word in ("tanh", "source", "npu_gelu"))
    result.raise_on_failure()
    with pytest.raises(AssertionError, match="KNOWN"):
        result.raise_on_failure(strict=True)


def test_a_devices_issue_does_not_excuse_other_devices_or_a_users_kernel():
    assert check(None, device="emu:950").verdict == "pass"
    assert check(None, device="emu:a2", approximate="tanh").verdict == "pass"
    assert check(device="emu:a2").verdict == "fail"


def test_judge_applies_the_issues_of_the_environment_that_it_is_told():
    on_device = check(None, device="emu:a2", backward=False)
    tensors = on_device.evidence.call.inputs, on_device.evidence.observed.outputs
    assert nk.judge("gelu", *tensors).verdict == "fail"
    assert nk.judge("gelu", *tensors, environment=on_device.environment, variant="torch").verdict == "known"


def test_the_bundled_issues_name_real_ops():
    bundled = list(known_issues())
    assert bundled
    assert {op for issue in bundled for op in issue.op} <= set(nk.ops.CATALOGUE)


def test_a_users_file_is_read_from_the_working_directory_and_after_each_change(issues):
    assert check().verdict == "fail"
    issues.write_text(ENTRY)
    result = check()
    assert (result.verdict, result.known) == ("known", ["our-gelu-is-tanh"])
    assert "ask for the erf form" in result.cause
    issues.write_text("# nothing left\n")
    assert check().verdict == "fail"


def test_more_files_by_the_environment_variable(tmp_path, monkeypatch):
    (tmp_path / "team.yml").write_text(ENTRY)
    monkeypatch.setenv("NPU_KIT_KNOWN", str(tmp_path / "team.yml"))
    assert check().verdict == "known"
    monkeypatch.setenv("NPU_KIT_KNOWN", str(tmp_path / "absent.yml"))
    with pytest.raises(nk.BadInput, match="absent.yml"):
        check()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(issues, encoding):
    issues.write_bytes(ENTRY.replace("\n", "\r\n").encode(encoding))
    assert check().verdict == "known"


@pytest.mark.parametrize(
    "typed",
    [
        ENTRY.replace("device: cpu", "Device: ＣＰＵ").encode(),
        ENTRY.replace("{kernel: any}", "{kernel: any, backward: yes}").encode(),
        ENTRY.replace("approximate: tanh", "Approximate: Tanh").encode(),
        ENTRY.replace("- name", "  name").encode(),
        f"# 已知问题\n{ENTRY}".encode("gbk"),
    ],
    ids=["letter case and width", "yes", "an option", "no dash", "a comment in GBK"],
)
def test_a_file_as_people_type_it(issues, typed):
    issues.write_bytes(typed)
    assert check().known == ["our-gelu-is-tanh"]


def test_an_issue_excuses_only_the_deviation_that_it_describes(issues):
    def overwrites(x):
        y = tanh_gelu(x)
        x.zero_()
        return y

    issues.write_text(ENTRY)
    assert check(lambda x: tanh_gelu(x) * 1.0001).verdict == "fail"
    assert check(overwrites, backward=False).verdict == "fail"


def test_an_issue_that_no_longer_occurs_is_named(issues):
    issues.write_text(ENTRY)
    result = check(lambda x: F.gelu(x))
    assert (result.verdict, result.known_absent) == ("pass", ["our-gelu-is-tanh"])


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("device: cpu", "device: [cuda, npu]", "fail"),
        ("op: gelu", "op: [silu, GELU]", "known"),
        ("op: gelu", "op: silu", "fail"),
        ("op: gelu", "dtype: fp32", "known"),
        ("op: gelu", "dtype: [fp16, bf16]", "fail"),
        ("op: gelu", "versions: {torch: '>=2.7'}", "known"),
        ("op: gelu", "versions: {torch: '<2.7'}", "fail"),
        ("op: gelu", "versions: {cann: '>=8'}", "fail"),
        ("op: gelu", "tensors: grad x", "fail"),
        ("{kernel: any}", "{}", "fail"),
        ("{kernel: any}", "{kernel: 'test_known:tanh_gelu'}", "known"),
        ("{kernel: any}", "{kernel: any, seed: 1}", "fail"),
    ],
)
def test_what_an_issue_covers(issues, old, new, verdict):
    issues.write_text(ENTRY.replace(old, new))
    assert check().verdict == verdict


def with_half_operands(a, b):
    return a.half().float() @ b.half().float()


def saturating_exp(x):
    return x.exp().clamp_max(torch.finfo(x.dtype).max)


@pytest.mark.parametrize(
    ("op", "behaves", "kernel", "keywords"),
    [
        ("silu", "{require: stepwise}", lambda x: x * x.sigmoid(), {"dtype": "bfloat16"}),
        ("matmul", "{operands: float16}", with_half_operands, {}),
        ("matmul", "{hf32: true}", with_half_operands, {}),
        ("sum", "{accumulator: bfloat16}", lambda x: sum(x.unbind(-1)), {"dtype": "bfloat16"}),
        ("exp", "{saturates: true}", saturating_exp, {"dtype": "float16", "values": "uniform(0, 14)"}),
    ],
)
def test_each_kind_of_behaviour(issues, op, behaves, kernel, keywords):
    assert check(kernel, op, backward=False, **keywords).verdict == "fail"
    issues.write_text(ENTRY.replace("op: gelu", f"op: {op}").replace("{options: {approximate: tanh}}", behaves))
    assert check(kernel, op, backward=False, **keywords).verdict == "known"
    assert check(lambda *inputs: kernel(*inputs) * 0.5, op, backward=False, **keywords).verdict == "fail"


def test_an_issue_without_a_behaviour_excuses_one_percent(issues):
    issues.write_text(ENTRY.replace("  behaves: {options: {approximate: tanh}}\n", ""))
    assert [check(lambda x, f=f: torch.nn.functional.gelu(x) * f).verdict for f in (1.005, 1.05)] == ["known", "fail"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (ENTRY.replace("  remedy: ask for the erf form\n", ""), "entry 1 remedy"),
        (ENTRY + ENTRY.replace("op:", "ops:"), "entry 2 ops"),
        (ENTRY.replace("op: gelu", "dtype: int4"), "int4"),
        (ENTRY.replace("op: gelu", "versions: {torch: newest}"), "newest"),
        (ENTRY.replace("approximate: tanh", "aproximate: tanh"), "aproximate"),
        ("no list", "list"),
        ("- [", "Not valid YAML"),
        ("- name: a\n\tdevice: cpu", "line 2, column 1.*not tabs"),
        ("- name: a\n  device： cpu\n  op: gelu", "full-width"),
        pytest.param("[" * 100_000, "nest", id="deep"),
    ],
)
def test_a_bad_file_names_its_cause(issues, text, named):
    issues.write_text(text)
    with pytest.raises(nk.BadInput, match=named):
        check()
