"""Follow a reference that is written in numpy, by running its steps as torch calls under the budget.

numpy hands each function that meets a `FollowedArray` to that class, and `torch._numpy` has the same functions for
tensors. Functions that make an array from nothing, such as `np.zeros`, meet no array, so they are replaced meanwhile.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import takewhile
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from npu_kit.budget.tensor import BudgetTensor
from npu_kit.dtypes import numpy_dtype, to_tensor, torch_dtype
from npu_kit.errors import NoBudgetRule

_MAKERS = ("array", "asarray", "ascontiguousarray", "zeros", "ones", "empty", "full", "eye", "arange", "linspace")
_LIBRARIES = ("npu_kit", "torch", "numpy", "scipy", "ml_dtypes")  # they keep numpy's own makers
_WRITERS = ("assignment", "copyto", "fill", "fill_diagonal", "put", "put_along_axis", "sort")  # a copy will not do
_REMEDY = "Write that step with other numpy functions, or in torch."
_PATCHING = threading.RLock()


def _is_extra(dtype: torch.dtype) -> bool:
    """Return whether only ml_dtypes has this dtype. `torch._numpy` can neither name it nor promote it."""
    return dtype is torch.bfloat16 or (dtype.is_floating_point and dtype.itemsize == 1)


def _is_in_a_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


class FollowedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor that behaves as a numpy array."""

    __class__ = np.ndarray  # type: ignore[assignment]  # for `isinstance`

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def dtype(self) -> np.dtype:
        return numpy_dtype(self.tensor.dtype)

    def astype(self, dtype: Any, *_: Any, copy: bool = True, **__: Any) -> "FollowedArray":
        return FollowedArray(self.tensor.to(torch_dtype(dtype), copy=copy))

    def view(self, dtype: Any) -> "FollowedArray":
        return FollowedArray(self.tensor.view(torch_dtype(dtype)))

    def __getattr__(self, name: str) -> Any:
        def attribute(x: Any, *args: Any, **kwargs: Any) -> Any:
            return found(*args, **kwargs) if callable(found := getattr(x, name)) else found

        if name.startswith("__array"):
            raise AttributeError(name)
        is_method = callable(getattr(np.ndarray, name))
        return partial(_follow, name, attribute, attribute, self) if is_method else _follow(name, attribute, None, self)

    def __getitem__(self, index: Any) -> Any:
        x, items = self.tensor, list(index if isinstance(index, tuple) else [index])
        axes = [0 if i is None or i is ... else i.ndim if getattr(i, "dtype", 0) == np.bool_ else 1 for i in items]
        axes = [x.dim() - sum(axes) if i is ... else count for i, count in zip(items, axes, strict=True)]
        for at, i in enumerate(items):
            if isinstance(i, slice) and (i.step or 1) < 0:  # torch has no such slice, and `torch._numpy` misreads it
                x, last = x.flip(axis := sum(axes[:at])), x.shape[axis] - 1
                start, stop, step = i.indices(last + 1)
                items[at] = slice(last - start, last - stop, -step)
        part = _follow("indexing", lambda a, i: a[i], None, FollowedArray(x), tuple(items))
        return part if part.tensor.dim() else part.copy()  # numpy gives a scalar, which is no view

    def __setitem__(self, index: Any, value: Any) -> None:
        _follow("assignment", lambda a, i, b: a.__setitem__(i, b), None, self, index, _array(value, self.dtype))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return _follow(name, partial(_by_name, name), function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if method != "__call__" or (out and type(out[0]) is not FollowedArray) or "where" in kwargs:
            return _follow(name, _refuse, None if out else getattr(ufunc, method), *args, **kwargs)
        with np.errstate(all="ignore"):  # numpy's own rules give the dtype
            like = ufunc(*(np.ones((1,) * x.ndim, x.dtype) if isinstance(x, np.ndarray) else x for x in args), **kwargs)
        dtype = (like[0] if ufunc.nout > 1 else like).dtype
        operands = [_array(x) if isinstance(x, np.ndarray | Tensor | list) else x for x in args]
        if torch_dtype(dtype).is_floating_point:
            operands = tree_map_only(FollowedArray, lambda x: x if x.dtype.kind == "c" else _array(x, dtype), operands)
        result = _follow(name, partial(_by_name, name), ufunc, *operands)
        if not out or not out[0].ndim:  # a scalar cannot be changed
            return result if ufunc.nout > 1 else result.astype(dtype, copy=False)
        out[0][...] = result
        return out[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Return a plain array of integers, or of one number. The budget would lose track of any other."""
        if self.tensor.dim() and self.dtype.kind not in "biu":
            frames = [*takewhile(_is_in_a_library, (frame for frame, _ in traceback.walk_stack(sys._getframe(1))))]
            own = frames[-1].f_locals.get("self") if frames else None
            name = frames and (type(own).__name__ if own is not None else frames[-1].f_code.co_name)
            step = f"{name}, which needs a plain numpy array" if name else "a step that needs a plain numpy array"
            raise NoBudgetRule(step, f"{_REMEDY} Write np.zeros for an imported zeros, and x.astype(t) for t(x).")
        return np.array(self.tensor.tolist(), dtype or self.dtype).reshape(self.tensor.shape)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _Unwrapping().__torch_function__(function, types, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()


for _name in ("len", "bool", "int", "float", "index"):
    setattr(FollowedArray, f"__{_name}__", lambda self, name=f"__{_name}__": getattr(self.tensor, name)())


def _array(data: Any, dtype: Any = None, *, copy: bool | None = False, ndmin: int = 0, **_: Any) -> FollowedArray:
    """Return what `np.asarray` would, of a number, an array, a tensor or nested lists of these."""
    if isinstance(data, list | tuple) and any(isinstance(x, FollowedArray | Tensor) for x in tree_leaves(data)):
        data = np.stack([_array(x) for x in data])
    elif not isinstance(data, FollowedArray):
        data = FollowedArray(data.detach() if isinstance(data, Tensor) else to_tensor(np.asarray(data)))
    data = data.astype(dtype or data.dtype, copy=bool(copy))
    return FollowedArray(data.tensor[(None,) * (ndmin - data.tensor.dim())]) if ndmin else data


def _by_name(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call the function of this name in `torch._numpy`. scipy's special functions are in `torch.special`."""
    module: Any = (library := import_module("torch._numpy"))
    for part in name.split("."):
        module = getattr(module, part, None)
    if module is None and hasattr(torch.special, name):
        return library.ndarray(getattr(torch.special, name)(*(getattr(x, "tensor", x) for x in args)))
    return (module or _refuse)(*args, **kwargs)


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError


def _follow(name: str, function: Callable[..., Any], plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on the arrays of `torch._numpy`. If that fails on exact integers, call numpy's `plain` one."""
    array, extra = import_module("torch._numpy").ndarray, list[torch.dtype]()

    def converted(x: Any) -> Any:
        if isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.generic)):
            extra.extend(filter(_is_extra, [torch_dtype(x)]))
            return torch.float32 if extra else torch_dtype(x)
        return array(_array(x).tensor) if isinstance(x, np.ndarray) else x.item() if isinstance(x, np.generic) else x

    try:
        result = function(*tree_map(converted, args), **tree_map(converted, kwargs))
        return tree_map_only(array, lambda y: FollowedArray(y.tensor.to(*extra[:1])), result)
    except NoBudgetRule as error:
        raise NoBudgetRule(f"numpy's {name}", error.remedy or _REMEDY) from error
    except Exception as error:
        arrays = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FollowedArray)]
        has_extra = any(_is_extra(x.tensor.dtype) for x in arrays)
        if has_extra and isinstance(error, KeyError) and name not in _WRITERS and "out" not in kwargs:
            return _in_float32(name, function, arrays, args, kwargs)
        if not plain or any(isinstance(x.tensor, BudgetTensor) for x in arrays):
            raise NoBudgetRule(f"numpy's {name}", _REMEDY) from error
    args, kwargs = tree_map_only(FollowedArray, FollowedArray.__array__, (args, kwargs))
    return tree_map_only(np.ndarray, _array, plain(*args, **kwargs))


def _in_float32(name: str, function: Callable[..., Any], arrays: list[FollowedArray], args: Any, kwargs: Any) -> Any:
    """Follow a function of bfloat16 or float8 as ml_dtypes computes it: in float32, with one rounding at the end."""
    narrow = [x.dtype for x in arrays if _is_extra(x.tensor.dtype)]
    stays = "dtype" in kwargs or any(x.dtype != narrow[0] and x.dtype.kind not in "biu" for x in arrays)
    args, kwargs = tree_map_only(
        FollowedArray, lambda x: _array(x, "f4" if x.dtype in narrow else None), (args, kwargs)
    )
    result = _follow(name, function, None, *args, **kwargs)
    return tree_map_only(FollowedArray, lambda y: y if stays or y.dtype != "f4" else y.astype(narrow[0]), result)


class _Unwrapping(TorchFunctionMode):
    """Hands a torch function the tensor within each followed array."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.numpy:
            return _array(args[0])
        if function is torch.tensor and args and isinstance(args[0], FollowedArray):
            function, args = torch.as_tensor, (args[0].copy(),)
        args, kwargs = tree_map_only(FollowedArray, lambda x: x.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


@contextmanager
def following_numpy() -> Iterator[None]:
    """Make the arrays that a user's code gets from tensors, or makes from nothing, followed ones in this block."""
    thread, from_numpy = threading.get_ident(), torch.from_numpy

    def maker(name: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not _is_in_a_library(sys._getframe(1)):
            if "array" not in name:
                return _follow(name, partial(_by_name, name), plain, *args, **kwargs)
            with suppress(ValueError):  # such as an array of strings
                return _array(*args, **{"copy": name == "array"} | kwargs)
        return plain(*args, **kwargs)

    with _PATCHING, ExitStack() as stack, _Unwrapping():
        for owner, name, replacement in (
            *((np, name, partial(maker, name, getattr(np, name))) for name in _MAKERS),
            (torch, "from_numpy", lambda x: x.tensor if isinstance(x, FollowedArray) else from_numpy(x)),
            (BudgetTensor, "numpy", lambda x, force=False: _array(x)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        yield
