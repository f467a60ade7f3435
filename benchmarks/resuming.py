"""A large run that is killed three times, and its report in a browser: `python benchmarks/resuming.py [--cases N]`."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer
from playwright.sync_api import Page, expect, sync_playwright


def run_and_kill(folder: Path, cases: int) -> None:
    right, wrong = {"seed": f"1..{cases - cases // 100}"}, {"seed": f"1..{cases // 100}", "kernel": "torch:abs"}
    grid = {"defaults": {"op": "relu", "shape": [16, 64], "device": "cpu"}, "grids": [wrong, right]}
    (folder / "grid.json").write_text(json.dumps(grid))
    command = [sys.executable, "-m", "npu_kit.cli", "run", "grid.json", "--out", "run", "--no-notebooks"]
    results = folder / "run/results.jsonl"
    for quarters in (1, 2, 3):
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        while not results.exists() or results.read_bytes().count(b"\n") < cases * quarters // 4:
            assert process.poll() is None
            time.sleep(0.5)
        process.kill()
        process.wait()
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.splitlines()
    ids = [json.loads(line)["id"] for line in results.read_text().splitlines()]
    in_junit = (folder / "run/junit.xml").read_text().count("<testcase ")
    print(
        f"after three kills: {printed[1]} {len(ids):,} results, {len(set(ids)):,} distinct, {in_junit:,} in junit.xml"
    )


def time_filter(page: Page, what: str, words: str, matches: int, cases: int) -> None:
    started = time.perf_counter()
    page.get_by_label("Filter").fill(words)
    page.locator("#table > tbody:not([aria-busy])").wait_for(state="attached")
    assert page.locator("#shown").inner_text().startswith(f"{matches:,} of {cases:,}")
    print(f"{what}: {time.perf_counter() - started:.2f} s")


def main(cases: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as name, sync_playwright() as driver:
        run_and_kill(Path(name), cases)
        report = Path(name, "run/report.html")
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(report.as_uri())
        expect(page.locator("#shown")).to_contain_text(f"{cases:,} of {cases:,}")
        print(f"the report, {report.stat().st_size / 1e6:.1f} MB, opens in {time.perf_counter() - started:.2f} s")
        time_filter(page, "a filter by verdict", "fail", cases // 100, cases)
        time_filter(page, "the first search of all details", f"seed={cases // 2}", 1, cases)
        time_filter(page, "a later one", "torch:abs", cases // 100, cases)


if __name__ == "__main__":
    typer.run(main)
