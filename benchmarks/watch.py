"""What `nk.watch` costs: `python benchmarks/watch.py [--tokens N] [--optimizer]`, or `--memory` for 1,000 steps."""

import statistics
import time

import psutil
import torch
import typer
from models import trainer
from transformers import AutoModelForCausalLM

import npu_kit as nk


def resident() -> float:
    return psutil.Process().memory_info().rss / 2**20


def over_many_steps() -> None:
    step, sizes = trainer("llama", torch.bfloat16), {}
    with nk.watch(quiet=True) as found:
        for number in range(1, 1001):
            step()
            sizes[number] = resident()
    print("MiB after step", ", ".join(f"{number}: {sizes[number]:.0f}" for number in (1, 10, 100, 300, 600, 1000)))
    print(str(found).partition("\n")[0])


def main(
    tokens: int = 32, steps: int = 9, dtype: str = "bfloat16", optimizer: bool = False, memory: bool = False
) -> None:
    if memory:
        return over_many_steps()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=getattr(torch, dtype))
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
    adamw = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> float:
        started = time.perf_counter()
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        if optimizer:
            adamw.step()
        return time.perf_counter() - started

    step()
    before = [step() for _ in range(5)]
    with nk.watch(quiet=True) as found:
        first, *later = (step() for _ in range(steps))
    plain = statistics.median([*before, *(step() for _ in range(5))])
    print(f"distilgpt2, {dtype}, {tokens} tokens, AdamW: {optimizer}, {torch.get_num_threads()} threads")
    print(f"a step without watch: {plain:.2f} s")
    print(f"the first step: {first / plain:.1f} times that")
    print(f"steps 2 to {steps}: median {statistics.median(later) / plain:.2f}, worst {max(later) / plain:.2f} times")
    print(str(found).partition("\n")[0])
    return None


if __name__ == "__main__":
    typer.run(main)
