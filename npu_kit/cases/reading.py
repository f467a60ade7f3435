"""Run a reference once, and note what it does with each argument.

An audit takes its hard values from this, as a fuzzer takes its dictionary from the program under test. It also shows
when made-up arguments break a rule that the example keeps, so that a sound kernel may rely on that rule.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_kit.budget.interpreter import is_random
from npu_kit.core.records import Call
from npu_kit.ops.own.outline import OnTheCpu, operands_in
from npu_kit.ops.own.parameters import ABSENT, GIVEN

# A constant is itself on one side of a comparison. The other side lies above it (1), below it (-1) or anywhere (0).
_COMPARISONS = {"gt": 1, "le": 1, "ge": -1, "lt": -1, "eq": 0, "ne": 0}
_CLAMPS = {"clamp": (-1, 1), "hardtanh": (-1, 1), "clamp_min": (-1,), "clamp_max": (1,)}
_MOVES = {"to_copy", "clone", "unsafe_view", "index", "gather", "index_select", "masked_select", "where", "masked_fill"}
_MOVES |= {"repeat", "cat", "stack", "flip", "constant_pad_nd", *_CLAMPS}
_EXTENTS = {
    "local_scalar_dense",
    "repeat_interleave",
    "bincount",
    "searchsorted",
    "bucketize",
    "segment_reduce",
    "sort",
}
_EXTENTS |= {"embedding_bag", "embedding_bag_forward_only", "pack_padded_sequence", "unique2", "unique_consecutive"}
_MASKED = -1e3  # a score below this has been masked
REFUSED, TOO_LONG = "the reference raises", "too many steps"


@dataclass
class Use:
    """What a reference does with one argument."""

    constants: set[tuple[Any, int]] = field(default_factory=set)  # that it is compared with, each with its other side
    bounds: set[tuple[int, int]] = field(default_factory=set)  # an axis's length, and the largest value minus that
    is_read: bool = False
    is_number: bool = False  # it takes part in arithmetic
    is_extent: bool = False  # it says where or how far to read, as a length or an offset does
    is_hidden: bool = False  # its values leave torch, so nothing is known of their use


@dataclass
class Reading:
    """All that was noted in one run. `uses` holds tensors, and `compared` holds options."""

    uses: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    compared: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    steps: list[str] = field(default_factory=list)  # each primitive, with the numbers that it was given
    outputs: list[Tensor] = field(default_factory=list)
    hazards: set[Any] = field(default_factory=set)  # indices and lengths that break a rule, such as to be distinct
    undefined: set[str] = field(default_factory=set)  # signs that the results have no meaning


@torch.inference_mode(False)
@torch.no_grad()
def read(call: Call, most_steps: float = math.inf) -> Reading:
    """Run the call's formula on the CPU, and return what it did with the arguments. Nothing that it does is raised."""
    found, inputs = Reading(), [x if x is None else x.clone() for x in call.inputs]
    options = {name: option.default for name, option in call.op.options.items()} | call.options
    steps = _Steps(found, dict(zip(call.names, inputs, strict=True)), most_steps)
    python = _Python(steps, {value for value in options.values() if type(value) is int})
    for name, value in options.items():
        if type(value) in (int, float, str) and value not in (ABSENT, GIVEN):
            options[name] = _spy(type(value), [found.compared[name]])(value)
    eager, plain = torch.compiler.set_stance("force_eager"), torch.autocast("cpu", enabled=False)
    with (
        eager,
        plain,
        torch.random.fork_rng([]),
        sdpa_kernel(SDPBackend.MATH),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        try:
            with python, steps:
                found.outputs = [y for y in tree_leaves(call.op.formula(*inputs, **options)) if isinstance(y, Tensor)]
        except Exception:
            found.hazards.add(TOO_LONG if len(found.steps) > most_steps else REFUSED)
    floats = [y for y in found.outputs if y.is_floating_point() and not y.float().isfinite().all()]
    signs = {
        "NaN": any(y.float().isnan().any() for y in floats),
        "Inf": any(y.float().isinf().any() for y in floats) and not any("inf" in step for step in found.steps),
        "empty": not all(y.numel() for y in found.outputs),
        "a warning": bool(said),
    }
    found.undefined |= {sign for sign, is_there in signs.items() if is_there}
    for name, x in zip(call.names, call.inputs, strict=True):
        if x is not None and x.numel() and not x.is_floating_point():
            _bound_by_loops(
                found.uses[name], x, python.reached, any(y is not None and y.shape[:1] == (1,) for y in inputs)
            )
    return found


def _bound_by_loops(use: Use, x: Tensor, reached: dict[tuple[int, int], set[int]], may_be_one: bool) -> None:
    """Add the bounds that only a Python loop shows: every value indexes or slices one axis, or is one of 0, 1, 2...

    `may_be_one` says that a loop could have had a single round.
    """
    values = set(x.long().unique().tolist())
    if fitting := [
        bound
        for bound, seen in reached.items()
        if use.is_extent and max(values) > 0 and all(v <= 0 or v in seen for v in values)
    ]:
        use.bounds.add(min(fitting, key=lambda bound: len(reached[bound])))
    if (kinds := next(n for n in count() if (n, 0) not in use.constants)) > max(not may_be_one, *values):
        use.bounds.add((kinds, -1))
        use.constants -= {(n, 0) for n in range(kinds)}


def _spy(kind: type, uses: list[Use], highest: float = math.inf) -> type:
    """Return a subclass of `kind` whose instances note the constants, up to `highest`, that they are compared with."""

    def noting(name: str) -> Any:
        def compare(self: Any, other: Any) -> Any:
            is_alike = type(other) is str if kind is str else type(other) in (int, float) and other <= highest
            for use in uses if is_alike else ():
                use.constants.add((other, _COMPARISONS[name]))
            return getattr(kind, f"__{name}__")(self, other)

        return compare

    return type(kind.__name__, (kind,), {f"__{n}__": noting(n) for n in _COMPARISONS} | {"__hash__": kind.__hash__})


class _Steps(OnTheCpu):
    """Follows the arguments through each primitive."""

    def __init__(self, found: Reading, inputs: dict[str, Tensor | None], most_steps: float) -> None:
        super().__init__()
        self._most_steps = most_steps
        self.found, self.read_out, self.written = found, set[int](), dict[Any, Tensor]()
        # By `id`: a tensor, and the arguments that it comes from. Each has the number that was added to its values, or
        # None if more was done to them.
        self._origins: dict[int, tuple[Tensor, dict[str, Any]]] = {
            id(x): (x, {name: 0}) for name, x in inputs.items() if x is not None
        }

    def origins(self, x: Any) -> dict[str, Any]:
        return self._origins[id(x)][1] if id(x) in self._origins else {}

    def __torch_dispatch__(self, primitive: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        returned = super().__torch_dispatch__(primitive, types, args, keywords)
        name, found, leaves = (
            primitive.overloadpacket.__name__.strip("_"),
            self.found,
            operands_in([*args, *(keywords or {}).values()]),
        )
        found.steps.append(f"{name}{[x for x in leaves if isinstance(x, int | float | str)]}")
        if len(found.steps) > self._most_steps:
            raise TimeoutError
        if is_random(primitive, args, keywords or {}) or (
            name == "div" and not torch.is_tensor(args[1]) and not args[1]
        ):
            found.undefined.add(name)
        if name.endswith("softmax") and returned.numel():  # a row that is all masked has no meaning, unless it gets one
            returned = returned.masked_fill(args[0].amax(args[1], keepdim=True) < _MASKED, math.nan)
        if name == "copy" and self.read_out and args[0].numel() and args[0].data_ptr() != args[1].data_ptr():
            found.hazards |= (
                {("overwritten", args[0].dim())} if (args[0].data_ptr(), args[0].shape) in self.written else set()
            )
            self.written[args[0].data_ptr(), args[0].shape] = args[0]
        if tracked := [x for x in leaves if self.origins(x)]:
            indices = [(x, length) for x, length in _indices(name, args) if self.origins(x)]
            self._note_indices(name, args, keywords or {}, indices)
            self._note_comparisons(name, args)
            self._pass_on(name, primitive.is_view, args, tracked, [x for x, _ in indices], returned)
        return returned

    def _pass_on(
        self, name: str, is_view: bool, args: Any, tracked: list[Tensor], indices: list[Tensor], returned: Any
    ) -> None:
        """Note which kind of use a primitive makes of its operands, and give its results their origins."""
        is_shift = name in ("add", "sub") and type(args[1]) is int
        shift = (args[1] if name == "add" else -args[1]) if is_shift else 0 if is_view or name in _MOVES else None
        origins: dict[str, Any] = {}
        for x, argument, offset in [(y, *origin) for y in tracked for origin in self.origins(y).items()]:
            use, is_value = self.found.uses[argument], x.dtype is not torch.bool and not any(x is i for i in indices)
            use.is_read, use.is_extent = True, use.is_extent or (name in _EXTENTS and is_value)
            use.is_number |= is_value and shift != 0 and name not in _COMPARISONS
            origins |= {argument: None if None in (offset, shift) else offset + shift} if is_value else {}
        if name == "local_scalar_dense":
            self.read_out.add(returned)
        for y in operands_in([returned]):
            if isinstance(y, Tensor) and y.dtype is not torch.bool:
                kept = {key: n for key, n in origins.items() if n is not None or not y.is_floating_point()}
                if kept or id(y) in self._origins:
                    self._origins[id(y)] = y, kept

    def _note_indices(self, name: str, args: Any, keywords: dict[str, Any], indices: list[tuple[Tensor, int]]) -> None:
        uses = self.found.uses
        for x, length in indices:
            for argument, offset in self.origins(x).items():
                lengths = [n for other, n in indices if self.origins(other).get(argument, 0) is None]
                if offset is not None or len(lengths) > 1:  # the second is a flat index, split by // and %
                    uses[argument].bounds.add((math.prod(lengths), -1) if offset is None else (length, -1 - offset))
                if name.startswith("nll_loss") or (name == "embedding" and args[2:] and args[2] >= 0):
                    uses[argument].constants.add((args[2 if name == "embedding" else 4], 0))
            if (x < 0).any() and not any(uses[argument].constants for argument in self.origins(x)):
                self.found.hazards.add("a negative index")
        if indices and _overwrites_twice(name, args, keywords):
            self.found.hazards.add("overwritten")

    def _note_comparisons(self, name: str, args: Any) -> None:
        pairs = [(args[0], other, side) for other, side in zip(args[1:], _CLAMPS.get(name, ()), strict=False)]
        if name in _COMPARISONS:
            pairs = [(args[0], args[1], _COMPARISONS[name]), (args[1], args[0], -_COMPARISONS[name])]
        for x, other, side in pairs:
            for argument, offset in self.origins(x).items() if other is not None and not self.origins(other) else ():
                use = self.found.uses[argument]
                if not torch.is_tensor(other) or not other.dim():
                    use.constants |= set() if offset is None else {(float(other) - offset, side)}
                elif name in _COMPARISONS and x.numel() and other.numel() and not other.is_floating_point():
                    length, beyond = int(other.max()) + 1, -(side != 1)  # as in arange(length) < x
                    use.is_extent |= bool(side) or offset is None
                    use.bounds |= set() if offset is None else {(length, beyond - offset)}
                    self.found.hazards |= {"beyond a range"} if x.max() > length + beyond else set()


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    """Yield each operand of a primitive that is an index, with the length of the axis that it points into."""
    if name in ("index", "index_put", "index_put_impl"):
        axis = 0
        for x in args[1]:
            is_mask = x is not None and x.dtype is torch.bool
            yield from [(x, args[0].shape[axis])] if x is not None and not is_mask else ()
            axis += x.dim() if is_mask else 1
    elif name.startswith(("gather", "scatter", "index_")):
        yield args[2], args[0].shape[args[1]] if args[0].dim() else 1
    elif name.startswith(("embedding", "nll_loss", "take")):
        yield args[1], args[0].numel() if name == "take" else args[0].shape[name[0] == "n" and args[0].dim() > 1]
    elif name == "bincount" and args[2:]:
        yield args[0], args[2]


def _overwrites_twice(name: str, args: Any, keywords: dict[str, Any]) -> bool:
    """Return whether a primitive stores two values in one place. A kernel may then keep either."""
    shape = [length or 1 for length in args[0].shape]
    if name.startswith("index_put") and not any(args[3:4]):
        return bool((torch.ops.aten.index_put(torch.zeros(shape), args[1], torch.ones(()), True) > 1).any())
    if name == "scatter" and "reduce" not in keywords:
        return bool((torch.zeros(shape).scatter_add(args[1], args[2], torch.ones(args[2].shape)) > 1).any())
    return name == "index_copy" and len(args[2].unique()) < args[2].numel()


class _Python(TorchFunctionMode):
    """Sees what no primitive shows: values that are read out into Python, and the slices that are made with them."""

    def __init__(self, steps: _Steps, numbers: set[int]) -> None:
        self.steps, self.numbers = steps, numbers
        self.reached: dict[tuple[int, int], set[int]] = defaultdict(set)  # indices and slices' ends, by their bound

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        name, returned = getattr(function, "__name__", ""), function(*args, **(keywords or {}))
        if name in ("__getitem__", "__setitem__"):
            self._note_subscript(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        elif name in ("tolist", "item", "numpy", "__array__") and (origins := self.steps.origins(args[0])):
            for use in (self.steps.found.uses[argument] for argument in origins):
                use.is_read, use.is_extent, use.is_hidden = True, True, use.is_hidden or name not in ("tolist", "item")
            if name in ("tolist", "item") and not args[0].is_floating_point() and args[0].dtype is not torch.bool:
                self.steps.read_out |= set(leaves := tree_leaves(returned))
                spy = _spy(int, [self.steps.found.uses[key] for key, offset in origins.items() if offset == 0], 0)
                return tree_map_only(int, spy, returned) if len(leaves) < 4096 else returned
        return returned

    def _note_subscript(self, x: Tensor, subscript: tuple[Any, ...]) -> None:
        parts, read_out = [part for part in subscript if part is not None], self.steps.read_out
        cut = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        for part, length in (
            *zip(parts[:cut], x.shape, strict=False),
            *zip(parts[:cut:-1], x.shape[::-1], strict=False),
        ):
            is_slice = isinstance(part, slice)
            if isinstance(end := part.stop if is_slice else part, int) or (torch.is_tensor(end) and not end.dim()):
                self.reached[length, is_slice - 1].add(end := int(end))
                # Python cuts a slice short in silence. A loop over chunks, which starts at 0, relies on that.
                if end > length and (end in read_out or (end in self.numbers and (part.start is None or part.start))):
                    self.steps.found.hazards.add("a slice beyond its axis")
                if end == -1 and 0 in read_out:  # as x[length - 1] does for a length of 0
                    self.steps.found.hazards.add(("from the end", x.dim(), is_slice))
