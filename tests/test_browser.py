"""The report, and the explorer in real JupyterLab, in headless Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import npu_kit as nk
from npu_kit.runs.diff import diff_runs
from npu_kit.runs.records import record_of
from npu_kit.views.page import write_diff_report, write_report

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
PATIENCE = 180_000  # milliseconds: it only matters on a busy machine
HOSTILE = '</script></pre></template><img src=x onerror="window.hacked=1">'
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
    """Opens a report offline. It must ask for nothing but itself, and its script must not fail."""
    asked, errors = [], []
    page.context.set_offline(True)
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield lambda report: page.goto(report.as_uri())
    assert len(asked) == 1 and not errors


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
    first = page.locator("#cards .card").first
    expect(first).to_contain_text(records["fail"]["cause"])
    expect(first.get_by_role("img", name="At which inputs?")).to_be_visible()
    namespace = {}
    exec(first.locator(".reproducer").inner_text().replace("nk.check", "again = nk.check"), namespace)
    assert namespace["again"].case == records["fail"]["case"]
    link = first.get_by_role("link", name="Its notebook").evaluate("link => link.href")
    assert link == (tmp_path / "notebooks" / "fail #1.ipynb").as_uri()


def test_the_table_filters_sorts_and_opens(page, show, records, tmp_path):
    show(write_report(run_of(tmp_path, records.values())))
    verdicts = rows(page).locator(".badge")
    expect(verdicts).to_have_text(["fail", "error", "known", "pass", "pass"])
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
    expect(rows(page)).to_have_count(1)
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
    assert link == (after / "notebooks" / "fail #1.ipynb").as_uri()
    page.get_by_label("change").select_option("removed")
    expect(page.locator("#table > tbody > tr")).to_contain_text(["relu float16"])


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
    page.locator(".jp-CodeCell .cm-content").first.click()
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

    enter("shape", "4 by 8")
    expect(page.get_by_text("Cannot read the shape '4 by 8'")).to_be_visible()
    expect(picture).to_be_hidden()
    enter("shape", "4x8")
    expect(picture).to_be_visible()

    control("or vary").select_option("reduction_length")
    expect(verdict).to_contain_text(["by reduction_length"])
    expect(control("Python")).to_have_value(re.compile(r"^nk.vary\('layer_norm', 'reduction_length', \[16, 64,"))
