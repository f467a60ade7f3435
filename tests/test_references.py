"""The true values: against mpmath where float64 kernels go wrong, and against torch's float64 kernels elsewhere."""

import itertools

import mpmath as mp
import pytest
import torch
from core_helpers import drawn, run, truth_of

from npu_kit.cases.calls import given_call
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.errors import BadInput
from npu_kit.ops import CATALOGUE

POINTS = [-80, -30, -17, -9, -5.5, -1, -1e-3, -1e-20, 1e-20, 1e-3, 0.5, 3, 9, 17, 19.5, 20.5, 30, 80]


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(120):  # tanh's slope at 80 is 1e-69 of its value
        yield


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def gelu(x):
    return x * mp.ncdf(x)


def gelu_tanh(x):
    return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def dot(a, b):
    return mp.fsum(p * q for p, q in zip(a, b, strict=True))


def softmax(x):
    return [mp.exp(v) / mp.fsum(map(mp.exp, x)) for v in x]


def norm(x, eps, centre):
    x = [v - centre * mp.fsum(x) / len(x) for v in x]
    return [v / mp.sqrt(dot(x, x) / len(x) + eps) for v in x]


def lstm(x, w_ih, w_hh, h, c):
    i, f, g, o = (x[0] * p + h[0] * q for p, q in zip(w_ih, w_hh, strict=True))
    cell = sigmoid(f) * c[0] + sigmoid(i) * mp.tanh(g)
    return [sigmoid(o) * mp.tanh(cell), cell]


def lstm_layer(x, h, c, w_ih, w_hh):
    new_h, new_c = lstm(x, w_ih, w_hh, h, c)
    return [new_h, new_h, new_c]


def gru(x, h, w_ih, w_hh):
    r, z = (sigmoid(x[0] * w_ih[k] + h[0] * w_hh[k]) for k in (0, 1))
    return [(1 - z) * mp.tanh(x[0] * w_ih[2] + r * h[0] * w_hh[2]) + z * h[0]] * 2


def assert_agrees(op, inputs, exact, options):
    """`exact` maps each floating-point input, as a flat list, to all the outputs as one flat list."""
    tensors = [x if x is None or isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float32) for x in inputs]
    shapes = given_call(op, tensors, options).output_shapes
    upstream = [torch.linspace(1, 2, torch.Size(shape).numel()).view(shape) for shape in shapes]
    values, _ = truth_of(given_call(op, tensors, options, upstream))
    floats = [x for x in tensors if x is not None and x.is_floating_point()]
    point, weights = [[mp.mpf(v) for v in x.flatten().tolist()] for x in floats], flat(upstream)

    def slope(which, at):
        def moved(step):
            return exact(*([v + step * ((i, j) == (which, at)) for j, v in enumerate(x)] for i, x in enumerate(point)))

        step = mp.mpf(10) ** -40
        return dot(
            weights, [(above - below) / (2 * step) for above, below in zip(moved(step), moved(-step), strict=True)]
        )

    wanted = [*exact(*point), *(slope(i, j) for i, x in enumerate(point) for j in range(len(x)))]
    assert flat(values) == pytest.approx([float(v) for v in wanted], rel=1e-10, abs=1e-300)


def flat(tensors):
    return [v for x in tensors if x is not None for v in x.flatten().tolist()]


@pytest.mark.parametrize(
    ("op", "options", "exact"),
    [
        ("relu", {}, lambda x: max(x, 0)),
        ("gelu", {}, gelu),
        ("gelu", {"approximate": "tanh"}, gelu_tanh),
        ("silu", {}, lambda x: x * sigmoid(x)),
        ("fast_gelu", {}, lambda x: x * sigmoid(mp.mpf("1.702") * x)),
        ("sigmoid", {}, sigmoid),
        ("tanh", {}, mp.tanh),
        ("exp", {}, mp.exp),
        ("softplus", {}, softplus),
        ("mish", {}, lambda x: x * mp.tanh(softplus(x))),
    ],
)
def test_activations_keep_their_relative_accuracy_in_the_tails(op, options, exact):
    assert_agrees(op, [POINTS], lambda xs: [exact(x) for x in xs], options)


def test_gelu_where_torchs_float64_kernel_gives_zero():
    (y, _), _ = truth_of(given_call("gelu", [torch.tensor([-5.5, -9])], {}))
    assert y.tolist() == pytest.approx([-1.044e-7, -1.016e-18], rel=1e-3, abs=0)


PAIRS = [-9, 25, 1e-10, -30, -9, -30, 1e-10, 25]
OFFSET = [40000, 40001, 40002, 40003.5]
HARD = {
    "log": ([[1e-30, 1 - 2**-24, 1 + 2**-23, 3e30]], lambda x: [mp.log(v) for v in x], {}),
    "glu": ([PAIRS], lambda x: [a * sigmoid(b) for a, b in zip(x[:4], x[4:], strict=True)], {}),
    "swiglu": ([PAIRS], lambda x: [a * sigmoid(a) * b for a, b in zip(x[:4], x[4:], strict=True)], {}),
    "geglu": ([PAIRS], lambda x: [a * gelu(b) for a, b in zip(x[:4], x[4:], strict=True)], {"approximate": "none"}),
    "softmax": ([[1000, 999, 980, 950]], softmax, {}),
    "log_softmax": ([[-1000, -1001, -1050, -2000]], lambda x: [mp.log(p) for p in softmax(x)], {}),
    "sum": ([[2**24, 1, -(2**24), 2**-10]], lambda x: [mp.fsum(x)], {}),
    "mean": ([[2**24, 1, -(2**24), 2**-10]], lambda x: [mp.fsum(x) / 4], {}),
    "layer_norm": ([OFFSET], lambda x: norm(x, 1e-5, centre=True), {}),
    "rms_norm": ([[1e18, -3e18, 1e10]], lambda x: norm(x, 1e-6, centre=False), {}),
    "add_rms_norm": (
        [[1000, 1e-4, -3e-4], [-1000, 1e-5, 0]],
        lambda x, r: [*norm(s := [a + b for a, b in zip(x, r, strict=True)], 1e-6, centre=False), *s],
        {},
    ),
    "linear": ([[4097, 4096], [[4095, -4096]], [1e-3]], lambda x, w, b: [dot(x, w) + b[0]], {}),
    "matmul": ([[[4097, 4096]], [[4095], [-4096]]], lambda a, b: [dot(a, b)], {}),
    "conv2d": ([[[[[4097, 4096]]]], [[[[4095, -4096]]]]], lambda x, w: [dot(x, w)], {}),
    "rotary": (
        [[4097, 4096], [4095, 1], [4096, -1]],
        lambda x, c, s: [x[0] * c[0] - x[1] * s[0], x[1] * c[1] + x[0] * s[1]],
        {},
    ),
    "attention": (
        [[[[[100]]]], [[[[10], [9.99], [9]]]], [[[[1], [-3], [1e30]]]]],
        lambda q, k, v: [dot(softmax([q[0] * key for key in k]), v)],
        {},
    ),
    "cross_entropy": ([[[-500, 300, 299]], torch.tensor([0])], lambda x: [-mp.log(softmax(x)[0])], {}),
    "lstm_cell": ([[[1]], [[-40, 25, 20, -30]], [[1, 2, 3, 4]], [[0.5]], [[18]]], lstm, {}),
    "lstm": (
        [[[[1]]], [[[0.5]]], [[[18]]], [[-40], [25], [20], [-30]], [[1], [2], [3], [4]]],
        lstm_layer,
        {"bias": False},
    ),
    "gru": ([[[[1]]], [[[0.5]]], [[-30], [-25], [3]], [[1], [2], [3]]], gru, {"bias": False}),
}


@pytest.mark.parametrize("op", HARD)
def test_hard_points_agree_with_mpmath(op):
    assert_agrees(op, *HARD[op])


def test_dynamic_quant_rounds_to_nearest_over_127_levels():
    (levels, scale, _), _ = truth_of(given_call("dynamic_quant", [torch.tensor([[254, -127.2, 0.9, 1.1, -254]])], {}))
    assert levels.tolist() == [[127, -64, 0, 1, -127]]
    assert scale.tolist() == [2]


def in_float64(name):
    """torch's kernel, but for the two that cast to float32."""
    if name == "fast_gelu":
        return lambda x: x / (1 + torch.exp(-1.702 * x))
    if name == "dynamic_quant":
        return lambda x: ((x * 127 / x.abs().amax(-1, keepdim=True)).round(), x.abs().amax(-1) / 127)
    return TORCH_KERNELS[name]


def settings_of(op):
    """Each option and size alone, each pair of them, and each optional input absent."""
    single = [{name: value} for name, option in {**op.options, **op.sizes}.items() for value in option.others]
    pairs = [a | b for a, b in itertools.combinations(single, 2) if a.keys() != b.keys()]
    absent = [{"absent": spec.name} for spec in op.describe(op.shape, op.settings({})) if spec.optional]
    return [{}, *single, *pairs, *absent]


SMALL = {"conv2d": (2, 6, 7, 8), "attention": (2, 4, 5, 8), "rotary": (2, 2, 5, 8), "gru": (2, 3, 4), "lstm": (2, 3, 4)}


@pytest.mark.parametrize("name", TORCH_KERNELS)  # torch has none of the others. The zoo's sound kernels vouch for them
def test_ordinary_points_agree_with_torch_in_float64(name):
    op, compared = CATALOGUE[name], 0
    for settings in settings_of(op):
        try:
            call = drawn(name, shape=SMALL.get(name, (6, 10)), **settings)
        except BadInput:
            continue
        outputs, grads = run(in_float64(name), call, torch.float64)
        for got, want in zip(truth_of(call)[0], outputs + grads, strict=True):
            assert (got is None) == (want is None), settings
            if want is not None and want.isfinite().all():  # a mean over no rows is not defined
                torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-11, msg=lambda m, s=settings: f"{s}: {m}")
                compared += 1
    assert compared >= len(settings_of(op))
