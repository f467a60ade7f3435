"""The manual's snippets run, its grids are read, and its commands have the options that it gives them."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import typer

import npu_kit as nk
from npu_kit.cli.commands import app
from npu_kit.judging.known import known_issues
from npu_kit.ops import OWN_OPS

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What the pages take the reader to have.
MY_KERNELS = """
import types

import torch
import torch.nn.functional as F
from torch import nn

import npu_kit as nk

torch.manual_seed(0)
x, weight, g = torch.randn(8, 64), torch.randn(64), torch.randn(8, 64)
bias, residual, y, dx = weight, g, F.gelu(x), torch.ops.aten.gelu_backward(g, x)
my_gelu = fast = gelu = activation = F.gelu


def reference(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def my_layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm_inputs():
    return x, weight


class Model(nn.Linear):
    def forward(self, x):
        return types.SimpleNamespace(loss=F.gelu(super().forward(x)).mean())


class PlainBlock(nn.Linear):
    def __init__(self):
        super().__init__(64, 8)


class TritonRMSNorm(torch.autograd.Function):
    forward = staticmethod(lambda context, x, weight: reference(x, weight))


my_kernel = rms_norm = plain_rms_norm = reference
FusedBlock, FusedRMSNorm, LlamaRMSNorm = PlainBlock, type("FusedRMSNorm", (nn.RMSNorm,), {}), nn.RMSNorm
model, batch = Model(64, 8).bfloat16(), {"x": x.bfloat16()}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
ported = original = nn.Sequential(nn.Linear(64, 8), nn.GELU())
"""
BEFORE = {
    "own-ops": "my_kernel = lambda x, bias, residual, scale=1.0: residual + scale * F.gelu(x + bias)",
    "inference": """
packed, scales = torch.randint(-8, 8, (4, 64), dtype=torch.int8), torch.rand(4, 1)
my_kernel = reference = lambda x, packed, scales: x @ (packed * scales).T
weight = packed * scales + 0.01
""",
    "report": """
from npu_kit.cli import main
result = on_cpu = on_npu = nk.check("gelu", device="cpu")
try:
    main("run founding --select lstm_cell --no-notebooks".split())
except SystemExit as stop:
    assert not stop.code
""",
    "rules": """
from npu_kit.zoo import labels as say
from torch import Tensor
faulty = lambda *label: lambda kernel: kernel
""",
    "watch": """
library = torch.library.Library("mine", "FRAGMENT")
library.define("rms_norm(Tensor x, Tensor weight) -> Tensor")
with nk.watch("saved", require="exact", quiet=True) as found:
    F.gelu(x)
path = found.failures[0].saved
""",
}


def blocks(page, language):
    return re.findall(rf"(?<!-->\n)^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.stem)


@pytest.fixture(autouse=True)
def readers_project(project):
    own = "@nk.define_op(x='... d', bias='d')\ndef bias_gelu_add(x, bias):\n    return F.gelu(x + bias)"
    (project / "my_kernels.py").write_text(MY_KERNELS + "bias_gelu_add = lambda x, bias: F.gelu(x + bias)")
    (project / "my_ops.py").write_text(f"from my_kernels import *\n{own}")
    before = dict(OWN_OPS)
    yield
    OWN_OPS.clear()
    OWN_OPS.update(before)
    sys.modules.pop("my_ops", None)


@pages_with("python")
def test_the_python_runs(page):
    names = {"__name__": "reader"}
    with torch.random.fork_rng():
        for source in (MY_KERNELS, BEFORE.get(page.stem, ""), *blocks(page, "python")):
            exec(source, names)
    assert names["nk"] is nk


@pages_with("yaml")
def test_the_yaml_is_read(page, cli):
    for text in blocks(page, "yaml"):
        if text.startswith("- name"):
            Path("known-issues.yml").write_text(text)
            assert list(known_issues())[-1].name in text
        else:
            whole = text if "grids:" in text else "grids:\n- op: linear\n" + re.sub("(?m)^", "  ", text)
            Path("grid.yml").write_text(whole.replace("state: 29, ", ""))
            status, printed = cli("run", "grid.yml", "--list")
            assert status == 0, printed


def commands_in(page):
    lines = (shlex.split(line, comments=True) for text in blocks(page, "sh") for line in text.splitlines())
    return [words[1:] for words in lines if words[:1] == ["npu-kit"]]


@pages_with("sh")
def test_the_commands_take_those_arguments(page):
    commands = typer.main.get_command(app).commands
    for name, *arguments in commands_in(page):
        assert commands[name].make_context(name, arguments).params.keys() <= {p.name for p in commands[name].params}


def test_the_commands_of_the_first_page_work(cli):
    for arguments in commands_in(ROOT / "docs/start.md"):
        status, printed = cli(*arguments)
        assert status == 0, printed
    assert Path("first/report.html").exists() and Path("mine/npu-kit-docs/start.md").exists()
