"""`diff`, `report`, `init` and `doctor`, and the package that carries them."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import verdicts

import npu_kit as nk
from npu_kit.cli.summary import Summary
from npu_kit.grids.bundled import bundled_files
from npu_kit.runs.diff import diff_runs
from npu_kit.runs.records import read_records, record_of

CHECKOUT = Path(__file__).parents[1]


def write_run(folder, *results, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "results.jsonl").write_text("".join(json.dumps(record_of(r) | changes) + "\n" for r in results))
    return folder


def glu(kernel=None, **keywords):
    defaults = {"dtype": "float16", "shape": (32, 64), "device": "cpu", "backward": False}
    return nk.check("glu", kernel=kernel, **defaults | keywords)


def rounds_its_gate(x):
    first, second = x.chunk(2, -1)
    return first * second.sigmoid()


def swaps_its_halves(x):
    return rounds_its_gate(x.roll(x.shape[-1] // 2, -1))


def declines(x):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(swaps_its_halves, "pass -> fail"), (declines, "pass -> unsupported"), (rounds_its_gate, "fused -> stepwise")],
)
def test_diff_fails_on_a_regression_and_not_on_its_repair(cli, tmp_path, kernel, words):
    good, bad = write_run(tmp_path / "a", glu(), glu(seed=1)), write_run(tmp_path / "b", glu(seed=1), glu(kernel))
    status, printed = cli("diff", good, bad, "--html", tmp_path / "diff.html")
    assert status == 1 and words in printed and "2 cases compared; regression: 1" in printed
    assert "glu" in (tmp_path / "diff.html").read_text()
    status, printed = cli("diff", bad, good)
    assert status == 0 and "improvement: 1" in printed
    assert cli("diff", bad, bad) == (0, "2 cases compared; no result changed.\n")


def test_diff_sees_an_error_that_grew_within_the_budget(tmp_path):
    def exact(x, dim=-1):
        return x.double().sum(dim).float()

    def sequential(x, dim=-1):
        return torch.from_numpy(x.numpy().cumsum(dim)[:, -1].copy())

    results = [nk.check("sum", kernel=k, shape=(128, 2048), device="cpu", backward=False) for k in (exact, sequential)]
    assert all(result.passed for result in results)
    (change,) = diff_runs(write_run(tmp_path / "a", results[0]), write_run(tmp_path / "b", results[1]))["changes"]
    assert change["kind"] == "regression" and "the error of y grew" in change["details"][-1]


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from(["float32", "float16", "bfloat16"]))
def test_diff_takes_two_sound_kernels_for_noise(tmp_path_factory, seed, width, dtype):
    case = {"shape": (width, 2), "seed": seed, "dtype": dtype}
    runs = [write_run(tmp_path_factory.mktemp("run"), glu(kernel, **case)) for kernel in (None, rounds_its_gate)]
    assert all(change["kind"] == "change" for change in diff_runs(*runs)["changes"])


def test_diff_pairs_cases_across_devices_and_names_the_rest(cli, tmp_path):
    here = write_run(tmp_path / "a", glu(), glu(seed=1))
    there = write_run(tmp_path / "b", glu(device="emu"), glu(seed=2, device="emu"))
    printed = cli("diff", here, there)[1]
    assert "environment: device: cpu -> emu:a2" in printed and "1 cases compared" in printed
    assert "removed: glu float16 32x64 seed=1" in printed and "added: glu float16 32x64 seed=2" in printed
    assert cli("diff", here, write_run(tmp_path / "c", glu(seed=3)))[0] == 1
    assert cli("diff", here, tmp_path / "nowhere")[0] == 2


def test_report_is_rebuilt_from_the_results_alone(cli, tmp_path):
    write_run(tmp_path, glu(swaps_its_halves))
    assert cli("report", tmp_path)[0] == 0
    assert 'failures="1"' in (tmp_path / "junit.xml").read_text()
    assert "swaps_its_halves" in (tmp_path / "report.html").read_text()


def test_the_summary_names_known_issues_that_no_case_shows(tmp_path, capsys):
    known = nk.check("gelu", device="emu", shape=64)
    records = read_records(write_run(tmp_path, known, glu(), known_absent=[*known.known, "mended"]))
    assert Summary(records).show(tmp_path) == 0
    assert "that no case shows: mended." in capsys.readouterr().out


def test_init_never_overwrites(cli, tmp_path):
    assert cli("init", tmp_path / "mine")[0] == 0
    (tmp_path / "mine/params/founding.yml").write_text("edited")
    (tmp_path / "mine/notebooks/gelu.ipynb").unlink()
    status, printed = cli("init", tmp_path / "mine")
    assert status == 0 and "Copied 1 files" in printed and "founding.yml, which differs" in printed
    assert (tmp_path / "mine/params/founding.yml").read_text() == "edited"
    assert cli("init", tmp_path / "mine/params/founding.yml")[0] == 2


def test_doctor_names_devices_and_versions(cli):
    status, printed = cli("doctor")
    assert status == 0
    assert all(
        words in printed for words in (torch.__version__, "\ncpu:", "\nemu:950: emulated", "\nnpu", "auto chooses")
    )


@pytest.mark.slow
def test_the_wheel_runs_the_founding_grid_outside_the_checkout(tmp_path, monkeypatch):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        archive.extractall(tmp_path / "site")
    assert names >= {f"npu_kit/bundled/{path}".replace("npu-kit-docs", "docs") for path, _ in bundled_files()}
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"npu_kit"}
    assert "\nRequires-Dist: torch>=2.7\n" in next(tmp_path.glob("site/*.dist-info/METADATA")).read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    script = "import npu_kit.cli as cli; assert '/site/' in cli.__file__; cli.main()"
    arguments = ["run", "founding", "--device", "emu", "--select", "lstm_cell", "--select", "gelu 3"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert verdicts("runs/founding") == ["known", "pass"]
    assert len(list(tmp_path.glob("runs/founding/notebooks/*.ipynb"))) == 2
