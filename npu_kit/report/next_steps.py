"""Say what to do after a verdict, with code to paste into the next cell of a notebook."""

import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from npu_kit.judging.result import Result, Verdict
from npu_kit.ops import CATALOGUE, OWN_OPS
from npu_kit.report.result_charts import chosen_tensor

# These keywords say which kernel is meant, and what it is held to. An audit is left to vary all the others.
_KEPT_IN_AN_AUDIT = {"dtype", "kernel", "variant", "backward", "absent", "weight_dtype", "reuses"}
_KEPT_IN_AN_AUDIT |= {"allow", "require", "dtypes", "normwise", "hf32"}


class Step(NamedTuple):
    """A sentence that says what to do, and the Python that does it."""

    words: str
    code: str


def steps_after(result: Result, source: str = "_") -> list[Step]:
    """Return the steps that suit this verdict. If no variable holds the result, the first assigns it from `source`."""
    name = _variable_holding(result)
    steps = list(_steps(result, name or "result"))
    is_needless = name or source == "result" or not any("result." in step.code for step in steps)
    return steps if is_needless else [Step("Give the result a name.", f"result = {source}"), *steps]


def _variable_holding(result: Result) -> str | None:
    """Return the name of a variable of the running notebook that holds this result."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    variables: dict[str, Any] = shell.user_ns if shell else {}
    return next((name for name, value in variables.items() if value is result and not name.startswith("_")), None)


def _steps(result: Result, name: str) -> Iterator[Step]:
    if result.verdict is Verdict.UNSUPPORTED:
        yield Step(
            "Change the case as the cause says, or choose another device. This lists the devices of this machine.",
            "from npu_kit.backends import available_devices\n\navailable_devices()",
        )
        return
    if result.verdict is not Verdict.PASS and (tensor := chosen_tensor([result], None)):
        yield Step(
            "Print the worst element with its inputs, and plot its tensor.",
            f"print({name}.worst(1))\n{name}.plot({tensor!r})",
        )
    if audit := _audit(result, name):
        aim = {
            Verdict.PASS: "One case can miss a fault. Run an audit, which tries many hard cases.",
            Verdict.KNOWN: "Run an audit, which looks for faults beyond the known deviation.",
            Verdict.INCONCLUSIVE: "Run an audit, which tries other sizes and values. Many of those can be judged.",
        }
        words = aim.get(result.verdict, "Run an audit, which finds the smallest case that fails, and other faults.")
        yield Step(words, f"import npu_kit as nk\n\n{audit}")
    if result.verdict in (Verdict.FAIL, Verdict.ERROR) and not _was_only_judged(result):
        file = f"reproduce_{re.sub(r'[^A-Za-z0-9]+', '_', result.op).strip('_')}.py"
        yield Step(
            "Save a script that reproduces the failure. Send it to whoever maintains the kernel.",
            f"with open({file!r}, 'w', encoding='utf-8') as file:\n    file.write({name}.reproducer)",
        )


def _audit(result: Result, name: str) -> str | None:
    """Return the call that audits this result's kernel. Return None if there is no kernel that could run again."""
    code = {key: repr(value) for key, value in result.case.items() if key == "op" or key in _KEPT_IN_AN_AUDIT}
    is_named = not result.has_own_inputs and (result.op in CATALOGUE | OWN_OPS or ":" in result.op)
    nameless = ["op"] * (not is_named) + ["kernel"] * _has_nameless_kernel(result)
    if _was_only_judged(result) or (nameless and not result.launch):
        return None
    code["device"] = repr(result.environment["device"])  # "auto" might choose another
    code |= {key: f"{name}.launch.case.{key}" for key in nameless}
    return f"nk.audit({code.pop('op')}, {', '.join(f'{key}={value}' for key, value in code.items())})"


def _was_only_judged(result: Result) -> bool:
    """Return whether the outputs were given, so that npu_kit does not know the kernel that made them."""
    return result.environment["device"] in ("given tensors", "unknown") or bool(result.evidence and not result.launch)


def _has_nameless_kernel(result: Result) -> bool:
    """Return whether the kernel is one that its name does not import, such as a lambda or a partial."""
    module, _, attribute = result.case.get("kernel", "").partition(":")
    named = getattr(sys.modules.get(module), attribute, None)
    if result.launch:
        return callable(kernel := result.launch.case.kernel) and named is not kernel
    return bool(module) and (named is None or isinstance(named, type))
