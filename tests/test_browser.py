"""The report, and the explorer in real JupyterLab, in headless Chromium."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections import OrderedDict
from pathlib import Path

import psutil
import pytest
import torch

import npu_kit as nk
from npu_kit.report.page import write_diff_report, write_report
from npu_kit.runs.diff import diff_runs
from npu_kit.runs.records import record_of

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
PATIENCE = 180_000  # milliseconds: it only matters on a busy machine
HOSTILE = '</script></pre></template><img src=x onerror="window.hacked=1">'
WRAPPED_NUMBERS = """[...document.querySelectorAll('.nk table:not(.words) td:not(.text, [colspan])')].filter(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return new Set([...range.getClientRects()].map(box => box.top)).size > 1;
}).map(cell => cell.textContent)"""
NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        if not path and not Path(driver.chromium.executable_path).exists():
            pytest.skip("no Chromium: install it, or run `playwright install chromium`")
        expect.set_options(timeout=PATIENCE)
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1400, "height": 1600})
    page.set_default_timeout(PATIENCE)
    yield page
    page.close()


@pytest.fixture
def show(page):
    """Opens a report offline. It must ask for nothing but pages, and its script must not fail."""
    asked, errors = [], []
    page.context.set_offline(True)
    page.on("request", lambda request: asked.append(request.resource_type))
    page.on("pageerror", lambda error: errors.append(error))
    yield lambda report: page.goto(report.as_uri())
    assert set(asked) == {"document"} and not errors


@pytest.fixture(scope="module")
def records():
    def rude(x):
        raise ValueError(HOSTILE)

    small = {"shape": (4, 80), "backward": False}
    results = {
        "pass": nk.check("relu", device="cpu", dtype="float16", **small),
        "other pass": nk.check("gelu", device="cpu", dtype="bfloat16", **small),
        "known": nk.check("gelu", device="emu:a2", **small),
        "error": nk.check("relu", device="cpu", kernel=rude, **small),
        "fail": nk.check("gelu", device="cpu", kernel="npu_kit.zoo.gelu:always_tanh", **small),
    }
    return {name: record_of(result) | {"notebook": f"notebooks/{name} #1.ipynb"} for name, result in results.items()}


def run_of(folder, records):
    folder.mkdir(exist_ok=True)
    (folder / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def rows(page):
    return page.locator("#table > tbody > tr[data-card]")


def test_the_report_leads_with_the_device_the_map_and_the_failures(page, show, records, tmp_path):
    show(write_report(run_of(tmp_path, records.values())))
    expect(page.get_by_role("alert")).to_contain_text("EMULATED")
    tops = [page.locator(part).bounding_box()["y"] for part in (".devices", "#map", "#cards", "#table")]
    assert tops == sorted(tops)
    expect(page.locator("#cards .card > summary > .badge")).to_have_text(["ERROR", "FAIL"])
    first = page.locator("#cards .card").last
    expect(first).to_contain_text(records["fail"]["cause"])
    expect(first.get_by_role("img", name="At which inputs?")).to_be_visible()
    namespace = {}
    exec(first.locator("pre").last.inner_text().replace("print", "again = "), namespace)
    assert namespace["again"].case == records["fail"]["case"]
    link = first.get_by_role("link", name="Its notebook").evaluate("link => link.href")
    assert link == (tmp_path / "notebooks" / "fail #1.html").as_uri()


def test_the_table_filters_sorts_and_opens(page, show, records, tmp_path):
    show(write_report(run_of(tmp_path, records.values())))
    verdicts = rows(page).locator(".badge")
    expect(verdicts).to_have_text(["error", "fail", "known", "pass", "pass"])
    page.get_by_role("button", name="max z").click()
    expect(verdicts.last).to_have_text("error")  # it has no z
    page.get_by_role("button", name="max z").click()
    expect(verdicts.first).to_have_text("pass")
    page.get_by_label("Filter").fill("float16")
    expect(rows(page)).to_contain_text(["relu"])
    expect(rows(page)).to_have_count(1)
    page.locator('#map a[data-op="gelu"][data-verdict="known"]').click()
    expect(verdicts).to_have_text(["known"])
    rows(page).click()
    expect(page.locator("tr.opened")).to_contain_text("Emulated device")
    expect(page.locator("tr.opened svg .stamp")).to_have_count(4)
    rows(page).click()
    expect(page.locator("tr.opened")).to_have_count(0)


def test_text_from_users_and_kernels_stays_text(page, show, records, tmp_path):
    rude = records["error"] | {"op": HOSTILE, "module": HOSTILE, "notes": [HOSTILE], "notebook": "javascript:alert(1)"}
    (tmp_path / "run.json").write_text(json.dumps({"title": HOSTILE, "not_covered": {HOSTILE: 1}}))
    show(write_report(run_of(tmp_path, [rude] * 201)))
    rows(page).first.locator(".badge").click()
    expect(page.locator("tr.opened .cause")).to_contain_text(HOSTILE)
    expect(page.locator("#shown")).to_contain_text("201 of 201")
    assert page.locator("img").count() == 0 and page.evaluate("window.hacked") is None
    assert page.evaluate("[...document.links].every(link => link.protocol === 'file:')")


def test_ten_thousand_cases_stay_usable(page, show, records, tmp_path):
    kinds = (records["fail" if seed % 100 == 0 else "pass"] for seed in range(10_000))
    many = (record | {"case": record["case"] | {"seed": seed}} for seed, record in enumerate(kinds))
    report = write_report(run_of(tmp_path, many))
    assert report.stat().st_size < 10_000_000
    show(report)
    expect(rows(page)).to_have_count(200)
    page.get_by_role("button", name="Show more failures").click()
    expect(page.locator("#cards .card")).to_have_count(100)
    expect(page.locator("#cards .card").last).to_contain_text("seed=9900")
    page.get_by_role("button", name="case and cause").click()
    page.get_by_label("Filter").fill("seed=9999")
    expect(page.locator("#shown")).to_have_text("1 of 10,000 match")
    rows(page).click()
    expect(page.locator("tr.opened .reproducer")).to_contain_text("seed=9999")


def test_the_report_of_a_diff(page, show, records, tmp_path):
    sound = record_of(nk.check(**records["fail"]["case"] | {"kernel": None}))
    before = run_of(tmp_path / "before", [sound, records["pass"]])
    after = run_of(tmp_path / "after", [records["fail"], records["error"]])
    show(write_diff_report(diff_runs(before, after), tmp_path / "diff" / "report.html"))
    card = page.locator("#cards .card")
    expect(card.get_by_role("img", name="At which inputs?")).to_be_visible()
    link = card.get_by_role("link", name="Its notebook").evaluate("link => link.href")
    assert link == (after / "notebooks" / "fail #1.html").as_uri()
    page.get_by_label("change").select_option("removed")
    expect(page.locator("#table > tbody > tr")).to_contain_text(["relu float16"])


CONTRAST = """selector => [...document.querySelectorAll(selector)].map(element => {
    const colours = [];
    for (let at = element; at; at = at.parentElement) colours.push(getComputedStyle(at).backgroundColor);
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4)
        .reduce((sum, v, at) => sum + v * [0.2126, 0.7152, 0.0722][at], 0.05);
    const [a, b] = [getComputedStyle(element).color, colours.find(c => c.startsWith('rgb('))].map(light);
    return Math.max(a / b, b / a);
})"""
KERNELS = """
import os

def crashes(x):
    os.abort()

def wrong_at_one_value(x):
    return x.relu() + (x == x.max()) * (x > 4)

def wordy(x):
    raise ValueError("blah " * 100 + "needle<3")
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A folder with a real run, a real watch, and the difference from a better watch."""
    folder = tmp_path_factory.mktemp("real")
    (folder / "mine.py").write_text(KERNELS)
    (folder / "grid.yml").write_text(
        "defaults: {op: relu, device: cpu}\n"
        "grids: [{kernel: ['mine:wrong_at_one_value', 'mine:wordy', 'mine:crashes'], shape: 256x4096},"
        " {op: gelu, device: emu}, {dtype: bfloat16}]"
    )
    subprocess.run([sys.executable, "-m", "npu_kit.cli", "run", "grid.yml", "--out", "run"], cwd=folder, timeout=600)
    model = torch.nn.Sequential(OrderedDict(encoder_layer_7=torch.nn.GELU()))
    for name, x in {"before": torch.linspace(10, 20, 4096), "watch": torch.linspace(-3, 3, 4096)}.items():
        with nk.watch(folder / name, require="exact", quiet=True):  # which gelu is only where it returns x
            model(x)
    write_diff_report(diff_runs(folder / "before", folder / "watch"), folder / "diff.html")
    return folder


@pytest.fixture(params=["390 light", "390 dark", "1280 light", "1280 dark"])
def screen(request, page):
    width, theme = request.param.split()
    page.set_viewport_size({"width": int(width), "height": 800})
    page.emulate_media(color_scheme=theme)

    def assert_readable():
        assert page.evaluate("document.documentElement.scrollWidth") <= int(width)
        assert page.evaluate(WRAPPED_NUMBERS) == []
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (paper == "rgb(255, 255, 255)") == (theme == "light")
        assert min(page.evaluate(CONTRAST, "p, a:not(:has(.badge)), td, th, pre, .badge, .bad, figcaption")) > 4.5

    return assert_readable


def test_a_real_report_on_every_screen(page, show, screen, real):
    show(real / "run/report.html")
    expect(page.locator("#cards .card > summary > .badge")).to_have_text(["ERROR", "ERROR", "FAIL"])
    expect(page.locator("body > p", has_text="“known” means")).to_be_visible()
    page.locator('tr[data-verdict="known"] button').click()
    expect(page.locator("tr.opened summary").first).to_contain_text("“known” means")
    screen()

    for words, count in {"needle<3": 1, "SIGABRT crashes": 1, "float16": 0, "manual for torch_npu": 1}.items():
        page.get_by_label("Filter").fill(words)
        expect(page.locator("#shown")).to_have_text(f"{count} of 5 match")

    page.locator('.totals a[data-verdict="error"]').click()
    expect(rows(page)).to_have_count(2)
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("manual for torch_npu")
    expect(rows(page)).to_have_count(1)

    rows(page).get_by_role("link", name="open").click()
    expect(page.get_by_role("heading", name="Does gelu compute the right numbers?")).to_be_visible()
    expect(page.locator("math").first).to_be_visible()
    expect(page.locator("pre.output").last).to_contain_text("known: gelu float32 64x257 on emu:a2 (emulated)")
    assert page.get_by_role("img").first.evaluate("image => image.naturalWidth") == 1000
    screen()
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("manual for torch_npu")
    expect(rows(page)).to_have_count(1)


def test_a_watch_and_a_diff_on_every_screen(page, show, screen, real):
    show(real / "watch/report.html")
    expect(page.locator("#cards .card > summary > b")).to_contain_text("in encoder_layer_7")
    screen()
    show(real / "diff.html")
    expect(page.locator("#cards .card > summary")).to_contain_text("Changed: pass -> fail: ")
    screen()


@pytest.mark.parametrize(
    ("run", "card", "words"),
    [("run", 0, "needle<3"), ("run", 1, ""), ("run", 2, "AssertionError: y["), ("watch", 0, "AssertionError: y[")],
)
def test_the_script_on_the_page_shows_the_failure_without_npu_kit(page, show, real, tmp_path, run, card, words):
    show(real / run / "report.html")
    script = page.locator("#cards .reproducer").nth(card).inner_text()
    assert "npu_kit" not in script.replace(str(real), "") and len(script) < 8000
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], cwd=real, capture_output=True, text=True)
    assert done.returncode == (1 if words else -signal.SIGABRT) and words in done.stderr


@pytest.fixture
def lab(browser, tmp_path):
    """The address of explore.ipynb in a JupyterLab of our own, which reads nobody's settings."""
    pytest.importorskip("jupyterlab", reason="JupyterLab is not installed")
    shutil.copy(NOTEBOOKS / "explore.ipynb", tmp_path)
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    token = secrets.token_hex()
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        *("--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
        "--LabApp.extension_manager=readonly",
    ]
    server = psutil.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=tmp_path,
        env=os.environ | {name: str(tmp_path / f".{name}") for name in folders},
        stdin=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + PATIENCE / 1000
        while not (ports := [c.laddr.port for c in server.net_connections() if c.status == psutil.CONN_LISTEN]):
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{ports[0]}/lab/tree/explore.ipynb?token={token}"
    finally:
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def test_the_explorer_in_jupyterlab(lab, page):
    def control(name):
        return page.locator(".jupyter-widgets").get_by_label(name, exact=True)

    def enter(name, text):
        control(name).fill(text)
        control(name).press("Enter")

    page.goto(lab)
    expect(page.get_by_text("(ipykernel) | Idle")).to_be_visible()  # before that, running a cell only clears it
    for cell in reversed(page.locator(".jp-CodeCell .cm-content").all()):  # all, so that the notebook is trusted
        cell.click()
        page.keyboard.press("Control+Enter")
    control("device").select_option("emu:a2")
    verdict, picture = page.locator(".widget-html .nk"), page.locator("img.widget-image")
    expect(verdict).to_contain_text("gelu float16 64x257 on emu:a2 (emulated)")
    first_picture = picture.get_attribute("src")

    control("op").select_option("layer_norm")
    expect(control("eps")).to_have_value("1e-05")
    enter("kernel", "npu_kit.zoo.norms:unbiased_variance")
    expect(verdict).to_contain_text("FAIL")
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
