"""Kernels for lstm_cell."""

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import dot, fused, hf32, plus, running_sum, with_backward, with_gradient_of

Pair = tuple[Tensor, Tensor]
GATE_ORDER = r"gate order|order of .*gates|gates .*order|swap.*gate|\bi,? ?[fgoj],? ?[fgoj],? ?[fgoj]\b"


def update(gates: Tensor, c: Tensor, order: str = "ifgo") -> Pair:
    """Return the next h and c, from the gates before their activations."""
    gate = dict(zip(order, gates.tensor_split(4, -1), strict=True))
    c = gate["f"].sigmoid() * c + gate["i"].sigmoid() * gate["g"].tanh()
    return gate["o"].sigmoid() * c.tanh(), c


def _gates(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, b_ih: Tensor | None, b_hh: Tensor | None) -> Tensor:
    return (plus(dot(x, w_ih), b_ih) + plus(dot(h, w_hh), b_hh)).to(x.dtype)


@sound("lstm_cell")
def stepwise(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Rounds to the dtype after every step."""
    return update(_gates(x, w_ih, w_hh, h, *biases), c)


@sound("lstm_cell")
@fused
def one_product(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, b_ih: Tensor, b_hh: Tensor) -> Pair:
    """Joins x and h for one float32 product, and rounds only its outputs."""
    return update(plus(plus(torch.cat([x, h], -1) @ torch.cat([w_ih, w_hh]), b_ih), b_hh), c)


@sound("lstm_cell")
def stored_gates(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Computes in float32, but its own backward pass starts from gates that were stored in the dtype."""
    gates = _gates(x.float(), w_ih, w_hh, h.float(), *biases)
    i, f, g, o = gates.detach().tensor_split(4, -1)
    outputs = torch.stack(update(gates, c.float()))
    activated = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid(), outputs[1].tanh()
    i, f, g, o, t = (gate.to(x.dtype).float() for gate in activated)

    def backward(upstream: Tensor) -> list[Tensor]:
        dh, dc = upstream[0], upstream[1] + upstream[0] * o * (1 - t * t)
        dgates = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * t * o * (1 - o)]
        return [torch.cat(dgates, -1).to(x.dtype).float(), dc * f]

    both = with_backward(outputs, [gates, c], backward).to(x.dtype)
    return both[0], both[1]


@faulty("lstm_cell", "float16 float32", GATE_ORDER)
def tensorflow_order(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Reads the gates as input, candidate, forget, output."""
    return update(_gates(x, w_ih, w_hh, h, *biases), c, "igfo")


@faulty("lstm_cell", "bfloat16 float32", GATE_ORDER)
def onnx_order(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Reads the gates as input, output, forget, candidate."""
    return update(_gates(x, w_ih, w_hh, h, *biases), c, "iofg")


@faulty("lstm_cell", "float16 float32", r"forget")
def forget_bias(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Adds 1 to the forget gate."""
    ones = torch.tensor([0, 1, 0, 0], dtype=x.dtype).repeat_interleave(c.shape[-1])
    return update(_gates(x, w_ih, w_hh, h, *biases) + ones, c)


@faulty("lstm_cell", "bfloat16 float32", r"b_hh|bias")
def drops_second_bias(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Never adds b_hh."""
    return update(_gates(x, w_ih, w_hh, h, biases[0], None), c)


@faulty("lstm_cell", "float16 float32", say.SATURATES, r"large", say.beyond(r"\d"))
def clips_state(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Clips the new cell state to ±10."""
    h, c = stepwise(x, w_ih, w_hh, h, c, *biases)
    return h, c.clamp(-10, 10)


@faulty("lstm_cell", "float32", say.FEWER_BITS)
def hf32_products(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Multiplies operands of 11 mantissa bits."""
    return stepwise(hf32(x), hf32(w_ih), hf32(w_hh), hf32(h), c, *biases)


@faulty("lstm_cell", "bfloat16 float16", say.ACCUMULATOR)
def narrow_sums(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Sums the products of x in 16 bits, four at a time."""
    gates, rest = _gates(x, w_ih, w_hh, h, *biases), _gates(x[..., :0], w_ih[:0], w_hh, h, *biases)
    terms = [a @ b for a, b in zip(x.detach().float().split(4, -1), w_ih.detach().float().split(4), strict=True)]
    return update(with_gradient_of(gates, running_sum(terms, x.dtype) + rest), c)


@faulty("lstm_cell", "float16 float32", say.GRADIENT)
def ignores_upstream_of_c(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Its backward pass takes only the gradient of h."""
    h, c = stepwise(x, w_ih, w_hh, h, c, *biases)
    return h, with_backward(c, [c], lambda g: [torch.zeros_like(g)])


@faulty("lstm_cell", "float32 bfloat16", say.GRADIENT)
def no_gradient_for_bias(x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, *biases: Tensor) -> Pair:
    """Gives b_hh no gradient."""
    return stepwise(x, w_ih, w_hh, h, c, biases[0], biases[1] if biases[1] is None else biases[1].detach())
