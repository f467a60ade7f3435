"""Headless Chromium, for the tests of the report and of JupyterLab."""

import shutil
from pathlib import Path

import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
PATIENCE = 180_000  # milliseconds: it only matters on a busy machine
WRAPPED_NUMBERS = """[...document.querySelectorAll('.nk table:not(.words) td:not(.text, [colspan])')].filter(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return new Set([...range.getClientRects()].map(box => box.top)).size > 1;
}).map(cell => cell.textContent)"""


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
