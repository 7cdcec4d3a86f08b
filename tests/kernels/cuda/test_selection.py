import itertools
import logging
from dataclasses import replace

import pytest

from kvferry.kernels import registry, selection
from kvferry.kernels.packing import SAMPLES
from kvferry.kernels.registry import Gpu, Needs
from kvferry.kernels.selection import NoBackend, choose

GIB = 1 << 30
V100, T4, RTX_2060, A100, H100, B200 = CARDS = [
    Gpu("Tesla V100", (7, 0), 16 * GIB),
    Gpu("Tesla T4", (7, 5), 16 * GIB),
    Gpu("GeForce RTX 2060", (7, 5), 6 * GIB),
    Gpu("A100", (8, 0), 80 * GIB),
    Gpu("H100", (9, 0), 80 * GIB),
    Gpu("B200", (10, 0), 180 * GIB),
]
PACKAGES = {
    "flash-attn-4": "flash-attn-4",
    "flash-attn": "flash-attn",
    "flashinfer": "flashinfer-python",
    "triton": "triton",
    "xformers": "xformers",
}
EVERY_SET = [set(names) for count in range(6) for names in itertools.combinations(PACKAGES, count)]

SOLAR = Needs(16, 4, 128, 16, "float16", "float16", ((False, False),))
GEMMA = Needs(32, 16, 128, 16, "bfloat16", "bfloat16", ((False, True), (True, True)))
GEMMA_FLOAT32 = replace(GEMMA, dtype="float32", kv_dtype="float32")

# Best first. The reference comes after them all.
RANKINGS = [
    (V100, SOLAR, "xformers"),
    (T4, SOLAR, "flashinfer xformers"),
    (RTX_2060, SOLAR, "flashinfer xformers"),
    (RTX_2060, replace(SOLAR, head_dim=80), "xformers"),
    (T4, replace(SOLAR, block_size=256), "flashinfer xformers"),
    *((card, GEMMA_FLOAT32, "") for card in (V100, T4, RTX_2060)),
    (A100, SOLAR, "flashinfer triton xformers"),
    (A100, GEMMA, "flashinfer triton"),
    (A100, replace(GEMMA, block_size=256), "flash-attn flashinfer triton"),
    (A100, GEMMA_FLOAT32, "triton"),
    (H100, SOLAR, "flash-attn-4 flashinfer triton xformers"),
    (H100, GEMMA, "flash-attn-4 flashinfer triton"),
    (H100, replace(GEMMA, block_size=256), "flash-attn-4 flash-attn flashinfer triton"),
    (H100, replace(SOLAR, kv_dtype="float32"), "triton xformers"),
    (H100, replace(SOLAR, kv_dtype=registry.FP8_NAME), "triton xformers"),
    (H100, replace(SOLAR, head_dim=12), "triton"),
    (B200, SOLAR, "flash-attn-4 flashinfer triton"),
]


@pytest.fixture
def machine(monkeypatch):
    """Sets which libraries are installed, and which back ends and options fail their self-tests."""

    def arrange(libraries, failing=()):
        packages = {PACKAGES[name] for name in libraries}
        monkeypatch.setattr(registry, "installed", lambda package: "1.0" if package in packages else None)

        def failure_of(test, retry=False):
            return "decode hung" if {test.candidate.name, *test.options} & set(failing) else None

        monkeypatch.setattr(selection, "failure_of", failure_of)

    return arrange


@pytest.mark.parametrize(("card", "needs", "ranking"), RANKINGS)
def test_auto_takes_the_best_that_is_installed(machine, card, needs, ranking):
    for libraries in EVERY_SET:
        machine(libraries)
        expected = next((name for name in ranking.split() if name in libraries), "reference")
        assert choose("cuda", "auto", needs, card).candidate.name == expected, libraries


@pytest.mark.parametrize(("card", "needs", "ranking"), RANKINGS)
def test_each_failure_leads_to_the_next_with_one_line(machine, caplog, card, needs, ranking):
    names = [*ranking.split(), "reference"]
    for count, expected in enumerate(names):
        machine(PACKAGES, failing=names[:count])
        caplog.clear()
        assert choose("cuda", "auto", needs, card).candidate.name == expected
        assert sum("Trying the next" in message for message in caplog.messages) == count
    machine(PACKAGES, failing=names)
    with pytest.raises(NoBackend, match="kvferry doctor"):
        choose("cuda", "auto", needs, card)


FUSED = {"fused", "fused_residual", "fused_top_p"}
GRAPHS = {"graphs", "head_graphs"}
OURS = FUSED | GRAPHS | {"work_lists", "mixed_graphs"}
HYBRID = replace(SOLAR, features=("experts", "delta_net"))


@pytest.mark.parametrize(
    ("card", "libraries", "failing", "options"),
    [
        (H100, PACKAGES, [], FUSED | GRAPHS),
        (H100, PACKAGES, ["fused"], FUSED - {"fused"} | GRAPHS),
        (H100, PACKAGES, ["graphs"], FUSED | {"head_graphs"}),
        (A100, ["flashinfer"], [], GRAPHS),
        (A100, ["triton"], [], OURS),
        (A100, ["triton"], ["work_lists"], FUSED | GRAPHS),
        (A100, ["triton"], OURS - {"fused", "graphs"}, {"fused", "graphs"}),
        (A100, ["triton"], ["triton"], FUSED),
        (T4, PACKAGES, [], GRAPHS),  # Triton's compiler is kept away from the old cards
        (V100, PACKAGES, [], set()),
    ],
)
def test_speed_ups_are_on_where_they_fit_and_pass(machine, card, libraries, failing, options):
    machine(libraries, failing)
    assert set(choose("cuda", "auto", SOLAR, card).options) == options


def test_one_child_tests_all_the_speed_ups_that_a_model_uses(machine, monkeypatch):
    machine(["triton"])
    tests = []
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: tests.append(test))
    candidate, options = choose("cuda", "auto", HYBRID, H100)
    assert set(options) == OURS | {"fused_experts", "fused_delta_net"}
    assert [test.options for test in tests] == [(), options]
    assert set(tests[1].checks) == {
        check for each in candidate.options if each.name in options for check in each.checks
    }


@pytest.mark.parametrize(
    ("card", "packing", "failing", "more"),
    [
        (H100, "fp8", [], {"fused_packed", "fp8_products"}),
        (H100, "fp8", ["fp8_products"], {"fused_packed"}),
        (H100, "fp8", ["fused_packed"], set()),
        (A100, "fp8", [], {"fused_packed"}),
        (H100, "awq", [], {"fused_packed"}),
    ],
)
def test_packed_weights_get_the_best_product_that_the_card_has(machine, card, packing, failing, more):
    machine(["triton"], failing)
    needs = replace(SOLAR, packings=(("linear", SAMPLES[packing]),))
    assert set(choose("cuda", "auto", needs, card).options) == OURS | more


def test_graphs_are_off_with_the_plain_experts_or_delta_net(machine, caplog):
    machine(["triton"], ["fused_delta_net"])
    assert not {"graphs", "mixed_graphs"} & set(choose("cuda", "auto", HYBRID, H100).options)
    assert "'graphs' needs 'fused_delta_net', which is off" in caplog.text
    machine(PACKAGES)
    assert choose("cuda", "auto", HYBRID, T4).options == ("head_graphs",)


@pytest.mark.parametrize("changes", [{"features": ("sinks",)}, {"other_heads": ((16, 2, 512),)}], ids=str)
def test_the_libraries_are_passed_over_for_what_only_our_kernel_has(machine, changes):
    machine(PACKAGES)
    assert choose("cuda", "auto", replace(SOLAR, block_size=256, **changes), H100).candidate.name == "triton"


@pytest.mark.parametrize(
    ("card", "failing", "reason"),
    [
        (T4, [], "isn't batch-invariant"),
        (H100, ["batch_invariant"], "batch_invariant failed its self-test"),
        (H100, ["fused"], "batch_invariant needs 'fused'"),
    ],
)
def test_batch_invariant_is_kept_or_refused(machine, card, failing, reason):
    needs = replace(SOLAR, batch_invariant=True)
    machine(PACKAGES, ["graphs"])
    candidate, options = choose("cuda", "auto", needs, H100)
    assert candidate.name == "triton" and "batch_invariant" in options
    machine(PACKAGES, failing)
    with pytest.raises(NoBackend, match=reason):
        choose("cuda", "auto", needs, card)


@pytest.mark.parametrize(
    ("name", "card", "needs", "reason"),
    [
        ("triton", T4, SOLAR, "needs compute capability 8.0, and this GPU has 7.5"),
        ("flash-attn", A100, SOLAR, "block_size to be a multiple of 256, not 16"),
        ("xformers", A100, GEMMA, "no soft cap"),
        ("flashinfer", A100, GEMMA_FLOAT32, "dtype float16 or bfloat16, not float32"),
        ("flash-attn-4", H100, GEMMA, r"not installed \(pip install -c constraints.txt '.\[flash-attn\]'\)"),
        ("triton", A100, GEMMA, "failed its self-test: decode hung"),
    ],
)
def test_a_named_kernel_that_cannot_serve_is_an_error_that_says_why(machine, name, card, needs, reason):
    machine(PACKAGES.keys() - {"flash-attn-4"}, failing=["triton"])
    with pytest.raises(NoBackend, match=reason):
        choose("cuda", name, needs, card)


def test_falling_to_the_reference_is_a_warning_with_the_remedy(machine, caplog):
    machine([])
    choose("cuda", "auto", SOLAR, V100)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "'xformers': xformers is not installed (pip install -c constraints.txt '.[cuda]')" in record.getMessage()
