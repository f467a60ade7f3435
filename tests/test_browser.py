"""The report in headless Chromium."""

import itertools
import json
import signal
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import browsing
import pytest
import torch
from browsing import WRAPPED_NUMBERS, expect

import npu_kit as nk
from npu_kit.report.page import write_diff_report, write_report
from npu_kit.runs.diff import diff_runs
from npu_kit.runs.records import record_of

pytestmark = pytest.mark.slow
browser, page = browsing.browser, browsing.page
HOSTILE = '</script></pre></template><img src=x onerror="window.hacked=1">'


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
    exec(first.locator("pre").last.text_content().replace("print", "again = "), namespace)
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


# The labels of a plot that overlap each other or leave their panel, and the figures that a scrolling box cuts off.
CUT_OR_COVERED = """() => {
    const box = element => element.getBoundingClientRect();
    const leaves = (a, b) => Math.max(b.left - a.left, a.right - b.right, b.top - a.top, a.bottom - b.bottom) > 1;
    const meets = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    const seen = selector => [...document.querySelectorAll(selector)].filter(element => element.checkVisibility());
    const labels = seen('.plot > svg > text').filter(text => leaves(box(text), box(text.parentNode)) ||
        [...text.parentNode.querySelectorAll('text')].some(other => other !== text && meets(box(text), box(other))));
    const cells = seen(`.stacks td, .devices td${innerWidth < 700 ? ', #table td, #table th' : ''}`)
        .filter(td => leaves(box(td), box(td.closest('.scrolls, body'))));
    const broken = seen('.whole, .legend span').filter(span => span.getClientRects().length > 1);
    return [...labels, ...cells, ...broken].map(element => element.textContent);
}"""


def assert_readable_on_every_screen(page):
    for width, theme in itertools.product((390, 1280), ("light", "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(WRAPPED_NUMBERS) == [] and page.evaluate(CUT_OR_COVERED) == []
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (paper == "rgb(255, 255, 255)") == (theme == "light")
        assert min(page.evaluate(CONTRAST, "p, a:not(:has(.badge)), td, th, pre, .badge, .bad, figcaption")) > 4.5


def test_a_real_report_on_every_screen(page, show, real):
    show(real / "run/report.html")
    expect(page.locator("#cards .card > summary > .badge")).to_have_text(["ERROR", "ERROR", "FAIL"])
    expect(page.locator("body > p", has_text="“known” means")).to_be_visible()
    page.locator('tr[data-verdict="known"] button').click()
    expect(page.locator("tr.opened summary").first).to_contain_text("“known” means")
    assert_readable_on_every_screen(page)

    page.set_viewport_size({"width": 390, "height": 800})
    for words, count in {"needle<3": 1, "SIGABRT crashes": 1, "float16": 0, "manual for torch_npu": 1}.items():
        page.get_by_label("Filter").fill(words)
        expect(page.locator("#shown")).to_have_text(f"{count} of 5 match")

    page.get_by_role("link", name="Failures").click()
    banner, heading = page.get_by_role("alert").bounding_box(), page.locator("#failures").bounding_box()
    assert banner["y"] == 0 and banner["height"] <= min(heading["y"], 50)
    page.go_back()

    page.locator('.totals a[data-verdict="error"]').click()
    expect(rows(page)).to_have_count(2)
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("manual for torch_npu")
    expect(rows(page)).to_have_count(1)

    rows(page).get_by_role("link", name="open").click()
    expect(page.get_by_role("heading", name="Does gelu compute the right numbers?")).to_be_visible()
    expect(page.locator("math").first).to_be_visible()
    expect(page.locator("pre.output").last).to_contain_text("gelu float32 64x257 on emu:a2 (emulated): known")
    assert page.get_by_role("img").first.evaluate("image => image.naturalWidth") == 1000
    targets = page.evaluate("[...document.links].map(link => decodeURIComponent(link.pathname))")
    assert targets and all(Path(target).is_file() for target in targets)
    assert_readable_on_every_screen(page)
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("manual for torch_npu")
    expect(rows(page)).to_have_count(1)


def test_a_watch_and_a_diff_on_every_screen(page, show, real):
    show(real / "watch/report.html")
    expect(page.locator("#cards .card > summary > b")).to_contain_text("in encoder_layer_7")
    assert_readable_on_every_screen(page)
    show(real / "diff.html")
    expect(page.locator("#cards .card > summary")).to_contain_text("Changed: pass -> fail: ")
    assert_readable_on_every_screen(page)


@pytest.fixture(scope="module")
def awkward():
    """Failures whose axes have long labels. Only the first has a NaN."""

    def scaled(values, shape=(4, 80)):
        return nk.check("relu", device="cpu", kernel=lambda x: x.relu() * 1.01, values=values, shape=shape)

    wide = "magnitudes(1e-30, 1e30)"
    lost = nk.check("relu", device="cpu", kernel=lambda x: x.relu() * x.sqrt() / x.sqrt(), values=wide, shape=(4, 80))
    others = [scaled(wide), scaled("uniform(1.1e-20, 1.9e-20)"), scaled("normal(100000, 1)", (120_000, 1))]
    return [record_of(result) for result in (lost, *others)]


def test_long_labels_and_exponents_stay_whole_on_every_screen(page, show, awkward, tmp_path):
    show(write_report(run_of(tmp_path, awkward)))
    expect(page.locator("#cards .plot > svg")).to_have_count(16)
    assert_readable_on_every_screen(page)


def test_the_filter_reads_causes_and_figures_but_not_scripts(page, show, awkward, tmp_path):
    assert all("import inf, nan" in record["reproducer"] for record in awkward[:3])
    show(write_report(run_of(tmp_path, awkward)))
    for words, count in {"nan": 1, "import": 0, "outside the budget": 4}.items():
        page.get_by_label("Filter").fill(words)
        expect(page.locator("#shown")).to_have_text(f"{count} of 4 match")


def test_scripts_are_folded_and_can_be_copied_without_the_clipboard_api(page, show, records, tmp_path):
    page.add_init_script("Object.defineProperty(navigator, 'clipboard', {value: undefined})")  # as over plain HTTP
    show(write_report(run_of(tmp_path, records.values())))
    expect(page.locator("#cards pre:visible")).to_have_count(0)
    assert page.locator("#cards .plot").bounding_box()["y"] < 900
    page.get_by_role("button", name="Copy").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.locator("textarea").press("Control+v")
    assert page.locator("textarea").input_value().strip() == records["error"]["reproducer"].strip()


def test_the_tree_gives_shares_in_percent_and_links_to_calls(page, show, tmp_path):
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    model = torch.nn.Sequential(OrderedDict(block=block, block2=torch.nn.Linear(8, 3))).half()
    found = nk.drift(model, torch.randn(4, 8).half(), metric=lambda y: y.float().sum(), out=tmp_path, advice=False)
    show(tmp_path / "report.html")
    share = found.modules["block2"] / found.explained
    expect(page.locator(".tree .leaf", has_text="block2")).to_contain_text(f" {share:,.0%}")
    assert f"{share:,.0%}" in [t.get_text() for t in found.plot().axes[1].child_axes[0].get_yticklabels()]
    for name, ops in {"block": ["linear", "tanh"], "1": ["tanh"], "outside any module": ["_to_copy", "sum"]}.items():
        page.locator(".tree").get_by_role("link", name=name, exact=True).click()
        expect(page.locator("#cases")).to_be_in_viewport()
        assert sorted(rows(page).evaluate_all("rows => rows.map(row => row.dataset.op)")) == ops
    assert_readable_on_every_screen(page)


@pytest.mark.parametrize(
    ("run", "card", "words"),
    [("run", 0, "needle<3"), ("run", 1, ""), ("run", 2, "AssertionError: y["), ("watch", 0, "AssertionError: y[")],
)
def test_the_copied_script_shows_the_failure_without_npu_kit(page, show, real, tmp_path, run, card, words):
    show(real / run / "report.html")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#cards .script:has(.reproducer)").nth(card).get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    script = page.evaluate("navigator.clipboard.readText()")
    assert "npu_kit" not in script.replace(str(real), "") and len(script) < 8000
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], cwd=real, capture_output=True, text=True)
    assert done.returncode == (1 if words else -signal.SIGABRT) and words in done.stderr
