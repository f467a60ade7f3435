"""How often `nk.compare` names a planted fault, beside two fixed rules, and what it costs.

python benchmarks/compare.py [--real HuggingFaceTB/SmolLM2-135M-Instruct --layers 6]
"""

import copy
import time
from collections import Counter

import torch
import torch.nn.functional as F
import typer
from ports import FAULTS, SERVING, SIZES, SOUND, Sizes, base_of, build, checkpoint, inputs

import npu_kit as nk
from npu_kit.capture.porting.traces import Trace, tracing

TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. The miller moved 40 sacks "
    "of flour to the loft, while his daughter led the horses up the hill. Nobody in the village had seen such a flood "
    "since 1962, and the old bridge, which everybody had expected to fall, stood firm. "
)


def outputs(model, x):
    with torch.no_grad(), tracing(model, trace := Trace()):
        model(x)
    return {key: next(iter(slots.values()))() for key, slots in trace.visits.items() if key.side == "output" and slots}


def by_fixed_rules(ours, theirs):
    """Return the first module whose cosine is not above 0.99, and "?" if the model's results are not close."""
    pairs = {key: (theirs[key], x) for key, x in ours.items() if key in theirs and theirs[key].shape == x.shape}
    cosines = {key: F.cosine_similarity(a.double().flatten(), b.double().flatten(), 0) for key, (a, b) in pairs.items()}
    is_close = torch.allclose(*list(pairs.values())[-1], rtol=0.01, atol=0.01)
    return {
        "cosine above 0.99": next((key.module for key, cosine in cosines.items() if not cosine > 0.99), None),
        "allclose, 0.01": None if is_close else "?",
    }


def pretrained(name, layers, dtype, seed, tokens):
    """Return the sizes, the weights and transformers' own implementation of a Llama, and a text for it."""
    from transformers import AutoModel, AutoTokenizer

    cut = {"num_hidden_layers": layers} if layers else {}
    model = AutoModel.from_pretrained(name, dtype=dtype, use_cache=False, **cut).eval()
    c, ids = model.config, AutoTokenizer.from_pretrained(name)(TEXT * 20, return_tensors="pt").input_ids
    widths = c.vocab_size, c.hidden_size, c.intermediate_size, c.num_attention_heads, c.num_key_value_heads
    s = Sizes(*widths, c.num_hidden_layers, eps=c.rms_norm_eps, theta=c.rope_parameters["rope_theta"])
    return s, model.state_dict(), model, ids[:, 17 * seed :][:, :tokens]


def drawn(kind, dtype, seed, tokens):
    s = SIZES[kind]
    state = checkpoint(kind, s, seed)
    return s, state, build(kind, s, state, dtype), inputs(kind, s, dtype, seed, tokens)


def seconds(work):
    def once():
        started = time.process_time()
        with torch.no_grad():
            work()
        return time.process_time() - started

    return min(once() for _ in range(3))


def cost(port, reference, x):
    wide = copy.deepcopy(reference).double()
    one = seconds(lambda: wide(x.double() if x.is_floating_point() else x))
    whole, own = seconds(lambda: nk.compare(port, reference, x)) / one, seconds(lambda: port(x)) / one
    return f"{whole:.1f} float64 passes of {one:.3f} s, of which the port's own run is {own:.1f}"


def main(
    real: str = "",
    layers: int = 0,
    seeds: int = 3,
    tokens: int = 48,
    dtypes: str = "float32,bfloat16",
    faults: bool = True,
    sound: bool = True,
) -> None:
    for dtype in (getattr(torch, name) for name in dtypes.split(",")):
        tally, worst, widest = Counter(), 0.0, 0.0
        for kind, seed in ((kind, seed) for kind in (["decoder"] if real else SIZES) for seed in range(seeds)):
            s, state, reference, x = (
                pretrained(real, layers, dtype, seed, tokens) if real else drawn(kind, dtype, seed, tokens)
            )
            ours = outputs(reference, x)
            ports = [(on, None, None, None) for on in SOUND[kind]] * sound
            ports += [(base_of(kind), fault, *where) for fault, where in FAULTS[kind].items()] * faults
            for on, fault, at, culprit in ports:
                found = nk.compare(port := build(kind, s, state, dtype, on, fault, at), reference, x)
                named = {"nk.compare": found.first.module if found.first else None if found.passed or fault else "?"}
                tally["faults" if fault else "sound"] += 1
                for rule, module in (named | by_fixed_rules(ours, outputs(port, x))).items():
                    tally[rule, "caught" if fault else "false alarms"] += module is not None
                    tally[rule, "named"] += bool(fault) and module == culprit
                if named["nk.compare"] != culprit:
                    print(f"  {kind}, seed {seed}, {fault or on}: {found.verdict}. {found.cause}", flush=True)
                elif not fault:
                    worst, widest = max(worst, *(p.ratio for p in found.points)), max(widest, found.sensitivity)
            if not seed:
                print(f"  {kind}: a comparison costs {cost(build(kind, s, state, dtype, SERVING), reference, x)}")
        print(f"{dtype}: {tally['faults']} faulty and {tally['sound']} sound ports")
        for rule in ("nk.compare", "cosine above 0.99", "allclose, 0.01"):
            print(f"  {rule:18}", *(f"{tally[rule, word]:4} {word}" for word in ("caught", "named", "false alarms")))
        print(f"  The largest ratio of a sound port is {worst:.2f}. An error of {widest:.2g} is seen at every point.")


if __name__ == "__main__":
    typer.run(main)
