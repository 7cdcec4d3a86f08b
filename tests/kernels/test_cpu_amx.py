"""The products on AMX: on a software model of it, and on the processor too if it has the tiles."""

import platform
import re
from dataclasses import replace

import pytest
import torch

from kvferry.kernels import registry, selection
from kvferry.kernels.conformance import COMPUTE_CHECKS, FEATURE_CHECKS, QUANTIZING_CHECKS, Case, Trial
from kvferry.kernels.contract import Placement
from kvferry.kernels.cpu import amx, backend, jit
from kvferry.kernels.cpu.backend import CpuBackend
from kvferry.kernels.cpu.products.coding import Bfloat16Coding, Coding
from kvferry.kernels.cpu.products.scaled_matrix import Bfloat16Matrix, IntegerMatrix
from kvferry.kernels.cpu.products.scaled_product import scaled_product
from kvferry.kernels.cpu.target import host
from kvferry.kernels.selftest.process import SelfTest, first_failure
from support import amx as model
from support.processors import SAPPHIRE_RAPIDS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is for x86-64")
CHECKS = COMPUTE_CHECKS | QUANTIZING_CHECKS | FEATURE_CHECKS
FAST_PATH = next(each for each in registry.BUILT_IN if each.name == "cpu")


@pytest.fixture(params=["model", "processor"])
def tiled(request, tmp_path):
    if request.param == "model":
        before = model.executed.total()
        with model.modelled(tmp_path):
            yield CpuBackend(2, model.MODELLED)
        assert model.executed.total() > before
    elif not FAST_PATH.options_for(None) or amx.refusal():
        pytest.skip("this processor has no AMX, or may not use it")
    else:
        yield CpuBackend(2, replace(host(), amx=True))


@pytest.mark.slow
@pytest.mark.parametrize("checks", [("embed", "linear", "compile"), ("quantized",), ("experts",)], ids="-".join)
def test_conforms(tiled, checks):
    for check in checks:
        CHECKS[check](Trial(tiled, Case(dtype=torch.bfloat16)))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_row_has_the_same_bits_in_any_batch(tiled, bits):
    torch.manual_seed(0)
    shape = (70, 131, torch.bfloat16, False)
    matrix, x = tiled.new_quantized_matrix(*shape, bits) if bits else tiled.new_matrix(*shape), torch.randn(100, 131)
    matrix.fill(0, torch.randn(70, 131))
    whole = tiled.linear(x, matrix)
    for rows in (1, 7, 8, 9, 15, 16, 17, 25, 33, 48):
        assert torch.equal(tiled.linear(x[40 : 40 + rows], matrix), whole[40 : 40 + rows])


def test_two_parts_of_bfloat16_keep_16_bits_of_an_input_and_a_fault_in_its_own_row(tiled):
    torch.manual_seed(0)
    weights, x = torch.randn(64, 192).bfloat16(), torch.randn(12, 192)
    x[:, 7] *= 1000
    x[0, 100], x[1, 5] = torch.nan, torch.inf
    matrix = tiled.new_matrix(64, 192, torch.bfloat16)
    matrix.fill(0, weights)
    result, exact = tiled.linear(x, matrix), x[2:].double() @ weights.double().T
    assert not result[:2].isfinite().any() and (result[2:] - exact).norm() < 2**-16 * exact.norm()


@pytest.mark.parametrize(
    ("coding", "instruction"), [(Bfloat16Coding(), "tdpbf16ps"), (Coding.of(SAPPHIRE_RAPIDS, 8), "tdpbsud")]
)
def test_compiles_for_sapphire_rapids(coding, instruction):
    module = jit.optimized(scaled_product, SAPPHIRE_RAPIDS, coding, None, False)
    assembly = jit.target_machine(SAPPHIRE_RAPIDS).emit_assembly(module)
    assert len(re.findall(r"\tldtilecfg\s", assembly)) == 1 and "tilerelease" in assembly
    assert re.search(rf"{instruction}\s+%tmm", assembly)


@pytest.mark.parametrize(
    ("flags", "failure", "chosen"),
    [(registry.AMX.flags, None, ("amx",)), (registry.AMX.flags, "linear hung", ()), (registry.AMX.flags[1:], None, ())],
)
def test_is_chosen_if_the_processor_has_it_and_it_passes_its_self_test(monkeypatch, flags, failure, chosen):
    monkeypatch.setattr(registry, "processor", lambda: ("Xeon", flags))
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: failure if test.options else None)
    assert selection.choose("cpu", "auto", registry.Needs()) == (FAST_PATH, chosen)
    monkeypatch.setenv("KVFERRY_AMX", "0")
    assert selection.choose("cpu", "auto", registry.Needs()) == (FAST_PATH, ())


@pytest.mark.parametrize(("refusal", "kind"), [(None, Bfloat16Matrix), ("Linux refused", IntegerMatrix)])
def test_a_refused_permission_leaves_it_off(monkeypatch, caplog, refusal, kind):
    monkeypatch.setattr(amx, "refusal", lambda: refusal)
    opened = backend.open_backend(Placement(1, options=("amx",)))
    assert isinstance(opened.new_matrix(64, 64, torch.bfloat16), kind)
    assert ("Linux refused. Going on without it." in caplog.text) == bool(refusal)


@pytest.mark.slow
def test_the_self_test_passes_exactly_where_linux_gives_the_permission():
    failure = first_failure(
        SelfTest(FAST_PATH, registry.Needs(dtype="bfloat16"), registry.AMX.checks, options=("amx",))
    )
    assert "refused the permission" in failure.what if amx.refusal() else failure is None
