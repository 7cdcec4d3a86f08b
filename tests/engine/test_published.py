"""The later families as their makers publish them: wrapped with other towers, in each layout, and at real sizes."""

import copy
import dataclasses
import hashlib
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvferry.deployments.cli import main
from kvferry.deployments.serve_file import ServeFile
from kvferry.engine import ConfigError
from kvferry.engine.loading.identity import encode_spec, model_identity
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from support.hub import local_hub
from support.models import (
    FAMILIES,
    LATER,
    QWEN_EXPERTS,
    edit_json,
    greedy,
    judge,
    largest_error,
    quick_llm,
    random_model,
    random_prompt,
    seeded,
    tiny,
)

pytestmark = pytest.mark.usefixtures("without_self_test")

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared" / "published" / "configs"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
QWEN_VL = FAMILIES["qwen3"][1] | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 4, 4]}
}
MINISTRAL3 = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "llama_4_scaling_beta": 0.1,
}
# The model_type, the text config and the vision config.
WRAPPED = {
    "gemma3": ("gemma3", FAMILIES["gemma3"][1], TOWER),
    "gemma4": ("gemma4", FAMILIES["gemma4"][1], TOWER),
    "mistral3": ("mistral3", FAMILIES["mistral"][1] | {"model_type": "mistral"}, TOWER),
    "ministral3": (
        "mistral3",
        FAMILIES["llama"][1] | {"model_type": "ministral3", "head_dim": 12, "rope_parameters": MINISTRAL3},
        TOWER,
    ),
    "qwen3-vl": ("qwen3_vl", QWEN_VL, QWEN_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN_VL | QWEN_EXPERTS, QWEN_TOWER),
    "qwen3.5": ("qwen3_5", FAMILIES["qwen3.5"][1], QWEN_TOWER),
    "qwen3.5-moe": ("qwen3_5_moe", FAMILIES["qwen3.5-moe"][1], QWEN_TOWER),
}


def wrapped_model(name):
    model_type, text, vision = copy.deepcopy(WRAPPED[name])
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return seeded(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval())


def resolved(folder, **settings):
    return ResolvedConfig.of(str(folder), EngineSettings(**settings))


def error_of(folder, model, **settings):
    with quick_llm(folder, max_model_len=64, **settings) as llm:
        return largest_error(model, llm.generate(random_prompt(20), greedy(3), use_tqdm=False)[0])


def our_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("kvferry")]


def published(name):
    if not PUBLISHED.is_dir():
        pytest.skip(f"the published configs are not in {PUBLISHED}")
    return PUBLISHED / name


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPED)
def test_the_text_model_of_a_wrapped_checkpoint_matches_transformers(name, tmp_path, caplog):
    model = wrapped_model(name)
    for as_published in (True, False):  # or with the names that transformers' own modules have
        model.save_pretrained(tmp_path, save_original_format=as_published)
        assert error_of(tmp_path, model) < 1e-3
    assert all("only within its first 64 tokens" in each for each in our_warnings(caplog))
    assert bool(our_warnings(caplog)) == (name == "ministral3")


def test_shards_that_only_other_towers_need_are_not_downloaded(tmp_path, caplog):
    model, folder = wrapped_model("qwen3.5"), tmp_path / "model"
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors") | {
        "mtp.fc.weight": torch.ones(2),
        "mtp.norm.weight": torch.ones(2),
    }
    (folder / "model.safetensors").unlink()
    files = {name: "other.safetensors" if re.search("visual|mtp.fc", name) else "text.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    edit_json(folder / "model.safetensors.index.json", weight_map=files)
    with local_hub(tmp_path / "cache") as hub:
        hub.models["someone/model"] = folder
        assert error_of("someone/model", model) < 1e-3
    assert "text.safetensors" in hub.downloads and "other.safetensors" not in hub.downloads
    assert not our_warnings(caplog)


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3-moe"])
def test_experts_load_in_either_layout(name, tmp_path, caplog):
    model = random_model(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert load_file(tmp_path / "model.safetensors").keys() != load_file(tiny(name) / "model.safetensors").keys()
    assert max(error_of(folder, model) for folder in (tmp_path, tiny(name))) < 1e-3
    assert not our_warnings(caplog)


@pytest.mark.parametrize("size", [44, 36, 72])  # with the last two, one of the two matrices is square
def test_stacked_experts_may_be_transposed(size, tmp_path):
    model = random_model("qwen3-moe", moe_intermediate_size=size)
    model.config.save_pretrained(tmp_path)
    tensors = {name: each.mT.contiguous() if each.ndim == 3 else each for name, each in model.state_dict().items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert error_of(tmp_path, model) < 1e-3


def test_a_missing_expert_is_named(tmp_path):
    folder, name = (
        shutil.copytree(tiny("mixtral"), tmp_path / "model"),
        "model.layers.1.block_sparse_moe.experts.3.w2.weight",
    )
    tensors = load_file(folder / "model.safetensors")
    save_file({key: tensors[key].clone() for key in tensors.keys() - {name}}, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=f"{name} .* is missing"):
        quick_llm(folder)


def test_the_unused_keys_of_layers_that_share_their_kv_bring_no_warning(tmp_path, caplog):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "model")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"model.layers.3.self_attn.k_proj.weight": torch.ones(96, 72)}, folder / "model.safetensors")
    assert error_of(folder, judge(tiny("gemma4"))) < 1e-3
    assert not our_warnings(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-moe", "qwen3-next"])
def test_dummy_and_quantized_weights_run(name):
    def logprob(**settings):
        with quick_llm(tiny(name), max_model_len=64, **settings) as llm:
            return llm.generate(random_prompt(20), greedy(1), use_tqdm=False)[0].outputs[0].cumulative_logprob

    assert -6 < logprob(load_format="dummy") < 0
    assert 0 < abs(logprob(quantization="int8") - logprob()) < 0.2


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3.5", {"attention_backend": "xla-cpu"}, "device 'neuron' can't serve .* gated delta nets. Set device"),
        ("qwen3-next", {"device": "openvino"}, "device 'openvino' can't serve .* gated delta nets"),
        ("gemma4", {"device": "openvino"}, "device 'openvino' can't serve .* another's KV"),
        ("gpt-oss", {"attention_backend": "flashinfer"}, "attention sinks. Leave attention_backend at auto"),
        ("qwen3.5", {"tensor_parallel_size": 4}, "only 3 linear_num_key_heads"),
        ("phi3", {"max_model_len": 257}, "context is 256 tokens"),
    ],
    ids=lambda each: each if isinstance(each, str) and " " not in each else "",
)
def test_what_cannot_run_is_refused_from_the_config_alone(name, settings, message, tmp_path):
    shutil.copy(tiny(name) / "config.json", tmp_path)
    with pytest.raises(ConfigError, match=message):
        resolved(tmp_path, **settings)


def test_the_later_families_keep_their_identities():
    """These name folders of the disk tier. Renaming a spec's field, or changing its default, would lose them."""
    texts = {name: encode_spec(resolved(tiny(name)).spec) for name in LATER}
    assert {name: hashlib.sha256(text.encode()).hexdigest()[:12] for name, text in texts.items()} == {
        "phi3": "730d73a9feb0",
        "smollm3": "dde4cfa0974b",
        "granite": "ba29e8c235f8",
        "granitemoe": "043aa3ce3767",
        "mixtral": "1dce559ea50f",
        "qwen3-moe": "dd2e140cab47",
        "gpt-oss": "737d309cbc43",
        "gemma4": "863b60d3588d",
        "gemma4-moe": "18b4c7020204",
        "qwen3.5": "2722354683e4",
        "qwen3.5-moe": "e47892eca96b",
        "qwen3-next": "4e97e1146e01",
    }


def variants(value):
    """Copies with one fact changed."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            for other in variants(getattr(value, field.name)) if field.compare else ():
                yield dataclasses.replace(value, **{field.name: other})
    elif isinstance(value, tuple):
        for index, each in enumerate(value):
            for other in variants(each):
                yield getattr(value, "_make", tuple)((*value[:index], other, *value[index + 1 :]))
    elif isinstance(value, float):
        yield 2.0 if value == torch.inf else value + 1
    elif value is not None:
        yield not value if isinstance(value, bool) else value + ("x" if isinstance(value, str) else 1)


@pytest.mark.parametrize("name", ["phi3", "smollm3", "granite", "gpt-oss", "gemma4", "gemma4-moe", "qwen3-next"])
def test_every_fact_of_a_later_family_is_in_its_identity(name):
    spec = resolved(tiny(name)).spec
    texts = [encode_spec(each) for each in (spec, *variants(spec))]
    assert len(set(texts)) == len(texts) > 50


def test_a_wrapped_config_takes_overrides_and_gives_the_text_model_its_end_tokens():
    folder = published("google--gemma-4-26B-A4B")
    plain = resolved(folder, load_format="dummy")
    changed = resolved(
        folder, load_format="dummy", hf_overrides={"eos_token_id": [1, 106], "text_config": {"sliding_window": 64}}
    )
    assert (plain.generation.eos_ids, changed.generation.eos_ids) == ({1}, {1, 106})
    assert changed.spec.attention[0].window == 64 and model_identity(changed) != model_identity(plain)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("Qwen--Qwen3-VL-8B-Instruct", ["8.19 billion parameters, 36 layers", "144KiB"]),
        ("Qwen--Qwen3.5-27B", ["26.9 billion parameters, 64 layers (48 recurrent)", "64KiB", "149.7MiB for each"]),
        ("Qwen--Qwen3.5-35B-A3B", ["34.7 billion parameters (3.45 billion active)", "20KiB", "slots"]),
        ("google--gemma-4-26B-A4B", ["25.2 billion parameters (3.84 billion active)", "window of 1,024"]),
        ("mistralai--Mixtral-8x7B-v0.1", ["46.7 billion parameters (12.9 billion active)", "128KiB"]),
        ("Qwen--Qwen3-30B-A3B-FP8", ["Weights       29.9GiB", "fp8, kept in e4m3"]),
        ("nvidia--Gemma-4-31B-IT-NVFP4", ["Weights       29.6GiB", "modelopt, kept in e2m1"]),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", ["Weights       67.7GiB", "modelopt, kept in e4m3"]),
        ("openai--gpt-oss-20b", ["bfloat16", "Weights       12.9GiB", "mxfp4, kept in e2m1"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_published_config_is_planned_without_a_warning(name, phrases, capsys, caplog):
    assert main(["plan", str(published(name)), "--gpu-memory", "141GiB"]) == 0
    printed = capsys.readouterr().out
    assert all(phrase in printed for phrase in phrases), printed
    assert not our_warnings(caplog)


def test_a_published_config_is_refused_with_the_cause():
    with pytest.raises(ConfigError, match="architecture DeepseekV3ForCausalLM"):
        resolved(published("deepseek-ai--DeepSeek-V3"))


@pytest.mark.parametrize(
    ("file", "name"), [("qwen3.5-27b", "Qwen--Qwen3.5-27B"), ("gpt-oss-20b", "openai--gpt-oss-20b")]
)
def test_a_gpu_config_fits_one_80_gb_card(file, name, tmp_path, capsys, caplog):
    shutil.copy(published(name) / "config.json", tmp_path)
    path = ROOT / "configs" / f"{file}.yaml"
    model = ServeFile.of(str(path)).args["model"]
    (tmp_path / "serve.yaml").write_text(path.read_text().replace(f"model: {model}", f"model: {tmp_path}"))
    assert main(["plan", str(tmp_path / "serve.yaml"), "--gpu-memory", "79GiB"]) == 0
    assert "1 rank(s)" in capsys.readouterr().out and not our_warnings(caplog)
