"""CPU time of what people look at: `python benchmarks/visuals.py [--quick]`.

The explorer should follow a change within a second, and a report should cost the same for each case at any size.
"""

import json
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import nbformat
import typer

import npu_kit as nk
from npu_kit.hunt.repeating import script_for_failure
from npu_kit.ops import CATALOGUE
from npu_kit.report.page import write_report
from npu_kit.runs.records import record_of

GELU = Path(__file__).resolve().parents[1] / "notebooks" / "gelu.ipynb"


def seconds(job: Callable[[], object]) -> float:
    started = time.process_time()
    job()
    return time.process_time() - started


def notebook_cells() -> None:
    code = "\n".join(cell.source for cell in nbformat.read(GELU, 4).cells if cell.cell_type == "code")

    def run() -> None:
        namespace: dict = {}
        with redirect_stdout(None):
            exec(code + "\nresult._repr_html_()", namespace)
        namespace["result"].plot().png()

    print(f"gelu.ipynb's cells, warm: {statistics.median(seconds(run) for _ in range(5)):.2f} s")


def explorer(ops: list[str]) -> None:
    control = nk.explore(ops[-1], dtype="float16").controls["op"]
    taken = {op: seconds(partial(setattr, control, "value", op)) for op in ops}
    slowest = max(taken, key=taken.__getitem__)
    print(f"explorer, another op: median {statistics.median(taken.values()):.2f} s, {slowest} {taken[slowest]:.2f} s")


def report(cases: int, failing_share: float) -> None:
    kernels = (None, "npu_kit.zoo.gelu:always_tanh")
    passing, failing = (
        record_of(nk.check("gelu", device="cpu", kernel=kernel), script_for_failure) for kernel in kernels
    )
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "results.jsonl").open("w") as file:
            for seed in range(cases):
                record = failing if seed < cases * failing_share else passing
                print(json.dumps(record | {"case": record["case"] | {"seed": seed}}), file=file)
        taken = seconds(partial(write_report, folder))
        tracemalloc.start()
        size, peak = write_report(folder).stat().st_size, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    print(
        f"report of {cases:,} cases, {failing_share:.0%} failing: {taken:.1f} s, {1000 * taken / cases:.2f} ms a case, "
        f"{size / 1e6:.1f} MB on disk, {peak / 1e6:.0f} MB of memory"
    )


def main(quick: bool = False) -> None:
    notebook_cells()
    explorer(["relu", "matmul", "gelu"] if quick else list(CATALOGUE))
    for cases in (1000,) if quick else (1000, 10_000):
        report(cases, 0.1)


if __name__ == "__main__":
    typer.run(main)
