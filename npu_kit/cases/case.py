"""A case: the keywords of `check`, which are also a grid's keys and a notebook's parameters."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from npu_kit.cases.allowance import Allowance
from npu_kit.cases.interface import interface_of
from npu_kit.cases.layouts import is_plain
from npu_kit.cases.parsing import (
    HISTORIES,
    LAYOUTS,
    PLAIN_FORMATS,
    Number,
    Word,
    as_word,
    choice,
    lower_keys,
    parse_backward,
    parse_drawn,
    parse_form,
    parse_format,
    parse_kernel,
    parse_names,
    parse_shape,
    per_input,
)
from npu_kit.core.records import UPSTREAM, Call
from npu_kit.dtypes import DTYPES, dtype_name, parse_dtype
from npu_kit.errors import BadInput, unknown
from npu_kit.ops import CATALOGUE, Op, find_op
from npu_kit.ops.importing import import_named, name_of
from npu_kit.ops.op import Input, Require, Shape


class Case(BaseModel):
    """The parsed keywords of one check. Make one with `Case.parse`. docs/grids.md explains each field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: Any
    dtype: Annotated[str, PlainValidator(parse_dtype)] = "float32"
    shape: Annotated[Shape, PlainValidator(parse_shape)]
    values: Annotated[Any, per_input(parse_drawn)] = None
    seed: Annotated[int, Field(ge=0), Number] = 0
    device: Annotated[str, BeforeValidator(lambda value: as_word(str(value)))] = "auto"
    kernel: Annotated[Any, PlainValidator(parse_kernel)] = None
    variant: Annotated[str | None, Word] = None
    backward: Annotated[bool | str, PlainValidator(parse_backward)] = True
    form: Annotated[str, PlainValidator(parse_form)] = "plain"
    format: Annotated[Any, per_input(parse_format)] = None
    layout: Annotated[Any, per_input(choice("layout", (*LAYOUTS, "shared")))] = None
    absent: Annotated[tuple[str, ...], PlainValidator(parse_names)] = ()
    weight_dtype: Annotated[str | None, PlainValidator(lambda v: parse_dtype(v) if as_word(v) else None)] = None
    repeats: Annotated[int, Field(ge=1, le=1000), Number] = 1
    call_history: Annotated[str | None, PlainValidator(choice("call_history", HISTORIES))] = None
    unused_values: Annotated[str | None, PlainValidator(parse_drawn)] = None
    reuses: Annotated[tuple[str, ...], PlainValidator(parse_names)] = ()
    allow: Annotated[Allowance | None, PlainValidator(Allowance.parse)] = None
    require: Annotated[Require | None, Word] = None
    dtypes: Annotated[Literal["reference", "kernel"], Word] = "reference"
    normwise: Annotated[bool, Word] = False
    may_be_zero: Annotated[bool, Word] = False
    hf32: Annotated[bool | None, Word] = None
    prec: Annotated[float, Field(ge=0, allow_inf_nan=False), Number] = 1e-4
    prec16: Annotated[float, Field(ge=0, allow_inf_nan=False), Number] = 1e-3
    settings: dict[str, Any] = {}  # the op's own options and sizes

    @classmethod
    def keys(cls, op: Op) -> list[str]:
        return [*(name for name in cls.model_fields if name != "settings"), *op.options, *op.sizes]

    @classmethod
    def keywords_among(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords of a case that were given to a public function. `arguments` are its `locals()`."""
        return {
            key: value
            for key, value in arguments.items()
            if key in cls.model_fields.keys() - {"op"} and value is not None
        }

    @classmethod
    def parse(cls, op: str | Op, **keywords: Any) -> Case:
        """Parse the keywords. None means the default. Raise `BadInput` for a case that could not run anywhere."""
        case = cls.parse_for_tensors(op, **keywords)
        case._check_inputs()
        return case

    @classmethod
    def parse_for_tensors(cls, op: str | Op, **keywords: Any) -> Case:
        """Parse the keywords of a case whose tensors are given. The sizes that would shape drawn ones need not fit."""
        found = find_op(op)
        given = lower_keys(keywords)
        for name in given:
            if name not in cls.keys(found):
                raise unknown(f"key for {found.name}", name, cls.keys(found))
        # papermill -p sends None as a string. Only an op's own option can mean something by the word.
        given = {
            name: value
            for name, value in given.items()
            if (as_word(value) if name in cls.model_fields else value) is not None
        }
        settings = found.settings({name: given.pop(name) for name in list(given) if name not in cls.model_fields})
        is_listed = CATALOGUE.get(found.name) is found
        named = op.strip() if isinstance(op, str) and ":" in op else found.name if is_listed else found
        try:
            case = cls(op=named, settings=settings, **{"shape": found.shape, "dtype": found.dtype, **given})
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error")
            raise BadInput(cause or f"Bad {first['loc'][0]} {first['input']!r}: {first['msg']}.") from None
        case._check_kernel()
        return case

    @classmethod
    def of_call(cls, op: str | Op, call: Call, **keywords: Any) -> Case:
        """Return the case that describes given tensors. Raise `BadInput` if a keyword contradicts them."""
        first = call.inputs[0]
        dtype = dtype_name(first.dtype if first.dtype in DTYPES.values() else call.dtype)
        given = {key: value for key, value in keywords.items() if value is not None}
        described = {"shape": tuple(first.shape), "dtype": dtype}
        case = cls.parse_for_tensors(op, **{"backward": bool(call.grad_outputs)} | described | given)
        for key, actual in described.items():
            if (asked := getattr(case, key)) != actual:
                raise BadInput(
                    f"{key}={asked} contradicts the inputs: {call.names[0]} has the {key} {actual}. Leave out {key}=."
                )
        if call.grad_outputs and not case.backward:
            raise BadInput("backward=False contradicts the gradients that are given. Leave out one of the two.")
        return case

    def _check_kernel(self) -> None:
        """Refuse a kernel with an option that `functools.partial` has bound, if the case would replace it."""
        kernel = import_named(self.kernel) if isinstance(self.kernel, str) else self.kernel
        for name, bound in interface_of(kernel).bound.items() if isinstance(kernel, partial) else ():
            if name in self.options and self.operator.options[name].parse(name, bound) != self.options[name]:
                raise BadInput(
                    f"The kernel has {name}={bound!r} bound to it, but the case has {name}={self.options[name]!r}. "
                    f"Pass {name}={bound!r} too. If the two are meant to differ, wrap the kernel in a function."
                )

    def _check_inputs(self) -> None:
        names = [name for spec in self.inputs for name in (spec.name.lower(), spec.role)] + ["all", "grad", "out"]
        names += [name for name in self.options if self.holds(name)]
        for key in ("values", "format", "layout"):
            for name in setting if isinstance(setting := getattr(self, key), dict) else ():
                if name not in names:
                    raise unknown(f"input in {key}", name, dict.fromkeys(names))
        optional = [spec.name for spec in self.inputs if spec.optional]
        for name in self.absent:
            self.operator.expect(name in optional, f"{name!r} cannot be absent; only {optional or 'no input'} can")
        has_one = len(self.output_shapes) == 1
        self.operator.expect(has_one or self.form == "plain", f"form={self.form} needs an op with one output")
        self.check_names()
        has_other = any(self.options[name] != option.default for name, option in self.operator.options.items())
        self.operator.expect(
            has_other or self.call_history != "other_options", "other_options needs an option to be set"
        )
        for spec in (spec for spec in self.inputs if spec.name == self.overwritten):
            fits = self.output_shapes[0] == spec.shape and not spec.dtype and spec.name not in self.absent
            self.operator.expect(fits, f"its output cannot replace its input {spec.name}")

    def check_names(self) -> None:
        """Raise `BadInput` if `reuses`, `form` or `backward` names an input that the op lacks."""
        names = [name.lower() for name in self.operator.names(self.options)]
        for name in filter(None, (*{*self.reuses} - {UPSTREAM}, *self.frozen, self.form.partition(":")[2])):
            if name not in names:
                raise unknown(f"input of {self.operator.name}", name, names)
        is_left = any(name.lower() not in self.scratch for name in self.operator.output_names)
        self.operator.expect(is_left, "it returns nothing, and reuses= leaves nothing in its arguments to be judged")

    @cached_property
    def overwritten(self) -> str | None:
        """The input that the result is written to."""
        form, _, chosen = self.form.partition(":")
        names = self.operator.names(self.options)
        return next(name for name in names if chosen in ("", name.lower())) if form in ("inplace", "aliased") else None

    @property
    def frozen(self) -> list[str]:
        """The inputs, in lower case, that require no gradient in this case."""
        return [name for name in str(self.backward).partition(":")[2].split(",") if name]

    @property
    def scratch(self) -> tuple[str, ...]:
        """The results, in lower case, that are not judged: what is left in an argument that `reuses` names."""
        return tuple(f"{name} afterwards" for name in self.reuses)

    @property
    def has_backward(self) -> bool:
        return self.form == "plain" or (self.form == "inplace" and self.format is None)

    @property
    def has_own_inputs(self) -> bool:
        """Whether the op holds a caller's own tensors, which no keywords could draw again."""
        return self.operator.is_from_call and not isinstance(self.op, str)

    @property
    def needs_roles(self) -> bool:
        return self.layout is not None or self.format is not None

    @cached_property
    def operator(self) -> Op:
        return find_op(self.op)

    @cached_property
    def inputs(self) -> list[Input]:
        return self.operator.describe(self.shape, self.settings)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The settings that the formula and the kernel receive."""
        return {name: self.settings[name] for name in self.operator.options}

    @cached_property
    def placeholders(self) -> list[torch.Tensor | None]:
        """The inputs' shapes and dtypes, without memory."""
        try:
            return [
                None if spec.name in self.absent else torch.empty(spec.shape, dtype=self.dtype_of(spec), device="meta")
                for spec in self.inputs
            ]
        except (RuntimeError, TypeError):
            raise BadInput(
                f"The shape {self.shape} has more elements than a tensor can index. Use a smaller shape."
            ) from None

    @cached_property
    def output_shapes(self) -> list[Shape]:
        return self.operator.output_shapes(self.placeholders, self.options)

    @property
    def is_strided(self) -> bool:
        """Whether the first input has gaps, repeats or swapped axes."""
        layout = self.layout and self.setting_for("layout", self.inputs[0].name, "data")
        return layout not in (None, "shared", "offset") and not is_plain(self.inputs[0].shape, layout)

    @property
    def is_blocked(self) -> bool:
        formats = self.format.values() if isinstance(self.format, dict) else [self.format]
        return any(number not in (None, *PLAIN_FORMATS) for number in formats)

    def setting(self, key: str) -> Any:
        return self.settings[key] if key in self.settings else getattr(self, key)

    def holds(self, name: str) -> bool:
        """Return whether `values` says that this argument stays as it usually is."""
        return isinstance(self.values, dict) and self.values.get(name.lower()) == "usual()"

    def dtype_of(self, spec: Input) -> torch.dtype:
        own = self.weight_dtype if spec.role in ("weight", "bias") else None
        return spec.dtype or DTYPES[own or self.dtype]

    def setting_for(self, key: Literal["values", "format", "layout"], name: str, role: str) -> Any:
        """Return the setting by the input's name, else by its role, else for `all`. It is None if there is none."""
        setting = getattr(self, key)
        if isinstance(setting, dict):
            keys = (name.lower(), role) if role in ("given", "table", "grad", "out") else (name.lower(), role, "all")
            return next((setting[key] for key in keys if key in setting), None)
        return (
            setting if role in (("data", "state") if key == "values" else ("data", "state", "weight", "bias")) else None
        )

    def keywords(self, *, brief: bool = False) -> dict[str, Any]:
        """Return the case as plain data that `parse` reads. `brief` leaves out defaults, other than dtype and shape."""
        op = self.operator
        defaults = {name: field.default for name, field in type(self).model_fields.items()} | op.settings({})
        flat = {name: getattr(self, name) for name in type(self).model_fields if name != "settings"} | self.settings
        shown = {name: value for name, value in flat.items() if not brief or name == "dtype" or value != defaults[name]}
        plain: dict[str, Any] = {"op": self.op if isinstance(self.op, str) else op.name, "shape": list(self.shape)}
        plain |= {"absent": ", ".join(self.absent) or None, "reuses": ", ".join(self.reuses) or None}
        plain |= {"allow": self.allow and self.allow.model_dump(exclude_defaults=True)}
        plain |= {"kernel": name_of(self.kernel) if callable(self.kernel) else self.kernel}
        pairs = {name: "x".join(map(str, value)) for name, value in self.settings.items() if isinstance(value, tuple)}
        return {name: (pairs | plain).get(name, value) for name, value in shown.items()}

    @cached_property
    def _brief(self) -> dict[str, Any]:
        return self.keywords(brief=True)

    def changed(self, **changes: Any) -> Case:
        """Return another case, with these keywords changed."""
        return Case.parse(**{**self._brief, "op": self.op, "kernel": self.kernel, **changes})

    def __eq__(self, other: object) -> bool:
        """Compare the fields alone: pydantic would also compare the cached tensors."""
        return isinstance(other, Case) and all(getattr(self, k) == getattr(other, k) for k in Case.model_fields)

    def __str__(self) -> str:
        rest = dict(self._brief)
        op, dtype, shape = (rest.pop(name) for name in ("op", "dtype", "shape"))
        return " ".join([op, dtype, "x".join(map(str, shape)) or "scalar", *(f"{k}={v}" for k, v in rest.items())])
