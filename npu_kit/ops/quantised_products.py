"""Matrix products of quantised operands. Both operands hold a row for each output row or column, as `linear`'s do."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from npu_kit.budget.marks import stored
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.ops.formats import FORMATS, count_of, quantised, scales_of, spread
from npu_kit.ops.op import Formula, Input, Inputs, Option, Options, Plain, Shape, initial_weights, one_of

_GROUP = Option(0, (32, 128), NonNegativeInt, is_complete=True)  # along the summed axis; 0 is all of it


def _exact_product(x: Tensor, weight: Tensor) -> Tensor:
    return (
        x.float() @ weight.float().T
        if x.is_floating_point()
        else torch._int_mm(x.contiguous(), weight.contiguous().T).float()
    )


def quant_matmul(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, bias: Tensor | None = None, group_size: int = 0
) -> Tensor:
    """Multiply two quantised matrices group by group, scale each group's product, and add the products up."""
    groups = zip(*(each.split(group_size or x.shape[1], 1) for each in (x, weight)), strict=True)
    parts = [
        _exact_product(*pair) * x_scale[:, at, None] * weight_scale[:, at].float() for at, pair in enumerate(groups)
    ]
    y = parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)
    return (y if bias is None else y + bias.float()).to(weight_scale.dtype)


def weight_quant_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int = 0,
) -> Tensor:
    """Multiply `x` by an int8 or int4 weight, which stands for (weight + offset) * scale.

    Kernels form that weight in x's dtype, with a rounding after the sum and one after the product.
    """
    levels, each = FORMATS["int4" if weight.dtype is torch.uint8 else "int8"].decode(weight), x.shape[1]
    levels = levels if offset is None else stored(levels + spread(offset, group_size, each).float())
    y = x.float() @ stored(levels * spread(scale, group_size, each).float()).T
    return (y if bias is None else y + bias.float()).to(x.dtype)


def _with(formula: Formula, position: int, change: Formula) -> Formula:
    return lambda *xs, **options: formula(*(change(x) if at == position else x for at, x in enumerate(xs)), **options)


def _misread_scales(formula: Formula, position: int, name: str) -> dict[str, Formula]:
    changes = {
        f"takes every group's {name} from the first group": lambda s: s[:, :1].expand(s.shape),
        f"takes each group's {name} from the block before it": lambda s: s.roll(1, 1),
        f"takes each group's {name} from the block after it": lambda s: s.roll(-1, 1),
        f"uses the first row's {name} for every row, as if there were one for the tensor": lambda s: s[:1].expand(
            s.shape
        ),
    }
    return {claim: _with(formula, position, change) for claim, change in changes.items()}


def _operand(name: str, shape: Shape, values: str, settings: Options, element: str) -> tuple[Input, Input]:
    """Describe a quantised operand as two inputs: its values and their scales."""
    kind, is_x, size = FORMATS[element], name == "x", settings["group_size"]
    source, per_tensor = (
        Input(name, shape, "data" if is_x else "weight", values, dtype=torch.float32),
        settings.get("scales") == "tensor",
    )
    how: dict[str, Any] = {"element": kind, "size": size, "per_tensor": per_tensor}
    scales = (1 if per_tensor else shape[0], count_of(shape[1], size))
    return (
        Input(
            name,
            (shape[0], shape[1] // kind.per_byte),
            source.role,
            dtype=kind.storage,
            derived=(source, partial(quantised, **how)),
        ),
        Input(
            f"{name}_scale",
            scales,
            "given",
            dtype=torch.float32 if is_x else None,
            derived=(source, partial(scales_of, **how)),
        ),
    )


class QuantisedProduct(Plain):
    def expect_scales(self, name: str, scales: Tensor | None, rows: int, width: int, size: int) -> None:
        self.expect(scales is not None, f"{name} is missing")
        assert scales is not None
        groups, own = count_of(width, size), tuple(scales.shape)
        wanted = (
            f"({rows} or 1, {groups}): a row for each of the operand's, and a column for each group of {size or width}"
        )
        self.expect(own in ((rows, groups), (1, groups)), f"{name} must be {wanted}; not {own}")
        self.expect_dtype(name, scales, *DTYPES.values())

    def unquantised(self, inputs: Inputs, options: Options, outputs: Inputs, drawn: Mapping[str, Tensor]) -> Any:
        if not drawn or (self.name == "weight_quant_matmul" and inputs[3] is not None and inputs[3].any()):
            return None
        full = drawn.get("x", inputs[0]).float() @ drawn["weight"].T
        return outputs[0], full if inputs[4] is None else full + inputs[4]


class QuantMatmul(QuantisedProduct):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "tokens, width")
        self.expect(settings["scales"] != "tensor" or not settings["group_size"], "scales=tensor has no groups")
        columns, element = settings["out_features"], settings["element"]
        x = _operand("x", shape, "normal(0, 1)", settings, element)
        weight = _operand("weight", (columns, shape[1]), "normal(0, 1)", settings, element)
        return [x[0], weight[0], x[1], weight[1], Input("bias", (columns,), "bias", optional=True)]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, weight, x_scale, weight_scale, bias = inputs
        self.expect(x.dim() == 2 and weight is not None and weight.dim() == 2, "x and weight must be matrices")
        self.expect(x.numel() and weight.numel(), "x and weight may not be empty")
        self.expect_shape("weight", weight, (len(weight), x.shape[1]))
        self.expect_dtype("x", x, *(FORMATS[name].storage for name in ("int8", "e4m3", "e5m2")))
        self.expect_dtype(
            "weight", weight, *([x.dtype] if x.dtype is torch.int8 else [torch.float8_e4m3fn, torch.float8_e5m2])
        )
        self.expect_scales("x_scale", x_scale, *x.shape, options["group_size"])  # type: ignore[call-arg]
        self.expect_scales("weight_scale", weight_scale, *weight.shape, options["group_size"])  # type: ignore[call-arg]
        self.expect_shape("bias", bias, (len(weight),), optional=True)
        return [(len(x), len(weight))]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[3].dtype]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((None, 0, None, 0, 0), (1,)), Axis((0, None, 0, None, None), (0,))]

    def steps(self, inputs: Inputs, options: Options) -> int:
        return max(1, count_of(inputs[0].shape[1], options["group_size"]) // 8)


class WeightQuantMatmul(QuantisedProduct):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "tokens, width")
        columns, element = settings["out_features"], settings["element"]
        self.expect(
            shape[1] % FORMATS[element].per_byte == 0, f"two values share a byte, so the width cannot be {shape[1]}"
        )
        weight, scale = _operand("weight", (columns, shape[1]), initial_weights(shape[1]), settings, element)
        scale = Input("scale", scale.shape, "given", derived=scale.derived)
        offset = Input(
            "offset",
            scale.shape,
            "given",
            "constant(0)" if settings["offsets"] == "zero" else "integers(-3, 3)",
            optional=True,
        )
        return [Input("x", shape), weight, scale, offset, Input("bias", (columns,), "bias", optional=True)]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, weight, scale, offset, bias = inputs
        self.expect(x.dim() == 2 and weight is not None and weight.dim() == 2, "x and weight must be matrices")
        self.expect(x.shape[1] and weight.numel(), "only the tokens may be none")
        self.expect_dtype("x", x, *DTYPES.values())
        self.expect_dtype("weight", weight, torch.int8, torch.uint8)
        width = weight.shape[1] * (2 if weight.dtype is torch.uint8 else 1)
        self.expect(
            width == x.shape[1],
            f"x has {x.shape[1]} columns, but weight holds {width} in a row (uint8 holds two in each)",
        )
        self.expect_scales("scale", scale, len(weight), width, options["group_size"])
        self.expect_shape("offset", offset, scale.shape, optional=True)
        self.expect_shape("bias", bias, (len(weight),), optional=True)
        return [(len(x), len(weight))]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[0].dtype]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((None, 0, 0, 0, 0), (1,)), Axis((0, None, None, None, None), (0,))]


_COLUMNS = Option(48, (1, 64), PositiveInt)
OPS = (
    QuantMatmul(
        "quant_matmul",
        quant_matmul,
        shape=(32, 256),
        any_output_dtype=True,
        input_names=("x", "weight", "x_scale", "weight_scale", "bias"),
        options={"group_size": _GROUP},
        sizes={"out_features": _COLUMNS, "element": one_of("int8", "e4m3", "e5m2"), "scales": one_of("row", "tensor")},
        backward_grade=None,
        rivals={
            **_misread_scales(quant_matmul, 2, "x_scale"),
            **_misread_scales(quant_matmul, 3, "weight_scale"),
            "has the scales on the wrong axis: x_scale on the columns, and weight_scale on the rows": (
                lambda x, w, of_x, of_w, bias, **options: quant_matmul(x, w, of_w, of_x, bias, **options)
            ),
            "adds the bias before it scales": lambda x, w, of_x, of_w, bias, **options: (
                quant_matmul(x, w, of_x, of_w, **options) + bias * of_x[:, :1] * of_w[:, 0]
            ),
        },
        hard_cases=(
            {"shape": (48, 128), "values": "magnitudes(0.01, 100)"},
            {"shape": (2, 14336), "out_features": 3, "values": {"all": "uniform(0.9, 1)"}},
            {"shape": (8, 300), "group_size": 128, "values": {"all": "magnitudes(0.001, 10)"}},
        ),
    ),
    WeightQuantMatmul(
        "weight_quant_matmul",
        weight_quant_matmul,
        shape=(32, 256),
        input_names=("x", "weight", "scale", "offset", "bias"),
        options={"group_size": _GROUP},
        sizes={"out_features": _COLUMNS, "element": one_of("int8", "int4"), "offsets": one_of("zero", "drawn")},
        grade="stepwise",
        marks_only=True,
        backward_grade=None,
        rivals={
            **_misread_scales(weight_quant_matmul, 2, "scale"),
            "has the two nibbles of a byte swapped": _with(weight_quant_matmul, 1, lambda w: w >> 4 | w << 4),
            "subtracts the offset instead of adding it": _with(weight_quant_matmul, 3, torch.neg),
        },
        hard_cases=({"shape": (8, 300), "group_size": 128, "element": "int4", "offsets": "drawn"},),
    ),
)
