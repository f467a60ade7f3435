"""`nk.register`: what a user's own op, autograd function or module should compute."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

from npu_kit.capture.live.gradients import cpu_copy
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import parse_names
from npu_kit.errors import BadInput, NoRoom
from npu_kit.ops import OWN_OPS
from npu_kit.ops.importing import intercept
from npu_kit.ops.op import Require
from npu_kit.ops.own.argument_state import copied, copy_if_mutable, held, tensors_within
from npu_kit.ops.own.example import Example
from npu_kit.ops.own.op import OwnOp
from npu_kit.ops.own.outline import left_at
from npu_kit.ops.own.program import flat_results
from npu_kit.reading.reading import NotCovered, Output, Reading

Function = Callable[..., Any]
_REGISTERED: dict[Any, "Registration"] = {}  # by an op's qualified name, a class or a function
# Each running watch adds a function that takes a reference, the function that it describes, its arguments, and a frame.
INTERCEPTORS: list[Function] = []


@dataclass(frozen=True, eq=False)
class Registration:
    name: str
    function: Function
    keywords: dict[str, Any] = field(default_factory=dict)  # of `verify`

    def read(self, args: Any, kwargs: dict[str, Any]) -> Reading:
        """Read a call as one of the reference. Raise `NotCovered` if the reference cannot be run or followed."""
        within = [y for x in tree_leaves((args, kwargs)) for y in tensors_within(x).values()]
        copies = {id(y): cpu_copy(y).detach() for y in within}  # the call may change them
        is_graded = isinstance(self.function, OwnOp) and not self.function.is_as_written
        keywords = ({"require": self.function.grade} if is_graded else {}) | self.keywords  # type: ignore[attr-defined]
        try:
            args, kwargs = tree_map(lambda x: copy_if_mutable(x, copies), (args, kwargs))
            op = Example.of(self.function, None, args, kwargs, name=self.name)
        except (BadInput, NoRoom) as error:
            raise NotCovered(str(error).rstrip(".")) from None
        outputs, reuses = list(map(Output, range(len(op.output_names)))), parse_names(keywords.get("reuses"))
        originals = {id(copies[id(y)]): y for y in within}
        return _OwnReading(op, op.arguments.tensors, {}, outputs, keywords=keywords, reuses=reuses, originals=originals)


class _OwnReading(Reading):
    op: Example

    def returned(self, result: Any, given: tuple[Any, Any], originals: dict[int, Tensor]) -> list[Any]:
        inputs = [originals.get(id(x), x) for x in self.op.arguments.tensors]
        return [*flat_results(result).values(), *left_at(self.op.places, held(*given, {}, inputs))]


def register(
    target: Any,
    reference: Function,
    *,
    reuses: str | Iterable[str] = (),
    require: Require | None = None,
    dtypes: str | None = None,
    normwise: bool | None = None,
    allow: Any = None,
) -> None:
    """Give one of your kernels a reference, so that `watch` judges its calls as `verify` would.

    Args:
        target: A plain function, a `torch.library` op or its name, an `autograd.Function`, or a module class.
        reference: A function with the same arguments, or an op from `define_op`. For a module class, it is another
            `forward`, which takes the module first.
        reuses, require, dtypes, normwise, allow: These set the demands, as in `verify`.

    Returns:
        None. The reference holds for every later `watch` in this process.

    Example:
        >>> def my_gelu(x):
        ...     return F.gelu(x, approximate="tanh")
        >>> nk.register(my_gelu, F.gelu)
        >>> with nk.watch(quiet=True) as found:
        ...     y = my_gelu(torch.randn(8, 64))
        >>> found.verdict
        'fail'
    """
    keywords = Case.keywords_among(locals() | {"reuses": reuses if isinstance(reuses, str) else " ".join(reuses)})
    Case.parse_for_tensors("relu", **keywords)  # a bad keyword is reported now, and not at each call
    if not callable(reference):
        raise BadInput(f"The reference must be a function, not {type(reference).__name__}.")
    if isinstance(target, FunctionType) and not str(target.__module__).startswith("torch."):
        if target not in _REGISTERED:
            intercept(target, partial(_watched, target))
        _REGISTERED[target] = Registration(target.__name__, reference, keywords)
    elif isinstance(target, type) and issubclass(target, torch.autograd.Function | Module):
        if issubclass(target, Module) and target not in _REGISTERED:
            target.forward = _intercepted(target, target.forward)
        _REGISTERED[target] = Registration(target.__name__, reference, keywords)
    elif (name := _qualified(getattr(target, "_opoverload", target))) and not name.startswith("aten::"):
        _REGISTERED[name] = Registration(name.replace("::", "."), reference, keywords)
    else:
        raise BadInput(
            f"Cannot register {target!r}. Give a Python function of your own; the class of an autograd.Function or of "
            "a module; or an op of your own, as in torch.ops.mine.gelu or 'mine::gelu'."
        )


def _watched(target: Function, original: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if not INTERCEPTORS:
        return original(*args, **kwargs)
    return INTERCEPTORS[-1](_REGISTERED[target], original, args, kwargs, sys._getframe(2))


def _qualified(target: Any) -> str | None:
    if isinstance(target, OpOverload | OpOverloadPacket):
        return (target.overloadpacket if isinstance(target, OpOverload) else target)._qualified_op_name
    return target if isinstance(target, str) and all(map(str.isidentifier, target.partition("::")[::2])) else None


def reference_of(target: Any) -> Registration | None:
    """Return the registration of an op or a class, or None. An op from `define_op` serves a custom op of its name."""
    if not _REGISTERED and not OWN_OPS:
        return None
    if isinstance(target, type) or not (name := _qualified(target)):
        return _REGISTERED.get(target) if isinstance(target, type) else None
    own = None if name.startswith("aten::") else OWN_OPS.get(name.partition("::")[2].lower())
    return _REGISTERED.get(name) or (Registration(own.name, own) if isinstance(own, OwnOp) else None)


def _tensors_of(module: Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _intercepted(kind: type, forward: Function) -> Function:
    """Wrap a module's `forward` for `watch`. Its parameters become arguments, so that their gradients are judged."""

    @wraps(forward)
    def run(module: Module, *args: Any, **kwargs: Any) -> Any:
        if not INTERCEPTORS:
            return forward(module, *args, **kwargs)

        def reference(*args: Any, own: dict[str, Tensor], **kwargs: Any) -> Any:
            twin = copied(module, {id(x): own[name] for name, x in _tensors_of(module).items() if name in own})
            returned = _REGISTERED[kind].function(twin, *args, **kwargs)
            own |= _tensors_of(twin)
            return returned

        def function(*args: Any, own: dict[str, Tensor], **kwargs: Any) -> Any:
            returned = forward(module, *args, **kwargs)
            own |= _tensors_of(module)
            return returned

        keywords = kwargs | {"own": _tensors_of(module)}
        return INTERCEPTORS[-1](
            replace(_REGISTERED[kind], function=reference), function, args, keywords, sys._getframe()
        )

    return run
