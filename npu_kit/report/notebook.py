"""The functions that the op notebooks call. The notebooks themselves hold only prose and these calls."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from matplotlib.figure import Figure
from pydantic import TypeAdapter

from npu_kit.cases.case import Case
from npu_kit.errors import BadInput, unknown
from npu_kit.judging.checking import NO_KERNEL, check, run_case
from npu_kit.judging.result import Result, Verdict
from npu_kit.ops import Op, find_op
from npu_kit.ops.importing import import_named
from npu_kit.ops.own.example import Example
from npu_kit.report.display import Shown, macros, shown_record
from npu_kit.report.next_steps import steps_after
from npu_kit.report.plots import draw
from npu_kit.report.result_charts import chart_of
from npu_kit.report.style import number
from npu_kit.runs.records import extremes
from npu_kit.zoo import specimens

_OWN_PARAMETERS = ("options", "saved", "strict", "reference", "example")
_DEVICE_KEYS = (
    "kernel",
    "variant",
    "format",
    "repeats",
    "reuses",
    "allow",
    "require",
    "dtypes",
    "normwise",
    "hf32",
)  # they say nothing about the CPU's kernel
_FIXED_TOLERANCES = ("assertRtolEqual", "assert_close")
_LESSON_WORK = 2**19
_CPU_WORK = 2**20  # elements: a larger case is not run a second time


def case_from(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `check` from a notebook's variables. Raise `BadInput` for a wrong or unknown parameter."""
    keys = Case.keys(op := find_op(namespace["op"]))
    # A variable may well have the name of an argument of the reference. It counts only as a parameter.
    keys = [key for key in keys if not (op.is_from_call and key in op.options) or key in _injected(namespace)]
    for name in _injected(namespace):
        if name not in (*keys, *_OWN_PARAMETERS):
            raise unknown("parameter", name, [*keys, "saved", "strict"])
    options = namespace.get("options") or {}
    if not isinstance(options, Mapping):
        raise BadInput(f"options must be a dict, not {options!r}. With papermill -p, give each option by its name.")
    keywords: dict[str, Any] = {key: namespace.get(key) for key in keys} | dict(options)
    case = Case.parse(**keywords)
    return case.keywords(brief=True) | {"op": case.op} | ({"kernel": case.kernel} if case.kernel else {})


def reference_case_from(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `check` from the variables of the notebook `verify`.

    Its reference and example are functions, or names written as module:function.
    """
    reference, example = namespace["reference"], namespace.get("example")
    if isinstance(reference, str) and isinstance(example, str | None):
        op: str | Op = reference + (f"({example})" if str(example).lower() != "none" else "")
    else:
        named: list[Any] = [import_named(x) if isinstance(x, str) else x for x in (reference, example)]
        op = Example.made(*named)
    return case_from({**namespace, "op": op})


def _injected(namespace: Mapping[str, Any]) -> list[str]:
    """Return the names that papermill assigned in the previous cell. papermill itself only warns of an unknown name."""
    source = "".join(namespace.get("In", ())[-2:-1])
    statements = ast.parse(source).body if source.startswith("# Parameters\n") else []
    return [ast.unparse(statement.targets[0]) for statement in statements if isinstance(statement, ast.Assign)]


def size_of(case: Case) -> int:
    """Return a rough measure of the time that a case takes.

    It is the number of elements in its largest input, or in its intermediates over all steps, whichever is more.
    """
    op, inputs = case.operator, case.placeholders
    work = op.work(inputs, case.options) * op.steps(inputs, case.options)
    return max(work, *(x.numel() for x in inputs if x is not None))


def cpu_path(case: Mapping[str, Any], saved: str | None = None) -> Result | None:
    """Check torch's CPU kernel on the same inputs, and print its verdict, which never decides the case."""
    on_cpu = Case.parse(**{key: value for key, value in case.items() if key not in _DEVICE_KEYS} | {"device": "cpu"})
    if saved:
        print("Not run: the saved call is judged as it was recorded.")
    elif case.get("device") == "cpu" and not case.get("kernel"):
        print("Not run again: the CPU was the device above.")
    elif size_of(on_cpu) > _CPU_WORK:
        print("Not run: the case is large. The verdict above does not need it.")
    else:
        result = run_case(on_cpu, explains=False)
        print(f"torch's CPU kernel, {result.op} in {on_cpu.dtype}: {result.verdict}. {result.cause or ''}".strip())
        return result
    return None


def device_path(case: Mapping[str, Any], saved: str | None = None) -> Result:
    """Check the case on its device, or judge again a call that `watch` saved, and return the result."""
    if not saved:
        return check(**case)
    from npu_kit.capture.saved import reopen  # most notebooks do without the machinery for watching

    return reopen(saved)


def side_by_side(*results: Result | None) -> None:
    """Print the worst figures of each path that ran."""
    for result in (result for result in results if result is not None):
        worst = {key: number(value) for key, value in extremes(result.record()).items() if value is not None}
        figures = "; z up to {max_z}, absolute error up to {max_abs}".format(**worst) if worst else ""
        print(f"{result.title}: {result.verdict}{figures}")


def verdict(result: Result) -> Shown:
    """Show the verdict and its cause."""
    parts, record = macros(), result.record()
    caveat = parts.caveat(NO_KERNEL) if NO_KERNEL in result.notes else ""
    return Shown(parts.styled(parts.verdict(record, result.title), caveat), verdict_in_words(result))


def plot(result: Result) -> Figure:
    """Return `result.plot()` without the cause, which the cell before it has shown."""
    return draw(chart_of(result).without_cause())


def figures(result: Result) -> Shown:
    """Show the grades, the figures of each tensor, the worst elements and the notes."""
    text = [line for line in str(result).replace(result.cause or "", "").splitlines() if line]
    return Shown(macros().styled(macros().figures(shown_record(result))), "\n".join(text))


def next_steps(result: Result) -> Shown:
    """Show what to do after this verdict, with code to paste."""
    steps = steps_after(result, "result")
    text = "\n\n".join(f"# {step.words}\n{step.code}" for step in steps)
    return Shown(macros().styled(macros().steps(steps)), text)


def verdict_in_words(result: Result) -> str:
    """Return the verdict, its meaning and its cause as lines of text."""
    emulated = ["The device is emulated, so this is no evidence about hardware."] * result.emulated
    lines = [f"{result.verdict}: {result.title}", f"That means: {result.verdict.meaning}."]
    return "\n".join([*lines, *filter(None, [result.cause]), *[NO_KERNEL] * (NO_KERNEL in result.notes), *emulated])


def wrong_kernel(case: Mapping[str, Any], name: str, **needs: Any) -> None:
    """Print what the budget and two fixed tolerances say of a faulty kernel of the zoo, which runs on the CPU.

    It gets the case's dtype, shape, values and options, unless its fault `needs` others.
    """
    (specimen,) = specimens(name)
    own = Case.parse(specimen.op, device="cpu", kernel=specimen.path, **{"dtype": specimen.dtypes[0]} | needs)
    followed = {key: case[key] for key in ("dtype", "shape", "values", *own.settings) if key in case}
    if followed.get("dtype") not in specimen.dtypes:
        followed.pop("dtype", None)
    print(f"{specimen.path}: {specimen.description}")
    with suppress(BadInput):
        mine = own.changed(**{key: value for key, value in followed.items() if key not in needs})
        if size_of(mine) <= _LESSON_WORK and (lesson := _lesson(json.dumps(mine.keywords(brief=True)))):
            return print(lesson)
    if not (lesson := _lesson(json.dumps(own.keywords(brief=True)))):
        raise BadInput(f"{own} does not show the fault. Give the keywords that it needs.")
    return print(f"Your case does not show this fault, or is too large for a lesson. This one does:\n{lesson}")


@lru_cache(maxsize=64)  # the notebooks of a grid share a process
def _lesson(keywords: str) -> str | None:
    result = check(**json.loads(keywords))
    if result.verdict is not Verdict.FAIL:
        return None
    rules = (f"  {rule:<16} {result.rules.get(rule, 'cannot compare this dtype')}" for rule in _FIXED_TOLERANCES)
    return "\n".join([result.as_python(), *rules, f"  {'npu_kit':<16} fail: {result.cause}"])


def is_on(switch: object) -> bool:
    """Read a notebook's switch as a bool. It may be a string, which is what `papermill -p strict false` sends."""
    return TypeAdapter(bool).validate_python(switch or False)
