"""Parse the values of a case's keys, in every form that people type or that papermill sends as a string."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BeforeValidator, PlainValidator, TypeAdapter, ValidationError

from npu_kit.cases.text_files import plain
from npu_kit.cases.values import parse_values
from npu_kit.errors import BadInput, unknown
from npu_kit.ops.importing import import_named
from npu_kit.ops.op import Shape

FORMATS = {"nchw": 0, "nd": 2, "nc1hwc0": 3, "fractal_z": 4, "fractal_nz": 29}
PLAIN_FORMATS = (0, 2)  # the same row-major memory
LAYOUTS = ("contiguous", "transposed", "chunked", "stepped", "offset", "expanded")
HISTORIES = (
    *("other_inputs", "same_memory", "interleaved", "other_strides", "fewer_rows", "other_options"),
    *("later_call", "second_backward"),
)
FORMS = ("plain", "inplace", "out", "aliased")
MAX_RANK = 16
_SWITCH = TypeAdapter(bool)


def as_word(value: Any) -> Any:
    """Return a string trimmed and in lower case, or None for "", "none" and "null". Other values stay the same."""
    if not isinstance(value, str):
        return value
    word = plain(value).strip().lower()
    return None if word in ("", "none", "null") else word


def choice(kind: str, words: tuple[str, ...]) -> Callable[[Any], str]:
    """Return a parser that accepts one of `words`, whatever its case, hyphens and underscores.

    The first is the default.
    """

    def parse(value: Any) -> str:
        word = re.sub(r"[-_=]", "", str(as_word(value) or words[0]))
        if word not in (known := {choice.replace("_", ""): choice for choice in words}):
            raise unknown(kind, value, words)
        return known[word]

    return parse


def parse_form(value: Any) -> str:
    """Parse the form of a call. `aliased` may name the input that is passed as `out=`, as in aliased:residual."""
    form, _, name = (part.strip() for part in str(value).lower().partition(":"))
    form = choice("form", FORMS)(form)
    if name and form != "aliased":
        raise BadInput(f"Only the form aliased names an input, as in aliased:x. Remove the name from {value!r}.")
    return f"{form}:{name}" if name else form


def parse_backward(value: Any) -> bool | str:
    """Parse `backward`. `frozen:` names inputs that require no gradient, as in frozen:x,bias."""
    if str(word := as_word(value)).startswith("frozen:"):
        return word.replace(" ", "")
    try:
        return word if word in ("required", "all") else _SWITCH.validate_python(word)
    except ValidationError:
        raise unknown("backward", value, ("true", "false", "required", "all", "frozen:NAME")) from None


def lower_keys(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords with lower-case names. Raise `BadInput` if two that are not None differ only in case."""
    lowered: dict[str, Any] = {}
    for key, value in keywords.items():
        if value is not None and lowered.get(key.lower()) is not None:
            raise BadInput(f"{key.lower()!r} is given twice, in two letter cases. Remove one of them.")
        lowered[key.lower()] = lowered.get(key.lower()) if value is None else value
    return lowered


def parse_shape(value: Any) -> Shape:
    """Parse a shape that is given as (4, 8), [4, 8], "(4, 8)", "4x8" or 4."""
    sizes = value
    if isinstance(value, str):
        if any(c.isdigit() and not c.isdecimal() for c in value):
            raise BadInput(f"Cannot read the shape {value!r}: write its powers out, as in 1024 for 2¹⁰.")
        text = str(as_word(value) or "").removeprefix("torch.size").strip("()[] ").removesuffix(",")
        if re.fullmatch(r"(\d{1,3}(,\d{3})*|\d+)(\s*[x×*]\s*(\d{1,3}(,\d{3})*|\d+))+", text):
            text = text.replace(",", "")  # beside an x, a comma can only set off thousands
        sizes = re.split(r"\s*[,x×*]\s*|\s+", text) if text else []
    sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
    if any(isinstance(size, str) and re.fullmatch(r"0\d\d", size) for size in sizes):
        raise BadInput(f"In the shape {value!r} a comma seems to separate thousands. Write 1000, not 1,000.")
    try:
        numbers = [float(size) for size in sizes]
    except (TypeError, ValueError, OverflowError):
        raise BadInput(f"Cannot read the shape {value!r}. Write it as [4, 8] or 4x8.") from None
    if any(isinstance(size, bool) for size in sizes) or not all(n.is_integer() and n >= 0 for n in numbers):
        raise BadInput(f"The shape {value!r} must hold whole numbers, none of them negative.")
    if len(numbers) > MAX_RANK:
        raise BadInput(f"A shape has at most {MAX_RANK} axes, not {len(numbers)}.")
    return tuple(map(int, numbers))


def parse_drawn(value: Any) -> str:
    """Return the canonical text of a `values` setting. A list of numbers becomes `cycle(...)`."""
    if isinstance(value, str) and value.strip().startswith("["):  # a list, as `papermill -p` sends it
        value = [value.strip().strip("[]")]
    if isinstance(value, list | tuple):
        value = f"cycle({', '.join(map(str, value))})"
    return str(parse_values(str(value)))


def parse_format(value: Any) -> int | None:
    """Return the number of an Ascend storage format that is given by name or number, or None for no cast."""
    word = str(as_word(value)).lower()
    if word in ("none", "-1"):  # -1 is how torch_npu's tests say "do not cast"
        return None
    known = FORMATS | {str(number): number for number in FORMATS.values()} | {"nz": 29}
    if word not in known:
        raise unknown("storage format", value, known)
    return known[word]


def per_input(parse: Callable[[Any], Any]) -> PlainValidator:
    """Return a validator that applies `parse` to one setting, or to each in a mapping from input names and roles."""

    def parse_each(value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            pairs = re.findall(r"""["']?(\w+)["']?\s*:\s*["']?((?:[^,(){}"']|\([^()]*\))+)""", value)
            value = dict(pairs) if pairs else value
        if isinstance(value, Mapping):
            return {str(name).lower(): parse(setting) for name, setting in value.items()}
        return None if as_word(value) is None else parse(value)

    return PlainValidator(parse_each)


def parse_names(value: Any) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", str(as_word(value) or "").lower()))


def parse_kernel(value: Any) -> Any:
    if callable(value) or as_word(value) is None:
        return value if callable(value) else None
    if not callable(import_named(str(value))):
        raise BadInput(f"The kernel {value!r} is not callable. Name it as module:function.")
    return str(value).strip()


def _no_switch(value: Any) -> Any:
    """Prepare a value to be parsed as a number. A bool becomes a word, which is refused, or True would count as 1."""
    return as_word(str(value) if isinstance(value, bool) else value)


Word = BeforeValidator(as_word)
Number = BeforeValidator(_no_switch)
