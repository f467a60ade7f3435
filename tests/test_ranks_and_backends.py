"""`watch`, `drift` and `compare` on distributed and compiled programs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import npu_kit as nk

pytestmark = pytest.mark.slow


def test_two_processes_with_gloo(tmp_path):
    command = [sys.executable, Path(__file__).with_name("on_each_rank.py"), tmp_path]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for report in (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"):
        for found in report["watch"].values():
            assert found["verdict"] == "pass" and found["returned"] == found["unwatched"], found
            assert "mm" in found["ops"] or "linear" in found["ops"]
            assert any(why.endswith("(collective)") for why in found["left out"])
        assert (report["gather"]["verdict"], report["gather"]["left out"]) == ("pass", ["all_gather (collective)"])
        for how, found in report["overflow"].items():
            assert (found["verdict"], found["first"]) == ("inconclusive", "all_reduce"), how
        for how, found in report["drift"].items():
            assert found["true"] == pytest.approx(found["truth"], rel=1e-12), (how, found)
            assert ["collectives", "other ranks"] in found["shares"] and len(found["notes"]) == 1, (how, found)
        assert ["all_reduce", "not judged"] in report["drift"]["all_reduce"]["shares"]
        assert report["compare"] == [["pass", None], ["fail", "2"], "pass"]
        assert report["gradients"].startswith("No weight's gradient was compared")


@pytest.mark.parametrize("is_warm", [True, False])
def test_what_a_vendors_backend_compiled_is_no_pass(is_warm):
    def backend(graph, examples):
        return lambda *inputs: [torch.from_numpy(np.zeros((4, 16), np.float32))]

    compiled, x = torch.compile(lambda x: x.tanh() * 2, backend=backend), torch.randn(4, 16)
    if is_warm:
        compiled(x)
    with nk.watch(quiet=True) as found:
        y = compiled(x).softmax(-1)
    assert found.verdict == "inconclusive" and "torch.compile" in found.cause and (y == 1 / 16).all()


def test_an_eager_backend_hides_nothing():
    with nk.watch(quiet=True) as found:
        torch.compile(lambda x: x.sin() * 2, backend="eager")(torch.randn(4, 16))
    assert found.passed and found.coverage == 1
