"""How fast grids run. Every figure times whole commands, start-up included.

    python benchmarks/batch.py [--quick] [notebooks] [plain]

notebooks: `npu-kit run` with one worker, against a plain papermill loop over the same gelu notebooks.
plain: small cases a second without notebooks, and how time and memory grow with their number.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "gelu.ipynb"
PAPERMILL_LOOP = """
import json, sys, papermill
for seed in range(int(sys.argv[2])):
    parameters = {**json.loads(sys.argv[3]), "seed": seed}
    papermill.execute_notebook(sys.argv[1], f"{seed}.ipynb", parameters, kernel_name="python3", progress_bar=False)
"""
GELU = {"op": "gelu", "dtype": "float32", "shape": [16, 64], "device": "cpu"}


def measure(command: list[object], folder: Path) -> tuple[float, float]:
    """Run a Python command, and return its seconds and the peak MiB of it and its descendants together."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": path}
    started, peak = time.perf_counter(), 0
    with (folder / "output").open("w") as output:
        process = psutil.Popen(
            [sys.executable, *map(str, command)], cwd=folder, env=environment, stdout=output, stderr=output
        )
        while True:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                status = process.wait(0.25)
                break
    if status:
        sys.exit(f"{command} failed:\n{(folder / 'output').read_text()[-2000:]}")
    return time.perf_counter() - started, peak / 2**20


def run_grid(cases: int, *options: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "grid.json").write_text(json.dumps({"grids": [GELU | {"seed": f"0..{cases - 1}"}]}))
        figures = measure(["-m", "npu_kit.cli", "run", "grid.json", "--out", "run", "--workers", 1, *options], folder)
        assert len((folder / "run" / "results.jsonl").read_bytes().splitlines()) == cases
        assert len(list(folder.glob("run/notebooks/*.ipynb"))) == (0 if options else cases)
        return figures


def notebooks(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cold, _ = measure(["-c", PAPERMILL_LOOP, NOTEBOOK, count, json.dumps(GELU)], Path(folder))
    warm, _ = run_grid(count)
    print(f"{count} gelu notebooks, one worker each")
    print(f"  plain papermill loop {cold:7.1f} s  {cold / count:.2f} s a notebook")
    print(f"  npu-kit run          {warm:7.1f} s  {warm / count:.2f} s a notebook")
    print(f"  {cold / warm:.1f} times as fast (target: 4)")


def plain(small: int) -> None:
    print("gelu float32 16x64, forward and backward, one worker, no notebooks")
    figures = {cases: run_grid(cases, "--no-notebooks") for cases in (1, small, 10 * small)}
    for cases, (seconds, peak) in figures.items():
        print(f"  {cases:6} cases {seconds:7.1f} s  {cases / seconds:6.1f} a second  peak {peak:.0f} MiB")
    (start_up, _), (few, few_peak), (many, many_peak) = figures.values()
    print(f"  {10 * small / (many - start_up):.0f} cases a second once started (target: 100)")
    print(
        f"  ten times the cases: {(many - start_up) / (few - start_up):.1f} times the time once started, "
        f"{many_peak / few_peak:.2f} times the memory"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="notebooks, plain; by default both")
    parser.add_argument("--quick", action="store_true", help="3 notebooks, and 100 and 1,000 cases")
    arguments = parser.parse_args()
    for part in arguments.parts or ["notebooks", "plain"]:
        benchmark, quick, full = {"notebooks": (notebooks, 3, 40), "plain": (plain, 100, 1000)}[part]
        benchmark(quick if arguments.quick else full)
