"""Run a formula on shapes alone, to find its outputs, its cost, and the axes along which it may be cut."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_kit.errors import BadInput
from npu_kit.ops.op import Formula, Shape
from npu_kit.ops.own.primitive import schema_of

MARKER = 100003  # a prime. An axis is given this length, so that it can be found again in every intermediate.

_RESHAPES = {"view", "_unsafe_view"}
_FILLS = {"expand", "zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
_REORDERS = {"t", "transpose", "permute", "unsqueeze", "alias", "detach", "clone"}
_LAYOUT = _RESHAPES | _REORDERS | {"expand", "squeeze"}  # torch picks among these by strides, and by lengths of 1
# Unless their `dim` names the axis, these keep its slices apart, or else the result visibly lacks it.
_KEEP_APART = {
    *("_to_copy", "copy", "fill", "zero", "masked_fill", "zeros_like", "ones_like", "full_like", "empty_like"),
    *("mm", "bmm", "addmm", "baddbmm", "mv", "gelu", "mish", "softplus", "elu", "leaky_relu", "hardtanh", "where"),
    *("hardswish", "hardsigmoid", "glu", "native_layer_norm", "_softmax", "_safe_softmax", "_log_softmax", "cumsum"),
    *("sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "max", "min", "any", "all", "logsumexp"),
    *("linalg_vector_norm", "slice", "select", "split", "split_with_sizes", "unbind", "cat", "squeeze", "flip"),
    *("roll", "sort", "topk", "gather"),
}
_LOOKUPS = {"embedding", "index"}  # of which only the indices may have the axis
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

    def __post_init__(self) -> None:
        super().__init__()

    @classmethod
    def of(cls, formula: Formula, shapes: Sequence[Shape | None], dtypes: Sequence[Any]) -> "Trace":
        """Trace a formula on inputs of these shapes and dtypes. Raise `BadInput` for a step that has no budget."""
        pairs = zip(shapes, dtypes, strict=True)
        trace = cls(inputs=[None if s is None else torch.empty(s, dtype=dtype, device="meta") for s, dtype in pairs])
        eager = torch.compiler.set_stance("force_eager")
        with torch.inference_mode(False), torch.no_grad(), eager, _Calls(trace.called), trace:
            returned = formula(*trace.inputs)
        trace.outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        return trace

    def __torch_dispatch__(self, primitive: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(Tensor, lambda x: x.to("meta"), (arguments, dict(keywords or {})))
        keywords |= {"device": torch.device("meta")} if "device" in keywords else {}
        schema = schema_of(primitive)
        step = Step(primitive, {**schema.defaults, **dict(zip(schema.names, arguments, strict=False)), **keywords})
        if torch.Tag.nondeterministic_seeded in primitive.tags and step.arguments.get("dropout_p") != 0:
            raise BadInput(f"The budget cannot follow {step.name}, whose result is random. Make that tensor an input.")
        if _is_shaped_by_values(step):
            raise BadInput(f"The budget cannot follow {step.name} where values decide the result's shape. Use where.")
        if primitive is torch.ops.aten.view.dtype:
            raise BadInput("The budget cannot follow view(dtype), which reads a number's bits.")
        returned = primitive(*arguments, **keywords)
        step.results = _tensors(returned)
        if step.name in _EXTREMES and not arguments[0].numel() and any(y.numel() for y in step.results):
            raise BadInput(f"{step.name} needs an axis that is not empty")  # the meta device lets it pass
        self.steps.append(step)
        return returned

    def sizes(self) -> list[int]:
        """Return the number of elements in each intermediate that is not a view."""
        return [y.numel() for step in self.steps if not step.primitive.is_view for y in step.results]

    def outline(self, marker_as: int = MARKER) -> Iterator[Any]:
        """Yield each step with its constants and shapes, as if the marked axis had the length `marker_as`."""

        def shape_of(x: Tensor) -> list[int]:
            return [n // MARKER * marker_as if _is_marked(n) else n for n in x.shape]

        for step in self.steps:
            if step.name not in _LAYOUT:
                given = {key: value for key, value in step.arguments.items() if key != "size"}
                yield step.primitive, repr(tree_map_only(Tensor, shape_of, given)), list(map(shape_of, step.results))
        yield list(map(shape_of, self.outputs))


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _is_shaped_by_values(step: Step) -> bool:
    """Return whether the values of a step's inputs decide the shape of its result.

    torch tags each op for which they may. They do not in indexing by integers, or where `output_size` is given.
    """
    if step.name == "index":
        return any(index.dtype is torch.bool for index in _tensors(step.arguments["indices"]))
    return torch.Tag.dynamic_output_shape in step.primitive.tags and step.arguments.get("output_size") is None


def _is_marked(length: int) -> bool:
    return length > 0 and length % MARKER == 0


def _marked(x: Tensor) -> list[int]:
    return [axis for axis, length in enumerate(x.shape) if _is_marked(length)]


def places_in_outputs(trace: Trace) -> tuple[int, ...] | None:
    """Return the position of the marked axis in each output.

    Return None unless every step provably keeps the slices along that axis apart, and treats them alike. A reshape may
    merge the axis with its neighbours; `inner` holds how many elements of the merged axis lie in one slice.
    """
    given = [x for x in _tensors(trace.inputs) if _marked(x)]
    if any([x.shape[axis] for axis in _marked(x)] != [MARKER] for x in given):
        return None
    inner = {id(x): 1 for x in given}
    for step in trace.steps:
        carriers = [x for x in _tensors(step.arguments) if id(x) in inner]
        if not carriers and not any(map(_marked, step.results)):
            continue
        if not _keeps_apart(step, carriers) or len({inner[id(x)] for x in carriers}) > 1:
            return None
        for y in step.results:
            found = _inner_of(y, step, carriers[0], inner[id(carriers[0])]) if carriers else 1
            if len(_marked(y)) != 1 or not found or not (carriers or MARKER in y.shape):
                return None
            inner[id(y)] = found
    whole = all(id(y) in inner and MARKER in y.shape for y in trace.outputs)
    return tuple(_marked(y)[0] for y in trace.outputs) if whole else None


def _keeps_apart(step: Step, carriers: list[Tensor]) -> bool:
    """Return whether a step computes each slice of the marked axis alone. `carriers` are its inputs with that axis."""
    name, arguments = step.name, step.arguments
    if not carriers:  # the axis appears from nowhere, so its slices have to be equal
        return name in _FILLS
    if name in _LOOKUPS:
        return all(x is not next(iter(arguments.values())) for x in carriers)
    if name in _RESHAPES | _REORDERS | _FILLS | {"stack"} or torch.Tag.pointwise in step.primitive.tags:
        return True
    if name == "slice" and not arguments["start"] and (arguments["end"] or 0) > 2**62 and arguments["step"] == 1:
        return True
    dims = tree_leaves(arguments.get("dim", arguments.get("dims")))
    if name not in _KEEP_APART or (name in ("roll", "squeeze") and dims in ([], [None])):
        return False
    return all(dim is None or dim % x.dim() not in _marked(x) for x in carriers for dim in dims)


def _inner_of(y: Tensor, step: Step, x: Tensor, inner: int) -> int | None:
    """Return how many elements of y's marked axis lie in one slice, or None if a reshape splits that axis."""
    if step.name not in _RESHAPES or not _marked(y):
        return inner
    stride = inner * math.prod(x.shape[_marked(x)[0] + 1 :])
    axis = _marked(y)[0]
    found, rest = divmod(stride, math.prod(y.shape[axis + 1 :]) or 1)
    return None if rest or not found or y.shape[axis] % (found * MARKER) else found
