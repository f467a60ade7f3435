"""Known issues: deviations that are documented for a device, from known.yml and from the user's own files."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any

import torch
import yaml
from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError
from torch import Tensor
from yaml.composer import Composer

from npu_kit.ascend.chips import CHIPS, EMULATED
from npu_kit.backends import DEVICE_KINDS, FACTS
from npu_kit.budget.estimate import underflow_variance
from npu_kit.budget.matrix_unit import MatrixUnit, MatrixUnits
from npu_kit.budget.score import Slack
from npu_kit.cases.allowance import Allowance, Bound
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import FORMS, LAYOUTS
from npu_kit.cases.text_files import as_yaml, plain, read_text
from npu_kit.devices.nvidia import COARSEST
from npu_kit.dtypes import DTYPES, parse_dtype
from npu_kit.errors import BadInput, unknown
from npu_kit.judging.assessment import BudgetSettings
from npu_kit.judging.cards import UNKNOWN_UNIT
from npu_kit.ops import CATALOGUE, OWN_OPS, Op
from npu_kit.ops.op import Grade

_BUNDLED = sorted(Path(__file__).parent.glob("known*.yml"))
USER_FILE = "known-issues.yml"  # in the working directory
USER_VARIABLE = "NPU_KIT_KNOWN"  # more files, separated as in PATH


def _words(value: Any) -> list[str]:
    return [plain(str(word)).strip().lower() for word in (value if isinstance(value, list) else [value])]


Words = Annotated[list[str], BeforeValidator(_words)]
Dtype = Annotated[str, BeforeValidator(parse_dtype)]


def _is_among(fact: object, words: list[str]) -> bool:
    spelled = {"True": ("true", "yes", "on", "1"), "False": ("false", "no", "off", "0")}.get(str(fact))
    return not set(spelled or [str(fact).lower()]).isdisjoint(words)


def unsaturate(got: Tensor, want: Tensor, is_direct: bool) -> Tensor:
    """Put Inf wherever the largest finite value stands for an overflow, and NaN wherever 0 stands for that.

    Unless the result comes directly from one input, those numbers may have gone through further steps.
    """
    if not got.is_floating_point():
        return got
    top = torch.finfo(got.dtype).max
    stands_for = ((got.abs() == top) & (want * got.sign() > top)) | (want.isnan() & ((got == 0) | (not is_direct)))
    return torch.where(stands_for | (want.isinf() & (got != 0) & (not is_direct)), want.to(got.dtype), got)


class Behaviour(BaseModel):
    """What the device computes instead. Its results must still be within the budget of that."""

    model_config = ConfigDict(extra="forbid")

    options: dict[str, Any] = {}
    require: Grade | None = None
    every_step: bool = False  # rounds after every step, also in an op whose stepwise grade rounds only some values
    hf32: bool = False
    operands: Dtype | None = None  # matrix operands are rounded to this type
    accumulator: Dtype | None = None
    row_accumulator: Dtype | None = None  # only for the sums over the rows, in the gradients of a norm's weights
    matrix_unit: MatrixUnit | None = None  # as a survey has recorded it
    saturates: bool = False  # the largest finite value for an overflow, and 0 for NaN
    abs: Bound = 0.0  # as in an allowance
    rel: Bound = 0.0
    of_rms: Bound = 0.0  # a share of the tensor's rms

    def applied_to(self, settings: BudgetSettings) -> BudgetSettings:
        arithmetic = dict(settings.arithmetic)
        if self.operands:
            arithmetic["operand_floor"] = underflow_variance(DTYPES[self.operands]) * 12 * self.hf32
            arithmetic["on_operand"] = lambda x, dtype=DTYPES[self.operands]: x.to(dtype).double()
        arithmetic |= {key: DTYPES[name] for key in ("accumulator", "row_accumulator") if (name := getattr(self, key))}
        if self.saturates:
            settings = replace(settings, on_result=unsaturate)
        return replace(
            settings,
            options=settings.options | self.options,
            require="stepwise" if self.every_step else self.require or settings.require,
            every_step=self.every_step or settings.every_step,
            hf32=self.hf32 or settings.hf32,
            units=MatrixUnits.all_like(self.matrix_unit) if self.matrix_unit else settings.units,
            slack=settings.slack + Slack(self.abs, self.rel, self.of_rms),
            arithmetic=arithmetic,
        )


_UNSTATED = Behaviour(rel=0.01, of_rms=0.01)


@dataclass(frozen=True, eq=False)
class AllowedDeviation:
    """A known issue or an allowance: a wider budget, by which a failed result is judged again."""

    name: str | None  # of a known issue
    behaves: Behaviour
    words: str
    tensors: tuple[str, ...] = ()

    @classmethod
    def of(cls, allowance: Allowance) -> "AllowedDeviation":
        return cls(None, Behaviour(abs=allowance.abs, rel=allowance.rel), str(allowance))

    def reaches(self, tensor: str) -> bool:
        return not self.tensors or tensor.lower() in self.tensors


REDUCED_OPERANDS = AllowedDeviation(  # the reference would have them too, on that device
    None,
    Behaviour(hf32=True),
    "Within the budget for reduced matmul operands (HF32, TF32), which the device has switched on. Remedy: pass "
    "hf32=True to accept them, or hf32=False to refuse them.",
)
UNKNOWN_CARD = AllowedDeviation("unknown-matrix-unit", Behaviour(matrix_unit=COARSEST), UNKNOWN_UNIT)


class KnownIssue(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    device: Words  # `npu` covers npu:0, and `emu` every chip
    op: Words = []  # empty: any
    dtype: Annotated[list[Dtype], BeforeValidator(_words)] = []
    versions: dict[str, Annotated[str, AfterValidator(lambda text: str(SpecifierSet(text)))]] = {}
    when: dict[str, Words] = {}  # keys of the case, `family` and `chip`, or a precision switch
    tensors: Words = []  # the outputs and gradients that it affects; empty: any
    behaves: Behaviour | None = None  # without it, the entry excuses `_UNSTATED`
    summary: str
    source: str
    remedy: str

    def covers(self, facts: dict[str, Any]) -> bool:
        """Return whether the entry applies to a case's keywords and environment.

        A user's kernel is covered only if `when` names it.
        """
        device = facts["device"]
        if not {device, device.partition(":")[0]} & set(self.device):
            return False
        facts = facts | facts["switches"]
        if not self.when.keys() <= {*facts, *FACTS}:
            return False
        wanted = {"op": self.op, "dtype": self.dtype, "kernel": ["none"], **self.when}
        return all(
            not words or words == ["any"] or _is_among(facts.get(key), words) for key, words in wanted.items()
        ) and all(
            SpecifierSet(s).contains(facts["versions"].get(p, ""), prereleases=True) for p, s in self.versions.items()
        )

    def deviation(self, op: Op) -> AllowedDeviation:
        """Return the wider budget that this entry grants the op."""
        behaves = self.behaves or _UNSTATED
        try:
            settings = op.settings(behaves.options)
        except BadInput as error:
            raise BadInput(f"In the known issue {self.name}: {error}") from None
        options = {name: settings[name] for name in behaves.options}
        return AllowedDeviation(
            self.name, behaves.model_copy(update={"options": options}), str(self), tuple(self.tensors)
        )

    def typos(self) -> Iterator[BadInput]:
        """Yield a complaint for each unknown word. They are only warnings, since an op may yet be defined."""
        ops = CATALOGUE | OWN_OPS
        named = [ops[name] for name in self.op if name in ops] or list(ops.values())
        tensors = {name.lower() for op in named for name in op.output_names}
        tensors |= {f"grad {name.lower()}" for op in named for name in op.input_names}
        vocabulary: list[tuple[str, Iterable[str], Iterable[str]]] = [
            ("op", (name for name in self.op if ":" not in name), [*ops, "any"]),
            ("device", (name.partition(":")[0] for name in self.device), DEVICE_KINDS),
            ("emulated chip", (name[4:] for name in self.device if name.startswith("emu:")), EMULATED),
            ("device index", (name for name in self.device if re.match(r"(?!emu)\w+:(?!\d{1,2}$)", name)), ["npu:0"]),
            ("chip family", self.when.get("family", ()), [*CHIPS, "any"]),
            ("condition", self.when, [*FACTS, "strided", "blocked", *(key for op in named for key in Case.keys(op))]),
            ("layout", (word for word in self.when.get("layout", ()) if "{" not in word), [*LAYOUTS, "none", "any"]),
            ("form", (word.partition(":")[0] for word in self.when.get("form", ())), [*FORMS, "any"]),
            ("package", self.versions, ("torch", "torch_npu", "cann", "cuda", "cudnn")),
            ("tensor", (name for name in self.tensors if "_l" not in name), tensors),
        ]
        for kind, words, known in vocabulary:
            yield from (unknown(kind, word, known) for word in words if word not in known)

    def __str__(self) -> str:
        bound = "" if self.behaves else " The entry has no `behaves`, so it excuses 1% of a value plus 1% of their rms."
        return f"{self.summary} (source: {self.source}). Remedy: {self.remedy}.{bound}"


def known_issue_files() -> list[Path]:
    named = [Path(name) for name in os.environ.get(USER_VARIABLE, "").split(os.pathsep) if name]
    return [*_BUNDLED, *named, *([Path(USER_FILE)] if Path(USER_FILE).exists() else [])]


class _Loader(Composer, yaml.CSafeLoader):
    """Read YAML as version 1.2 does: `on` and `no` are words, and no key is repeated. Keys may be in any case."""

    yaml_implicit_resolvers = {
        first: [pair for pair in resolvers if not pair[0].endswith("bool") or first in "tTfF"]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)  # libyaml's own meets deep nesting with a crash

    def flatten_mapping(self, node: Any) -> None:
        for key in (key for key, _ in node.value if isinstance(key.value, str)):
            key.value = plain(key.value).strip().lower()
        keys = [key.value for key, _ in node.value if key.value != "<<" and not hasattr(node, "is_flat")]
        if repeated := [key for key, _ in node.value if keys.count(key.value) > 1]:
            raise yaml.constructor.ConstructorError(
                None, None, f"found the key {repeated[0].value} twice", repeated[0].start_mark
            )
        node.is_flat = True  # it now holds the keys that it overrides too
        super().flatten_mapping(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


@lru_cache(maxsize=16)
def _parse(path: Path, text: str) -> list[KnownIssue]:
    with as_yaml(path, text):
        entries = yaml.load(text, _Loader) or []
    return TypeAdapter(list[KnownIssue]).validate_python([entries] if isinstance(entries, dict) else entries)


_bundled_text = cache(read_text)


def known_issues() -> Iterable[KnownIssue]:
    """Yield the bundled entries and the user's. Raise `BadInput` for a file that cannot be read."""
    for path in known_issue_files():
        try:
            issues = _parse(path, (_bundled_text if path in _BUNDLED else read_text)(path))
        except ValidationError as error:
            first = error.errors()[0]
            place = " ".join(f"entry {key + 1}" if isinstance(key, int) else key for key in first["loc"])
            raise BadInput(f"{path}: {place}: {first['msg']}.") from None
        for issue in issues if path not in _BUNDLED else ():
            for typo in issue.typos():
                warnings.warn(f"{path}: in the known issue {issue.name}: {typo}", stacklevel=1)
        yield from issues
