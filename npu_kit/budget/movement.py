"""Primitives that move, make or convert values. Each variance goes where its value goes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.branches import JUMP
from npu_kit.budget.estimate import (
    RULES,
    TINY32,
    Arithmetic,
    Estimate,
    Rounding,
    as_estimate,
    rounding_variance,
    rule,
    total,
)
from npu_kit.errors import BadInput

aten = torch.ops.aten
_MOVES = (
    *("t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "select", "slice", "diagonal", "unfold"),
    *("split", "split_with_sizes", "unbind", "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "im2col"),
    *("index", "index_select", "gather", "embedding", "slice_scatter", "select_scatter"),
    *("slice_backward", "select_backward", "diagonal_backward", "upsample_nearest1d", "upsample_nearest2d"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
)
_SCATTERED_SUMS = (
    *("scatter_add", "index_put", "col2im", "unfold_backward", "embedding_dense_backward"),
    *("upsample_nearest1d_backward", "upsample_nearest2d_backward", "avg_pool2d", "avg_pool2d_backward"),
    *(f"{kind}_pad{rank}d_backward" for kind in ("reflection", "replication") for rank in (1, 2)),
)


def _on_each(f: Callable[..., Any], part: Callable[[Estimate], Any], arguments: Any, keywords: dict[str, Any]) -> Any:
    """Call `f` with one part of each floating-point operand. Indices and sizes pass as they are."""

    def pick(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [pick(item) for item in argument]
        if isinstance(argument, Estimate) or (isinstance(argument, Tensor) and argument.is_floating_point()):
            return part(as_estimate(argument))
        return argument

    return f(*map(pick, arguments), **keywords)


def _or_zeros(variance: Tensor | None, x: Estimate) -> Tensor:
    return torch.zeros_like(x.value, dtype=torch.float64) if variance is None else variance


def _move(f: Callable[..., Any], arithmetic: Arithmetic, *arguments: Any, **keywords: Any) -> Any:
    sources: list[Estimate] = []

    def value(x: Estimate) -> Tensor:
        sources.append(x)
        return x.value

    if doubtful := _doubtful_index(arguments):
        return _move_in_doubt(f, doubtful, arithmetic, arguments, keywords)
    values = _on_each(f, value, arguments, keywords)
    rounding = max(source.rounding for source in sources)
    variances = None
    if any(source.variance is not None for source in sources):
        variances = _on_each(f, lambda x: _or_zeros(x.variance, x), arguments, keywords)
    if isinstance(values, Tensor):
        return Estimate(values, variances, rounding, adding=sources[0].adding)
    return [Estimate(v, s, rounding) for v, s in zip(values, variances or [None] * len(values), strict=True)]


def _doubtful_index(arguments: Any) -> Estimate | None:
    """An index that was computed from values, such as topk's, may be another in a sound kernel."""
    others = (x for item in arguments[1:] for x in (item if isinstance(item, list) else [item]))
    return next((x for x in others if isinstance(x, Estimate) and not x.value.is_floating_point()), None)


def _move_in_doubt(f: Any, index: Estimate, arithmetic: Arithmetic, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Nothing is judged that a doubtful index reads, or may write."""

    def settled(x: Any) -> Any:
        return [settled(item) for item in x] if isinstance(x, list) else x.value if x is index else x

    name = f.__name__
    result, doubt = (
        RULES[name](arithmetic, *settled(list(arguments)), **keywords),
        _or_zeros(index.variance, index) != 0,
    )
    if name == "gather":
        return result.give_up(doubt)
    if name == "embedding" or (name == "index" and len(arguments[1]) == 1 and index.value.dtype is not torch.bool):
        return result.give_up(doubt[(..., *[None] * (result.value.dim() - doubt.dim()))])
    if name in ("scatter", "scatter_add") and (rows := doubt.any(arguments[1], keepdim=True)).dim():
        fits = all(n in (1, m) for n, m in zip(rows.shape, result.value.shape, strict=True))
        if not fits or (source := as_estimate(arguments[3])).value.shape != doubt.shape:
            return result.give_up(rows if fits else doubt.any())
        # It may land anywhere in its row. That is a bound, so a sum over many rows can still be judged.
        return result.widen((source.square * doubt).sum(arguments[1], keepdim=True) * JUMP)
    return result.give_up(doubt.any())


def _scattered_sum(f: Callable[..., Tensor], arithmetic: Arithmetic, *arguments: Any, **keywords: Any) -> Estimate:
    if doubtful := _doubtful_index(arguments):
        return _move_in_doubt(f, doubtful, arithmetic, arguments, keywords)
    each = partial(_on_each, f, arguments=arguments, keywords=keywords)
    result = Estimate(each(lambda x: x.value), each(lambda x: _or_zeros(x.noise(arithmetic), x)), Rounding.STEP)
    count, sizes = each(lambda x: torch.ones_like(x.value)), each(lambda x: x.tame.abs())
    drift = count * result.square / sizes.clamp_min(TINY32) * (torch.finfo(arithmetic.step).eps / 4)  # as in any sum
    random_walk = count * rounding_variance(result.square + each(lambda x: x.square), arithmetic.step)
    return result.widen(random_walk + drift * drift)


def _make(f: Callable[..., Tensor], arithmetic: Arithmetic, like: Estimate, *arguments: Any, **keywords: Any) -> Any:
    return as_estimate(f(like.value, *arguments, **keywords))


RULES.update({name: partial(_move, getattr(aten, name)) for name in _MOVES})
RULES.update(dict.fromkeys(("view", "_unsafe_view"), partial(_move, torch.reshape)))
RULES.update({name: partial(_scattered_sum, getattr(aten, name)) for name in _SCATTERED_SUMS})
RULES.update(
    {
        name: partial(_make, getattr(aten, name))
        for name in ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
    }
)
RULES.update(empty_like=RULES["zeros_like"], new_empty=RULES["new_zeros"])
RULES.update(dict.fromkeys(("detach", "alias", "clone"), lambda arithmetic, x, **_: x))


@rule("scatter")
def scatter(arithmetic: Arithmetic, x: Any, dim: int, index: Any, source: Any, *, reduce: str | None = None) -> Any:
    if not isinstance(source, Estimate | Tensor):  # a number is a value, and has no variance
        source = torch.full(as_estimate(index).value.shape, source, dtype=as_estimate(x).value.dtype)
    if reduce == "multiply":
        raise BadInput("The budget cannot follow scatter with reduce='multiply'.")
    if reduce:
        return RULES["scatter_add"](arithmetic, x, dim, index, source)
    return _move(aten.scatter, arithmetic, x, dim, index, source)


@rule("index_add")
def index_add(arithmetic: Arithmetic, x: Any, dim: int, index: Any, source: Any, *, alpha: float = 1) -> Any:
    source = source if alpha == 1 else RULES["mul"](arithmetic, source, alpha)
    return _scattered_sum(aten.index_add, arithmetic, x, dim, index, source)


@rule("constant_pad_nd")
def pad(arithmetic: Arithmetic, x: Estimate, widths: list[int], fill: float = 0) -> Estimate:
    variance = None if x.variance is None else aten.constant_pad_nd(x.variance, widths)
    return Estimate(aten.constant_pad_nd(x.value, widths, fill), variance, x.rounding)


@rule("copy")
def copy(arithmetic: Arithmetic, target: Any, source: Any, non_blocking: bool = False) -> Estimate:
    source = as_estimate(source)
    spread = RULES["expand"](arithmetic, source, as_estimate(target).value.shape)
    return Estimate(spread.value.double(), spread.variance, spread.rounding)


RULES["fill"] = copy
RULES["zero"] = partial(copy, source=0.0)


@dataclass(eq=False)
class Cast(Estimate):
    """A value that a formula has rounded to a narrow type, and the same value before that."""

    source: Estimate | None = None


@rule("_to_copy")
def convert(arithmetic: Arithmetic, x: Estimate, dtype: torch.dtype | None = None, **_: Any) -> Estimate:
    """A cast to a narrow type is a rounding. The true value stays float64 whatever the formula asks for."""
    if dtype is None or dtype == x.value.dtype:
        return x
    if dtype is torch.bool:
        return RULES["ne"](arithmetic, x, 0)
    if not x.value.is_floating_point():
        return Estimate(x.value.double() if dtype.is_floating_point else x.value.to(dtype), x.variance, choice=x.choice)
    if not dtype.is_floating_point:
        return x if x.unrounded or x.tame.equal(x.tame.round()) else RULES["trunc"](arithmetic, x)
    if dtype.itemsize >= 4 or (x.rounding and dtype is arithmetic.step):
        return x
    info = torch.finfo(dtype)
    rounded = rounding_variance(x.square.clamp_min(info.tiny**2), dtype)
    return Cast(x.value, total(x.variance, rounded), x.rounding, source=x).give_up(x.tame.abs() > info.max)
