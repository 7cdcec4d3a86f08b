import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvferry.engine import LLM, ConfigError
from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.loader import load_weights
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.reference.backend import ReferenceBackend
from support.models import SMOLLM, downloaded, greedy, judge, largest_error, random_model, random_prompt, tiny

TENSOR = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    random_model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    return sorted(tmp_path.glob("model-*.safetensors"))


def reply(model, **settings):
    with LLM(model, skip_tokenizer_init=True, **{"kv_cache_size": "4MiB"} | settings) as llm:
        return llm.generate(random_prompt(20), greedy(8))[0]


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_sharded_safetensors(sharded):
    assert len(sharded) > 2
    assert reply(sharded[0].parent).outputs == reply(tiny("llama")).outputs


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_checkpoint(folder, zipped):
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert reply(folder).outputs == reply(tiny("llama")).outputs


def test_code_in_a_bin_checkpoint_is_never_run(folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save(load_file(folder / "model.safetensors") | {"extra": Payload()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="holds code besides weights"):
        reply(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_checkpoint_keeps_its_type(tmp_path, dtype):
    random_model("llama").to(dtype).save_pretrained(tmp_path)
    assert ResolvedConfig.of(str(tmp_path), EngineSettings()).dtype == dtype
    assert largest_error(judge(tmp_path), reply(tmp_path, kv_cache_dtype="float32")) < 1e-3


def test_dummy_weights_need_no_checkpoint_and_follow_the_seed(folder):
    (folder / "model.safetensors").unlink()
    one, again, other = (reply(folder, load_format="dummy", seed=seed).outputs for seed in (1, 1, 2))
    assert one == again != other


def test_each_rank_reads_only_its_own_slice(monkeypatch):
    resolved, read, elements = (
        ResolvedConfig.of(str(tiny("llama")), EngineSettings(tensor_parallel_size=3)),
        Checkpoint.read,
        [],
    )
    monkeypatch.setattr(Checkpoint, "read", lambda *given: elements.append((part := read(*given)).numel()) or part)
    load_weights(resolved, resolved.shards[1], ReferenceBackend())
    assert sum(elements) == pytest.approx(random_model("llama").num_parameters() / 3, rel=0.02)


def test_the_identity_follows_the_weights_and_config_but_not_the_folder_or_device(folder):
    def identity(model, **settings):
        return model_identity(ResolvedConfig.of(str(model), EngineSettings(**settings)))

    original = identity(tiny("llama"))
    assert identity(folder, attention_backend="reference", block_size=32) == original
    others = [identity(tiny("llama", seed=1)), *(identity(folder, load_format="dummy", seed=seed) for seed in (0, 1))]
    edit_config(folder, rms_norm_eps=0.1)
    assert len({original, identity(folder), *others}) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "mamba", "architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM.*Use a causal model of: gemma2",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "can't run"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized by hqq"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"intermediate_size": 101}, r"has the shape \[100, 72\], not \[101, 72\]"),
    ],
)
def test_a_bad_config_gets_one_clear_message(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=message):
        reply(folder)


def test_a_missing_tensor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if name != TENSOR}, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=f"{TENSOR} .* is missing"):
        reply(folder)


@pytest.mark.parametrize("keep", [None, 0, 20, -1])
def test_a_missing_or_truncated_shard_is_named(sharded, keep):
    if keep is None:
        sharded[1].unlink()
    else:
        sharded[1].write_bytes(sharded[1].read_bytes()[:keep])
    with pytest.raises(ConfigError, match=f"{sharded[1].name}.*ownload"):
        reply(sharded[1].parent)


def test_a_model_too_big_for_the_machine_is_refused_before_its_weights_are_made(folder):
    edit_config(folder, intermediate_size=10**10)
    with pytest.raises(ConfigError, match=r"doesn't fit: a rank's weights take .*TiB"):
        reply(folder, load_format="dummy")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"kv_cache_size": None, "num_kv_blocks": 8, "max_model_len": 200},
            "holds 128 tokens but max_model_len is 200",
        ),
        ({"kv_cache_size": "100TiB"}, "Lower kv_cache_size"),
        ({"max_model_len": 1025}, "the model's context is 1,024"),
        ({"tensor_parallel_size": 7}, "only 6 heads"),
        ({"device": "cuda", "tensor_parallel_size": 6}, r"needs 6 GPU\(s\)"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_start(settings, message):
    with pytest.raises(ConfigError, match=message):
        reply(tiny("llama"), **settings)


def test_a_missing_folder_or_tokenizer_is_named(tmp_path):
    with pytest.raises(ConfigError, match="doesn't exist"):
        LLM(tmp_path / "nothing")
    with pytest.raises(ConfigError, match="has no tokenizer.json"):
        LLM(tiny("llama"))


def test_a_gated_model_without_a_token_says_how_to_get_one(tmp_path):
    asked = []

    class GatedHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        code = "from kvferry.engine.loading.source import ModelSource; ModelSource('someone/gated').folder()"
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert "'someone/gated' is gated" in done.stderr and "HF_TOKEN" in done.stderr
    assert asked and all(path.endswith("config.json") for path in asked)


def test_a_cached_model_asks_the_hub_for_its_branch_once(monkeypatch):
    commit, asked, download = downloaded(SMOLLM).name, [], huggingface_hub.hf_hub_download

    def watched(model, name, revision):
        asked.append(revision)
        return download(model, name, revision=revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", watched)
    LLM(SMOLLM, max_model_len=64).close()
    assert asked[0] is None and set(asked[1:]) == {commit}
