import json
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from npu_kit import BadInput
from npu_kit.cases.case import Case
from npu_kit.grids.bundled import find_grid
from npu_kit.grids.grids import read_grid
from npu_kit.grids.jobs import Job, jobs_of, pick
from npu_kit.ops import CATALOGUE

CLEAN = """\
defaults: {seed: 3}
grids:
  - op: glu
    dtype: [float16, bfloat16]
    shape: [[4, 8], [6, 2]]
    values: ["uniform(0, 1)", "normal(0, 3) with (nan, 1)"]
    prec: 0.001
    backward: false
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("grids") / "grid.yml"

    def cases(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_grid(path))

    return cases


def test_a_grid_is_the_product_of_its_axes(read):
    cases = read(CLEAN)
    assert [(case.dtype, case.shape) for case in cases[::2]] == [
        (dtype, shape) for dtype in ("float16", "bfloat16") for shape in ((4, 8), (6, 2))
    ]
    assert cases[1] == Case.parse(
        "glu", dtype="float16", shape=(4, 8), values="normal(0, 3) with (nan, 1)", prec=1e-3, backward=False, seed=3
    )


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("float16, bfloat16", "fp16, BF16"),
        CLEAN.replace("float16, bfloat16", "Half, torch.bfloat16"),
        CLEAN.replace("[[4, 8], [6, 2]]", "[(4, 8), (6,2)]"),
        CLEAN.replace("[[4, 8], [6, 2]]", "[4x8, 6 × 2]"),
        CLEAN.replace("[[4, 8], [6, 2]]", "[（4，8）, 'torch.Size([6, 2])']"),
        CLEAN.replace('"', ""),
        CLEAN.replace("0.001", "1e-3").replace("false", "No"),
        CLEAN.upper(),
        CLEAN.replace(", ", "，").replace(": ", ":\xa0").replace("glu", "ｇｌｕ"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "  # 精度测试\n"),
        CLEAN.replace("\n", "  # 精度测试\n").encode("gbk"),
        CLEAN.encode("utf-16"),
        "defaults: &d {seed: 3, dtype: half}\ngrids:\n- {<<: *d, op: glu, dtype: [fp16, bf16], shape: [4x8, 6x2], "
        "values: [uniform(0, 1), normal(0, 3) with (nan, 1)], prec: 1e-3, backward: off}",
        json.dumps(
            {
                "defaults": {"seed": 3, "prec": 1e-3, "backward": False, "kernel": None},
                "grids": {
                    "op": "glu",
                    "dtype": ["float16", "bfloat16"],
                    "shape": [[4, 8], [6, 2]],
                    "values": ["uniform(0, 1)", "normal(0, 3) with (nan, 1)"],
                },
            },
            indent="\t",
        ),
    ],
    ids=lambda _: "",
)
def test_a_grid_as_people_type_it_is_the_clean_one(read, typed):
    assert read(typed) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("shape: [4, 8]", "shape", [[4, 8]]),
        ("shape: (4, 8)", "shape", [[4, 8]]),
        ("shape: 0x8", "shape", [[0, 8]]),  # YAML would read 8
        ("shape: [[4], [8]]", "shape", [[4], [8]]),
        ("shape: []", "shape", [[]]),
        ("seed: 010", "seed", [10]),
        ("seed: 5..7", "seed", [5, 6, 7]),
        ("values: uniform(0, 1)", "values", ["uniform(0, 1)"]),
        ("values: {x: uniform(0, 1), grad: constant(1)}", "values", [{"x": "uniform(0, 1)", "grad": "constant(1)"}]),
        ("values: [-1, 0, 1e-3, .5]", "values", ["cycle(-1, 0, 0.001, 0.5)"]),
        ("approximate: [none, Tanh]", "approximate", ["none", "tanh"]),
        ("device: [emu:910a, CPU]", "device", ["emu:910a", "cpu"]),
    ],
)
def test_values_within_braces(read, text, key, expected):
    assert [case.keywords()[key] for case in read(f"grids: [{{op: gelu, {text}}}]")] == expected


def test_a_key_applies_to_the_ops_that_have_it(read):
    cases = read("defaults: {dim: 0}\ngrids: [{op: [gelu, relu], approximate: [none, tanh]}, {op: glu}]")
    assert [case.settings for case in cases] == [{"approximate": "none"}, {"approximate": "tanh"}, {}, {"dim": 0}]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("grid:\n- op: relu", 1, "Did you mean 'grids'"),
        ("grids:\n- op: relu\n  shpe: 4", 3, "Did you mean 'shape'"),
        ("grids:\n- ops: relu", 2, "Did you mean 'op'"),
        ("grids:\n- shape: 4", 2, "no `op`"),
        ("defaults:\n  dim: 0\ngrids:\n- op: relu", 2, "Unknown key for relu 'dim'"),
        ("grids:\n- op: relu\n  seed: 1\n  Seed: 2", 4, "repeated from line 3"),
        ("grids:\n- op: relu\ngrids:\n- op: gelu", 3, "repeated from line 1"),
        ("grids:\n- op:\n  - relu\n  - gleu", 4, "Unknown op 'gleu'. Did you mean"),
        ("grids:\n- op: relu\n  dtype:\n  - fp16\n  - flaot32", 5, "Did you mean 'float32'"),
        ("grids:\n- op: relu\n  dtype: []", 3, "empty"),
        ("grids:\n- op: relu\n  shape: [4, -8]", 3, "negative"),
        ("grids:\n- op: relu\n  shape: [[true, 8]]", 3, "whole numbers"),
        ("grids:\n- op: relu\n  seed: true", 3, "Bad seed"),
        ("grids:\n- op: relu\n  seed: -1..3", 3, "Bad seed"),
        ("grids:\n- op: relu\n  values: uniform(1, 0)", 3, "low end"),
        ("grids:\n- op: gelu\n  variant: fussed", 3, "Did you mean 'fused'"),
        ("grids:\n- op: relu\n  kernel: kernels.py:relu", 3, "Leave out the .py"),
        ("grids:\n- op: relu\n- op: glu\n  shape: [4x8, 4x7]", 3, "odd size 7.*glu float32 4x7"),
        ("grids:\n- op: relu\n\tseed: 1", 3, "not tabs"),
        ("grids:\n- op:relu", 2, "space after the colon"),
        ("grids:\n- op: relu\n  seed: \x00", 3, "Not a text file"),
        ("grids:\n- op: relu\n  shape: &loop [*loop]", 3, "nested too deeply"),
        ("grids: []", 1, "no case"),
        ("grids:\n- op: relu\n  seed: 0..999999999999", 2, "limit is 1,000,000"),
        ("grids:\n- {op: relu, seed: 1..600000}\n- {op: gelu, seed: 1..600000}", 3, "1,200,000 cases"),
    ],
)
def test_a_mistake_is_refused_with_its_place(read, text, line, words):
    with pytest.raises(BadInput, match=rf"grid\.yml, line {line}\b.*{words}"):
        read(text)


@pytest.mark.parametrize("text", ["", "# nothing", "[" * 5000, " " * 5_000_000], ids=len)
def test_a_file_that_is_no_grid_is_refused(read, text):
    with pytest.raises(BadInput, match="empty|nest|limit"):
        read(text)


@pytest.mark.parametrize(
    "attempt", ["seed: !!python/object/apply:os.mkdir [{0}]", "values: __import__('os').mkdir('{0}')"]
)
def test_nothing_is_evaluated(read, tmp_path, attempt):
    with pytest.raises(BadInput):
        read(f"grids:\n- op: relu\n  {attempt.format(tmp_path / 'made')}")
    assert not (tmp_path / "made").exists()


@given(st.integers(0, len(CLEAN)), st.integers(0, 6), st.text("[](){}:,-&*!<\"' \n.019xe", max_size=4))
def test_a_damaged_grid_is_read_or_refused(read, at, cut, inserted):
    try:
        assert all(isinstance(case, Case) for case in read(CLEAN[:at] + inserted + CLEAN[at + cut :]))
    except BadInput as error:
        assert "grid.yml" in str(error)


@pytest.mark.parametrize("op", CATALOGUE)
def test_a_case_survives_being_sent_as_strings_and_as_a_job(op):
    settings = {name: o.others[-1] for name, o in CATALOGUE[op].sizes.items() if o.others}
    case = Case.parse(op, dtype="bf16", values={"all": "uniform(1, 2)"}, format=29, backward=False, **settings)
    assert Case.parse(**{key: str(value) for key, value in case.keywords().items()}) == case
    assert Job.of(case).case() == case


def test_repeats_count_once_and_a_device_makes_a_case_of_its_own(read):
    cases = read("grids: [{op: relu, dtype: [fp16, half], device: [cpu, emu]}]")
    assert [job.device for job in jobs_of(cases, None)[0]] == ["cpu", "emu"]
    jobs, repeats = jobs_of(cases, "emu:950")
    assert ([job.device for job in jobs], repeats) == (["emu:950"], 3)


@pytest.fixture(scope="module")
def founding():
    return jobs_of(read_grid(find_grid("founding")), None)[0]


@pytest.mark.parametrize(
    ("select", "exclude", "count"),
    [
        (["glu"], [], 16),
        (["GLU fp16"], [], 8),
        (["relu", "gru"], [], 14),
        (["dim=0 dtype=half"], [], 3),
        (["values=uniform(100, 200)"], [], 4),
        ([], ["1024x*", "42x*"], 33),
        (["g*lu"], ["form=aliased"], 16),
    ],
)
def test_selecting(founding, select, exclude, count):
    assert len(pick(founding, select, exclude, None)) == count


@given(st.integers(1, 40))
def test_shards_hold_every_case_once(founding, parts):
    shards = [pick(founding, [], [], f"{index}/{parts}") for index in range(1, parts + 1)]
    assert Counter(job for shard in shards for job in shard) == Counter(founding)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_the_founding_grid_holds_the_37_cases(founding):
    cases = [job.case() for job in founding]
    assert Counter(case.op for case in cases) == {"relu": 9, "gelu": 6, "glu": 16, "lstm_cell": 1, "gru": 5}
    giant = max(founding, key=lambda job: job.memory)
    assert math.prod(giant.case().shape) == 1_124_057_088
    assert giant.time_limit(None) > 1000
    states = [case.placeholders[1].shape for case in cases if case.op == "gru"]
    assert states == list(map(torch.Size, [(1, 3, 2), (1, 2, 2), (2, 3, 2), (1, 1, 3), (3, 1, 1)]))


def test_the_other_bundled_grids_cover_the_catalogue(founding):
    ops = {name: {case.op for case in read_grid(find_grid(name))} for name in ("precision", "llm", "inference")}
    assert ops["precision"] == {job.keywords["op"] for job in founding}
    assert ops["precision"] | ops["llm"] | ops["inference"] == set(CATALOGUE)
