"""Replace torch's layers in a user's formula by the catalogue's formulas, which know how kernels compute them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch._ops import OpOverloadPacket
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from npu_kit.budget.estimate import HEADROOM, Arithmetic, Estimate, Rounding
from npu_kit.budget.tensor import BudgetTensor, plainly
from npu_kit.errors import NoBudgetRule
from npu_kit.ops.catalogue import CATALOGUE
from npu_kit.ops.op import Formula, Op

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
    """Return the catalogue's faults for the layers among the `called` functions, as faults of the whole formula."""
    return {
        f"{claim} (in the formula's {name})": Swapped(formula, {_OPS[name]: wrong})
        for name in dict.fromkeys(called)
        if name in _OPS
        for claim, wrong in getattr(CATALOGUE[_OPS[name]], kind).items()
    }


def with_layers(formula: Formula) -> Formula:
    """Return the formula with the catalogue's layers, and without torch's fused kernels, which hide their steps."""
    layers = Layers(formula.layers if isinstance(formula, Swapped) else {})

    def run(*inputs: Any, **options: Any) -> Any:
        eager, plain = torch.compiler.set_stance("force_eager"), torch.backends.mkldnn.flags(False, None, None, None)
        with eager, plain, sdpa_kernel(SDPBackend.MATH), layers:
            return formula(*inputs, **options)

    return run


class _Across(torch.autograd.Function):
    """Hands a tensor to another arithmetic, and its gradient back. `turn` is called when that comes."""

    @staticmethod
    def forward(
        context: Any, x: BudgetTensor, dtype: torch.dtype, arithmetic: Arithmetic, turn: Any = None
    ) -> BudgetTensor:
        context.origin, context.turn = (x.dtype, x.arithmetic), turn
        return _handed(x, dtype, arithmetic)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        if context.turn:
            context.turn()
        return _handed(grads[0], *context.origin), None, None, None


@plainly
def _handed(x: BudgetTensor, dtype: torch.dtype, arithmetic: Arithmetic | None) -> BudgetTensor:
    own, is_inward = x.estimate, dtype is torch.float64
    own = x.arithmetic.reader(own, x.arithmetic, None) if is_inward and x.arithmetic and x.arithmetic.reader else own
    estimate = (
        Estimate(own.value, own.noise(x.arithmetic or Arithmetic()))
        if is_inward
        else Estimate(own.value, own.variance, Rounding.STEP, dtype)
    )
    handed = BudgetTensor(estimate, arithmetic, dtype)
    handed.memory.sources = x.memory.sources
    return handed


@plainly
def _hidden(x: BudgetTensor, dim: int) -> Tensor:
    """Return where a mask has put about the lowest number. That may overflow, but its softmax is 0 either way."""
    value, low = x.estimate.value, -torch.finfo(x.dtype).max / HEADROOM
    return (value < low) & (value.amax(dim, keepdim=True) > low / 2)


def _lists_results(data: Any) -> bool:
    """Return whether a nested list holds budget tensors, as in `torch.tensor([row.sum() for row in x])`."""
    return isinstance(data, list | tuple) and any(isinstance(x, BudgetTensor) or _lists_results(x) for x in data)


def _stacked(data: Any) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack(list(map(_stacked, data)))
    return torch.as_tensor(data).reshape(())


def _converted(x: Tensor, *settings: Any) -> Tensor:
    return x.to(next((dtype for dtype in settings if isinstance(dtype, torch.dtype)), x.dtype))


def _at_its_grade(op: Op, formula: Formula, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor:
    """Run a layer as one step of a reference. It may round inside only as far as the catalogue's op may."""
    outer, dtype = inputs[0].arithmetic, inputs[0].dtype
    inner = replace(outer, as_written=False, sees_dtypes=False, dtype=dtype)

    def hold_to(grade: str | None) -> None:
        inner.store = dtype if grade == "stepwise" or outer.rounds_inside else torch.float32
        inner.step = torch.float32 if op.marks_only and not outer.rounds_inside else inner.store

    hold_to(op.grade)
    handed = [
        _Across.apply(x, torch.float64, inner) if isinstance(x, BudgetTensor) and x.is_floating_point() else x
        for x in inputs
    ]
    return _Across.apply(formula(*handed, **options), dtype, outer, lambda: hold_to(op.backward_grade))


class Layers(TorchFunctionMode):
    """Sends calls of torch's layers to the method of the same name, which takes the same parameters.

    A method returns None for a call that the catalogue does not cover, and the budget then follows torch's primitives.
    """

    def __init__(self, swapped: Mapping[str, Formula]) -> None:
        self.swapped = swapped

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords, returned = getattr(function, "__name__", ""), keywords or {}, None
        if function in (torch.tensor, torch.as_tensor) and arguments and _lists_results(arguments[0]):
            return _stacked(arguments[0]).detach().to(dtype=keywords.get("dtype"))
        is_plain = (
            arguments
            and isinstance(arguments[0], BudgetTensor)
            and not keywords.get("inplace")
            and "out" not in keywords
        )
        if name in (*_OPS, "nan_to_num") and is_plain and not isinstance(function, OpOverloadPacket):
            returned = getattr(self, name)(*arguments, **keywords)
        return function(*arguments, **keywords) if returned is None else returned

    def _run(self, op: str, *inputs: Any, **options: Any) -> Tensor:
        formula, x = self.swapped.get(op, CATALOGUE[op].formula), inputs[0]
        if x.arithmetic and x.arithmetic.as_written and x.element_size() == 2:
            return _at_its_grade(CATALOGUE[op], formula, inputs, options).clone()
        return formula(*inputs, **options).to(x.dtype, copy=True)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self._run("gelu", x, approximate=approximate)

    def silu(self, x: Tensor, inplace: bool = False) -> Tensor:
        return self._run("silu", x)

    def mish(self, x: Tensor, inplace: bool = False) -> Tensor:
        return self._run("mish", x)

    def softplus(self, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
        smooth = self._run("softplus", x) if beta == 1 else self._run("softplus", x * beta) / beta
        return smooth if threshold >= 20 else torch.where(x * beta > threshold, x, smooth)

    def nan_to_num(self, x: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
        top = torch.finfo(x.dtype).max
        return x.nan_to_num(nan, top if posinf is None else posinf, -top if neginf is None else neginf)

    def softmax(self, x: Any, dim: int | None = None, *rest: Any, dtype: Any = None, **_: Any) -> Tensor | None:
        if dim is None or not x.numel() or not x.dim():
            return None
        hidden = _hidden(x, dim)
        x = x.masked_fill(hidden, -math.inf) if hidden.any() else x
        return self._run("softmax", _converted(x, dtype, *rest), dim=dim)

    def log_softmax(self, x: Tensor, dim: int | None = None, *rest: Any, dtype: Any = None, **_: Any) -> Any:
        if dim is None or not x.numel() or not x.dim():
            return None
        return self._run("log_softmax", _converted(x, dtype, *rest), dim=dim)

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
        eps = torch.finfo(torch.float32 if x.element_size() < 8 else x.dtype).eps if eps is None else eps
        return self._over_last("rms_norm", x, normalized_shape, (weight,), eps)

    def group_norm(
        self, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
    ) -> Tensor:
        groups = x.reshape(len(x), num_groups, x.shape[1:].numel() // num_groups)
        y, by_channel = self.layer_norm(groups, 1, eps=eps).view(x.shape), (x.shape[1], *[1] * (x.dim() - 2))
        y = y if weight is None else y * weight.view(by_channel)
        return (y if bias is None else y + bias.view(by_channel)).to(x.dtype)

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
        if dropout_p:
            raise NoBudgetRule("attention with dropout, whose result is random", "Set dropout_p to 0.")
        usual = q.dim() == k.dim() == 4 and q.numel() and k.numel() and len(q) == len(k) and q.shape[1] >= k.shape[1]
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
        unseen = scores.isinf().all(-1, keepdim=True)
        weights: Any = self.softmax(scores.masked_fill(unseen, 0), -1)
        return weights.masked_fill(unseen, 0) @ v

    def cross_entropy(self, logits: Tensor, target: Tensor, **options: Any) -> Tensor | None:
        usual = logits.dim() == 2 and logits.numel() and not target.is_floating_point()
        if not usual or options.get("weight") is not None or options.get("label_smoothing"):
            return None
        return self._run(
            "cross_entropy",
            logits,
            target,
            **{key: options[key] for key in ("reduction", "ignore_index") if key in options},
        )
