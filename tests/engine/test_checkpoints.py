"""Checkpoints as people publish them. Each gives transformers' logits, or is refused with the cause."""

import dataclasses
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

from kvferry.engine import ConfigError
from kvferry.engine.loading.config import UNSUPPORTED
from kvferry.engine.loading.identity import encode_spec, model_identity
from kvferry.engine.loading.loader import load_weights
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.spec import ModelSpec, Names
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.reference.backend import ReferenceBackend
from support.models import TINY, edit_json, greedy, judge, largest_error, quick_llm, random_model, random_prompt, tiny

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 123\n"
# In transformers' order of preference.
LAYOUTS = ("whole", "shards", "bin", "bin shards")
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 5.0],
    "long_factor": [9.0] * 6,
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def tensors_of(name, seed=0, **changes):
    return {key: value.clone() for key, value in random_model(name, seed, **changes).state_dict().items()}


def write(folder, tensors, layout="whole"):
    def save(name, part):
        torch.save(part, folder / name) if "bin" in layout else save_file(part, folder / name, {"format": "pt"})

    stem, suffix = ("pytorch_model", "bin") if "bin" in layout else ("model", "safetensors")
    if "shards" not in layout:
        return save(f"{stem}.{suffix}", tensors)
    places = {key: f"{stem}-0000{number % 2 + 1}-of-00002.{suffix}" for number, key in enumerate(tensors)}
    for name in set(places.values()):
        save(name, {key: value for key, value in tensors.items() if places[key] == name})
    edit_json(folder / f"{stem}.{suffix}.index.json", metadata={}, weight_map=places)


def with_config(name, folder, **changes):
    shutil.copytree(tiny(name), folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **changes)
    return folder


def reply(folder):
    with quick_llm(folder) as llm:
        return llm.generate(random_prompt(30), greedy(2), use_tqdm=False)[0]


def assert_matches_transformers(folder):
    output = reply(folder)
    assert largest_error(judge(folder), output) < 1e-3


def resolved(folder, **settings):
    return ResolvedConfig.of(str(folder), EngineSettings(**settings))


@pytest.mark.parametrize("stored", ["different", "equal", "only the head", "only the embedding"])
def test_a_tied_config_follows_the_head_that_is_stored(folder, stored, caplog):
    tensors = tensors_of("llama")
    if stored == "equal":
        tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors.pop({"only the head": EMBEDDING, "only the embedding": HEAD}.get(stored), None)
    write(folder, tensors)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(folder)
    assert ("stores a different head" in caplog.text) == (stored == "different")
    plan = resolved(folder)
    assert ("head" in load_weights(plan, plan.shards[0], ReferenceBackend()).matrices) == (stored == "different")


def test_an_untied_config_without_a_head_is_refused(folder):
    write(folder, {key: value for key, value in tensors_of("llama").items() if key != HEAD})
    with pytest.raises(ConfigError, match=f"{HEAD} .* is missing"):
        reply(folder)


@pytest.mark.parametrize("first", range(len(LAYOUTS)), ids=LAYOUTS)
def test_of_several_sets_of_weights_the_one_that_transformers_takes_is_used(folder, first):
    (folder / "model.safetensors").unlink()
    for seed, layout in enumerate(LAYOUTS[first:]):
        write(folder, tensors_of("llama", seed), layout)
    for name in ("consolidated.safetensors", "model.fp16.safetensors", "training_args.bin", "model-00003.safetensors"):
        (folder / name).write_text("left over")
    assert_matches_transformers(folder)


def test_an_index_whose_shards_are_gone_is_ignored_beside_whole_weights(folder):
    edit_json(folder / "model.safetensors.index.json", weight_map={HEAD: "model-00001-of-00002.safetensors"})
    assert_matches_transformers(folder)


def test_the_config_may_name_the_weights(folder):
    save_file(tensors_of("llama", 1), folder / "other.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", transformers_weights="other.safetensors")
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": LFS_POINTER}, "Git LFS pointer.*git lfs pull"),
        ({"model.safetensors": None, "pytorch_model.bin": LFS_POINTER}, "Git LFS pointer"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "LoRA adapter.*Merge"),
        ({"config.json": None, "adapter_config.json": "{}"}, "no config.json.*LoRA adapter"),
        ({"model.safetensors": None, "model.gguf": ""}, "only files such as model.gguf"),
        ({"model.safetensors": None, "model-00001-of-00002.safetensors": ""}, "with an index of its shards"),
        ({"model.safetensors": None, "model.safetensors.index.json": "{}"}, "no weight_map"),
        (
            {"model.safetensors": None, "model.safetensors.index.json": '{"weight_map": {"a": "../b"}}'},
            "outside its folder",
        ),
        ({"config.json": "[]"}, "Can't read .*config.json"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_folder_that_cannot_be_loaded_is_refused_with_the_cause(folder, files, message):
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        reply(folder)


def test_a_link_to_weights_that_are_gone_is_named(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../blobs/gone")
    with pytest.raises(ConfigError, match="link to a file that is gone"):
        reply(folder)


def test_tensors_that_the_config_has_no_use_for_get_a_warning(folder, caplog):
    write(folder, tensors_of("llama") | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    reply(folder)
    assert "no use for" not in caplog.text
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert_matches_transformers(folder)
    assert "9 tensor(s) that its config.json has no use for, such as model.layers.1." in caplog.text


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 100.0} | parameters}


MIXED = ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"layer_types": MIXED}),
        ("mistral", {"layer_types": MIXED[::-1], "model_type": "ministral", "architectures": ["MinistralForCausalLM"]}),
        ("llama", rope(rope_type="proportional", partial_rotary_factor=0.5)),
        ("llama", rope(rope_type="proportional", partial_rotary_factor=0.4, factor=2.0)),
        ("llama", rope(**LONGROPE)),
        ("llama", rope(**LONGROPE, factor=2.0)),
        ("llama", rope(**LONGROPE, attention_factor=1.5)),
        ("llama", rope(**LONGROPE) | {"original_max_position_embeddings": 128}),
        ("llama", rope(rope_type="dynamic", factor=4.0)),
        ("llama", rope(rope_type="default", partial_rotary_factor=0.5)),
        ("qwen2", {"partial_rotary_factor": 0.5}),
        ("gemma2", rope(rope_type="default", partial_rotary_factor=0.5)),
        ("gemma3", {"partial_rotary_factor": 0.5}),
        ("llama", rope(rope_type="proportional") | {"partial_rotary_factor": 0.5}),
        ("llama-yarn", {"original_max_position_embeddings": 16}),
        ("llama-llama3", {"original_max_position_embeddings": 16}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        # Keys of other families, which transformers doesn't read for these.
        ("llama", {"sliding_window": 4}),
        ("llama", {"hidden_activation": "relu"}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("gemma2", {"hidden_act": "relu"}),
        ("gemma3", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
        ("gpt2", {"reorder_and_upcast_attn": True, "scale_attn_weights": False}),
        *[("llama", {"hidden_act": name}) for name in ("gelu_accurate", "gelu_python", "gelu_python_tanh")],
    ],
    ids=str,
)
def test_a_config_that_transformers_takes_gives_its_logits(tmp_path, name, changes):
    assert_matches_transformers(with_config(name, tmp_path, **changes))


def test_longrope_ends_at_its_original_context(folder, caplog):
    edit_json(folder / "config.json", **rope(**LONGROPE))
    assert resolved(folder).spec.context == 64
    assert "original context of 64 tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        *[("llama", {key: {"any": 1}}, key) for key in UNSUPPORTED],
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"auto_map": {"AutoModel": "own.Own"}, "architectures": ["OwnForCausalLM"]}, "auto_map"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", rope(rope_type="su"), "rope_type 'su'"),
        ("llama", rope(rope_type="linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", rope(rope_type="dynamic", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", rope(**LONGROPE | {"short_factor": [1.0]}), "short_factor"),
        ("llama", rope(rope_type="llama3", factor=2.0), "low_freq_factor"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention' in layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_key_that_is_not_implemented_is_refused_by_name(tmp_path, name, changes, named):
    with pytest.raises(ConfigError, match=named):
        resolved(with_config(name, tmp_path, **changes))


def test_a_key_that_nothing_reads_gets_a_warning(folder, caplog):
    for name in TINY:
        resolved(tiny(name))
    resolved(with_config("gemma2", folder / "gemma", hidden_act="gelu_pytorch_tanh", sliding_window_size=8))
    assert not caplog.text
    edit_json(folder / "config.json", sliding_window=4, use_qk_norm=True, switched_off=False)
    resolved(folder)
    assert "have no effect, here or in transformers: sliding_window, use_qk_norm." in caplog.text


def random_folder(folder, rng):
    """Writes a checkpoint, and returns the cause for which it has to be refused, if there is one."""
    name, tied = rng.choice(["llama", "qwen3", "gemma2", "opt", "opt-350m", "gpt2"]), rng.random() < 0.5
    model = random_model(name, tie_word_embeddings=False)
    model.config.tie_word_embeddings, model.config.architectures = tied, [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors, cause = dict(model.state_dict()), None

    head = rng.choice(["different", "different", "equal", "absent"])
    if head == "equal":
        tensors[HEAD] = model.get_input_embeddings().weight.detach().clone()
    elif head == "absent":
        del tensors[HEAD]
        cause = None if tied else f"{HEAD} .* is missing"

    prefix = f"{model.base_model_prefix}."
    spelling = rng.choices(["usual", "bare", "doubled", "compiled"], [5, 3, 2, 1])[0]
    if spelling == "bare":
        tensors = {key.removeprefix(prefix): value for key, value in tensors.items()}
    elif spelling != "usual":
        start = prefix if spelling == "doubled" else "_orig_mod."
        tensors = {start + key: value for key, value in tensors.items()}
        cause = "start with '_orig_mod.'" if spelling == "compiled" else cause

    chosen, *stale = sorted(rng.sample(LAYOUTS, rng.randint(1, 3)), key=LAYOUTS.index)
    write(folder, tensors, chosen)
    if "shards" in chosen and rng.random() < 0.15:
        next(folder.glob("*-00002-of-*")).unlink()
        cause = "lacks .*-00002-of-"
    for layout in stale:
        write(folder, {key: -value for key, value in tensors.items()}, layout)
    for leftover in rng.sample(["optimizer.pt", "training_args.bin", "consolidated.safetensors", "model.gguf"], 2):
        (folder / leftover).write_text("left over")
    return cause


def test_a_random_folder_matches_transformers_or_is_refused_with_the_cause(tmp_path):
    causes = []
    for seed in range(24):
        folder = tmp_path / f"seed-{seed}"
        causes.append(random_folder(folder, random.Random(seed)))
        if causes[-1]:
            with pytest.raises(ConfigError, match=causes[-1]):
                reply(folder)
        else:
            assert_matches_transformers(folder)
    assert len(causes) / 2 < causes.count(None) < len(causes)


@pytest.mark.parametrize("kind", [ModelSpec, Names, AttentionSpec, MlpSpec, Rotary])
def test_every_field_of_a_spec_is_in_its_encoding(kind):
    spec = resolved(tiny("llama")).spec

    def changed(value, change):
        """With the change made in every record of this kind."""
        if isinstance(value, kind):
            return dataclasses.replace(value, **change)
        if dataclasses.is_dataclass(value):
            return dataclasses.replace(value, **{key: changed(each, change) for key, each in vars(value).items()})
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(changed(each, change) for each in value)
        return value

    others = {"layers": spec.layers[:1], "names": Names(head=None), "rotary": None}
    for field in dataclasses.fields(kind):
        assert encode_spec(changed(spec, {field.name: others.get(field.name, "other")})) != encode_spec(spec), (
            field.name
        )


def test_whole_weights_beside_stale_shards_lose_the_identity_of_the_shards(folder, tmp_path):
    """045ac0f loaded the shards, so a disk tier may hold their KV."""
    (folder / "model.safetensors").unlink()
    write(folder, tensors_of("llama", 1), "shards")
    of_shards = model_identity(resolved(folder))
    shutil.copy(tiny("llama") / "model.safetensors", folder)
    assert of_shards != model_identity(resolved(folder)) == model_identity(resolved(tiny("llama")))


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama", {"hidden_activation": "relu"}), ("llama-yarn", {"original_max_position_embeddings": 16})],
    ids=str,
)
def test_a_config_that_was_misread_loses_the_identity_that_it_had(tmp_path, name, changes):
    spec = resolved(with_config(name, tmp_path, **changes)).spec
    # 045ac0f took the first key, which only Gemma has, and overlooked the second.
    plain = resolved(tiny(name)).spec
    mlp = dataclasses.replace(plain.layers[0].feed_forward, activation=changes.get("hidden_activation", "silu"))
    misread = dataclasses.replace(plain, layers=tuple(layer._replace(feed_forward=mlp) for layer in plain.layers))
    assert encode_spec(spec) != encode_spec(misread)
