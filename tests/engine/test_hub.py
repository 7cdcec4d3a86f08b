"""Models on a Hugging Face hub that may be down, or out of reach."""

import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file

from kvferry.engine import ConfigError
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from support.hub import local_hub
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

NAME = "someone/model"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_chat_model("llama"), tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path):
    with local_hub(tmp_path / "cache") as hub:
        hub.models[NAME] = folder
        yield hub


def assert_matches(folder):
    with quick_llm(NAME, skip_tokenizer_init=False) as llm:
        assert largest_error(judge(folder), llm.generate(random_prompt(20), greedy(2), use_tqdm=False)[0]) < 1e-3


def identity():
    return model_identity(ResolvedConfig.of(NAME, EngineSettings()))


def add_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")


@pytest.mark.parametrize("unreachable", ["offline", "down"])
@pytest.mark.parametrize("cached_by", ["kvferry", "another program"])
def test_a_cached_model_with_only_a_bin_loads_without_the_hub(hub, folder, cached_by, unreachable):
    add_bin(folder)
    (folder / "model.safetensors").unlink()
    if cached_by == "kvferry":
        assert_matches(folder)
    else:
        for path in folder.iterdir():
            hf_hub_download(NAME, path.name)
    hub.down, constants.HF_HUB_OFFLINE = ".", unreachable == "offline"
    assert_matches(folder)


def test_a_cached_bin_stands_in_offline_for_safetensors_that_were_never_downloaded(hub, folder):
    add_bin(folder)
    ResolvedConfig.of(NAME, EngineSettings())
    hf_hub_download(NAME, "pytorch_model.bin")
    constants.HF_HUB_OFFLINE = True
    assert_matches(folder)


@pytest.mark.parametrize("down", [".", "/tree/", "tokenizer.json", "model.safetensors"])
def test_a_hub_that_answers_503_is_named_as_the_cause(hub, down):
    hub.down = down
    with pytest.raises(ConfigError, match=f"Couldn't get '{NAME}'.*503"):
        quick_llm(NAME, skip_tokenizer_init=False)


def test_weights_that_are_not_cached_blame_the_offline_mode(hub):
    ResolvedConfig.of(NAME, EngineSettings())
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(ConfigError, match="(?i)Couldn't get .*offline"):
        quick_llm(NAME)


def test_additional_chat_templates_reach_the_tokenizer(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("Tools: {{ tools[0].function.name }}")
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    messages = [{"role": "user", "content": "Hi"}]
    with quick_llm(NAME, skip_tokenizer_init=False) as llm:
        assert llm.tokenizer.render(messages, tools=tools) == "Tools: look_up"
        assert "[user] Hi" in llm.tokenizer.render(messages)


def test_only_the_chosen_weights_are_downloaded_and_they_have_their_own_identity(hub, folder, tmp_path):
    (folder / "model.safetensors").unlink()
    random_model("llama", 1).save_pretrained(folder, max_shard_size="200KB")
    of_shards = identity()  # as 045ac0f named this commit, with or without the file that is added next
    shutil.copy(tiny("llama") / "model.safetensors", folder)
    add_bin(folder)
    constants.HF_HUB_CACHE = str(tmp_path / "another cache")
    assert_matches(tiny("llama"))
    assert [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))] == ["model.safetensors"]
    assert identity() != of_shards


@pytest.mark.parametrize("shard_size", ["200KB", "1GB"])
def test_wrong_shapes_are_refused_before_weights_are_downloaded(hub, folder, shard_size):
    (folder / "model.safetensors").unlink()
    random_model("llama").save_pretrained(folder, max_shard_size=shard_size)
    edit_json(folder / "config.json", intermediate_size=101)
    with pytest.raises(ConfigError, match="has the shape"):
        quick_llm(NAME)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_the_pooling_of_an_embedding_model_is_downloaded(hub, folder):
    edit_json(folder / "1_Pooling/config.json", pooling_mode_lasttoken=True)
    with quick_llm(NAME) as llm:
        auto, last = (llm.embed(random_prompt(9), pooling=each, use_tqdm=False)[0] for each in ("auto", "last"))
    assert auto.outputs == last.outputs
