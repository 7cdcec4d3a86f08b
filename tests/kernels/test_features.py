"""The operations that only some models use: the reference has them, and a back end without them is passed over."""

from dataclasses import replace

import pytest
import torch

from kvferry.kernels.conformance import ALL_CHECKS, FEATURE_CHECKS, Case, Trial, WrongNumbers
from kvferry.kernels.reference.backend import ReferenceBackend
from kvferry.kernels.registry import FEATURES, Candidate, Needs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("check", [*FEATURE_CHECKS, "compile"])
def test_the_reference_agrees_with_the_oracle(check, dtype):
    (ALL_CHECKS | FEATURE_CHECKS)[check](Trial(ReferenceBackend(), Case(dtype=dtype, features=tuple(FEATURES))))


@pytest.mark.parametrize("field", ["sinks", "value_norm"])
def test_a_back_end_that_ignores_a_field_fails_its_check(field):
    backend = ReferenceBackend()

    def ignoring(operation):
        return lambda x, store, layer, batch: operation(x, store, replace(layer, **{field: None}), batch)

    backend.attention, backend.rotate_and_cache = ignoring(backend.attention), ignoring(backend.rotate_and_cache)
    with pytest.raises(WrongNumbers):
        FEATURE_CHECKS[field](Trial(backend, Case()))


def test_a_back_end_has_no_feature_that_it_does_not_list():
    candidate, needs = Candidate("theirs", "cpu", "theirs:open"), Needs(features=("experts", "sinks"))
    assert candidate.misfit(needs, None) == "it can't run this model's routed experts or attention sinks"
    assert replace(candidate, features=needs.features).misfit(needs, None) is None
    assert set(Needs(features=tuple(FEATURES)).feature_checks) <= set(FEATURE_CHECKS)
