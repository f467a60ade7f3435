"""The zoo's labels hold, and the audit is right about a sample. benchmarks/audit_rates.py audits them all."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.ops import CATALOGUE
from npu_kit.ops.importing import import_named
from npu_kit.rules import RULES
from npu_kit.zoo import parts, specimens
from npu_kit.zoo.rates import OURS, Trial, mistakes, run_trial

SAMPLE = specimens(  # a kernel for each family of the audit's cases, and sound ones that fixed tolerances reject
    "rotary:always_half",
    "softmax:counts_padding",
    "relu:writes_past_out",
    "gelu:ignores_strides",
    "relu:gradient_at_zero",
    "gelu:tanh_overflows",
    "matmul:hf32_operands",
    "relu:drops_nan_in_tail",
    "softmax:entropy_sum_overflows",
    "norms:one_pass_variance",
    "sums:length_wraps",
    "norms:races_in_backward",
    "gelu:abramowitz_stegun",
    "gated:glu_stepwise",
    "softmax:online",
    "sums:sequential",
)


def name_of(specimen):
    return specimen.name


def test_every_op_has_sound_and_faulty_kernels_that_a_grid_can_name():
    assert {s.op for s in specimens("sound")} == {s.op for s in specimens("faulty")} == set(CATALOGUE)
    for specimen in specimens():
        assert import_named(specimen.path) is specimen.kernel
        assert specimen.kernel.__doc__


@pytest.mark.parametrize("specimen", specimens(), ids=name_of)
def test_a_sound_kernel_passes_its_default_case_and_no_kernel_raises(specimen):
    for dtype in specimen.dtypes if specimen.sound else specimen.dtypes[:1]:
        result = nk.check(specimen.op, kernel=specimen.path, dtype=dtype, device="cpu")
        assert result.verdict in (["pass"] if specimen.sound else ["pass", "fail"]), result
        assert "backward" in result.required or not CATALOGUE[specimen.op].backward_grade, result


@pytest.mark.parametrize("specimen", SAMPLE, ids=name_of)
@pytest.mark.long
def test_the_audit_is_right(specimen):
    trial = run_trial(specimen)
    assert trial.outcome == ("passed" if specimen.sound else "explained"), trial.cause


def test_another_rule_that_refuses_a_right_nan_has_caught_nothing():
    trial = run_trial(*specimens("relu:overwrites_input"))  # its numbers are right
    assert trial.rejected_by == {"one case": {OURS}, "hard cases": {OURS}}


def test_outcomes_and_mistakes_are_counted():
    sound, faulty = specimens("gelu:plain", "gelu:truncates")

    def trial(specimen, verdict, cause=None, one=(), hard=()):
        return Trial(specimen, "float16", nk.Verdict(verdict), cause, {"one case": set(one), "hard cases": set(hard)})

    trials = [
        trial(sound, "pass", hard=["msprobe"]),
        trial(sound, "fail", hard=[OURS, "msprobe"]),
        trial(faulty, "error", "The kernel raised: truncated file"),
        trial(faulty, "fail", "The kernel saturates.", hard=[OURS]),
        trial(faulty, "fail", "It TRUNCATES.", one=[OURS], hard=[OURS, "msprobe"]),
    ]
    assert [t.outcome for t in trials] == ["passed", "false alarm", "missed", "wrong cause", "explained"]
    table = mistakes(trials)
    assert list(table.index) == [*RULES, OURS]
    assert (list(table.loc[OURS]), list(table.loc["msprobe"])) == ([2, 0, 1, 1], [3, 0, 2, 2])


def test_an_unknown_selector_is_refused():
    with pytest.raises(nk.BadInput, match="gelu:always_tanh"):
        specimens("gelu:always_tan")


@given(st.floats(-6e4, 6e4, width=32), st.sampled_from([torch.float16, torch.bfloat16]))
def test_truncation_gives_the_neighbour_toward_zero(value, dtype):
    size = parts.truncated(torch.tensor(value), dtype).abs()
    assert size.item() <= abs(value) < size.nextafter(torch.tensor(torch.inf, dtype=dtype)).item()


@given(st.floats(2.0**-10, 6e4, width=32))
def test_ten_operand_bits_are_as_near_as_float16(value):
    x = torch.tensor(value)
    assert (parts.hf32(x, 10) - x).abs() == (x.half().float() - x).abs()
