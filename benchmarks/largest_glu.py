"""The largest founding case against a unit test's way to check it: `python benchmarks/largest_glu.py [--rows N]`."""

import numpy as np
import torch
import typer
from measure import in_a_process

import npu_kit as nk

DIM, PREC16 = -3, 0.002


def as_a_unit_test(shape: tuple[int, ...]) -> str:
    """Check glu as a unit test does: whole tensors in NumPy, a float32 reference, and assertRtolEqual's counts."""
    x = torch.from_numpy(np.random.default_rng(0).uniform(1, 10, shape).astype(np.float16))
    golden = torch.nn.functional.glu(x.float(), DIM).half().numpy()
    result = torch.nn.functional.glu(x, DIM).numpy()
    same_nans = np.array_equal(np.isnan(golden), np.isnan(result))
    absolute = np.abs(result - golden)
    relative = absolute / (np.maximum(np.abs(golden), np.abs(result)) + np.float16(6e-8))
    beyond = min(errors.size - np.count_nonzero(errors <= PREC16) for errors in (absolute, relative))
    return "pass" if same_nans and beyond <= PREC16 * absolute.size else "fail"


def with_check(shape: tuple[int, ...], device: str) -> str:
    keywords = {"dtype": "float16", "values": "uniform(1, 10)", "backward": False, "prec16": PREC16}
    return str(nk.check("glu", shape=shape, dim=DIM, device=device, **keywords).verdict)


def main(rows: int = 42) -> None:
    shape = (rows, 33, 32, 32, 36, 22)
    print(f"glu, float16, {np.prod(shape):,} inputs, forward, {torch.get_num_threads()} threads")
    verdict, baseline, memory = in_a_process(as_a_unit_test, shape)
    print(f"a unit test's method: {verdict}, {baseline:.1f} s, {memory:.1f} GiB", flush=True)
    for device in ("cpu", "emu"):
        verdict, seconds, memory = in_a_process(with_check, shape, device)
        print(
            f"check on {device}: {verdict}, {seconds:.1f} s ({baseline / seconds:.2f} times as fast), {memory:.1f} GiB"
        )


if __name__ == "__main__":
    typer.run(main)
