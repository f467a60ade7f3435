"""The notebooks in real JupyterLab, started as `make lab` and `npu-kit init` say, in headless Chromium."""

import os
import posixpath
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import browsing
import psutil
import pytest
from browsing import PATIENCE, WRAPPED_NUMBERS, expect
from markdown_it import MarkdownIt

from tools.notebooks import all_notebooks, read

pytestmark = pytest.mark.slow
pytest.importorskip("jupyterlab", reason="JupyterLab is not installed")
browser, page = browsing.browser, browsing.page
CHECKOUT = Path(__file__).parents[1]
SCREEN = {"width": 1280, "height": 800}


class Lab(NamedTuple):
    root: Path
    address: str
    token: str

    def url(self, path=""):
        return f"{self.address}/{path}?token={self.token}"


@contextmanager
def serving(root, command):
    """Start the JupyterLab that this text names, in `root`. It reads nobody's settings."""
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    token = secrets.token_hex()
    options = [
        *shlex.split(re.search(r"jupyter lab ([^$\n]*)", command)[1]),
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        *("--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
        *("--LabApp.extension_manager=readonly", "--LanguageServerManager.autodetect=False"),
    ]
    server = psutil.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=root,
        env=os.environ | {name: str(root / f".{name}") for name in folders},
        stdin=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + PATIENCE / 1000
        while not (ports := [c.laddr.port for c in server.net_connections() if c.status == psutil.CONN_LISTEN]):
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
        yield Lab(root, f"http://127.0.0.1:{ports[0]}", token)
    finally:
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """What `make lab` serves. It is a copy of the checkout, because JupyterLab saves the notebooks that are open."""
    root = tmp_path_factory.mktemp("lab") / "checkout"
    shutil.copytree(CHECKOUT, root, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "dist"))
    with serving(root, (CHECKOUT / "Makefile").read_text()) as started:
        yield started


def prose_of(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    return "\n\n".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")


def links_of(path):
    """Return the targets of a page's links and pictures, other than those on the web."""
    tokens = [child for token in MarkdownIt("js-default").parse(prose_of(path)) for child in token.children or ()]
    targets = {urlsplit(unquote(target)) for t in tokens if (target := t.attrs.get("href") or t.attrs.get("src"))}
    return [target for target in targets if not target.scheme]


def dead_links(lab, page):
    """Ask the server for the target of every link in the notebooks, and in all that these lead to.

    A notebook's link to a heading must spell it as JupyterLab does. The manual's own are checked when it is built.
    """
    waiting = [path.relative_to(CHECKOUT).as_posix() for path in all_notebooks()]
    is_served, dead = dict.fromkeys(waiting, True), []
    for name in waiting:
        for link in links_of(lab.root / name):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link.path)) if link.path else name
            if target not in is_served:
                is_served[target] = page.request.get(lab.url(f"api/contents/{target}") + "&content=0").ok
                waiting += [target] * (is_served[target] and target.endswith(".md"))
            heading = link.fragment.replace("-", "[- ]") if name.endswith(".ipynb") else ""
            if not is_served[target] or (
                heading and not re.search(rf"(?m)^#+ {heading}$", prose_of(lab.root / target))
            ):
                dead.append(f"{name}: {link.geturl()}")
    assert any(name.endswith("glossary.md") for name in waiting)
    return dead


def follow(page, link, heading):
    """Click a link of the page in front, and wait until the heading that it leads to is in view."""
    page.locator(f".jp-RenderedMarkdown a[href*='/files/']:text-is('{link}'):visible").first.click()
    expect(page.locator(".jp-RenderedMarkdown :is(h1, h2):visible", has_text=heading).first).to_be_in_viewport()


def test_make_lab_opens_the_start_page_and_every_link_leads_somewhere(lab, page):
    page.set_viewport_size(SCREEN)
    page.goto(lab.url())
    for path in ("Check my kernel", "Explore an op", "Port a model"):
        expect(page.get_by_role("heading", name=path)).to_be_in_viewport()

    page.set_viewport_size(SCREEN | {"height": 2 * SCREEN["height"] - 130})  # two screens, less one set of toolbars
    follow(page, "attention", "Does attention compute")
    expect(page.locator(".jp-OutputArea-output", has_text="PASS attention").first).to_be_in_viewport(ratio=1)
    expect(page.locator(".jp-OutputArea-output img").first).to_be_in_viewport(ratio=0.5)
    expect(page.locator(".cm-line", has_text="dtype =")).to_have_count(1)
    expect(page.get_by_text("call_history")).to_be_hidden()

    page.set_viewport_size(SCREEN)
    follow(page, "known", re.compile("^known"))
    assert dead_links(lab, page) == []


def test_every_link_leads_somewhere_in_a_copy_that_init_made(page, cli, tmp_path):
    status, printed = cli("init", tmp_path)
    assert status == 0
    with serving(tmp_path, printed) as lab:
        page.set_viewport_size(SCREEN)
        page.goto(lab.url())
        follow(page, "First steps", "First steps")
        follow(page, "budget", re.compile("^budget"))
        assert dead_links(lab, page) == []


def test_the_explorer_in_jupyterlab(lab, page):
    def control(name):
        return page.locator(".jupyter-widgets").get_by_label(name, exact=True)

    def enter(name, text):
        control(name).fill(text)
        control(name).press("Enter")

    page.goto(lab.url("lab/workspaces/explorer/tree/notebooks/guides/05_explore.ipynb"))
    expect(page.get_by_text("(ipykernel) | Idle")).to_be_visible()  # before that, running a cell only clears it
    expect(page.get_by_text("JupyterLab also hides them in a notebook that it does not trust")).to_be_visible()
    page.locator(".jp-CodeCell .cm-content").first.click()  # this cell alone is enough to outlive a reload
    page.keyboard.press("Control+Enter")
    control("device").select_option("emu:a2")
    verdict, picture = page.locator(".widget-html .nk"), page.locator("img.widget-image")
    expect(verdict).to_contain_text("softmax float16 64x257 on emu:a2 (emulated)")
    first_picture = picture.get_attribute("src")

    control("dtype").press("ArrowDown")  # which JupyterLab would take to mean "go to the next cell"
    expect(verdict).to_contain_text("softmax bfloat16")
    expect(control("dtype")).to_be_focused()

    control("op").press_sequentially("layer")  # and these would add a cell, or make this one Markdown
    expect(verdict).to_contain_text("layer_norm bfloat16")
    expect(control("op")).to_be_focused()
    expect(page.locator(".jp-CodeCell")).to_have_count(2)
    control("dtype").select_option("float16")
    expect(control("eps")).to_have_value("1e-05")
    enter("kernel", "npu_kit.zoo.norms:unbiased_variance")
    expect(verdict).to_contain_text("FAIL")
    expect(control("kernel")).to_be_focused()
    expect(picture).not_to_have_attribute("src", first_picture)
    page.wait_for_function("document.querySelector('img.widget-image').naturalWidth === 1000")

    control("overlay another").select_option("kernel")
    expect(verdict).to_contain_text(["FAIL", "PASS"])
    expect(control("Python")).to_have_value(re.compile(r"nk.check.*unbiased.*nk.check.*plot_results", re.DOTALL))
    page.set_viewport_size({"width": 900, "height": 1600})
    assert page.evaluate(WRAPPED_NUMBERS) == []

    with page.expect_response(lambda answer: answer.request.method == "PUT" and "/contents/" in answer.url):
        page.get_by_role("button", name="Save and create checkpoint").click()
    page.reload()
    expect(control("eps")).to_have_value("1e-05")

    enter("shape", "4 by 8")
    expect(page.get_by_text("Cannot read the shape '4 by 8'")).to_be_visible()
    expect(picture).to_be_hidden()
    enter("shape", "4x8")
    expect(picture).to_be_visible()

    control("or vary").select_option("reduction_length")
    expect(verdict).to_contain_text(["by reduction_length"])
    expect(control("Python")).to_have_value(re.compile(r"^nk.vary\('layer_norm', 'reduction_length', \[16, 64,"))
