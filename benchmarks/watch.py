"""How much `nk.watch` slows a training step of distilgpt2: `python benchmarks/watch.py [--tokens N] [--quick]`."""

import statistics
import time

import psutil
import torch
import typer
from transformers import AutoModelForCausalLM

import npu_kit as nk


def main(tokens: int = 32, steps: int = 9, dtype: str = "bfloat16", quick: bool = False) -> None:
    """`quick` keeps one of the six layers, and takes 16 tokens and 3 steps."""
    tokens, steps = (16, 3) if quick else (tokens, steps)
    layers = {"n_layer": 1} if quick else {}
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=getattr(torch, dtype), **layers)
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))

    def step() -> float:
        started = time.perf_counter()
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        return time.perf_counter() - started

    step()
    plain = statistics.median(step() for _ in range(3))
    before = psutil.Process().memory_info().rss
    with nk.watch(quiet=True) as found:
        first, *later = (step() for _ in range(steps))
    grown = (psutil.Process().memory_info().rss - before) / 2**20
    print(f"distilgpt2, {dtype}, {tokens} tokens, forward and backward, {torch.get_num_threads()} threads")
    print(f"a step without watch: {plain:.2f} s")
    print(f"the first step: {first / plain:.1f} times that")
    print(f"steps 2 to {steps}: median {statistics.median(later) / plain:.2f}, worst {max(later) / plain:.2f} times")
    print(f"resident memory grew by {grown:.0f} MiB")
    print(str(found).partition("\n")[0])


if __name__ == "__main__":
    typer.run(main)
