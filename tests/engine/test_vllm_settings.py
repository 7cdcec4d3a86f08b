"""The settings that change what is loaded, under vLLM's names."""

import json
import shutil

import pytest
import torch

from kvferry.engine import ConfigError, EngineSettings, SamplingParams, StructuredOutputsParams
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.sampling.ngram import NgramProposer
from support.models import (
    edit_json,
    greedy,
    judge,
    largest_error,
    quick_llm,
    random_model,
    random_prompt,
    tiny,
    tiny_chat_model,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def resolved(model, **settings):
    return ResolvedConfig.of(str(model), EngineSettings.parse(settings))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.mark.parametrize("is_older_file", [False, True])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 50.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 50.0}),
        ({"rope_theta": 7.0}, {"rope_type": "linear", "factor": 2.0, "rope_theta": 7.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 50.0}),
    ],
    ids=str,
)
def test_overrides_give_the_model_of_an_edited_config(folder, tmp_path, is_older_file, overrides, meant):
    edited = shutil.copytree(folder, tmp_path / "edited")
    edit_json(edited / "config.json", rope_parameters=meant)
    linear = {"rope_type": "linear", "factor": 2.0}
    older = {"rope_parameters": None, "rope_scaling": linear, "rope_theta": 50.0}
    edit_json(folder / "config.json", **older if is_older_file else {"rope_parameters": linear | {"rope_theta": 50.0}})
    changed = resolved(folder, hf_overrides=overrides)
    assert changed.spec == resolved(edited).spec
    assert model_identity(changed) == model_identity(resolved(edited)) != model_identity(resolved(folder))


def test_overrides_reach_the_logits(folder):
    edit_json(folder / "config.json", hidden_act="relu")
    with quick_llm(tiny("llama"), hf_overrides={"hidden_act": "relu"}) as llm:
        assert largest_error(judge(folder), llm.generate(random_prompt(20), greedy(4))[0]) < 1e-3


def test_another_tokenizer_serves_text_and_constraints(tmp_path):
    ignored = shutil.ignore_patterns("config.json", "*.safetensors")
    only_tokenizer = shutil.copytree(tiny_chat_model("llama"), tmp_path / "tokenizer", ignore=ignored)
    with quick_llm(tiny("llama"), skip_tokenizer_init=False, tokenizer=str(only_tokenizer)) as llm:
        (output,) = llm.generate("hi", SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"])))
        assert output.prompt_token_ids == llm.get_tokenizer()("hi")["input_ids"]
    assert output.outputs[0].text == "yes"


def test_a_folder_gives_the_generation_defaults(folder, tmp_path):
    edit_json(folder / "generation_config.json", top_k=3, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.25}))
    generation = resolved(folder, generation_config=str(tmp_path)).generation
    assert generation.defaults == {"temperature": 0.25} and 7 in generation.eos_ids
    with pytest.raises(ConfigError, match="auto, none, or a folder"):
        resolved(folder, generation_config="atuo")


def test_load_format_safetensors_refuses_pickled_weights(folder):
    resolved(folder, load_format="safetensors").check_checkpoint()
    (folder / "model.safetensors").unlink()
    torch.save(random_model("llama").state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="no safetensors weights"):
        resolved(folder, load_format="safetensors").check_checkpoint()


def test_drafts_come_only_from_matches_of_the_lengths_asked_for():
    tokens = [1, 2, 3, 4, 9, 2, 3, 5, 8, 1, 2, 3]
    drafts = [NgramProposer(lookup).propose(tokens, 1, 1) for lookup in (range(2, 3), range(2, 4), range(4, 9))]
    assert drafts == [[5], [4], []]
