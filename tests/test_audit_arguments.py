"""An audit varies every argument, and keeps to the rules that a sound kernel may rely on."""

import json
import shutil
from functools import cache, partial

import argument_kernels as kernels
import pytest
import torch
import torch.nn.functional as F
from argument_kernels import BACKWARD, FAULTS, INTEGERS, NUMBERS, PAIRS, SEQUENCE, SOUND, ints, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.ops.own.example import Example
from npu_kit.ops.own.parameters import ABSENT

slow = pytest.mark.slow


def example_of(sample):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return sample.example()


def audit(sample, is_faulty=True, **keywords):
    keywords = {"families": sample.family, "kernel": sample.kernel(is_faulty)} | keywords
    return nk.audit(sample.reference, args=example_of(sample), kwargs=sample.kwargs, **keywords)


@cache
def audited(name):
    return audit(FAULTS[name])


@slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_the_example_hides_is_found_and_named(name):
    sample, found = FAULTS[name], audited(name)
    assert all(result.verdict == "pass" for result in found.families["ordinary values"])
    assert found.verdict == "fail"
    assert [words for words in sample.words if words not in found.cause] == [], found.cause
    assert ("beyond a size" in found.cause) == ("beyond a size" in sample.words)
    twin = audit(sample, is_faulty=False)
    assert twin.verdict == "pass", twin


@slow
@pytest.mark.parametrize("name", FAULTS)
def test_the_script_shows_the_fault_to_a_new_kernel_and_passes_the_twin(name):
    lines = audited(name).reproducer.splitlines()
    script = "\n".join(line for line in lines if not line.startswith("function = "))
    assert "npu_kit" not in script
    with pytest.raises(AssertionError, match="got|scaled"):
        exec(script, {"function": FAULTS[name].kernel(True)})
    exec(script, {"function": FAULTS[name].kernel(False)})


@slow
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_may_rely_on_its_preconditions(name):
    more = [PAIRS, "layouts"] if name in ("sorted_offsets", "distinct_slots", "counts_that_add_up") else []
    found = audit(SOUND[name], families=[NUMBERS, INTEGERS, "whole tiles", *more])
    assert found.verdict == "pass", found


@slow
@pytest.mark.parametrize("name", ["distinct_slots", "indices_within_the_table"])
def test_indices_follow_their_axis_through_every_size(name):
    found = audit(SOUND[name], families="awkward sizes")
    assert found.verdict == "pass", found
    assert max(result.case["shape"][0] for result in found.results) > 4096


@cache
def op_of(name):
    return Example.of(SOUND[name].reference, None, example_of(SOUND[name]))


@slow
@settings(max_examples=25)
@given(
    st.integers(1, 40),
    st.integers(2, 9),
    st.integers(0, 9),
    st.sampled_from(["usual()", "repeated()", "spread()", "planted(0, 0.5)"]),
)
def test_offsets_cover_their_axis_and_the_longest_step_follows_them(rows, count, seed, edit):
    rows = max(rows, count - 1)
    call = drawn_call(
        Case.parse(op_of("sorted_offsets"), shape=(rows, 6), offsets_axis_0=count, seed=seed, values={"offsets": edit})
    )
    offsets = call.inputs[1]
    assert offsets.dtype is torch.int32 and offsets[0] == 0 and offsets[-1] == rows and offsets.diff().min() >= 0
    assert call.options.get("max_seqlen", 5) == offsets.diff().max()


@settings(max_examples=40)
@given(st.integers(1, 30), st.integers(0, 30), st.integers(0, 9))
def test_slots_stay_distinct_and_reach_the_end_of_the_cache(rows, spare, seed):
    case = Case.parse(op_of("distinct_slots"), shape=(rows, 6), cache_axis_0=rows + spare + 20, seed=seed)
    slots = drawn_call(case).inputs[2]
    assert len(slots.unique()) == rows and slots.min() >= 0 and slots.max() == rows + spare + 19


def test_keep_holds_an_argument_fixed_and_the_result_says_so():
    for name, kept in (("constant_scale", "scale"), ("four_bits_only", "codes"), ("threshold_off_by_one", "SHIFT")):
        found = audit(FAULTS[name], keep=[kept])
        assert found.verdict == "pass" and kept in found.unvaried and kept in str(found).partition("never varied:")[2]
        assert "Never varied" in found._repr_html_()


@slow
def test_a_kept_tensor_is_the_same_in_every_call():
    weight = randn(3, 10)

    def kernel(x, w):
        kernels.expect(w.shape == weight.shape and w.equal(weight))
        return x * w

    families = ["value range", "layouts", "mixtures", SEQUENCE, PAIRS]
    found = nk.audit(lambda x, w: x * w, kernel=kernel, args=(randn(3, 10), weight), keep="w", families=families)
    assert (found.verdict, found.unvaried) == ("pass", ["w"]), found


@slow
def test_the_axis_that_a_kept_index_points_into_may_still_grow():
    found = audit(FAULTS["tokens_in_one_byte"], keep="tokens", families="long sums and sequences")
    assert (found.verdict, found.unvaried) == ("pass", ["tokens"])
    assert max(result.case["shape"][0] for result in found.results) > 256


def test_unvaried_lists_what_the_reference_never_reads_and_what_has_no_other_value():
    def reference(x, scale, block, dtype, dims=(0,), eps=0.1):
        return (x * scale + eps).to(dtype).flip(dims)

    def kernel(x, scale, block, dtype):
        return reference(x, scale, block, dtype)

    found = nk.audit(
        reference, kernel=kernel, args=(randn(3, 10), 2.0, 64, torch.float32), families=[NUMBERS, "zeros and kinks"]
    )
    assert (found.verdict, found.unvaried) == ("pass", ["block", "dtype"])
    assert "Not tried: eps, which the example does not pass." in found.notes
    assert found.title.startswith("partial audit")


@pytest.mark.parametrize(
    ("error", "verdict"),
    [(ValueError, "pass"), (AssertionError, "pass"), (NotImplementedError, "pass"), (KeyError, "error")],
)
def test_a_kernel_may_refuse_a_new_value_but_not_crash_on_it(error, verdict):
    def kernel(x, scale):
        if scale != 0.5:
            raise error("only 0.5")
        return kernels.tempered(x, 0.5)

    found = audit(FAULTS["constant_scale"], kernel=kernel)
    assert found.verdict == verdict and "only 0.5" in str(found)
    assert ("scale" in found.unvaried) == (verdict == "pass")


@slow
def test_an_exception_on_a_shape_is_an_error():
    def kernel(x, scale):
        assert x.shape[1] < 64
        return kernels.tempered(x, scale)

    assert audit(FAULTS["constant_scale"], kernel=kernel, families="whole tiles").verdict == "error"
    # So it is where a number follows a length, and the kernel could have refused that.
    assert nk.audit(kernels.tempered, kernel=kernel, args=(randn(3, 10), 3), families="whole tiles").verdict == "error"


@slow
def test_also_adds_values_that_the_reference_does_not_suggest():
    def reference(x, kinds, gain):
        return x * kinds * gain

    def kernel(x, kinds, gain):
        return x * kinds.masked_fill(kinds == -7, 0) * (1.0 if gain == 11 else gain)

    run = partial(nk.audit, reference, kernel=kernel, args=(randn(3, 4), ints(2, 5, 3, 9), 2.0), families=())
    assert run().verdict == "pass"
    assert "-7 in kinds" in run(also={"kinds": [-7]}).cause
    assert "gain=11.0" in run(also={"gain": 11}).cause
    assert run(also={"kinds": [ints(1, -7, 1, 1)]}).verdict == "fail"
    assert "the reference refuses" in str(audit(SOUND["indices_within_the_table"], families=(), also={"tokens": [99]}))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"keep": ["scal"]}, "scale"),
        ({"also": {"y": [1]}}, "also="),
        ({"also": {"scale": ["large"]}}, "Bad scale"),
        ({"also": {"scale": [1]}, "keep": "scale"}, "not kept"),
        ({"also": ["scale"]}, "dict"),
        ({"families": "number"}, "family"),
    ],
)
def test_a_bad_keyword_is_named(keywords, words):
    with pytest.raises(nk.BadInput, match=words):
        audit(FAULTS["constant_scale"], **keywords)


def test_an_argument_may_have_the_name_of_any_keyword():
    names = [*Case.model_fields, "keep", "also", "tier", "families", "lambda", "BLOCK", "block"]
    op = Example.of(lambda x, **numbers: x * sum(numbers.values()), None, (randn(3),), dict.fromkeys(names, 2.0))
    assert len(op.options) == len(names) and not op.options.keys() & {*Case.model_fields, "keep", "lambda"}
    assert nk.check(op, device="cpu", seed_=5.0).verdict == "pass"


def test_check_can_leave_out_an_argument_of_an_example():
    sample = FAULTS["absent_flags"]
    check = partial(
        nk.check, Example.of(sample.reference, None, example_of(sample)), kernel=sample.kernel(True), device="cpu"
    )
    assert (check().verdict, check(has_history=ABSENT).verdict) == ("pass", "fail")


@slow
def test_an_op_of_your_own_gets_the_same_variations():
    op = nk.define_op(kernels.drafted, name="drafted_op", probs="n v", tokens="n: index(v)", shape=(6, 20))
    run = partial(nk.audit, op, device="cpu", families=INTEGERS)
    assert "-1 in tokens" in run(kernel=FAULTS["placeholder_wraps"].kernel(True)).cause
    assert run(kernel=FAULTS["placeholder_wraps"].kernel(False)).verdict == "pass"
    op = nk.define_op(kernels.scaled_add, name="added_op", a="n d", b="d k", c="n k", shape=(6, 20))
    found = nk.audit(op, device="cpu", families=PAIRS, kernel=FAULTS["zero_times_nan"].kernel(True))
    assert "beta=0.0" in found.cause and "nan in c" in found.cause


@slow
def test_the_catalogue_gets_the_same_variations():
    def with_a_usual_eps(x, weight, eps):
        return F.rms_norm(x, x.shape[-1:], weight, eps or 0.5)

    run = partial(nk.audit, device="cpu", shape=(4, 16))
    assert "eps=0.0" in run("rms_norm", kernel=with_a_usual_eps, families=NUMBERS).cause
    assert "eps" in run("rms_norm", kernel=with_a_usual_eps, families=NUMBERS, keep="eps").unvaried
    for is_faulty in (False, True):
        skipping = partial(kernels.SkipsWithItsInput.apply, is_faulty)
        found = run("linear", kernel=lambda x, weight, *, f=skipping: f(x, weight), absent="bias", families=BACKWARD)
        assert found.verdict == ("fail" if is_faulty else "pass")


def test_a_kernel_that_runs_the_reference_gets_a_note():
    def reference(x):
        return x * x.sigmoid()

    def has_note(found):
        return any("reference's own code" in note for note in found.notes)

    assert has_note(nk.verify(lambda x: reference(x), reference, (randn(3, 10),)))
    assert has_note(nk.audit(reference, kernel=lambda x: reference(x), args=(randn(3, 10),), families=()))
    assert not has_note(nk.verify(lambda x: F.silu(x) if x.dim() else reference(x), reference, (randn(3, 10),)))


@slow
def test_a_size_is_called_a_threshold_only_if_larger_ones_fail_too():
    def kernel(x):
        return 2 * x + (16 <= x.shape[1] <= 17)

    found = nk.audit(kernels.doubled, kernel=kernel, args=(randn(3, 10),), families="whole tiles")
    assert found.verdict == "fail" and "16" in found.cause and "beyond a size" not in found.cause


@slow
def test_the_command_takes_keep_and_also(cli, project):
    shutil.copy(kernels.__file__, project / "theirs.py")
    (project / "scaling.py").write_text(
        "from theirs import randn, tempered\n"
        "def example(): return randn(3, 10), 0.5\n"
        "def kernel(x, scale): return tempered(x, 0.5 if scale > 8 else scale)\n"
    )
    command = ["audit", "scaling:tempered(scaling:example)", "--kernel", "scaling:kernel", "--device", "cpu"]
    command += ["--dtype", "float32", "--family", NUMBERS, "--out", "found"]
    status, printed = cli(*command, "--also", "scale=3,9", "--keep", "x")
    record = json.loads((project / "found" / "results.jsonl").read_text())
    assert status == 1 and "scale=9.0" in printed and record["unvaried"] == ["x"]
    assert eval(record["line"], {"nk": nk}).verdict == "fail"
    assert cli(*command, "--also", "scale")[0] == 2
