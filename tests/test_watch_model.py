"""watch on a real pretrained model, in bfloat16, forward and backward."""

import pytest
import torch
from watch_helpers import of_catalogue, skew_layer

import npu_kit as nk

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs far away."


@pytest.fixture(scope="module")
def distilgpt2():
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16)
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be had here: {error}")
    return model, tokenizer(TEXT, return_tensors="pt").input_ids


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
def test_only_the_faulty_layer_is_blamed(distilgpt2):
    model, ids = distilgpt2
    skew_layer(model.transformer.h[3].mlp.act, "tanh")

    def step():
        model.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        return [loss, *(p.grad for p in model.parameters())]

    with nk.watch(quiet=True) as found:
        watched = step()
    assert [(f.module, f.result.op) for f in found.failures] == [("transformer.h.3.mlp.act", "tanh")], found
    whole = of_catalogue(found)
    assert {f.op for f in whole} == {"linear", "layer_norm", "attention", "tanh", "cross_entropy"}
    assert len(whole) == 6 * 8 + 3 and all("backward" in f.result.required for f in whole) and found.coverage > 0.95
    assert all(map(torch.equal, watched, step()))
