"""Make options of an example's numbers, flags and optional arguments, so that a case can change them."""

import inspect
import json
import keyword
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args, get_origin

from torch.nn import Module
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_unflatten

from npu_kit.errors import BadInput
from npu_kit.ops.op import Option, Options
from npu_kit.ops.own.program import Arguments, Function

GIVEN, ABSENT = "given", "absent"  # the values of an argument that is no number, flag or word
REQUIRED = inspect.Parameter.empty
# The keywords of `check` and `audit`. An argument with such a name gets an underscore after it.
_TAKEN = re.compile(
    "op|dtypes?|shape|values|seed|device|kernel|variant|backward|form|format|layout|absent|weight_dtype|repeats|"
    "call_history|unused_values|reuses|allow|require|hf32|prec|prec16|normwise|may_be_zero|settings|inputs|"
    "grad_outputs|grades|tier|args|kwargs|keep|also|families"
)


@dataclass(frozen=True, eq=False)
class Parameter(Option):
    """An argument of an example, or a part of one. Its default is the example's value."""

    name: str = ""  # the user's
    leaf: int | None = None  # its position among the example's leaves, if it is one
    place: int | str | None = None  # its position or keyword, if it is a whole argument
    fallback: Any = REQUIRED  # the reference's default, if the argument may be left out
    is_passed: bool = True  # else the example leaves it at the reference's default
    is_in_table: bool = False  # one of several unequal integers in a list, such as lengths, which must fit each other

    def parse(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and not isinstance(self.default, str):
            with suppress(ValueError):
                value = json.loads(value.lower())
        if value == self.default or (value == ABSENT and self.fallback is not REQUIRED):
            return self.default if value == self.default else ABSENT
        kinds = str if isinstance(self.default, str) else int | float
        if self.default == GIVEN or not isinstance(value, kinds):
            raise BadInput(f"Bad {name} {value!r}: the example has {self.default!r} there.")
        return type(self.default)(value) if isinstance(self.default, bool | float) else value


def signature_of(function: Function) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function or a module by name. A built-in has none."""
    try:
        return inspect.signature(function.forward if isinstance(function, Module) else function).parameters
    except (TypeError, ValueError):
        return {}


def parameters_of(reference: Function, arguments: Arguments, written: Collection[str]) -> dict[str, Parameter]:
    """Return an option for each argument but the required tensors. `written` are the places that the call changes."""
    args, kwargs = given = tree_unflatten(arguments.leaves, arguments.structure)
    declared, wholes, parts = signature_of(reference), {}, []
    for place, whole in (*enumerate(args), *kwargs.items()):
        root = f"{'kwargs' if isinstance(place, str) else 'args'}[{place!r}]"
        own = declared.get(name := arguments.roots[root])
        is_needed = whole is arguments.tensors[0] or any(each.startswith(root) for each in written)
        fallback = own.default if own and not is_needed else REQUIRED
        words = get_args(own.annotation) if own and get_origin(own.annotation) is Literal else ()
        wholes[place] = Parameter(
            whole if _is_plain(whole) else GIVEN, words, name=name, place=place, fallback=fallback
        )
    paths: list[Any] = tree_flatten_with_path(given)[0]
    for leaf, ((side, step, *inner), x) in enumerate(paths):
        place = step.key if side.idx else step.idx
        if _is_plain(x) and not inner:
            wholes[place] = replace(wholes[place], leaf=leaf)
        elif _is_plain(x):
            around = given[side.idx][place]
            is_in_table = type(x) is int and isinstance(around, list | tuple) and {*map(id, around[:99])} != {id(x)}
            parts.append(
                Parameter(x, name=wholes[place].name + keystr(tuple(inner)), leaf=leaf, is_in_table=is_in_table)
            )
    found = [*wholes.values(), *parts]
    passed = {p.name for p in found}
    found += [
        Parameter(p.default, name=name, place=name, is_passed=False)
        for name, p in declared.items()
        if name not in passed and p.kind is not p.POSITIONAL_ONLY and _is_plain(p.default)
    ]
    options: dict[str, Parameter] = {}
    for p in (p for p in found if p.name not in arguments.names or p.fallback is not REQUIRED):
        key = re.sub(r"\W+", "_", p.name.lower()).strip("_") or "argument"
        while key in options or _TAKEN.fullmatch(key) or keyword.iskeyword(key):
            key += "_"
        options[key] = p
    return options


def _is_plain(x: Any) -> bool:
    return x is None or (type(x) in (bool, int, float, str) and x == x)


def with_options(arguments: Arguments, known: Mapping[str, Any], options: Options, function: Function) -> Arguments:
    """Return the arguments with these options in place of the example's.

    An absent argument is left out if `function` has a default for it. Else it gets the reference's default.
    """
    changed = [(known[key], value) for key, value in options.items() if value is not known[key].default]
    if not changed:
        return arguments
    replaced = {p.leaf: value for p, value in changed}
    args, kwargs = tree_unflatten([replaced.get(at, x) for at, x in enumerate(arguments.leaves)], arguments.structure)
    kwargs |= {p.name: value for p, value in changed if not p.is_passed}
    for p in (p for p, value in reversed(changed) if type(value) is str and value == ABSENT):
        instead = () if has_default(function, p) and p.place in (p.name, len(args) - 1) else (p.fallback,)
        if isinstance(p.place, str):
            kwargs = {key: x for key, x in kwargs.items() if key != p.name} | dict(zip([p.name], instead, strict=False))
        else:
            args = (*args[: p.place], *instead, *args[p.place + 1 :])
    leaves, structure = tree_flatten((args, kwargs))
    return replace(arguments, leaves=leaves, structure=structure)


def has_default(function: Function, parameter: Parameter) -> bool:
    """Return whether a function declares that this argument may be left out."""
    declared = signature_of(function)
    own = next((p for at, p in enumerate(declared.values()) if parameter.place in (at, p.name)), None)
    return own is not None and own.default is not REQUIRED
