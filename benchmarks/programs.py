"""Random torch programs through `verify`: `python benchmarks/programs.py [--count 450]`.

A program has 3 to 12 ops, one of three dtypes, and in a third of the cases gradients. It must not fail against itself,
nor against a twin that computes in float32. A mutant, in which one op is clearly wrong, must not pass.
"""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import npu_kit as nk

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
CLEAR = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.25}  # a mutant's least rms error, as a share
# Each takes the latest value, an earlier one and a square weight.
OPS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "add": lambda x, y, w: x + y,
    "sub": lambda x, y, w: x - 0.5 * y,
    "mul": lambda x, y, w: x * y,
    "div": lambda x, y, w: x / (1 + y.abs()),
    "scale": lambda x, y, w: x * 1.7,
    "shift": lambda x, y, w: x + 0.3,
    "lerp": lambda x, y, w: x.lerp(y, 0.3),
    "square": lambda x, y, w: x.square(),
    "exp": lambda x, y, w: x.clamp(max=3).exp(),
    "log1p": lambda x, y, w: x.abs().log1p(),
    "sqrt": lambda x, y, w: (x.abs() + 0.1).sqrt(),
    "sin": lambda x, y, w: x.sin(),
    "tanh": lambda x, y, w: x.tanh(),
    "sigmoid": lambda x, y, w: x.sigmoid(),
    "relu": lambda x, y, w: x.relu(),
    "gelu": lambda x, y, w: F.gelu(x),
    "silu": lambda x, y, w: F.silu(x),
    "softplus": lambda x, y, w: F.softplus(x),
    "clamp": lambda x, y, w: x.clamp(-1, 1),
    "maximum": lambda x, y, w: torch.maximum(x, y.roll(1, 0)),
    "where": lambda x, y, w: torch.where(y > 0, x, 0.1 * x),
    "softmax": lambda x, y, w: x.softmax(-1),
    "log_softmax": lambda x, y, w: x.log_softmax(-1),
    "layer_norm": lambda x, y, w: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x, y, w: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt(),
    "centre": lambda x, y, w: x - x.mean(-1, keepdim=True),
    "less_peak": lambda x, y, w: x - x.amax(-1, keepdim=True),
    "cumsum": lambda x, y, w: x.cumsum(-1) / 8,
    "matmul": lambda x, y, w: x @ w,
    "mix_rows": lambda x, y, w: (x @ y.T / x.shape[-1]).softmax(-1) @ y + x,
    "sort": lambda x, y, w: x.sort(-1).values,
    "abs": lambda x, y, w: x.abs(),
    "cube": lambda x, y, w: x.clamp(-4, 4) ** 3,
    "log": lambda x, y, w: (x.square() + 0.01).log(),
    "leaky_relu": lambda x, y, w: F.leaky_relu(x),
    "normalize": lambda x, y, w: F.normalize(x, dim=-1, eps=1e-3),
    "over_std": lambda x, y, w: x / (x.std(-1, keepdim=True) + 0.01),
    "less_logsumexp": lambda x, y, w: x - y.logsumexp(-1, keepdim=True),
    "times_mean": lambda x, y, w: x * y.mean(0),
    "flip": lambda x, y, w: x.flip(-1),
    "halves": lambda x, y, w: torch.cat([x[:, ::2], y[:, 1::2]], -1),
}
ENDS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "row_sums": lambda x, y, w: x.sum(-1),
    "top_four": lambda x, y, w: x.topk(4).values,
    "loss": lambda x, y, w: (x - y).square().mean()[None],
}
FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "scaled by 1.02": lambda x: x * 1.02,
    "scaled by 1.1": lambda x: x * 1.1,
    "scaled by 1.5": lambda x: x * 1.5,
    "shifted": lambda x: x + 0.5,
    "a row of zeros": lambda x: torch.cat([x[:-1], x[-1:] * 0]),
    "a row of 100": lambda x: torch.cat([x[:1] * 0 + 100, x[1:]]),
    "rolled": lambda x: x.roll(1, -1),
}


@dataclass(frozen=True)
class Program:
    steps: list[tuple[str, int]]  # an op, and which earlier value it also reads
    args: tuple[Tensor, ...]

    @classmethod
    def drawn(cls, seed: int) -> "Program":
        draw, values = random.Random(seed), torch.Generator().manual_seed(seed)
        steps = [(draw.choice(list(OPS)), draw.randrange(at + 2)) for at in range(draw.randint(3, 12))]
        rows, width = draw.choice((4, 16, 33)), draw.choice((32, 64, 129))
        x, y, w = (torch.randn(n, width, generator=values) for n in (rows, rows, width))
        x, steps = x * draw.choice((0.01, 1, 1, 1, 4)), steps[:-1] + [(draw.choice([steps[-1][0]] * 12 + [*ENDS]), 0)]
        args = (each.to(DTYPES[seed % 3]).requires_grad_(seed // 3 % 3 == 0) for each in (x, y, w / width**0.5))
        return cls(steps, tuple(args))

    def run(self, x: Tensor, y: Tensor, w: Tensor, wrong: tuple[int, str] = (-1, "")) -> Tensor:
        values = [y, x]
        for at, (op, other) in enumerate(self.steps):
            value = (OPS | ENDS)[op](values[-1], values[other], w)
            values.append(FAULTS[wrong[1]](value) if at == wrong[0] else value)
        return values[-1]

    def reference(self, x: Tensor, y: Tensor, w: Tensor) -> Tensor:
        return self.run(x, y, w)

    def twin(self, x: Tensor, y: Tensor, w: Tensor) -> Tensor:
        return self.run(x.float(), y.float(), w.float()).to(x.dtype)

    def is_clear(self, wrong: tuple[int, str]) -> bool:
        """Return whether a fault moves the float64 result far more than the dtype's rounding does."""
        with torch.no_grad():
            true, moved = (self.run(*(x.double() for x in self.args), each) for each in ((-1, ""), wrong))
            rounding = (self.run(*self.args) - true).norm()
        return bool((moved - true).norm() > max(CLEAR[self.args[0].dtype] * true.norm(), 10 * rounding))


def trial(seed: int, mutants: int = 2) -> list[tuple[str, nk.Result]]:
    """Return the results of one program against itself, its twin and its clear mutants."""
    program, draw = Program.drawn(seed), random.Random(-seed)
    kernels = [("itself", program.reference), ("twin", program.twin)]
    for wrong in [(draw.randrange(len(program.steps)), draw.choice(list(FAULTS))) for _ in range(mutants)]:
        if program.is_clear(wrong):
            kernels.append(("mutant", lambda x, y, w, wrong=wrong: program.run(x, y, w, wrong)))
    return [(role, nk.verify(kernel, program.reference, program.args, may_be_zero=True)) for role, kernel in kernels]


def main(count: int = 450, first: int = 0, mutants: int = 2) -> None:
    """Count the verdicts. Exit with 1 if a sound kernel fails, a mutant passes, or 4% are inconclusive."""
    counts = {role: Counter[str]() for role in ("itself", "twin", "mutant")}
    for seed in range(first, first + count):
        for role, result in trial(seed, mutants):
            counts[role][str(result.verdict)] += 1
            if result.verdict != ("fail" if role == "mutant" else "pass"):
                ops = " ".join(op for op, _ in Program.drawn(seed).steps)
                print(f"{seed} {result.case['dtype']} {role} ({ops}): {result.verdict}: {result.cause}", flush=True)
    for role, verdicts in counts.items():
        print(f"{role}: {dict(verdicts)}")
    sound = counts["itself"] + counts["twin"]
    raise typer.Exit(bool(sound["fail"] or counts["mutant"]["pass"] or sound["inconclusive"] >= 0.04 * sound.total()))


if __name__ == "__main__":
    typer.run(main)
