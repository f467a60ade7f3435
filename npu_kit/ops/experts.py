"""A mixture of experts: choose experts, sort the tokens by expert, multiply each group, and mix the results."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from npu_kit.budget.marks import stored
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.ops.activations import gate
from npu_kit.ops.op import Input, Inputs, Option, Options, Plain, Shape, initial_weights, one_of
from npu_kit.ops.reductions import softmax


def moe_gating(
    logits: Tensor,
    bias: Tensor | None = None,
    k: int = 2,
    scores: str = "softmax",
    renormalise: bool = True,
    keeps_bias: bool = False,
) -> tuple[Tensor, Tensor]:
    """Choose `k` experts for each token, and return their weights and indices.

    The bias takes part in the choice, and not in the weights.
    """
    each = stored(softmax(logits.float(), dim=-1).clone() if scores == "softmax" else gate(logits.float()))
    ranked = each if bias is None else stored(each + bias.detach().float())
    experts = ranked.topk(k, -1).indices
    weights = (ranked if keeps_bias else each).gather(-1, experts)
    weights = weights / stored(weights.sum(-1, keepdim=True)) if renormalise else weights
    return weights.to(logits.dtype), experts.to(torch.int32)


def _without_renormalising(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return moe_gating(*inputs, **{**options, "renormalise": False})


def moe_permute(x: Tensor, experts: Tensor, num_experts: int = 8) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the tokens by expert, stably. Return the rows, the place of each choice, and each expert's count."""
    order = experts.flatten().argsort(stable=True)
    counts = (experts.flatten()[:, None] == torch.arange(num_experts, device=experts.device)).sum(0)
    return x.float()[order // experts.shape[1]].to(x.dtype), order.argsort().to(torch.int32), counts


def moe_unpermute(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Gather each token's rows from their `places`, and return their weighted sum."""
    own = rows.float()[places.long()].unflatten(0, weights.shape)
    return (own * weights.float()[..., None]).sum(1).to(rows.dtype)


def grouped_matmul(x: Tensor, weight: Tensor, groups: Tensor, groups_are: str = "counts") -> Tensor:
    """Multiply each group of rows by its expert's weight. `groups` holds their counts, or their ends."""
    counts = groups if groups_are == "counts" else groups.diff(prepend=groups.new_zeros(1))
    parts = zip(x.float().split(counts.tolist()), weight.float().unbind(), strict=True)
    return torch.cat([rows @ own for rows, own in parts]).to(x.dtype)


def _skipping_empty(x: Tensor, weight: Tensor, groups: Tensor, groups_are: str) -> Tensor:
    counts = groups if groups_are == "counts" else groups.diff(prepend=groups.new_zeros(1))
    return grouped_matmul(x, weight, torch.cat([counts[counts > 0], counts[counts == 0]]))


def cut_at_random(total: int, parts: int, random: np.random.Generator) -> Tensor:
    """Cut `total` into uneven parts, of which about one in three is empty, and return their running totals."""
    shares = random.random(parts) * (np.arange(parts) % 3 != 1)
    return torch.from_numpy(np.round(np.cumsum(shares) / shares.sum() * total)).long()


class Gating(Plain):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        bias = Input("bias", shape[-1:], "given", "normal(0, 0.05)", optional=True)
        return [Input("logits", shape, values=self.values), bias]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        logits, bias = inputs
        self.expect_rank(logits.shape, "tokens, experts")
        self.expect_dtype("logits", logits, *DTYPES.values())
        self.expect(options["k"] <= logits.shape[1], f"k={options['k']} is more than the {logits.shape[1]} experts")
        self.expect_shape("bias", bias, logits.shape[1:], optional=True)
        return [(len(logits), options["k"])] * 2

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((0, None), (0, 0))]


class Permute(Plain):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "tokens, width")
        k, count = settings["k"], settings["num_experts"]
        self.expect(k <= count, f"k={k} is more than the {count} experts")

        def chosen(random: np.random.Generator) -> Tensor:
            """Draw each token's experts. Expert 1 gets no token, unless every token needs it."""
            return torch.from_numpy(
                (random.random((shape[0], count)) + (np.arange(count) == 1)).argsort(-1)[:, :k].copy()
            )

        return [Input("x", shape), Input("experts", (shape[0], k), "table", make=chosen, dtype=torch.int32)]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, experts = inputs
        self.expect_rank(x.shape, "tokens, width")
        self.expect_dtype("x", x, *DTYPES.values())
        chosen, count = self.expect_table("experts", experts, (len(x), None)), options["num_experts"]
        for expert in itertools.chain.from_iterable(chosen or ()):
            self.expect(0 <= expert < count, f"experts holds {expert}, but num_experts is {count}")
        return [(experts.numel(), x.shape[1]), (experts.numel(),), (count,)]


class Unpermute(Plain):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "tokens * k, width")
        self.expect(shape[0] % settings["k"] == 0, f"k={settings['k']} does not divide the {shape[0]} rows")
        return [
            Input("rows", shape),
            Input(
                "places",
                shape[:1],
                "table",
                make=lambda random: torch.from_numpy(random.permutation(shape[0])),
                dtype=torch.int32,
            ),
            Input("weights", (shape[0] // settings["k"], settings["k"]), "weight", "uniform(0.05, 1)"),
        ]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        rows, places, weights = inputs
        self.expect_rank(rows.shape, "tokens * k, width")
        self.expect_dtype("rows", rows, *DTYPES.values())
        self.expect(weights is not None and weights.dim() == 2, "weights must be (tokens, k)")
        for place in self.expect_table("places", places, (weights.numel(),)) or ():
            self.expect(0 <= place < len(rows), f"places holds {place}, but there are {len(rows)} rows")
        return [(len(weights), rows.shape[1])]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[0].dtype]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((1, None, None), (1,))]


class GroupedMatmul(Plain):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "tokens, width")
        count = settings["num_experts"]

        def groups(random: np.random.Generator) -> Tensor:
            ends = cut_at_random(shape[0], count, random)
            return ends if settings["groups_are"] == "ends" else ends.diff(prepend=ends.new_zeros(1))

        weight = Input("weight", (count, shape[1], settings["out_features"]), "weight", initial_weights(shape[1]))
        return [Input("x", shape), weight, Input("groups", (count,), "table", make=groups, dtype=torch.int64)]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, weight, groups = inputs
        self.expect_rank(x.shape, "tokens, width")
        self.expect_dtype("x", x, *DTYPES.values())
        self.expect(
            weight is not None and weight.dim() == 3 and len(weight), "weight must be (experts, width, columns)"
        )
        self.expect_shape("weight", weight, (len(weight), x.shape[1], weight.shape[2]))
        if (given := self.expect_table("groups", groups, (len(weight),))) is not None:
            are_counts = options["groups_are"] == "counts"
            ends, other = list(itertools.accumulate(given)) if are_counts else given, "ends" if are_counts else "counts"
            hint = f". If they are {other}, pass groups_are={other!r}" * (
                (given[-1] if are_counts else sum(given)) == len(x)
            )
            self.expect([0, *ends] == sorted([0, *ends]), f"groups gives an expert fewer than no rows{hint}")
            self.expect(ends[-1] == len(x), f"groups covers {ends[-1]} rows, but x has {len(x)}{hint}")
        return [(len(x), weight.shape[2])]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[0].dtype]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((None, 2, None), (1,))]

    def steps(self, inputs: Inputs, options: Options) -> int:
        return max(1, len(inputs[1]) // 8)


def _reversed_within(x: Tensor, experts: Tensor, num_experts: int) -> Any:
    rows, places, counts = moe_permute(x.flip(0), experts.flip(0, 1), num_experts)
    return rows, places.flip(0), counts


_K, _EXPERTS = Option(2, (1, 8), PositiveInt), Option(8, (3, 64), PositiveInt)
OPS = (
    Gating(
        "moe_gating",
        moe_gating,
        shape=(64, 32),
        values="normal(0, 1)",
        input_names=("logits", "bias"),
        output_names=("weights", "experts"),
        output_dtypes=(None, torch.int32),
        options={
            "k": Option(2, (4, 8), PositiveInt),
            "scores": one_of("softmax", "sigmoid"),
            "renormalise": Option(True, (False,)),
        },
        grade="stepwise",
        backward_grade="stepwise",
        marks_only=True,
        frozen=("bias",),
        rivals={
            "does not renormalise the weights": _without_renormalising,
            "leaves the bias in the weights": partial(moe_gating, keeps_bias=True),
        },
        hard_cases=({"values": "integers(-2, 2)", "absent": "bias"}, {"shape": (16, 256), "k": 8, "scores": "sigmoid"}),
    ),
    Permute(
        "moe_permute",
        moe_permute,
        shape=(37, 64),
        input_names=("x", "experts"),
        output_names=("rows", "places", "counts"),
        output_dtypes=(None, torch.int32, torch.int64),
        options={"num_experts": _EXPERTS},
        sizes={"k": _K},
        grade="exact",
        backward_grade="stepwise",
        rivals={
            "sorts unstably: each expert's tokens come in reverse": _reversed_within,
            "returns the sort's order as places, and not its inverse": lambda *inputs, **options: (
                (found := moe_permute(*inputs, **options))[0],
                found[1].argsort().int(),
                found[2],
            ),
            "returns running totals, not counts": lambda *inputs, **options: (
                *(found := moe_permute(*inputs, **options))[:2],
                found[2].cumsum(0),
            ),
        },
        hard_cases=({"num_experts": 256, "k": 8},),
    ),
    Unpermute(
        "moe_unpermute",
        moe_unpermute,
        shape=(72, 64),
        input_names=("rows", "places", "weights"),
        sizes={"k": _K},
        grade="stepwise",
        backward_grade="stepwise",
        rivals={
            "scatters by places instead of gathering: it takes the inverse order": (
                lambda rows, places, weights: moe_unpermute(rows, places.argsort(), weights)
            ),
            "reads places by slot and then by token, the other way round": (
                lambda rows, places, weights: moe_unpermute(rows, places.view(weights.shape[::-1]).T.flatten(), weights)
            ),
            "renormalises the weights": lambda rows, places, w: moe_unpermute(rows, places, w / w.sum(1, keepdim=True)),
        },
        hard_cases=({"k": 8, "values": {"rows": "uniform(1, 2)"}},),
    ),
    GroupedMatmul(
        "grouped_matmul",
        grouped_matmul,
        shape=(64, 96),
        input_names=("x", "weight", "groups"),
        options={"groups_are": one_of("counts", "ends")},
        sizes={"num_experts": _EXPERTS, "out_features": Option(48, (1, 64), PositiveInt)},
        rivals={
            "skips an empty expert, so the later groups get the wrong weights": _skipping_empty,
            "uses the first expert's weight for every group": lambda x, weight, *_, **__: (
                x.float() @ weight[0].float()
            ).to(x.dtype),
        },
        hard_cases=({"shape": (5, 64), "num_experts": 64},),
    ),
)
