"""Quantised, mixture-of-experts, paged and optimizer kernels, against references that a user wrote."""

from functools import partial

import pytest
import torch
from inference_kernels import FAMILIES

import npu_kit as nk

pytestmark = pytest.mark.slow


CASES = [(name, which) for name, family in FAMILIES.items() for which in range(len(family.references))]


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize(("name", "which"), CASES)
def test_sound_kernels_pass_and_every_fault_fails(name, which):
    torch.manual_seed(which)
    family = FAMILIES[name]
    reference, example = family.references[which], family.example()
    for kernel in (family.kernel, reference):
        result = nk.verify(kernel, reference, example)
        assert result.verdict == "pass", result
    verdicts = {fault: nk.verify(partial(family.kernel, fault=fault), reference, example) for fault in family.faults}
    assert not {fault: result for fault, result in verdicts.items() if result.verdict != "fail"}
