"""A layer of torch's in a user's formula gets the catalogue's formula, which knows how kernels compute it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from npu_kit.budget.estimate import HEADROOM
from npu_kit.budget.noisy import Noisy
from npu_kit.errors import BadInput
from npu_kit.ops import CATALOGUE
from npu_kit.ops.op import Formula

_OPS = {  # torch's name -> the catalogue's
    **{name: name for name in ("gelu", "silu", "mish", "softplus", "softmax", "log_softmax", "cross_entropy")},
    **{"layer_norm": "layer_norm", "group_norm": "layer_norm", "rms_norm": "rms_norm"},
    "scaled_dot_product_attention": "attention",
}


@dataclass(frozen=True)
class Swapped:
    """A user's formula, with a wrong formula for one kind of layer. Only the budget runs it."""

    formula: Formula
    layers: Mapping[str, Formula]

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.formula(*inputs, **options)


def faults_of_layers(formula: Formula, called: Iterable[str], kind: Literal["rivals", "weaknesses"]) -> dict[str, Any]:
    """The catalogue's faults for the layers among the `called` functions, as faults of the whole formula."""
    return {
        f"{claim} (in the formula's {name})": Swapped(formula, {_OPS[name]: wrong})
        for name in dict.fromkeys(called)
        if name in _OPS
        for claim, wrong in getattr(CATALOGUE[_OPS[name]], kind).items()
    }


@dataclass(frozen=True)
class Layers:
    """Each public method has the name and the parameters of a function of torch's.

    It returns None for a call that the catalogue does not cover, and the budget then follows torch's primitives.
    """

    dtype: torch.dtype
    swapped: Mapping[str, Formula]

    def __call__(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Tensor | None:
        if name not in (*_OPS, "clamp", "clip", "nan_to_num") or keywords.get("inplace") or not arguments:
            return None
        return getattr(self, name)(*arguments, **keywords) if isinstance(arguments[0], Noisy) else None

    def _run(self, op: str, *inputs: Any, **options: Any) -> Tensor:
        return self.swapped.get(op, CATALOGUE[op].formula)(*inputs, **options)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self._run("gelu", x, approximate=approximate)

    def silu(self, x: Tensor, inplace: bool = False) -> Tensor:
        return self._run("silu", x)

    def mish(self, x: Tensor, inplace: bool = False) -> Tensor:
        return self._run("mish", x)

    def softplus(self, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
        smooth = self._run("softplus", x) if beta == 1 else self._run("softplus", x * beta) / beta
        return smooth if threshold >= 20 else torch.where(x * beta > threshold, x, smooth)

    def clamp(self, x: Tensor, min: Any = None, max: Any = None) -> Tensor | None:
        """With both limits at once, autograd would join their masks in place."""
        return None if min is None or max is None else x.clamp(min=min).clamp(max=max)

    clip = clamp

    def nan_to_num(self, x: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
        top = torch.finfo(self.dtype).max
        return x.nan_to_num(nan, top if posinf is None else posinf, -top if neginf is None else neginf)

    def softmax(self, x: Any, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
        if dim is None or not x.numel():
            return None
        # A mask filled with the lowest number is at the edge of overflow, but gives 0 on either side of that edge.
        value, low = x.estimate.value, -torch.finfo(x.nominal or self.dtype).max / HEADROOM
        hidden = (value < low) & (value.amax(dim, keepdim=True) > low / 2)
        return self._run("softmax", x.masked_fill(hidden, -math.inf) if hidden.any() else x, dim=dim)

    def log_softmax(self, x: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
        return None if dim is None or not x.numel() else self._run("log_softmax", x, dim=dim)

    def _over_last(self, norm: str, x: Tensor, axes: Any, weights: Sequence[Any], eps: float) -> Tensor:
        if not x.numel():
            return x.clone()
        rows = x.flatten(-(1 if isinstance(axes, int) else len(axes)))
        y = self._run(norm, rows, *(w if w is None else w.flatten() for w in weights), eps=eps)
        return y if rows is x else y.view(x.shape).clone()

    def layer_norm(
        self, x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
    ) -> Tensor:
        return self._over_last("layer_norm", x, normalized_shape, (weight, bias), eps)

    def rms_norm(self, x: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
        if eps is None:
            raise BadInput("Give rms_norm an eps: its default depends on the dtype and the version of torch.")
        return self._over_last("rms_norm", x, normalized_shape, (weight,), eps)

    def group_norm(
        self, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
    ) -> Tensor:
        groups = x.reshape(len(x), num_groups, x.shape[1:].numel() // num_groups)
        y, by_channel = self.layer_norm(groups, 1, eps=eps).view(x.shape), (x.shape[1], *[1] * (x.dim() - 2))
        y = y if weight is None else y * weight.view(by_channel)
        return y if bias is None else y + bias.view(by_channel)

    def scaled_dot_product_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        usual = q.dim() == 4 and q.numel() and k.numel() and len(q) == len(k)
        if usual and (attn_mask is None or attn_mask.dtype is torch.bool):
            return self._run("attention", q, k, v, attn_mask, is_causal=is_causal, scale=scale)
        if enable_gqa:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
        if not scores.numel():
            return scores @ v
        unseen = (scores.estimate.value == -math.inf).all(-1, keepdim=True)  # type: ignore[attr-defined]
        weights: Any = self.softmax(scores.masked_fill(unseen, 0), -1)
        return weights.masked_fill(unseen, 0) @ v

    def cross_entropy(self, logits: Tensor, target: Tensor, **options: Any) -> Tensor | None:
        usual = logits.dim() == 2 and logits.numel() and not target.is_floating_point()
        if not usual or options.get("weight") is not None or options.get("label_smoothing"):
            return None
        return self._run(
            "cross_entropy", logits, target, **{key: options[key] for key in ("reduction", "ignore_index")}
        )
