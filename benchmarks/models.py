"""One training step of five kinds of model under `watch`: `python benchmarks/models.py [MODEL...] [--dtype D]`."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import transformers as hf
import typer

import npu_kit as nk

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS = {"vocab_size": 256, "max_position_embeddings": 64}
MODELS: dict[str, Callable[[], Any]] = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **WORDS, num_key_value_heads=2)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**SIZES, **WORDS, num_key_value_heads=2, num_local_experts=4, output_router_logits=True)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **WORDS)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, patch_size=8, num_labels=10)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    ),
}


def made(name: str, dtype: torch.dtype, seed: int = 0) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a small model with random weights, and a batch for it."""
    torch.manual_seed(seed)
    model = MODELS[name]().to(dtype)
    if name in ("vit", "resnet"):
        return model, {"pixel_values": torch.randn(4, 3, 32, 32).to(dtype), "labels": torch.randint(10, (4,))}
    ids, mask = torch.randint(256, (2, 24)), torch.arange(24) < torch.tensor([[24], [17]])
    return model, {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def trainer(name: str, dtype: torch.dtype, seed: int = 0, **of_adamw: bool) -> Callable[[], list[torch.Tensor]]:
    """Return a function that takes one training step, and returns the loss and the parameters."""
    model, batch = made(name, dtype, seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, **of_adamw)

    def step() -> list[torch.Tensor]:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return [loss.detach(), *model.parameters()]

    return step


def main(models: Annotated[list[str] | None, typer.Argument()] = None, dtype: str = "", seeds: int = 1) -> None:
    for name in models or MODELS:
        for each in [dtype] if dtype else ["float32", "bfloat16"]:
            for seed in range(seeds):
                step, started = trainer(name, getattr(torch, each), seed), time.perf_counter()
                with nk.watch(quiet=True) as found:
                    watched = [*step(), torch.get_rng_state()]
                seconds = time.perf_counter() - started
                plain = [*trainer(name, getattr(torch, each), seed)(), torch.get_rng_state()]
                bits = "the same bits" if all(map(torch.equal, watched, plain)) else "OTHER BITS"
                print(f"{name}, {each}, {seconds:.1f} s, {bits}: {found}", flush=True)


if __name__ == "__main__":
    typer.run(main)
