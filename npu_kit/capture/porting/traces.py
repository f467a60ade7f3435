"""Visit the tensors that go into and out of each module call of a model, and keep them as a `Trace`."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from npu_kit.backends import find_backend
from npu_kit.capture.porting.choices import CHOOSERS
from npu_kit.core.records import UNKNOWN_DEVICE
from npu_kit.errors import BadInput

_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b")

Tensors = dict[str, Tensor]  # by slot: the position or keyword, and then the path within it, as in "0" or "cache.1"
Fingerprint = tuple[str, str, int, int]  # of a weight: its dtype, its digest, its size, and the sum of its bits


class Key(NamedTuple):
    """One place in a run."""

    module: str
    side: str  # "input", "output", "weight", or "choice" for the indices that a call such as `topk` picked
    step: int = 0  # counts the calls of the whole model
    call: int = 0  # counts those of this module within the step
    is_gradient: bool = False


@dataclass
class Trace:
    """What a run of a model left. Each tensor and each fingerprint is a function that fetches it."""

    visits: dict[Key, dict[str, Callable[[], Tensor]]] = field(default_factory=dict)  # in the order of the run
    calls: list[Any] = field(default_factory=list)  # the model's arguments at each step, as `outline` gives them
    weights: dict[str, Callable[[], Fingerprint]] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)  # of the modules' outputs
    environment: dict[str, Any] = field(default_factory=UNKNOWN_DEVICE.copy)
    doubts: list[str] = field(default_factory=list)
    is_dump: bool = False  # of msprobe, which has no gradients of weights and may lack the whole model's call

    def keep(self, key: Key, tensors: Tensors) -> None:
        self.visits.setdefault(key, {}).update({slot: x.detach for slot, x in tensors.items()})
        self.dtypes.update(x.dtype for x in tensors.values() if key.side == "output")

    def begin(self, arguments: Any) -> None:
        self.calls.append(arguments)


def local(x: Tensor) -> Tensor:
    """Return the values that this process holds. Gathering a DTensor would hang unless every rank did so."""
    return getattr(x, "_local_tensor", x).detach()


def digest(x: Tensor) -> str:
    return hashlib.sha1(
        f"{x.dtype}{tuple(x.shape)}".encode() + x.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    ).hexdigest()


def fingerprint(x: Tensor) -> Fingerprint:
    x = local(x).cpu()
    return str(x.dtype).removeprefix("torch."), digest(x), x.numel(), int(x.float().view(torch.int32).sum())


def modules_of(model: Module) -> dict[str, Module]:
    """Return a model's modules by the names that they have without wrappers. A wrapper stands for what it wraps."""
    found: dict[str, Module] = {}
    for name, module in model.named_modules():
        found.setdefault(_plain_name(model, name), module)
    return found


def weights_of(model: Module) -> Tensors:
    """Return a model's parameters and persistent buffers."""
    return {
        _plain_name(model, f"{path}.{name}"): x
        for path, module in model.named_modules()
        for name, x in (module._parameters | module._buffers).items()
        if x is not None and name not in module._non_persistent_buffers_set
    }


def _plain_name(model: Module, name: str) -> str:
    is_parallel = isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    return re.sub(r"^module\b" * is_parallel, "", _WRAPPERS.sub("", name)).lstrip(".")


def lineage(module: str) -> list[str]:
    """Return the names of the modules that hold a module, from the outermost down to its own."""
    return list(itertools.accumulate(module.split("."), "{}.{}".format))


def is_compiled(model: Module) -> bool:
    return any("_orig_mod" in each._modules or each._compiled_call_impl for each in model.modules())


def flatten(x: Any, slot: str = "", *, numbers: bool = False) -> Tensors:
    """Return the tensors within tuples, lists, dicts and dataclasses. With `numbers`, floats and arrays count too."""
    if numbers and isinstance(x, float | np.ndarray):
        x = torch.from_numpy(np.array(x))
    if isinstance(x, Tensor):
        is_plain = x.layout is torch.strided and not (x.is_nested or x.is_meta or x.is_complex())
        return {slot or "0": x} if is_plain and x.numel() else {}
    x = dict(enumerate(x)) if isinstance(x, tuple | list) else x
    parts = x.items() if isinstance(x, Mapping) else getattr(x, "__dict__", {}).items() if is_dataclass(x) else ()
    return {s: y for at, part in parts for s, y in flatten(part, f"{slot}.{at}".lstrip("."), numbers=numbers).items()}


def outline(x: Any, slot: str = "") -> Any:
    """Describe arguments as JSON data. A tensor is given by its slot, and an object by its class."""
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if type(x) in (tuple, list, dict):
        parts = x.items() if isinstance(x, dict) else enumerate(x)
        return {type(x).__name__: {str(at): outline(y, f"{slot}.{at}".lstrip(".")) for at, y in parts}}
    return {"tensor": slot} if isinstance(x, Tensor) else {"object": type(x).__name__}


class Visitor:
    """Hooks that call `visit` at each module's input and output, and `visit_gradient` in a backward pass."""

    def __init__(self, model: Module) -> None:
        self.model, self.step = model, -1
        self.open: list[str] = []  # the modules that are running, the innermost last
        self._counts: Counter[tuple[str, str]] = Counter()

    def begin(self, arguments: dict[Any, Any]) -> None:
        """Note a call of the whole model. Positional arguments have numbers as their keys."""

    def visit(self, key: Key, tensors: Tensors) -> None:
        raise NotImplementedError

    def visit_gradient(self, key: Key, slot: str, gradient: Tensor) -> Tensor:
        """Return the gradient with which the backward pass goes on."""
        raise NotImplementedError

    def key(self, module: str, side: str) -> Key:
        self._counts[module, side] += 1
        return Key(module, side, self.step, self._counts[module, side] - 1)

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in modules_of(self.model).items():
                if not isinstance(module, torch.jit.RecursiveScriptModule):  # which takes no hooks
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            for name, x in self.model.named_parameters(remove_duplicate=False):
                owner, _, slot = _plain_name(self.model, name).rpartition(".")
                if x.requires_grad:
                    stack.enter_context(x.register_hook(partial(self._at_weight, owner, slot)))
            try:
                yield
            finally:
                self.step = -1  # a backward pass after the block is not visited

    def is_off(self, name: str) -> bool:
        """Return whether this call is compiled, is repeated by checkpointing, or is not the model's."""
        return torch.compiler.is_compiling() or torch._C._current_graph_task_id() != -1 or bool(name and not self.open)

    def _enter(self, name: str, module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_off(name):
            return None
        with torch._C.DisableTorchFunction():
            given = dict(enumerate(args)) | kwargs
            if not name:
                self.step, self.open, self._counts = self.step + 1, [], Counter()
                self.begin(given)
            self.visit(key := self.key(name, "input"), flatten(given))
            self.open.append(name)
            # A view gets the gradient of this use alone. A tensor that is given twice stays one tensor.
            views = {id(x): x.view_as(x) for x in given.values() if _is_learning(x)}
            self._hook(key, {str(at): views[id(x)] for at, x in given.items() if id(x) in views})
        return tuple(views.get(id(x), x) for x in args), {at: views.get(id(x), x) for at, x in kwargs.items()}

    def _leave(self, name: str, module: Module, args: Any, returned: Any) -> None:
        if not self.is_off(name) and name in self.open:
            with torch._C.DisableTorchFunction():
                self.visit(key := self.key(name, "output"), tensors := flatten(returned, numbers=not name))
                self._hook(key, {slot: x for slot, x in tensors.items() if _is_learning(x) and x.grad_fn})
            del self.open[len(self.open) - 1 - self.open[::-1].index(name) :]

    def _hook(self, key: Key, tensors: Tensors) -> None:
        """Give each tensor one hook for all the places that it passes, so that the last of them is visited first."""
        for slot, x in tensors.items():
            places = x.grad_fn.metadata.setdefault((id(self), x.output_nr), [])  # type: ignore[union-attr]
            if not places:
                x.register_hook(partial(self._at_gradient, places))
            places.insert(0, (key._replace(is_gradient=True), slot))

    def _at_weight(self, module: str, slot: str, gradient: Tensor) -> None:
        self._at_gradient([(Key(module, "weight", self.step, 0, True), slot)], gradient)

    def _at_gradient(self, places: list[tuple[Key, str]], gradient: Tensor) -> Tensor:
        for key, slot in places if self.step >= 0 and flatten(gradient) else ():
            with torch._C.DisableTorchFunction():
                gradient = self.visit_gradient(key, slot, gradient)
        return gradient


def _is_learning(x: Any) -> bool:
    return type(x) is Tensor and x.requires_grad and torch.is_grad_enabled() and bool(flatten(x))


class _Tracer(Visitor):
    def __init__(self, model: Module, trace: Trace) -> None:
        super().__init__(model)
        self._trace = trace

    def begin(self, arguments: dict[Any, Any]) -> None:
        self._trace.begin(outline(arguments))

    def visit(self, key: Key, tensors: Tensors) -> None:
        copy = partial(Tensor.to, device="cpu", copy=True, memory_format=torch.contiguous_format)
        self._trace.keep(key, {slot: copy(local(x)) for slot, x in tensors.items()})

    def visit_gradient(self, key: Key, slot: str, gradient: Tensor) -> Tensor:
        self.visit(key, {slot: gradient})
        return gradient


class _Choices(TorchFunctionMode):
    """A mode that keeps the indices that a router picks, since rounding may pick others at a tie."""

    def __init__(self, tracer: _Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if (name in CHOOSERS or "gating_top_k" in name) and not self._tracer.is_off("choice"):
            picks = {slot: y for slot, y in flatten(returned).items() if not y.is_floating_point()}
            if picks and args and args[0].is_floating_point():
                self._tracer.visit(self._tracer.key("", "choice"), picks)
        return returned


def device_of(model: Module) -> torch.device:
    return next((x.device for x in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def environment_of(model: Module) -> dict[str, Any]:
    """Describe a model's device. `hf32` lists the products whose float32 operands it shortens."""
    with suppress(BadInput):
        backend = find_backend(str(device_of(model)))
        return backend.environment() | {"hf32": [op for op in ("matmul", "conv2d") if backend.hf32(op)]}
    return UNKNOWN_DEVICE | {"device": str(device_of(model))}


@contextmanager
def tracing(model: Module, trace: Trace) -> Iterator[None]:
    """Keep in `trace` what the model's calls in the block compute. Compiled code is seen only from outside."""
    tracer = _Tracer(model, trace)
    with tracer.attached(), ExitStack() if is_compiled(model) else _Choices(tracer):
        yield
