import json
import shutil

import pytest
import torch

from kvferry.engine import LLM, ConfigError
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from support.models import (
    FAMILIES,
    HYBRIDS,
    LATER,
    TINY,
    expected_logprobs,
    greedy,
    judge,
    largest_error,
    random_model,
    random_prompt,
    tiny,
)

TOLERANCE = 1e-3
PROMPTS = [random_prompt(40, seed) for seed in range(4)]


def load(folder, **settings):
    return LLM(folder, skip_tokenizer_init=True, **{"kv_cache_size": "8MiB"} | settings)


def cramped(name, **settings):
    """Room for one long sequence, or for a few prompts: they have to swap as they grow."""
    groups = len(ResolvedConfig.of(str(tiny(name)), EngineSettings()).groups.specs)
    # The later families also take their prompts in chunks.
    settings |= {"max_num_batched_tokens": 24} if name in LATER else {}
    return load(tiny(name), kv_cache_size=None, num_kv_blocks=7 * groups, max_model_len=100, **settings)


def quick_only(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def check_cold_cached_and_swapped(llm, model):
    cold, cached = (llm.generate(PROMPTS[0], greedy(12), use_tqdm=False)[0] for _ in range(2))
    # A hybrid's hit ends at a snapshot, which is taken some way before the prompt's end.
    hit = 16 if "linear_attention" in (getattr(model.config, "layer_types", None) or ()) else 32
    assert (cold.num_cached_tokens, cached.num_cached_tokens) == (0, hit)
    # Short prompts that grow: windowed layers give blocks back, so long ones would never run out.
    crowd = llm.generate([random_prompt(9 + seed, seed) for seed in range(8)], greedy(40), use_tqdm=False)
    assert llm.counters.swapped_out_blocks > 0 and llm.counters.swapped_in_blocks > 0
    assert max(largest_error(model, output) for output in (cold, cached, *crowd)) < TOLERANCE


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", quick_only(FAMILIES, (*TINY, "gpt-oss", "qwen3.5")))
@pytest.mark.usefixtures("without_self_test")
def test_matches_transformers_cold_cached_and_swapped(name, backend):
    with cramped(name, attention_backend=backend) as llm:
        check_cold_cached_and_swapped(llm, judge(tiny(name)))
        assert (llm.counters.swapped_states > 0) == (name in HYBRIDS)


# These three have every later kind of layer. test_sharding.py splits each later family, without starting processes.
@pytest.mark.parametrize("name", quick_only([*TINY, "gpt-oss", "gemma4-moe", "qwen3-next"], ("gemma2", "gpt2")))
def test_matches_transformers_on_two_ranks(name):
    with cramped(name, tensor_parallel_size=2) as llm:
        check_cold_cached_and_swapped(llm, judge(tiny(name)))


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 1024}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
        ("gemma3", {"sliding_window": 1024}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 1024}),
        ("smollm3", {"no_rope_layers": [1, 1], "layer_types": ["full_attention", "sliding_attention"]}),
        ("granite", {"residual_multiplier": 0.25}),
        ("qwen3-moe", {"norm_topk_prob": True}),
        ("gpt-oss", {"swiglu_limit": 100.0}),
        ("qwen3.5", {"partial_rotary_factor": 1.0}),
        *[
            (f"llama-{kind}", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}})
            for kind in ("linear", "llama3", "yarn")
        ],
    ],
    ids=str,
)
def test_the_tiny_models_would_show_a_dropped_feature(name, dropped):
    tokens = PROMPTS[0]["prompt_token_ids"]
    right, wrong = (
        expected_logprobs(model, tokens)[-1] for model in (random_model(name), random_model(name, **dropped))
    )
    assert (right - wrong).abs().max() > 20 * TOLERANCE


@pytest.mark.parametrize("name", ["llama-biased", "llama-llama3", "llama-linear", "gemma2", "gemma3", "qwen2"])
def test_a_config_as_transformers_4_saved_it_matches_too(name, tmp_path):
    folder = shutil.copytree(tiny(name), tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    if name == "gemma3":
        config |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"], "sliding_window_pattern": 4}
        rope = rope["full_attention"]
    config["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else {"type" if kind == "linear" else "rope_type": kind, **rope}
    config["torch_dtype"], config["transformers_version"] = config.pop("dtype"), "4.44.0"
    for key in ("layer_types", "_sliding_window_pattern", *(["tie_word_embeddings"] if "gemma" in name else [])):
        config.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    with load(folder) as llm:
        assert largest_error(judge(tiny(name)), llm.generate(PROMPTS[0], greedy(8), use_tqdm=False)[0]) < TOLERANCE


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("as_list", [False, True])
def test_an_end_token_is_found_wherever_it_is_written(file, as_list, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    with load(folder) as llm:
        tokens = llm.generate(PROMPTS[0], greedy(3), use_tqdm=False)[0].outputs[0].token_ids
    config = json.loads((folder / file).read_text()) | {"eos_token_id": [2, tokens[-1]] if as_list else tokens[-1]}
    (folder / file).write_text(json.dumps(config))
    with load(folder) as llm:
        reply = llm.generate(PROMPTS[0], greedy(9).model_copy(update={"ignore_eos": False}), use_tqdm=False)[0].outputs[
            0
        ]
    assert (reply.token_ids, reply.finish_reason) == (tokens[: tokens.index(tokens[-1]) + 1], "stop")


def test_gemma_is_never_run_in_float16(tmp_path, caplog):
    with pytest.raises(ConfigError, match="overflow float16. Set dtype to bfloat16"):
        load(tiny("gemma2"), dtype="half")
    random_model("gemma2").half().save_pretrained(tmp_path)
    assert ResolvedConfig.of(str(tmp_path), EngineSettings()).dtype == torch.bfloat16
    assert "Using bfloat16" in caplog.text


def test_a_windowed_layer_holds_at_most_a_window_a_chunk_and_one_block(tmp_path):
    window, chunk, block = 64, 32, 16
    model = random_model("gemma2", sliding_window=window)
    model.save_pretrained(tmp_path)
    # Too few blocks for full attention in both layer groups.
    settings = {
        "kv_cache_size": None,
        "num_kv_blocks": 41,
        "max_model_len": 8 * window,
        "max_num_batched_tokens": chunk,
    }
    with load(tmp_path, **settings) as llm:
        tables, batches, held = llm.cache_manager.replicas, llm.engine.executor.runner._batches, []
        build = batches.build

        def watched(*given):
            batch = build(*given)
            group = [each.window for each in tables["local"].tables.layout.groups].index(window)
            owned = [each[group] for each in tables["local"].tables.tables.values()]
            held.extend(sum(block >= 0 for block in table) for table in (*owned, *batch.tables[group].tolist()))
            return batch

        batches.build = watched
        (output,) = llm.generate(random_prompt(6 * window + 5), greedy(2 * window - 5), use_tqdm=False)
    assert window <= max(held) * block <= window + chunk + block
    assert largest_error(model, output) < TOLERANCE
