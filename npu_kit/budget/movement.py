"""Primitives that move, make or convert values. Each variance goes where its value goes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_kit.budget.branches import JUMP, RARE_JUMP
from npu_kit.budget.estimate import (
    RULES,
    TINY32,
    Z_LIMIT,
    Arithmetic,
    Estimate,
    Rounding,
    as_estimate,
    rounded_number,
    rounding_variance,
    rule,
)
from npu_kit.budget.score import ulp_of
from npu_kit.errors import NoBudgetRule

aten = torch.ops.aten
_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_MOVES = (
    *("expand", "unsqueeze", "unsafe_split", "unsafe_split_with_sizes", "cat", "stack", "flip", "roll", "repeat"),
    *("tril", "triu", "im2col", "index", "_unsafe_index", "index_select", "gather", "take", "embedding", "index_copy"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "masked_scatter"),
    *(
        "slice_backward",
        "select_backward",
        "diagonal_backward",
        "lu_unpack",
        "max_unpool2d",
        "max_unpool3d",
        *_PADS,
        *_NEAREST,
    ),
)
_SCATTERED_SUMS = (
    *("scatter_add", "col2im", "unfold_backward", "embedding_dense_backward", "put"),
    *(f"{name}_backward" for name in (*_PADS, *_NEAREST)),
)
TAKES_INDICES = {*_MOVES, "_to_copy", "clone", "_unsafe_view", "any", "all", "where", "sum"}  # which may be in doubt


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
    variances, first = None, sources[0] if sources else as_estimate(0)
    if any(source.variance is not None for source in sources):
        others = [torch.zeros_like(x).double() if _is_integers(x) and not at else x for at, x in enumerate(arguments)]
        variances = _on_each(f, lambda x: _or_zeros(x.variance, x), others, keywords)
    rounding = max((source.rounding for source in sources), default=Rounding.NONE)
    if isinstance(values, Tensor):
        return Estimate(values, variances, rounding, adding=first.adding)
    return [Estimate(v, s, rounding) for v, s in zip(values, variances or [None] * len(values), strict=True)]


def _is_integers(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_floating_point()


def _doubtful_index(arguments: Any) -> Estimate | None:
    """Return the first index that a sound kernel may compute otherwise, such as topk's, or None."""
    others = (x for item in arguments[1:] for x in (item if isinstance(item, list) else [item]))
    return next((x for x in others if isinstance(x, Estimate) and not x.value.is_floating_point()), None)


def _move_in_doubt(f: Any, index: Estimate, arithmetic: Arithmetic, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Follow a move through a doubtful index, and give up every element that the index reads or may write."""

    def settled(x: Any) -> Any:
        return [settled(item) for item in x] if isinstance(x, list) else x.value if x is index else x

    name = f.__name__
    if index.value.dtype is torch.bool:  # it may decide the result's shape
        arithmetic.escapes.in_doubt = True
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
            arithmetic.escapes.lost_track |= not fits
            return result.give_up(rows if fits else doubt.any())
        # It may land on any of its rivals. That is a bound, so a sum over many rows can still be judged.
        rivals: Any = index.candidates if getattr(index.candidates, "shape", None) == result.value.shape else 1
        return result.widen((source.square * doubt).sum(arguments[1], keepdim=True) * rivals * JUMP)
    arithmetic.escapes.lost_track |= bool(doubt.any())
    return result.give_up(doubt.any())


def _scattered_sum(f: Callable[..., Tensor], arithmetic: Arithmetic, *arguments: Any, **keywords: Any) -> Estimate:
    if doubtful := _doubtful_index(arguments):
        return _move_in_doubt(f, doubtful, arithmetic, arguments, keywords)
    each = partial(_on_each, f, arguments=arguments, keywords=keywords)
    result = Estimate(each(lambda x: x.value), each(lambda x: _or_zeros(x.noise(arithmetic), x)), Rounding.STEP)
    count, sizes = each(lambda x: (x.value != 0).double()), each(lambda x: x.tame.abs())
    drift = count * result.square / sizes.clamp_min(TINY32) * (torch.finfo(arithmetic.step).eps / 6)  # as in any sum
    random_walk = count * rounding_variance(result.square + each(lambda x: x.square), arithmetic.step)
    return result.widen(random_walk + drift * drift)


def _make(f: Callable[..., Tensor], arithmetic: Arithmetic, like: Estimate, *arguments: Any, **keywords: Any) -> Any:
    dtype = keywords.get("dtype") or like.value.dtype
    made = f(like.value, *arguments, **keywords | {"dtype": torch.float64 if dtype.is_floating_point else dtype})
    is_rounded = any(isinstance(rounded_number(arithmetic, fill), Estimate) for fill in arguments[-1:])
    return Estimate(made.contiguous(), None, Rounding.STEP if is_rounded else Rounding.NONE)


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
RULES["new_empty_strided"] = lambda arithmetic, x, size, _, **keywords: RULES["new_zeros"](
    arithmetic, x, size, **keywords
)
RULES.update(dict.fromkeys(("clone", "lift_fresh_copy"), lambda arithmetic, x, **_: x))


def _selecting(f: Callable[..., Any], arithmetic: Arithmetic, *arguments: Any, **keywords: Any) -> Any:
    """Follow an op that counts or picks among values. Unless they are exact, a sound kernel may pick others."""
    noises = [noise for x in arguments if isinstance(x, Estimate) and (noise := x.noise(arithmetic)) is not None]
    arithmetic.escapes.in_doubt |= bool(noises)
    variance = max((noise.max() for noise in noises if noise.numel()), default=None)
    results = _on_each(f, lambda x: x.value, arguments, keywords)
    return tree_map_only(Tensor, lambda y: Estimate(y).widen(variance if y.is_floating_point() else None), results)


_SELECTING = (
    "cummax",
    "cummin",
    "mode",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "histc",
)
RULES.update({name: partial(_selecting, getattr(aten, name)) for name in _SELECTING})


def _by_steps(f: Callable[[Tensor], Tensor], arithmetic: Arithmetic, x: Estimate) -> Estimate:
    """Return the integers `f(x)`, for an `f` that never falls. They are in doubt where the budget spans a step."""
    result = Estimate(f(x.value))
    if (noise := x.noise(arithmetic)) is None:
        return result
    reach = Z_LIMIT * noise.sqrt()
    return result.give_up((f(x.value - reach) != f(x.value + reach)) | reach.isnan())


@rule("bucketize")
def bucketize(arithmetic: Arithmetic, x: Any, edges: Any, **keywords: Any) -> Estimate:
    return searchsorted(arithmetic, edges, x, **keywords)


@rule("searchsorted")
def searchsorted(arithmetic: Arithmetic, edges: Any, x: Any, **keywords: Any) -> Estimate:
    x, edges = as_estimate(x), as_estimate(edges)
    if (of_edges := edges.noise(arithmetic)) is not None and of_edges.numel():
        x = Estimate(x.value, x.noise(arithmetic)).widen(of_edges.max())
    return _by_steps(
        lambda values: torch.searchsorted(edges.value.double(), values.double().contiguous(), **keywords), arithmetic, x
    )


@rule("frexp")
def frexp(arithmetic: Arithmetic, x: Estimate) -> tuple[Estimate, Estimate]:
    """Follow frexp. Rounding keeps a power of two, so only one that may be crossed from below is in doubt."""
    size = Estimate(x.value.abs(), x.variance, x.rounding, x.dtype)
    exponent = _by_steps(lambda values: values.frexp().exponent, arithmetic, size)
    if exponent.variance is not None and x.variance is None:
        exponent.variance = exponent.variance.masked_fill(size.value.frexp().mantissa == 0.5, 0)
    return RULES["ldexp"](arithmetic, x, Estimate(-exponent.value, exponent.variance)), exponent


def reinterpreted(x: Estimate, own: torch.dtype, dtype: torch.dtype) -> Estimate:
    """Follow `view(dtype)`. The bits are known only for a value that `own` holds, and that is in no doubt."""
    stored = x.value.to(own).contiguous()
    unknown = (stored.double() != x.value) & ~x.value.isnan() | (False if x.variance is None else x.variance != 0)
    by_byte = unknown.reshape(-1).repeat_interleave(own.itemsize)
    bits = stored.view(dtype)
    result = Estimate(bits.double() if dtype.is_floating_point else bits)
    return result.give_up(by_byte.view(-1, dtype.itemsize).any(1).view(bits.shape))


@rule("index_put", "_unsafe_index_put")
def index_put(arithmetic: Arithmetic, x: Any, indices: Any, source: Any, accumulate: bool = False) -> Any:
    mask = indices[0].value if len(indices) == 1 and isinstance(indices[0], Estimate) else None
    if mask is not None and mask.dtype is torch.bool and as_estimate(source).value.numel() == 1 and not accumulate:
        shape = (*mask.shape, *[1] * (x.value.dim() - mask.dim()))  # x[mask] = number: only that element is in doubt
        return RULES["where"](arithmetic, RULES["view"](arithmetic, indices[0], shape), source, x)
    return (_scattered_sum if accumulate else _move)(aten.index_put, arithmetic, x, indices, source, accumulate)


@rule("_local_scalar_dense")
def item(arithmetic: Arithmetic, x: Estimate) -> Any:
    if (noise := x.noise(arithmetic)) is not None and x.square:
        relative = (noise / x.square).item()
        arithmetic.escapes.in_doubt |= not relative < 1e-2
        arithmetic.escapes.variance = max(arithmetic.escapes.variance, relative if relative < 1e-2 else 0)
    return x.value.item()


@rule("scatter")
def scatter(arithmetic: Arithmetic, x: Any, dim: int, index: Any, source: Any, *, reduce: str | None = None) -> Any:
    if not isinstance(source, Estimate | Tensor):  # a number is a value, and has no variance
        source = torch.full(as_estimate(index).value.shape, source, dtype=as_estimate(x).value.dtype)
    if reduce == "multiply":
        raise NoBudgetRule("aten.scatter with reduce='multiply'")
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
    source, target = as_estimate(rounded_number(arithmetic, source)), as_estimate(target)
    while source.value.dim() > target.value.dim():
        source = RULES["view"](arithmetic, source, source.value.shape[1:])
    dtype = torch.float64 if target.value.is_floating_point() else target.value.dtype
    spread = RULES["expand"](arithmetic, convert(arithmetic, source, dtype), target.value.shape)
    return Estimate(spread.value, spread.variance, spread.rounding, source.dtype)


RULES["fill"] = copy
RULES["zero"] = partial(copy, source=0.0)


@rule("_to_copy")
def convert(arithmetic: Arithmetic, x: Estimate, dtype: torch.dtype | None = None, **_: Any) -> Estimate:
    """Follow a cast. A kernel may skip one to 16 bits. One to float8 or to an integer changes the true value."""
    if dtype is None or dtype == x.value.dtype:
        return x
    if dtype.is_complex:
        raise NoBudgetRule("complex numbers", "Keep the real and the imaginary part in tensors of their own.")
    if dtype is torch.bool:
        return RULES["ne"](arithmetic, x, 0)
    if not x.value.is_floating_point():
        x = Estimate(x.value.double() if dtype.is_floating_point else x.value.to(dtype), x.variance, choice=x.choice)
        if not dtype.is_floating_point or x.value.equal(x.value.to(dtype).double()):
            return x
    if not dtype.is_floating_point:
        return _to_integers(x if x.unrounded or x.tame.equal(x.tame.round()) else RULES["trunc"](arithmetic, x), dtype)
    if dtype.itemsize == 1:
        return rounded_to(dtype, x, arithmetic)
    if dtype.itemsize > 2 or (x.rounding and dtype is (x.dtype or arithmetic.step)):
        return x
    return Estimate(x.value, x.noise(arithmetic), Rounding.STEP, dtype, bias=x.bias, terms=x.terms, sizes=x.sizes)


def _to_integers(x: Estimate, dtype: torch.dtype) -> Estimate:
    doubt = x.value * 0 if x.variance is None else x.variance.masked_fill(x.variance < RARE_JUMP, 0) + x.value * 0
    return Estimate(x.tame.to(dtype), doubt, unrounded=x.unrounded)


def rounded_to(dtype: torch.dtype, x: Estimate, arithmetic: Arithmetic) -> Estimate:
    """Round the true value to `dtype`. Either neighbour is right only where the budget straddles the tie."""
    noise, value, ulp = x.noise(arithmetic), x.value.to(dtype).double(), ulp_of(x.tame, dtype)
    to_tie = ulp / 2 - (value - x.value).abs()
    doubt = None if noise is None else torch.where(to_tie.square() < Z_LIMIT**2 * noise, JUMP * ulp * ulp, noise * 0)
    fits = x.value.abs() <= torch.finfo(dtype).max
    return Estimate(value, doubt, unrounded=Estimate(x.value.where(fits, value), noise))
