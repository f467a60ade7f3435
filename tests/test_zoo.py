"""The zoo's labels hold, and the audit is right about a sample. benchmarks/audit_rates.py audits them all."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.cases.case import Case
from npu_kit.judging.checking import run_case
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
NEEDS = {  # a faulty kernel -> the keywords that bring its fault out, where its op's default case does not
    "activations:exp_saturates": {"values": "uniform(0, 12)"},
    "activations:log_adds_epsilon": {"values": "loguniform(1e-9, 1)"},
    "activations:sigmoid_overflows": {"values": "normal(0, 50)"},
    "activations:sigmoid_clamps": {"values": "normal(0, 30)"},
    "activations:tanh_cancels": {"values": "normal(0, 1e-7)"},
    "activations:tanh_flushes_early": {"values": "normal(0, 1e-5)"},
    "activations:softplus_overflows": {"values": "normal(0, 50)"},
    "activations:mish_overflows": {"values": "normal(0, 30)"},
    "attention:causal_from_bottom_right": {"is_causal": True, "kv_len": 71},
    "attention:inverted_mask": {"mask": "random"},
    "attention:finite_mask_value": {"mask": "empty_rows"},
    "attention:tiles_shared_heads": {"kv_heads": 2},
    "attention:stored_logits": {"values": "normal(0, 10)"},
    "conv:pads_with_edge": {"padding": 1},
    "conv:interleaves_groups": {"groups": 2},
    "conv:input_gradient_at_stride_3": {"stride": 3},
    "conv:too_many_channels": {"shape": (1, 1, 1, 1), "kernel_size": 1, "out_channels": 65537},
    "gelu:always_erf": {"approximate": "tanh"},
    "gelu:tanh_overflows": {"approximate": "tanh", "values": "normal(0, 10)"},
    "gelu:ignores_strides": {"layout": "chunked"},
    "gelu:loses_strided_out": {"form": "out", "layout": {"out": "transposed"}},
    "gelu:other_form_in_tail": {"shape": 15},
    "gated:glu_ignores_dim": {"dim": 0},
    "gated:glu_one_tile_only": {"shape": (2, 2050)},
    "gated:glu_ignores_upstream_strides": {"layout": {"grad": "transposed"}},
    "lstm_cell:clips_state": {"values": {"c": "normal(0, 20)"}},
    "lstm_cell:narrow_sums": {"shape": (4, 4096)},
    "matmul:narrow_split_k": {"shape": (4, 8192)},
    "matmul:empty_inner_not_written": {"shape": (4, 0), "form": "out"},
    "matmul:ignores_strides_of_b": {"layout": {"b": "transposed"}},
    "matmul:linear_bias_in_every_split": {"shape": (4, 513)},
    "matmul:linear_saturates": {"values": {"all": "normal(0, 100)"}},
    "norms:one_pass_variance": {"values": "normal(1000, 1)"},
    "norms:bias_needs_weight": {"absent": "weight"},
    "norms:races_in_backward": {"repeats": 50},
    "norms:rms_squares_in_float16": {"values": "normal(0, 100)"},
    "norms:rms_fixed_eps": {"eps": 0.1},
    "quantised:scales_crossed": {"shape": (48, 256)},
    "quantised:one_group_of_scales": {"group_size": 32},
    "quantised:high_nibble_first": {"element": "int4"},
    "quantised:zero_point": {"offsets": "drawn"},
    "quantised:packs_high_first": {"element": "int4"},
    "recurrent:gru_reverse_not_flipped": {"bidirectional": True, "shape": (3, 2, 4), "backward": False},
    "recurrent:gru_forgets_between_tiles": {"shape": (129, 1, 4), "hidden_size": 4, "backward": False},
    "recurrent:gru_cuts_backward": {"shape": (65, 1, 4), "hidden_size": 4},
    "recurrent:lstm_wrong_state_slices": {"num_layers": 2, "shape": (3, 2, 4), "values": {"all": "normal(0, 1)"}},
    "relu:drops_nan": {"values": "normal(0, 1) with (nan)"},
    "relu:drops_nan_in_tail": {"shape": (1, 9), "values": "normal(0, 1) with (nan)"},
    "relu:skips_tail": {"shape": 63},
    "relu:gradient_at_zero": {"values": "normal(0, 1) with (0)"},
    "relu:writes_past_out": {"shape": 5, "form": "out"},
    "relu:assumes_alignment": {"layout": "offset"},
    "relu:index_wraps": {"shape": 66000},
    "rotary:always_half": {"mode": "interleave"},
    "rotary:whole_tiles_only": {"shape": (1, 2, 5, 96)},
    "serving:zero_times_stale": {"unused_values": "constant(nan)"},
    "serving:window_without_itself": {"window": 8},
    "sums:narrow_partial_sums": {"shape": (16, 8192)},
    "sums:length_wraps": {"shape": (1, 66000)},
    "sums:empty_not_written": {"shape": (4, 0), "form": "out"},
    "softmax:no_maximum": {"values": "normal(0, 50)"},
    "softmax:maximum_starts_at_zero": {"values": "uniform(-300, -200)"},
    "softmax:counts_padding": {"shape": (4, 517)},
    "softmax:log_of_softmax": {"values": "normal(0, 30)"},
    "softmax:entropy_sum_overflows": {"shape": (40000, 10), "backward": False},
}


def name_of(specimen):
    return specimen.name


def test_every_op_has_sound_and_faulty_kernels_that_a_grid_can_name():
    assert {s.op for s in specimens("sound")} == {s.op for s in specimens("faulty")} == set(CATALOGUE)
    for specimen in specimens():
        assert import_named(specimen.path) is specimen.kernel
        assert specimen.kernel.__doc__


@pytest.mark.parametrize("specimen", specimens("sound"), ids=name_of)
def test_a_sound_kernel_passes_its_default_case(specimen):
    for dtype in specimen.dtypes:
        result = nk.check(specimen.op, kernel=specimen.path, dtype=dtype, device="cpu", grades=False)
        assert result.verdict == "pass", result
        assert "backward" in result.required or not CATALOGUE[specimen.op].backward_grade, result


@pytest.mark.parametrize("specimen", specimens("faulty"), ids=name_of)
@pytest.mark.slow
def test_a_faulty_kernel_fails_and_so_does_its_reproducer(specimen):
    case = {"dtype": specimen.dtypes[0], "device": "cpu"} | NEEDS.get(specimen.name, {})
    result = run_case(Case.parse(specimen.op, kernel=specimen.path, **case), explains=False)
    assert result.verdict == "fail", result
    with pytest.raises(AssertionError):
        exec(result.reproducer, {"__name__": "__main__"})
    if specimen.name in NEEDS and "form" not in case:  # the kernel is to blame, and not the case
        sound = next(other for other in specimens(specimen.op) if other.sound and case["dtype"] in other.dtypes)
        assert (result := nk.check(specimen.op, kernel=sound.path, grades=False, **case)).verdict == "pass", result


@pytest.mark.parametrize("specimen", SAMPLE, ids=name_of)
@pytest.mark.slow
def test_the_audit_is_right(specimen):
    trial = run_trial(specimen)
    assert trial.outcome == ("passed" if specimen.sound else "explained"), trial.cause


@pytest.mark.slow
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
