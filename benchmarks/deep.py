"""Deep references through `verify`: `python benchmarks/deep.py [NAME...] [--seeds 3] [--backward]`.

Each takes `other=True` to compute the same in another order. That twin must pass, and must fail once it is scaled.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import npu_kit as nk

N = torch.randn
SCALE_ERRORS = {torch.float32: 5e-5, torch.float16: 0.02, torch.bfloat16: 0.1}


def product(a: Tensor, b: Tensor, other: bool) -> Tensor:
    return a.flip(-1) @ b.flip(-2) if other else a @ b


def sinkhorn(x: Tensor, other: bool = False, rounds: int = 20) -> Tensor:
    p = x.exp()
    for axis in (-1, -2) * rounds:
        p = p * p.flip(axis).sum(axis, keepdim=True).reciprocal() if other else p / p.sum(axis, keepdim=True)
    return p


def newton_schulz(x: Tensor, other: bool = False) -> Tensor:
    """Orthogonalise a matrix, as the optimizer Muon does."""
    x = x / x.norm()
    for _ in range(5):
        gram = product(x, x.T, other)
        square = 2.0315 * product(gram, gram, other) if other else 2.0315 * gram @ gram
        x = 3.4445 * x + product(-4.775 * gram + square, x, other)
    return x


def inverse(a: Tensor, other: bool = False) -> Tensor:
    """Invert a matrix near the identity by Newton's iteration."""
    x = a.T / 4
    for _ in range(12):
        x = 2 * x - (x @ (a @ x) if other else x @ a @ x)
    return x


def power_iteration(a: Tensor, v: Tensor, other: bool = False) -> Tensor:
    for _ in range(30):
        v = product(a, v, other)
        v = v * v.square().sum(0).rsqrt() if other else v / v.norm(dim=0)
    return v


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, other: bool = False) -> Tensor:
    state, outputs = q.new_zeros(k.shape[1], v.shape[1]), []
    for t in range(len(q)):
        news = v[t] - product(k[t, None], state, other)
        state = state + (k[t, :, None] * (beta[t] * news) if other else beta[t] * k[t, :, None] * news)
        outputs.append(q[t] @ state)
    return torch.stack(outputs)


def blocks(x: Tensor, weights: Tensor, other: bool = False) -> Tensor:
    for q, k, v, up, down in weights:
        h = F.rms_norm(x, x.shape[-1:], eps=1e-6)
        scores = product(h @ q / 8, (h @ k).T, other) if other else (h @ q) @ (h @ k).T / 8
        x = x + product(scores.softmax(-1), product(h, v, other), other)
        x = x + product(F.silu(product(F.layer_norm(x, x.shape[-1:]), up, other)), down, other)
    return x


def relu_blocks(x: Tensor, weights: Tensor, other: bool = False) -> Tensor:
    for up, down in weights:
        x = F.layer_norm(x + product(product(x, up, other).relu(), down, other), x.shape[-1:])
    return x


CASES: dict[str, tuple[Callable[..., Tensor], Callable[[], list[Tensor]]]] = {
    "sinkhorn": (sinkhorn, lambda: [N(64, 4, 4)]),
    "sinkhorn_100": (partial(sinkhorn, rounds=100), lambda: [N(32, 32)]),
    "newton_schulz": (newton_schulz, lambda: [N(48, 96)]),
    "inverse": (inverse, lambda: [torch.eye(32) + N(32, 32) / 16]),
    "power_iteration": (power_iteration, lambda: [torch.rand(48, 48), torch.rand(48, 8)]),
    "delta_rule": (delta_rule, lambda: [N(48, 32), F.normalize(N(48, 32), dim=-1), N(48, 32), torch.rand(48)]),
    "blocks": (blocks, lambda: [N(24, 64), N(24, 5, 64, 64) / 8]),
    "relu_blocks": (relu_blocks, lambda: [N(24, 64), N(24, 2, 64, 64) / 8]),
}


def trial(name: str, dtype: torch.dtype, seed: int = 0, backward: bool = False) -> tuple[nk.Result, nk.Result]:
    """Return the results of the twin, as it is and scaled."""
    torch.manual_seed(seed)
    reference, draw = CASES[name]
    args = [x.to(dtype).requires_grad_(backward and not at) for at, x in enumerate(draw())]

    def twin(*args: Tensor, error: float = 0) -> Tensor:
        return (reference(*args, other=True).double() * (1 + error)).to(dtype)

    error = SCALE_ERRORS[dtype] * (-1) ** seed
    return nk.verify(twin, reference, args), nk.verify(partial(twin, error=error), reference, args)


def main(names: Annotated[list[str] | None, typer.Argument()] = None, seeds: int = 3, backward: bool = False) -> None:
    """Print each reference's verdicts and sensitivity. Exit with 1 unless every twin passes, and fails once scaled."""
    is_right = True
    for name in names or CASES:
        for dtype in SCALE_ERRORS:
            started = time.process_time()
            sound, scaled = zip(*(trial(name, dtype, seed, backward) for seed in range(seeds)), strict=True)
            is_right &= all(sound) and all(result.verdict == "fail" for result in scaled)
            print(
                f"{name:16}{dtype!s:15} twin: {' '.join(r.verdict for r in sound)}; scaled: "
                f"{' '.join(r.verdict for r in scaled)}; sensitivity {max(r.sensitivity or 0 for r in sound):.1e}, "
                f"largest z {max(r.max_z for r in sound):.1f}, {(time.process_time() - started) / seeds / 2:.1f} s",
                flush=True,
            )
    raise typer.Exit(not is_right)


if __name__ == "__main__":
    typer.run(main)
