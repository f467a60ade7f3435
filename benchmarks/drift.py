"""How well the shares of `nk.drift` add up, and what its advice leaves: `python benchmarks/drift.py [MODEL...]`."""

import copy
import time
from typing import Annotated, Any

import torch
import transformers as hf
import typer
from models import MODELS, made

import npu_kit as nk

TEXTS = (
    "A kernel that passes its test may still be wrong at full size.",
    "The river rose through the night, and by morning the lower fields were under water.",
    "To bake the bread, heat the oven first, then wait until the dough has doubled.",
)


def model_and_batch(name: str, dtype: torch.dtype, seed: int) -> tuple[Any, dict[str, torch.Tensor]]:
    if name in MODELS:
        return made(name, dtype, seed)
    ids = hf.AutoTokenizer.from_pretrained(name)(TEXTS[seed % len(TEXTS)], return_tensors="pt").input_ids
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), {"input_ids": ids, "labels": ids}


def main(models: Annotated[list[str] | None, typer.Argument()] = None, seeds: int = 3) -> None:
    for name in models or [*MODELS, "distilbert/distilgpt2"]:
        for dtype in (torch.float16, torch.bfloat16):
            for seed in range(seeds):
                model, batch = model_and_batch(name, dtype, seed)
                started = time.perf_counter()
                found = nk.drift(model.eval(), (), batch, metric=lambda out: out.loss)
                seconds = time.perf_counter() - started
                wide = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
                try:
                    of_a_copy = f"{found.value - copy.deepcopy(model).double()(**wide).loss.item():+.2e}"
                except RuntimeError:
                    of_a_copy = "no float64 kernel"
                advice = found.advice
                left = advice and f"{advice.remaining / found.total:+.2f} with {len(advice.modules)} of {advice.of_all}"
                print(
                    f"{name}, {dtype}: drift {found.total:+.2e} (by a float64 copy: {of_a_copy}); the shares add up to "
                    f"{found.explained / found.total:.3f} of it; advice leaves {left}; {found.findings.verdict}; "
                    f"{seconds:.0f} s",
                    *(f"; choice {each.share:+.1e}" for each in found.shares if each.kind == "choice"),
                    *found.notes,
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
