"""The ops lstm_cell, gru and lstm."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from npu_kit.budget.estimate import EPS32
from npu_kit.budget.marks import slack
from npu_kit.budget.reference import Axis
from npu_kit.ops.activations import gate
from npu_kit.ops.op import Formula, Input, Inputs, Op, Option, Options, Shape, Term, initial_weights, terms

_GATES = {
    1: Term("gate unit", ("reset gate", "update gate", "new gate")),
    2: Term("gate unit", ("input gate", "forget gate", "cell gate", "output gate")),
}  # by the number of states
State = tuple[Tensor, ...]
Cell = Callable[..., State]  # (x, state, w_ih, w_hh, b_ih, b_hh), with weights as (inputs, gates)


def _squash(x: Tensor) -> Tensor:
    """Return tanh with an absolute error in its budget, since recurrent kernels often form it as 2·sigmoid(2x) - 1."""
    return slack(torch.tanh(x), EPS32)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight if bias is None else torch.addmm(bias, x, weight)


def _lstm_step(
    x: Tensor, state: State, *weights: Any, order: str = "ifgo", forget_bias: float = 0, stale_output: bool = False
) -> State:
    (h, c), (w_ih, w_hh, b_ih, b_hh) = state, weights
    blocks = dict(zip(order, (_affine(x, w_ih, b_ih) + _affine(h, w_hh, b_hh)).chunk(4, 1), strict=True))
    forget = gate(blocks["f"] + forget_bias if forget_bias else blocks["f"])
    new_c = forget * c + gate(blocks["i"]) * _squash(blocks["g"])
    return gate(blocks["o"]) * _squash(c if stale_output else new_c), new_c


def _gru_step(
    x: Tensor, state: State, *weights: Any, order: str = "rzn", reset: str = "after", keeps_by_z: bool = True
) -> State:
    (h,), (w_ih, w_hh, b_ih, b_hh) = state, weights
    of_x = dict(zip(order, _affine(x, w_ih, b_ih).chunk(3, 1), strict=True))
    of_h = dict(zip(order, _affine(h, w_hh, b_hh).chunk(3, 1), strict=True))
    r, z = gate(of_x["r"] + of_h["r"]), gate(of_x["z"] + of_h["z"])
    if reset == "after":
        recalled = r * of_h["n"]
    else:
        w_n, b_n = w_hh.chunk(3, 1)[2], 0 if b_hh is None else b_hh.chunk(3)[2]
        recalled = ((r * h) @ w_n if reset == "before" else r * (h @ w_n)) + b_n
    n = _squash(of_x["n"] + recalled)
    return ((1 - z) * n + z * h,) if keeps_by_z else (z * n + (1 - z) * h,)


def _without_bias(cell: Cell, dropped: int) -> Cell:
    return lambda x, state, *weights: cell(x, state, *(None if i == dropped else w for i, w in enumerate(weights)))


def _wrong_cells(cell: Cell, order: str, **others: Any) -> dict[str, Cell]:
    orders = ["".join(other) for other in itertools.permutations(order)][1:]
    return {
        **others,
        "drops the hidden bias b_hh": _without_bias(cell, 3),
        "drops the input bias b_ih": _without_bias(cell, 2),
        **{
            f"has the gate order {', '.join(other)} instead of {', '.join(order)}": partial(cell, order=other)
            for other in orders
        },
    }


_WRONG_LSTM = _wrong_cells(
    _lstm_step,
    "ifgo",
    **{
        "adds a forget bias of 1 to the forget gate": partial(_lstm_step, forget_bias=1.0),
        "computes h from the old cell state, not the new one": partial(_lstm_step, stale_output=True),
    },
)
_WRONG_GRU = _wrong_cells(
    _gru_step,
    "rzn",
    **{
        "applies the reset gate before the hidden matmul, not after it": partial(_gru_step, reset="before"),
        "leaves the hidden bias outside the reset gate": partial(_gru_step, reset="without bias"),
        "has the update gate the other way round: z and 1 - z are swapped": partial(_gru_step, keeps_by_z=False),
    },
)


def _single_step(cell: Cell) -> Formula:
    return lambda x, w_ih, w_hh, h, c, b_ih=None, b_hh=None: cell(x, (h, c), w_ih, w_hh, b_ih, b_hh)


class LstmCell(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "batch, inputs")
        (batch, width), hidden = shape, settings["hidden_size"]
        start = initial_weights(hidden)
        return [
            Input("x", shape),
            Input("w_ih", (width, 4 * hidden), "weight", start),
            Input("w_hh", (hidden, 4 * hidden), "weight", start),
            Input("h", (batch, hidden), "state", "uniform(-1, 1)"),
            Input("c", (batch, hidden), "state"),
            Input("b_ih", (4 * hidden,), "bias", start, optional=True),
            Input("b_hh", (4 * hidden,), "bias", start, optional=True),
        ]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, h = inputs[0], inputs[3]
        self.expect(h is not None and h.dim() == 2 and h.shape[1] and x.shape[-1:] != (0,), "h must be (batch, hidden)")
        for wanted, given in zip(self.describe(x.shape, {"hidden_size": h.shape[1]}), inputs, strict=True):
            self.expect_shape(wanted.name, given, wanted.shape, optional=wanted.optional)
        return [tuple(h.shape)] * 2

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((0, None, None, 0, 0, None, None), (0, 0))]

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        if tensor.startswith(("w_", "b_")):
            return terms("input", _GATES[2], rank=rank)
        return terms("sample", "input" if tensor == "x" else "hidden unit", rank=rank)

    def work(self, inputs: Inputs, options: Options) -> int:
        return max(inputs[0].numel(), 4 * inputs[3].numel())


def _layers(
    cell: Cell, states: int, *, pick_state: Callable[[int], int | None] = lambda i: i, flip_back: bool = True
) -> Formula:
    """Return a formula that runs `cell` over whole sequences. `pick_state` and `flip_back` serve to write rivals."""

    def scan(sequence: Sequence[Tensor], state: State, weights: list[Any]) -> tuple[list[Tensor], State]:
        outputs = []
        for x in sequence:
            state = cell(x, state, *weights)
            outputs.append(state[0])
        return outputs, state

    def formula(
        x: Tensor,
        *rest: Tensor,
        num_layers: int = 1,
        bidirectional: bool = False,
        batch_first: bool = False,
        bias: bool = True,
    ) -> State:
        initial = list(zip(*(state.unbind(0) for state in rest[:states]), strict=True))
        flat, time = iter(rest[states:]), int(batch_first)
        final: list[State] = []
        for _ in range(num_layers):
            directions = []
            for step in (1, -1)[: 1 + bidirectional]:
                weights = [next(flat).t(), next(flat).t(), *(next(flat) if bias else None for _ in range(2))]
                chosen = pick_state(len(final))
                start = tuple(map(torch.zeros_like, initial[0])) if chosen is None else initial[chosen]
                outputs, state = scan(x.unbind(time)[::step], start, weights)
                directions.append(torch.stack(outputs[::step] if flip_back else outputs, time))
                final.append(state)
            x = torch.cat(directions, -1)
        return x, *(torch.stack(states) for states in zip(*final, strict=True))

    return formula


class Recurrent(Op):
    @property
    def _states(self) -> tuple[str, ...]:
        return self.input_names[1:]

    def names(self, options: Options) -> tuple[str, ...]:
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if options["bias"] else 2]
        suffixes = ("", "_reverse")[: 1 + options["bidirectional"]]
        layers = range(options["num_layers"])
        return (*self.input_names, *(f"{kind}_l{n}{suffix}" for n in layers for suffix in suffixes for kind in kinds))

    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "batch, steps, inputs" if settings["batch_first"] else "steps, batch, inputs")
        hidden, directions = settings["hidden_size"], 1 + settings["bidirectional"]
        rows, start = (2 + len(self._states)) * hidden, initial_weights(hidden)
        state = (settings["num_layers"] * directions, shape[1 - settings["batch_first"]], hidden)
        inputs = [Input("x", shape), *(Input(name, state, "state", "uniform(-1, 1)") for name in self._states)]
        for name in self.names(settings)[len(inputs) :]:
            width = hidden if "_hh" in name else shape[2] if "_l0" in name else directions * hidden
            is_bias = name.startswith("bias")
            inputs.append(
                Input(name, (rows,), "bias", start) if is_bias else Input(name, (rows, width), "weight", start)
            )
        return inputs

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, h0 = inputs[:2]
        self.expect(h0 is not None and h0.dim() == 3 and h0.shape[2], "h0 must be (layers × directions, batch, hidden)")
        for wanted, given in zip(self.describe(x.shape, {**options, "hidden_size": h0.shape[2]}), inputs, strict=True):
            self.expect_shape(wanted.name, given, wanted.shape)
        self.expect(x.shape[options["batch_first"]] and x.shape[2], "a sequence needs a step, and a step an input")
        y = (*x.shape[:2], h0.shape[2] * (1 + options["bidirectional"]))
        return [y, *[tuple(h0.shape)] * len(self._states)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        places = (1 - options["batch_first"], *[1] * len(self._states))
        return [Axis((*places, *[None] * (len(inputs) - len(places))), places)]

    def work(self, inputs: Inputs, options: Options) -> int:
        return inputs[1].shape[1] * max(inputs[0].shape[2], 4 * inputs[1].shape[2])

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        if tensor.startswith(("weight", "bias")):
            return terms(*(_GATES[len(self._states)], "input")[:rank], rank=rank)
        if tensor not in ("x", "y"):
            return terms("layer and direction", "sample", "hidden unit", rank=rank)
        ways = ("forward direction", "reverse direction") if options["bidirectional"] and tensor == "y" else ()
        leading = ("time step", "sample")[:: -1 if options["batch_first"] else 1]
        return terms(*leading, Term("input" if tensor == "x" else "hidden unit", ways), rank=rank)

    def steps(self, inputs: Inputs, options: Options) -> int:
        return inputs[0].shape[options["batch_first"]] * inputs[1].shape[0]


_HIDDEN = {"hidden_size": Option(32, kind=PositiveInt)}
_SATURATING = ({"values": {"bias": "uniform(-12, 12)"}}, {"values": {"bias": "uniform(-100, 100)"}})


def _sequence_op(name: str, cell: Cell, states: tuple[str, ...], wrong_cells: dict[str, Cell]) -> Recurrent:
    layers = partial(_layers, states=len(states))
    return Recurrent(
        name,
        layers(cell),
        shape=(16, 4, 24),
        input_names=("x", *states),
        output_names=("y", *(state.replace("0", "_n") for state in states)),
        options={
            "num_layers": Option(1, (2, 3), PositiveInt),
            "bidirectional": Option(False, (True,)),
            "batch_first": Option(False, (True,)),
            "bias": Option(True, (False,)),
        },
        sizes=_HIDDEN,
        grade="stepwise",
        backward_grade="stepwise",
        rivals={
            "ignores the initial state, and starts from zeros": layers(cell, pick_state=lambda i: None),
            "starts every layer and direction from the first slice of the initial state": layers(
                cell, pick_state=lambda i: 0
            ),
            "does not flip the reverse direction's outputs back in time": layers(cell, flip_back=False),
            **{claim: layers(wrong) for claim, wrong in wrong_cells.items()},
        },
        hard_cases=_SATURATING,
        time_axis=lambda options: int(options["batch_first"]),
    )


OPS = (
    LstmCell(
        "lstm_cell",
        _single_step(_lstm_step),
        shape=(16, 24),
        input_names=("x", "w_ih", "w_hh", "h", "c", "b_ih", "b_hh"),
        output_names=("h", "c"),
        sizes=_HIDDEN,
        grade="stepwise",
        backward_grade="stepwise",
        rivals={claim: _single_step(wrong) for claim, wrong in _WRONG_LSTM.items()},
        hard_cases=_SATURATING,
    ),
    _sequence_op("gru", _gru_step, ("h0",), _WRONG_GRU),
    _sequence_op("lstm", _lstm_step, ("h0", "c0"), _WRONG_LSTM),
)
