"""Follow the complex numbers inside a reference, by running their steps on the real and the imaginary parts."""

from collections.abc import Callable
from functools import partial
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from npu_kit.budget.tensor import plainly
from npu_kit.errors import NoBudgetRule

_LINEAR = (  # each acts on the two parts separately
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "T", "mT"),
    *("getitem", "index_select", "gather", "narrow", "expand", "repeat", "repeat_interleave", "flip", "roll", "cat"),
    *("stack", "split", "chunk", "unbind", "contiguous", "clone", "detach", "cpu", "neg", "sum", "mean", "cumsum"),
    "broadcast_to",
)


class _Complex(Tensor):
    """A complex tensor that holds its two parts. It has a shape and a dtype, but no values of its own."""

    parts: tuple[Tensor, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["_Complex"], real: Any, imag: Any) -> "_Complex":
        dtype = torch.result_type(real, imag)
        parts = torch.broadcast_tensors(*(torch.as_tensor(part, dtype=dtype) for part in (real, imag)))
        number: Any = Tensor._make_wrapper_subclass(cls, parts[0].shape, dtype=dtype.to_complex())
        number.parts = parts
        return number

    def __init__(self, *_: Any) -> None:
        torch._C._set_throw_on_mutable_data_ptr(self)

    @classmethod
    def __torch_dispatch__(cls, primitive: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NoBudgetRule(f"{primitive.overloadpacket} of complex numbers")


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex()) or getattr(x, "is_complex", 0) is True


def _parts(x: Any) -> Any:
    """Return the real and the imaginary part of a number or a tensor."""
    if isinstance(x, _Complex):
        return x.parts
    if isinstance(x, Tensor):  # a complex one is a table from outside the arguments
        return plainly(lambda: (x.real.cpu(), x.imag.cpu().resolve_neg()))() if x.is_complex() else (x, 0.0)
    return x.real, x.imag


def _product(times: Callable[[Any, Any], Any], x: Any, y: Any) -> _Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    return _Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _sum(sign: int, x: Any, y: Any) -> _Complex:
    return _Complex(*(a + b if sign > 0 else a - b for a, b in zip(_parts(x), _parts(y), strict=True)))


def _quotient(x: Any, y: Any) -> _Complex:
    c, d = _parts(y)
    return _product(mul, x, _Complex(c / (c * c + d * d), -d / (c * c + d * d)) if _is_complex(y) else 1 / y)


def _polar(size: Tensor, angle: Tensor) -> _Complex:
    return _Complex(size * angle.cos(), size * angle.sin())


def _as_real(x: Any) -> Tensor:
    pairs = torch.stack(_parts(x), -1)
    if isinstance(x, _Complex):  # a write to the pairs reaches the numbers
        x.parts = pairs[..., 0], pairs[..., 1]
    return pairs


def _converted(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = (getattr(each, "dtype", each) for each in (*args, *kwargs.values(), x))
    dtype = next(each for each in given if isinstance(each, torch.dtype))
    real, imag = _parts(x)
    return _Complex(real.to(dtype.to_real()), torch.as_tensor(imag).to(dtype.to_real())) if dtype.is_complex else real


_MAKERS: dict[str, Callable[..., Any]] = {
    "complex": _Complex,
    "polar": _polar,
    "view_as_complex": lambda x: _Complex(x[..., 0], x[..., 1]),
}
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mul", "rmul", "multiply"), partial(_product, mul)),
    **dict.fromkeys(("add", "radd"), partial(_sum, 1)),
    **dict.fromkeys(("sub", "subtract"), partial(_sum, -1)),
    **dict.fromkeys(("div", "truediv", "divide", "true_divide"), _quotient),
    **dict.fromkeys(("conj", "conj_physical"), lambda x: _Complex(_parts(x)[0], -_parts(x)[1])),
    **dict.fromkeys(("to", "type_as", "type"), _converted),
    "rsub": lambda x, y: _sum(-1, y, x),
    "matmul": partial(_product, torch.matmul),
    "exp": lambda x: _polar(_parts(x)[0].exp(), _parts(x)[1]),
    "abs": lambda x: torch.hypot(*_parts(x)),
    "angle": lambda x: torch.atan2(*_parts(x)[::-1]),
    "real": lambda x: _parts(x)[0],
    "imag": lambda x: _parts(x)[1],
    "view_as_real": _as_real,
}


class FollowingComplex(TorchFunctionMode):
    """Runs each torch function that meets a complex number on that number's two parts."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name = function.__self__.__name__ if name == "__get__" else name.removeprefix("__").removesuffix("__")
        if name in _MAKERS:
            return _MAKERS[name](*args, *kwargs.values())
        if not any(map(_is_complex, tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        if name in _RULES:
            return _RULES[name](*args, **kwargs)
        if name in _LINEAR:
            sides = (tree_map(lambda x, at=at: _parts(x)[at] if _is_complex(x) else x, args) for at in (0, 1))
            return tree_map(_Complex, *(function(*side, **kwargs) for side in sides))
        try:
            return function(*args, **kwargs)  # a question about its shape or its dtype
        except NoBudgetRule:
            raise NoBudgetRule(f"{name} of complex numbers", "Write that step on .real and .imag.") from None
