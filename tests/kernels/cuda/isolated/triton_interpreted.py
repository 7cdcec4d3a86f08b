"""Our Triton kernels in Triton's interpreter. Of bfloat16, only the widening of packed weights is run."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gpu_check import tune, variants
from kvferry.engine import LLM, SamplingParams
from kvferry.kernels import registry, selection
from kvferry.kernels.adapter_checks import adapt, merged_product
from kvferry.kernels.conformance import ALL_CHECKS, Case, Trial, WrongNumbers
from kvferry.kernels.cuda.attention.tiles import Tiles, save_table, table_path
from kvferry.kernels.cuda.attention.triton import Call
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.devices import Placement
from kvferry.kernels.operands import FP8, AttentionLayer, Bounds, Draw, Routing
from kvferry.kernels.packed import dequantize
from kvferry.kernels.packed_checks import packed_matrices, packed_shape, random_rows
from kvferry.kernels.packing import SAMPLES, Packing
from kvferry.kernels.portable import recoded
from support import plugins
from support.gpu import CHECKS, FASTEST, INVARIANT, RELEASED, TRITON, open_interpreted
from support.models import greedy, judge, largest_error, random_prompt, tiny

WINDOWED_AND_CAPPED = ((True, True),)
# Every launch takes milliseconds here, so these have one head of each kind that takes a program.
SMALL = Case(3, 1, 16, dtype=torch.float16, masks=((False, False), (True, True)), state=(1, 3, 12, 20, 4))
HYBRID = replace(SMALL, features=("experts", "delta_net", "multiply", "lora"), state=(1, 1, 8, 8, 4))
PACKED_HYBRID = replace(HYBRID, kv_dtype=FP8, packings=(("linear", SAMPLES["fp8"]), ("experts", SAMPLES["int8"])))
PACKINGS = SAMPLES | {"groups of 48": Packing("uint4", 48, zeros=True), "fp8 in 16s": Packing("e4m3", 16)}
WIDENING = tuple(name for name in FASTEST if name != "fp8_products")


def trial(case, options=RELEASED):
    backend = open_interpreted(Placement(options=options, strict=True))
    backend.streams.multiprocessors = 6  # three parts to a sequence, where there are four
    return Trial(backend, case)


@pytest.mark.parametrize("check", ALL_CHECKS)
def test_the_conformance_suite(check):
    """In float32, whose tolerance is the tightest. The later tests run the same kernels in float16."""
    ALL_CHECKS[check](trial(Case(masks=SMALL.masks)))


@pytest.mark.parametrize(
    "case",
    [
        Case(19, 1, 12, 48, masks=WINDOWED_AND_CAPPED),
        Case(1, 1, 256, 16, torch.float32, torch.float16, WINDOWED_AND_CAPPED),
    ],
    ids=["odd sizes", "wide heads in a narrower cache"],
)
@pytest.mark.parametrize("check", ["prefix_prefill", "decode", "rotate_and_cache"])
def test_other_shapes(check, case):
    ALL_CHECKS[check](trial(case))


@pytest.mark.parametrize(
    "check",
    [
        *("experts", "routes", "delta_net", "multiply", "sinks", "partial_rotary", "value_norm", "shared_kv"),
        *("prefill", "prefix_prefill", "decode", "work_lists", "residual", "draw", "top_p", "head_graphs"),
    ],
)
def test_the_later_speed_ups(check):
    CHECKS[check](trial(replace(SMALL, features=("sinks",)), FASTEST))


@pytest.mark.parametrize(
    ("check", "case", "options"),
    [
        ("delta_net", Case(state=(2, 2, 16, 8, 3)), FASTEST),
        ("sinks", Case(4, 2, 16), RELEASED),
        ("sinks", Case(4, 2, 16), INVARIANT),
        ("work_lists", Case(4, 2, 16, masks=((False, False), (True, False))), FASTEST),
        ("work_lists", Case(19, 1, 12, 48, masks=WINDOWED_AND_CAPPED), FASTEST),
        ("prefix_prefill", Case(1, 1, 512, dtype=torch.float16, masks=((True, False),)), FASTEST),
        ("activations", SMALL, INVARIANT),
    ],
)
def test_the_later_speed_ups_at_other_shapes(check, case, options):
    CHECKS[check](trial(case, options))


@pytest.mark.parametrize(
    ("check", "capability", "dtype"),
    [("work_lists", (8, 0), torch.float16), ("value_norm", (9, 0), torch.float32)],
    ids=str,
)
def test_an_fp8_cache(check, capability, dtype):
    each = trial(Case(2, 2, 12, dtype=dtype, kv_dtype=FP8, masks=((True, False),)), FASTEST)
    each.backend.streams.capability = capability
    CHECKS[check](each)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
def test_every_fp8_number_and_tie_is_stored_as_torch_does_and_read_back(capability):
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    head = torch.cat([numbers, -ties, ties * 1.001, -ties * 0.999, torch.zeros(7)])
    heads = head * torch.tensor([1, 2.0**-20, 3e20, 0, 1])[:, None]
    heads[4, 9] = torch.nan
    each = trial(Case(1, 1, len(head), kv_dtype=FP8))
    backend, batch, layer = each.backend, each.batch([(0, 1)] * len(heads)), AttentionLayer(1, 1, 1, 1.0)
    backend.streams.capability, backend.streams.multiprocessors = capability, 1
    ours, theirs = (side.new_store(each.shape, 40) for side in (backend, each.reference))
    qkv = torch.cat([torch.zeros_like(heads), -heads.nan_to_num(), heads], 1)
    result = backend.attention(backend.rotate_and_cache(qkv, ours, layer, batch), ours, layer, batch)
    each.reference.rotate_and_cache(qkv, theirs, layer, batch)
    blocks = batch.tables[1, :4, 0].tolist()
    assert torch.equal(*(store.export_blocks(blocks).view(torch.uint8) for store in (ours, theirs)))
    assert torch.equal(result[:4], recoded(recoded(heads[:4], FP8), torch.float32)) and result[4].isnan().all()


def packed(name, use, dtype=torch.float16, options=FASTEST):
    return trial(replace(SMALL, dtype=dtype, packings=((use, PACKINGS[name]),)), options)


@pytest.mark.parametrize("name", PACKINGS)
def test_every_code_of_a_packing_gives_its_weight(name):
    """A row that is 1 at one input reads a column of weights."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        each = packed(name, "linear", dtype, WIDENING)
        shape = packed_shape(each, PACKINGS[name]._replace(ordered=False), 24, 152)
        matrix, rows = each.backend.new_packed_matrix(shape), random_rows(each, shape.packing, 24, 152)
        matrix.fill_packed(0, rows)
        weights, columns = dequantize(rows, shape.packing), slice(None, None, 10 if dtype == torch.float32 else 1)
        result = each.backend.linear(torch.eye(152, dtype=dtype)[columns].contiguous(), matrix)
        torch.testing.assert_close(result.T.float(), weights[:, columns], rtol=torch.finfo(dtype).eps, atol=6e-8)
        assert torch.equal(matrix.weight, weights.to(dtype))


@pytest.mark.parametrize(
    ("check", "name"),
    [
        ("packed_linear", "fp8_blocks"),
        ("packed_tiles", "nvfp4"),
        ("packed_experts", "gptq_ordered"),
        ("packed_routes", "fp8"),
        ("packed_embed", "nvfp4"),
    ],
)
def test_packed_weights(check, name):
    use = {"tiles": "linear", "routes": "experts"}.get(kind := check.removeprefix("packed_"), kind)
    each = packed(name, use)
    assert each.backend.keeps_packed(PACKINGS[name], torch.float16, use)
    CHECKS[check](each)


@pytest.mark.parametrize("check", ["lora", "wide_lora"])
def test_lora(check):
    CHECKS[check](trial(SMALL, FASTEST))


def test_a_graph_replays_any_adapters_over_packed_weights_and_sees_a_refilled_slot(monkeypatch):
    monkeypatch.setattr("kvferry.kernels.cuda.backend.buckets", lambda _: [4])
    each = packed("fp8", "linear")
    backend, table = each.backend, each.matrices(50, 32)
    ours, theirs = packed_matrices(each, PACKINGS["gptq_ordered"], 32, 32)
    merged = adapt(each, ours, theirs, (16, 16))
    graph = backend.capture(
        lambda batch: backend.project(backend.embed(table[0], batch), ours, batch), Bounds(2, 4, 40)
    )
    for slots in ([3, 0, -1], [0, 1, 1, 0]):
        batch = replace(each.batch([(row, 1) for row in range(len(slots))]), adapter_slots=np.array(slots, np.int32))
        each.expect(graph(batch), merged_product(each, each.reference.embed(table[1], batch), merged, batch))
        ours.adapters.fill(0, [None, None])
        merged[0] = theirs
    assert backend.streams.replays == 2


def test_graphs_replay_mixed_and_speculative_steps_of_a_hybrid(monkeypatch):
    monkeypatch.setattr("kvferry.kernels.cuda.graphs.MIXED_BUCKETS", ())
    monkeypatch.setattr("kvferry.kernels.cuda.backend.buckets", lambda _: [1])
    each = trial(HYBRID, FASTEST)
    CHECKS["mixed_graphs"](each)
    assert each.backend.streams.replays == 8  # of each step, for its states and for its result


def test_batch_invariant_gives_the_same_bits_in_any_batch_and_the_default_does_not():
    lengths = (3, 70)  # enough for every size of tile, and for two tiles of keys
    CHECKS["invariance"](trial(PACKED_HYBRID, INVARIANT), lengths)
    with pytest.raises(WrongNumbers):
        CHECKS["invariance"](trial(SMALL, FASTEST), lengths)


def test_tuning_keeps_the_quickest_sound_tiles_and_the_next_start_uses_them(monkeypatch, capsys):
    quick, unsound = Tiles(32, 32, 4, 2), Tiles(16, 24, 4, 2)
    monkeypatch.setattr(tune, "STEPS", {"prefill": [(1, 70, 40)]})
    monkeypatch.setattr(tune, "CANDIDATES", {"prefill": [Tiles(64, 16, 4, 2), quick, unsound]})
    backend = trial(SMALL, FASTEST).backend
    table = backend.attention.table
    monkeypatch.setattr(tune, "_seconds", lambda *_: {quick: 2, unsound: 1}.get(*table.values(), 3))
    tune.tune(backend, SMALL, capped=False)
    assert list(table.values()) == [quick] and "1.50 times" in capsys.readouterr().out

    save_table(backend.streams.card, table)
    restarted, used, launch = trial(SMALL, FASTEST), [], Call.launch
    table_path(backend.streams.card).unlink()
    monkeypatch.setattr(Call, "launch", lambda *given, **more: used.append(given[2]) or launch(*given, **more))
    CHECKS["prefix_prefill"](restarted)
    assert used[0] == quick


def test_rows_of_nans_choose_experts_that_exist_and_end_a_draw():
    backend = trial(SMALL, FASTEST).backend
    up, down = (backend.new_matrix_stack(3, 16, 16, torch.float32, gated) for gated in (True, False))
    scores = torch.tensor([[torch.nan] * 3, [1.0, 2.0, 3.0]])
    assert not backend.experts(torch.ones(2, 16), scores, up, down, Routing(2, "silu"))[1].any()
    assert backend.draw(torch.full((1, 50), torch.nan), [Draw(0, 1.0, top_p=0.5)])[0] in range(50)


def test_draws_across_several_tiles_of_the_vocabulary():
    each = trial(Case())
    logits = torch.randn(2, 5000, generator=each.generator)
    logits[0, [4500, 2100]] = 9
    draws = [Draw(0), *(Draw(1, 1.0, 0xD1B54A32D192ED03 * key % 2**64, top_p=0.9) for key in range(1, 30))]
    tokens = each.backend.draw(logits, draws)
    assert tokens == each.reference.draw(logits, draws)
    assert tokens[0] == 2100 and max(tokens) > 4096


def test_a_tiny_gemma_2_generates_through_them(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, "INTERPRETED"))
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)  # the same checks have run above
    settings = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 32, "num_kv_blocks": 16}
    with LLM(tiny("gemma2"), skip_tokenizer_init=True, **settings) as llm:
        backend = llm.engine.executor.runner.backend
        backend.streams.multiprocessors = 1
        for params in (greedy(6), SamplingParams(max_tokens=4, seed=1, top_p=0.9, logprobs=5)):
            (output,) = llm.generate(random_prompt(40), params, use_tqdm=False)
            assert largest_error(judge(tiny("gemma2")), output) < 1e-3
        assert (backend.name, backend.options) == ("interpreted", {"fused", "graphs"})
        assert backend.streams.replays >= 8 and llm.counters.cached_tokens == 32


@pytest.fixture
def settings(monkeypatch):
    """For the smallest engine that takes every speed-up."""
    options = tuple(option for option in TRITON.options if option.name in FASTEST)
    candidate = replace(TRITON, name="interpreted", device="cpu", opener=plugins.INTERPRETED.opener, options=options)
    monkeypatch.setattr(registry, "_plugins", lambda _: [candidate])
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)
    monkeypatch.setattr(Streams, "multiprocessors", property(lambda _: 1, lambda *_: None), raising=False)
    return {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 4, "num_kv_blocks": 16}


def test_a_gptq_checkpoint_with_an_adapter_generates_as_on_the_reference(settings, tmp_path, monkeypatch):
    folder = str(shutil.copytree(Path(__file__).parents[3] / "engine/quantized/gptq-4-ordered", tmp_path / "model"))
    monkeypatch.setattr(variants, "ADAPTERS", 1)
    (adapter,), rows = variants.save_adapters(folder), []
    settings |= {"skip_tokenizer_init": True, "dtype": "float32", "enable_lora": True, "enforce_eager": True}
    for name, lora in (("reference", None), ("reference", adapter), ("interpreted", adapter)):
        with LLM(folder, attention_backend=name, max_loras=1, **settings) as llm:
            (output,) = llm.generate({"prompt_token_ids": [5, 9]}, greedy(1), use_tqdm=False, lora_request=lora)
            rows.append({token: each.logprob for token, each in output.outputs[0].logprobs[0].items()})
            backend = llm.engine.executor.runner.backend
    assert backend.options >= {"fused_packed", "fused_packed_experts", "fused_lora"}
    assert rows[0] != pytest.approx(rows[1], abs=1e-4) and rows[2] == pytest.approx(rows[1], abs=1e-5)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss"])
def test_experts_and_hybrids_generate_through_every_speed_up(settings, name):
    with LLM(tiny(name), skip_tokenizer_init=True, **settings) as llm:
        (output,) = llm.generate(random_prompt(6), greedy(2), use_tqdm=False)
        assert largest_error(judge(tiny(name)), output) < 1e-3
        backend = llm.engine.executor.runner.backend
        assert backend.options >= {"fused_experts", "mixed_graphs"}
        assert backend.streams.replays == 3 + 2  # the steps, and the head
