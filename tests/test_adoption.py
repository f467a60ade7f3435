"""Judging what a user already has: files from an Ascend C kernel, plain launchers, and tests that are not edited."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import npu_kit as nk
from npu_kit.runs.pairs import Pair

X, Y = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0)).half()
Z = (X.float() + Y.float().square()).half()
GOLDEN = """
import numpy as np

def add_square(x, y, factor=1):
    return x + np.square(y) * factor

def wide(x, y):
    return add_square(x.astype(np.float32), y.astype(np.float32))

if __name__ == "__main__":
    raise SystemExit("This part writes the data.")
"""


def test_judge_takes_a_reference_with_its_keywords_and_gradients():
    def reference(times, x, *, shift=0.0):
        return (x * times + shift).sin()

    x, g = X.float(), Y.float()
    y, dx = reference(3, x, shift=0.5), 3 * (3 * x + 0.5).cos() * g
    verdicts = [nk.judge(reference, [3, x], y, g, [None, dx * f], shift=0.5).verdict for f in (1, 1.001)]
    assert verdicts == ["pass", "fail"] and nk.judge(reference, [3, x.numpy()], [y.numpy()]).verdict == "fail"


def test_judge_asks_for_what_a_reference_leaves_in_its_arguments():
    def reference(q):
        return q.mul_(2).exp()

    x = X.float()
    with pytest.raises(nk.BadInput, match='reuses="q"'):
        nk.judge(reference, [x], [(2 * x).exp()])
    assert nk.judge(reference, [x], [(2 * x).exp()], reuses="q").verdict == "pass"
    assert [nk.judge(reference, [x], [(2 * x).exp(), q]).verdict for q in (2 * x, x)] == ["pass", "fail"]


@pytest.fixture
def judge(cli, project):
    Path("my scripts").mkdir()
    Path("my scripts/golden.py").write_text(GOLDEN, encoding="utf-8-sig", newline="\r\n")
    for name, x in {"x": X, "y": Y, "z": Z, "wrong": Z * 1.01, "short": Z[1:]}.items():
        x.numpy().tofile(f"{name}.bin")
        np.save(f"{name}.npy", x.numpy())
    save_file({"x": X.clone(), "y": Y.clone()}, "inputs.safetensors")

    def run(output, *more, inputs=("x.bin:float16:8x256", "y.npy"), name="add_square"):
        given = [word for each in inputs for word in ("--input", each)]
        return cli("judge", "--reference", f"my scripts/golden.py:{name}", *given, "--output", output, *more)

    return run


def test_files_are_judged_against_a_golden_and_leave_the_usual_report(judge):
    status, printed = judge("wrong.bin:float16:8x256", "--out", "out")
    assert status == 1 and "constant factor" in printed and "wrong.bin" in Path("out/report.html").read_text()
    assert judge("z.bin:half:[8, 256]", "--out", "out")[0] == 0 and list(nk.load_results("out").verdict) == ["pass"]
    assert judge("z.npy", inputs=["inputs.safetensors:x", "inputs.safetensors:y"])[0] == 0
    assert json.loads(Path("runs/judged/results.jsonl").read_text())["environment"]["device"] == "given tensors"


def test_keywords_reach_the_golden_and_the_judge(judge):
    assert judge("z.npy", "--set", "factor=2")[0] == 1
    status, printed = judge("z.npy", name="wide")
    assert (
        status == 1 and 'dtypes="kernel"' in printed and judge("z.npy", "--set", "dtypes=kernel", name="wide")[0] == 0
    )


def test_bfloat16_files_are_read(judge):
    x, y = (each.float().numpy().astype(ml_dtypes.bfloat16) for each in (X, Y))
    x.tofile("x.bin"), np.save("y.npy", y), (x + y * y).tofile("z.bin")
    assert judge("z.bin:bfloat16_t:8x256", inputs=["x.bin:bf16:8x256", "y.npy:bfloat16"])[0] == 0
    assert "y.npy:bfloat16" in judge("z.bin:bf16:8x256", inputs=["x.bin:bf16:8x256", "y.npy"])[1]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("short.bin:float16:8x256", "3584 bytes, but float16 of shape 8x256 needs 4096"),
        ("z.bin:float16:99999x99999x99999", "4096 bytes"),
        ("z.bin", "x.bin:float16:8x2048"),
        ("z.bin:flaot16:8x256", "Did you mean 'float16'"),
        ("missing.npy", "Cannot read missing.npy"),
        ("short.npy", "should have the shape (8, 256)"),
        ("inputs.safetensors", "holds the tensors x, y"),
    ],
)
def test_a_file_that_does_not_fit_is_bad_input_and_leaves_no_report(judge, output, words):
    status, printed = judge(output)
    assert status == 2 and words in " ".join(printed.split()) and not Path("runs").exists()


def launcher(factor):
    def launch(x, *, shift=0.0):
        return torch.from_numpy(x.numpy() * np.float32(factor) + np.float32(shift))

    return launch


@pytest.mark.parametrize(("factor", "verdict"), [(2, "pass"), (2.01, "fail")])
def test_a_plain_function_is_watched_under_every_name_that_it_has(factor, verdict):
    imported = launch = launcher(factor)
    nk.register(launch, lambda x, shift=0.0: x * 2 + shift)
    with nk.watch(quiet=True) as found:
        imported(X.float(), shift=1.0)
    assert found.verdict == verdict and found.calls[0].source.startswith("tests/test_adoption.py")
    assert list(inspect.signature(launch).parameters) == ["x", "shift"] and launch(
        torch.ones(1)
    ).item() == pytest.approx(factor)


def test_register_takes_the_keywords_that_a_cause_quotes():
    def launch(x):
        return x.exp()

    for keywords, verdict in (({}, "fail"), ({"dtypes": "kernel"}, "pass")):
        nk.register(launch, lambda x: np.exp(x.numpy().astype(np.float32)), **keywords)
        with nk.watch(quiet=True) as found:
            launch(X)
        assert found.verdict == verdict and (keywords or 'dtypes="kernel"' in found.cause)


def test_a_line_of_the_pairs_is_read_as_people_type_it():
    line = "a.b:f=c:G.forward , require = operands, reuses='q, k', allow={'abs': 1e-3, 'why': 'x'}  # ours"
    keywords = {"require": "operands", "reuses": "q, k", "allow": {"abs": 1e-3, "why": "x"}}
    assert Pair.parse(line) == Pair("a.b:f", "c:G.forward", keywords)
    for wrong in ("a:f", "a:f = g", "a:f = b:g, operands", "a:f = b:g, requier=operands"):
        with pytest.raises(nk.BadInput):
            Pair.parse(wrong)


KERNELS = """
import torch
import triton
import triton.language as tl

@triton.jit
def _softmax(source, target, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(source + tl.program_id(0) * width + at, mask=at < width, other=0.0)  # the padding should be -Inf
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(target + tl.program_id(0) * width + at, powers / tl.sum(powers, 0), mask=at < width)

def softmax(x):
    assert x.dim() == 2
    y = torch.empty_like(x)
    _softmax[(len(x),)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return y

def unused(x):
    return x
"""
THEIR_TESTS = """
import pytest
import torch
from kernels import softmax

@pytest.mark.parametrize("width", [256, 255])
def test_softmax(width):
    x = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(softmax(x), x.softmax(-1), atol=1e-3, rtol=1e-3)

def test_a_vector_is_refused():
    with pytest.raises(AssertionError):
        softmax(torch.ones(4))
"""


@pytest.mark.slow
def test_a_triton_kernel_is_caught_in_a_test_that_knows_nothing_of_npu_kit(project):
    pytest.importorskip("triton")
    Path("tests").mkdir()
    pairs = "    kernels:softmax = tests.goldens:softmax\n    kernels:unused = tests.goldens:softmax\n"
    Path("pytest.ini").write_text(f"[pytest]\npythonpath = .\nnpu_kit_pairs =\n{pairs}")
    Path("kernels.py").write_text(KERNELS)
    Path("tests/goldens.py").write_text("def softmax(x):\n    return x.softmax(-1)\n")
    Path("tests/test_softmax.py").write_text(THEIR_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-n", "1", "--npu-kit-report", "out"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 1 and "1 failed, 2 passed" in done.stdout, done.stdout + done.stderr
    assert "test_softmax[255]" in done.stdout and "Tensor-likes" not in done.stdout  # their own assert passes
    assert "kernels:softmax was verified in 2 calls" in done.stdout and "kernels:unused was never called" in done.stdout
    assert sorted(nk.load_results("out").verdict) == ["fail", "pass"]
