"""A watched model as a tree of modules. Each one's figures include those of its children."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from npu_kit.judging.result import LEAST_COVERAGE, WORST_FIRST, Verdict

OUTSIDE = "outside any module"


@dataclass
class Branch:
    """One module of a model, or the root above them all."""

    name: str = ""
    path: str = ""  # the names from the root down to here, with dots between them
    children: dict[str, Branch] = field(default_factory=dict)
    verdicts: set[Verdict] = field(default_factory=set)
    covered: int = 0
    left_out: int = 0
    drift: float | None = None
    ratio: float | None = None  # the largest in a comparison

    def path_to(self, module: str | None) -> Iterator[Branch]:
        """Yield each branch on the way down to a module, and create those that are missing."""
        branch = self
        for part in module.split(".") if module else [OUTSIDE]:
            path = part if branch is self else f"{branch.path}.{part}"
            yield (branch := branch.children.setdefault(part, Branch(part, path)))

    def add_counts(self, modules: Mapping[str, Mapping[str, Any]]) -> None:
        for module, counts in modules.items():
            for branch in self.path_to(module):
                branch.covered += counts["covered"]
                branch.left_out += counts["left_out"]
                if "drift" in counts:
                    branch.drift = (branch.drift or 0) + float(counts["drift"])
                if "ratio" in counts:
                    branch.ratio = max(branch.ratio or 0, counts["ratio"])

    def add_verdict(self, module: str | None, verdict: str) -> None:
        for branch in self.path_to(module):
            branch.verdicts.add(Verdict(verdict))

    def judged_paths(self) -> Iterator[str]:
        """Yield the path of each module below this one that has a judged call, parents first."""
        for child in self.children.values():
            if child.verdicts:
                yield child.path
                yield from child.judged_paths()

    @cached_property
    def whole_drift(self) -> float:
        """The sum of the shares of all modules below this one. Read it only once the tree is complete."""
        return sum(child.drift or 0 for child in self.children.values())

    @property
    def coverage(self) -> float:
        return self.covered / max(self.covered + self.left_out, 1)

    @property
    def verdict(self) -> Verdict:
        """The worst verdict in this module. As for a whole watch, it is no pass if too many calls were left out."""
        return min(
            [*self.verdicts, *[Verdict.INCONCLUSIVE] * (self.coverage < LEAST_COVERAGE)],
            key=WORST_FIRST.index,
            default=Verdict.INCONCLUSIVE,
        )
