"""The smallest scale error that fails, beside assert_close's: `python benchmarks/sensitivity.py [--scale 2]`."""

from collections.abc import Callable

import torch
import typer
from torch.nn import functional as F

import npu_kit as nk

N = torch.randn
RTOL = {torch.float32: 1.3e-6, torch.bfloat16: 1.6e-2}  # assert_close's own, with an atol of 1e-5


def cases(scale: float) -> list[tuple[str, Callable, Callable]]:
    """Return each op with functions for its inputs and its true output. `scale` stretches the axis that is summed."""
    d, wide, vocabulary, long = (round(scale * n) for n in (4096, 8192, 151936, 2**20))
    return [
        ("gelu", lambda: [N(64, d)], F.gelu),
        ("swiglu", lambda: [N(32, 2 * d)], lambda x: F.silu(x[:, :d]) * x[:, d:]),
        ("softmax", lambda: [3 * N(32, d)], lambda x: x.softmax(-1)),
        ("softmax", lambda: [3 * N(4, vocabulary)], lambda x: x.softmax(-1)),
        ("cross_entropy", lambda: [3 * N(4, vocabulary), torch.arange(4)], F.cross_entropy),
        ("rms_norm", lambda: [N(32, wide), 1 + N(wide) / 8], lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
        ("layer_norm", lambda: [N(32, d), 1 + N(d) / 8, N(d) / 8], lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
        ("mean", lambda: [torch.rand(2, long)], lambda x: x.mean(-1)),
        ("sum", lambda: [N(32, wide).square()], lambda x: x.sum(-1)),
        ("matmul", lambda: [N(32, wide), N(wide, 64) / 90], torch.matmul),
        ("linear", lambda: [N(32, d), N(128, d) / 64, N(128)], F.linear),
        ("attention", lambda: [N(1, 2, 16, 64), N(1, 2, d, 64), N(1, 2, d, 64)], F.scaled_dot_product_attention),
    ]


def smallest(fails: Callable[[float], bool]) -> float:
    low, high = 1e-8, 1.0
    for _ in range(9):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if fails(middle) and fails(-middle) else (middle, high)
    return high


def measure(op: str, draw: Callable, true: Callable, dtype: torch.dtype) -> tuple[float, float, float]:
    """Return the sensitivity that npu_kit states, the one that it is measured to have, and that of assert_close."""
    torch.manual_seed(0)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in draw()]
    truth = true(*(x.double() if x.is_floating_point() else x for x in inputs))

    def scaled(error: float) -> torch.Tensor:
        return (truth * (1 + error)).to(dtype)

    ours = smallest(lambda error: nk.judge(op, inputs, [scaled(error)], grades=False).verdict == "fail")
    theirs = smallest(lambda error: not torch.allclose(scaled(error), scaled(0), RTOL[dtype], 1e-5))
    return nk.judge(op, inputs, [scaled(0)]).sensitivity, ours, theirs


def main(scale: float = 1) -> None:
    """Print the sensitivities. Exit with 1 if a target is missed."""
    rows = []
    for dtype in RTOL:
        for op, draw, true in cases(scale):
            stated, ours, theirs = measure(op, draw, true, dtype)
            rows.append((ours / theirs, max(stated / ours, ours / stated)))
            print(
                f"{op:14}{dtype!s:15} stated {stated:.1e}, measured {ours:.1e}, assert_close {theirs:.1e}", flush=True
            )
    sharp, (blunt, off) = sum(ratio <= 1 for ratio, _ in rows), map(max, zip(*rows, strict=True))
    print(
        f"as sharp in {sharp} of {len(rows)}; at worst {blunt:.1f} times blunter; stated within a factor of {off:.2f}"
    )
    raise typer.Exit(sharp < 18 or blunt > 30 or off > 2)


if __name__ == "__main__":
    typer.run(main)
