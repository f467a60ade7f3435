"""Run a formula on shapes alone, to find its steps, its outputs and its cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_kit.errors import BadInput
from npu_kit.ops.op import Formula
from npu_kit.ops.own.primitive import schema_of

_LARGEST_TABLE = 2**24  # elements
_EXTREMES = ("max", "min", "amax", "amin", "argmax", "argmin")
_ESCAPES = {
    **{name: f".{name}()" for name in ("item", "tolist", "numpy", "data_ptr")},
    **{f"__{name}__": f"{name}() of a tensor" for name in ("float", "int")},
    "__index__": "a tensor used as a Python integer",
    "__array__": "a tensor passed to numpy",
    "__bool__": "an `if` on a tensor's value",
}


@dataclass
class _Calls(TorchFunctionMode):
    """A mode that notes the functions that a formula calls, and refuses those that take a value out of torch."""

    names: list[str]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.names.append(getattr(function, "__name__", ""))
        if escape := _ESCAPES.get(self.names[-1]):
            raise BadInput(f"The budget cannot follow {escape}, which leaves torch. Keep the value in a tensor.")
        return function(*arguments, **(keywords or {}))


@dataclass
class Step:
    """One ATen call of a traced formula."""

    primitive: Any
    arguments: dict[str, Any]  # by name, with the defaults
    results: list[Tensor] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.primitive.overloadpacket.__name__.removesuffix("_")


@dataclass
class Trace(TorchDispatchMode):
    """The ATen calls of a formula that was run on the meta device."""

    steps: list[Step] = field(default_factory=list)
    called: list[str] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    keeps_tables: bool = False  # a step that reads no meta tensor really runs, since the formula may cache its result
    most_steps: float = math.inf

    def __post_init__(self) -> None:
        super().__init__()

    @classmethod
    def of(cls, formula: Formula, inputs: Sequence[Any], **settings: Any) -> "Trace":
        """Trace a formula on these placeholders. Raise `BadInput` for a step that has no budget."""
        trace = cls(inputs=list(inputs), **settings)
        eager = torch.compiler.set_stance("force_eager")
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            eager,
            _Calls(trace.called),
            trace,
        ):
            returned = formula(*trace.inputs)
        trace.outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        return trace

    def __torch_dispatch__(self, primitive: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        schema, keywords = schema_of(primitive), dict(keywords or {})
        step = Step(primitive, {**schema.defaults, **dict(zip(schema.names, arguments, strict=False)), **keywords})
        if len(self.steps) > self.most_steps:
            raise BadInput("The formula has more steps at other lengths.")
        if torch.Tag.nondeterministic_seeded in primitive.tags and step.arguments.get("dropout_p") != 0:
            raise BadInput(f"The budget cannot follow {step.name}, whose result is random. Make that tensor an input.")
        if _is_shaped_by_values(step):
            raise BadInput(f"The budget cannot follow {step.name} where values decide the result's shape. Use where.")
        if primitive is torch.ops.aten.view.dtype:
            raise BadInput("The budget cannot follow view(dtype), which reads a number's bits.")
        returned = _run_on("meta", primitive, arguments, keywords)
        is_table = self.keeps_tables and not any(x.is_meta for x in tensors_in(step.arguments))
        if is_table and sum(y.numel() for y in tensors_in(returned)) <= _LARGEST_TABLE:
            returned = _run_on("cpu", primitive, arguments, keywords)
        step.results = tensors_in(returned)
        if step.name in _EXTREMES and not arguments[0].numel() and any(y.numel() for y in step.results):
            raise BadInput(f"{step.name} needs an axis that is not empty")  # the meta device lets it pass
        self.steps.append(step)
        return returned

    def sizes(self) -> list[int]:
        """Return the number of elements in each intermediate that is not a view."""
        return [y.numel() for step in self.steps if not step.primitive.is_view for y in step.results]

    @property
    def has_own_backward(self) -> bool:
        """Whether a gradient passes through a hook or an `autograd.Function`, whose steps the trace does not show."""
        nodes, seen = [y.grad_fn for y in tensors_in(self.outputs)], {None}
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)  # type: ignore[arg-type]
                nodes += [before for before, _ in node.next_functions]  # type: ignore[union-attr]
        return "register_hook" in self.called or any(isinstance(node, BackwardCFunction) for node in seen)


@torch.inference_mode(False)
def placeholder(shape: Sequence[int], dtype: torch.dtype, requires_grad: bool = False) -> Tensor:
    """Return a tensor without values. It is no leaf, so a formula may write to it."""
    with torch.enable_grad():
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad).clone()


def _run_on(device: str, primitive: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    arguments, keywords = tree_map_only(Tensor, lambda x: x.to(device), (arguments, keywords))
    return primitive(*arguments, **keywords | ({"device": torch.device(device)} if "device" in keywords else {}))


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _is_shaped_by_values(step: Step) -> bool:
    """Return whether the values of a step's inputs decide the shape of its result.

    torch tags each op for which they may. They do not in indexing by integers, or where `output_size` is given.
    """
    if step.name == "index":
        return any(index.dtype is torch.bool for index in tensors_in(step.arguments["indices"]))
    return torch.Tag.dynamic_output_shape in step.primitive.tags and step.arguments.get("output_size") is None
