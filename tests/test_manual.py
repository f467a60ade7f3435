"""The manual is true: its examples run and print what it shows, and its links lead somewhere."""

import doctest
import inspect
import re
import shlex
import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
import typer
from markdown_it import MarkdownIt

import npu_kit as nk
from npu_kit.cli.commands import app
from npu_kit.judging.known import known_issues
from npu_kit.ops import OWN_OPS
from tools.manual import BLOCK, ROOT, guides, run_examples

pytestmark = pytest.mark.slow
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = [page for page in PAGES if page not in guides()]
FUNCTIONS = [name for name in nk.__all__ if name.islower()]
# A guide defines all that it uses. The reference pages take the reader to have these.
MY_KERNELS = """
import types

import torch
import torch.nn.functional as F
from torch import nn

import npu_kit as nk

torch.manual_seed(0)
x, weight, g = torch.randn(8, 64), torch.randn(64), torch.randn(8, 64)
y, dx = F.gelu(x), torch.ops.aten.gelu_backward(g, x)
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


class TritonRMSNorm(torch.autograd.Function):
    forward = staticmethod(lambda context, x, weight: reference(x, weight))


my_kernel = rms_norm = plain_rms_norm = reference
FusedRMSNorm, LlamaRMSNorm = type("FusedRMSNorm", (nn.RMSNorm,), {}), nn.RMSNorm
model, batch = Model(64, 8).bfloat16(), {"x": x.bfloat16()}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
ported = original = nn.Sequential(nn.Linear(64, 8), nn.GELU())
"""
BEFORE = {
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
""",
    "saved": """
with nk.watch("saved", require="exact", quiet=True) as found:
    F.gelu(x)
path = found.failures[0].saved
""",
}


def blocks(page, language):
    return [block["code"] for block in BLOCK.finditer(page.read_text()) if block["language"] == language]


def each(pages, language=None):
    pages = [page for page in pages if not language or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def words_of(output):
    """Return an output without its figures and its processor's name, which differ between machines."""
    return re.sub(r"[-+]?\d[\d.,]*(e[-+]?\d+)?|(?<=Device: cpu).*", "#", output).split()


@pytest.fixture(autouse=True)
def _forget_the_readers_ops(project):
    before = dict(OWN_OPS)
    with torch.random.fork_rng():
        yield
    OWN_OPS.clear()
    OWN_OPS.update(before)


@pytest.fixture
def readers_modules(project):
    (project / "my_kernels.py").write_text(MY_KERNELS)
    (project / "my_ops.py").write_text("from my_kernels import *")


@each(guides())
def test_a_guide_prints_what_it_shows(page):
    sys.path.insert(0, "")
    shown = [(block["output"], printed) for block, printed in run_examples(page.read_text()) if block["output"]]
    assert len(shown) == page.read_text().count("```text") > 0
    for output, printed in shown:
        assert words_of(printed) == words_of(output), f"Run tools/manual.py, if this is the right output:\n{printed}"


@each(REFERENCE, "python")
def test_the_python_of_a_reference_page_runs(page, readers_modules):
    names = {"__name__": "reader"}
    for source in (MY_KERNELS, BEFORE.get(page.stem, ""), *blocks(page, "python")):
        exec(source, names)
    assert names["nk"] is nk


@each(REFERENCE, "yaml")
def test_the_yaml_is_read(page, cli, readers_modules):
    for text in blocks(page, "yaml"):
        if text.startswith("- name"):
            Path("known-issues.yml").write_text(text)
            assert list(known_issues())[-1].name in text
        else:
            whole = text if "grids:" in text else "grids:\n- op: linear\n" + re.sub("(?m)^", "  ", text)
            Path("grid.yml").write_text(whole.replace("state: 29, ", ""))
            status, printed = cli("run", "grid.yml", "--list")
            assert status == 0, printed


def test_each_command_in_the_manual_has_those_options():
    """This covers what no test can run, such as a command for a card, and the commands within sentences and tables."""
    commands, count = typer.main.get_command(app).commands, 0
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for line in re.findall(r"(?m)(?:^|`)npu-kit ([a-z][^`\n]*)", text):
            name, *arguments = shlex.split(line, comments=True)
            options = {option for parameter in commands[name].params for option in parameter.opts} | {"--help"}
            if name in ("watch", "emulate"):  # what follows the script is the script's
                arguments = re.split(r"\S+\.py\b|(?<!\S)-m ", " ".join(arguments))[0].split()
            assert {word for word in arguments if word.startswith("--")} <= options, f"{page.name}: {line}"
            count += 1
    assert count > 50
    assert set(re.findall(r"(?m)^\| `([a-z]+)", (ROOT / "docs/commands.md").read_text())) == set(commands)


def test_the_readme_names_real_targets_of_make():
    named = set(re.findall(r"(?m)(?:^|`)make ([a-z-]+)", (ROOT / "README.md").read_text()))
    assert {"lab", "run", "test"} <= named <= set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_has_its_arguments_its_result_and_an_example(name):
    function = getattr(nk, name)
    text = inspect.getdoc(function)
    described = re.findall(r"(?m)^    ([\w*, ]+):", text.partition("Args:")[2].partition("\n\n")[0])
    assert set(re.findall(r"\w+", " ".join(described))) == set(inspect.signature(function).parameters), text
    assert re.search(r"(?m)^(Returns|Yields):", text) and ">>>" in text
    assert f":: npu_kit.{name}\n" in (ROOT / "docs/api.rst").read_text()


@pytest.mark.parametrize("name", [*FUNCTIONS, "BadInput"])
def test_the_example_in_a_docstring_runs(name):
    names = {"__name__": "reader", "nk": nk, "torch": torch, "F": torch.nn.functional}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(nk, name)), names, name, None, 0)
    torch.manual_seed(0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    assert attempted and not failed


def test_the_chinese_readme_has_the_same_code_links_and_figures():
    def facts(name):
        text = (ROOT / name).read_text()
        code = [re.sub(r" +# .*", "", block) for block in re.findall(r"(?ms)^```.*?^```", text)]
        links = [link for link in Links(MarkdownIt().render(text)).links if "README" not in link]
        return code, links, sorted(re.findall(r"\d+(?:\.\d+)?", text))

    assert facts("README.zh.md") == facts("README.md")


def test_the_package_has_the_newest_version_in_the_changelog():
    releases = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())
    versions = [tuple(map(int, release.split("."))) for release in releases]
    assert versions == sorted(set(versions), reverse=True)
    assert f'\nversion = "{releases[0]}"\n' in (ROOT / "pyproject.toml").read_text()


class Links(HTMLParser):
    """The links and the anchors of a page of HTML."""

    def __init__(self, html):
        super().__init__()
        self.links, self.anchors = [], set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.links += [value for key, value in attributes if key in ("href", "src")]
        self.anchors |= {value for key, value in attributes if key == "id"}


def dead_links(pages, read):
    """Follow each link that stays on this machine. Return how many there are, and those that lead nowhere."""
    read = cache(read)
    links = [(page, urlsplit(link)) for page in pages for link in read(page).links]
    links = [(page, link) for page, link in links if not link.scheme]
    dead = []
    for page, link in links:
        target = (page.parent / unquote(link.path)).resolve() if link.path else page
        if not target.exists() or (link.fragment and unquote(link.fragment) not in read(target).anchors):
            dead.append(f"{page.name}: {link.geturl()}")
    return len(links), dead


def as_on_github(page):
    text = page.read_text()
    found = Links(MarkdownIt().enable("table").render(text))
    found.anchors = {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
    }
    return found


def test_every_link_in_the_markdown_leads_somewhere():
    count, dead = dead_links([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], as_on_github)
    assert count > 200 and not dead


def test_a_dead_link_is_noticed():
    Path("page.md").write_text("# A title\n[a](#a-title) [b](#other) [c](gone.md)")
    assert dead_links([Path("page.md")], as_on_github) == (3, ["page.md: #other", "page.md: gone.md"])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_every_link_in_the_built_manual_leads_somewhere(project):
    from sphinx.cmd.build import build_main

    assert build_main(["--quiet", "--fail-on-warning", str(ROOT / "docs"), "manual"]) == 0
    pages = sorted(project.glob("manual/*.html"))
    count, dead = dead_links(pages, lambda page: Links(page.read_text()))
    assert len(pages) > len(PAGES) and count > 1000 and not dead
