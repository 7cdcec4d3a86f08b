import shutil

import numpy as np
import pytest
import torch

from kvferry.engine import LLM, ConfigError
from kvferry.kernels.openvino import compiled
from support.exports import exports
from support.models import expected_logprobs, greedy, largest_error, random_prompt
from support.servers import launched

pytestmark = [pytest.mark.slow, pytest.mark.extended]
COMMAND = "optimum-cli export openvino .* --task text-generation-with-past"


def load(folder, **settings):
    return LLM(folder, **{"device": "openvino", "kv_cache_size": "8MiB", "threads": 1} | settings)


def unpaged(folder):
    """The export as it is, called like a model of transformers. The original won't do: an export rounds its rotary
    frequencies to float16, besides its weights."""
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    model = compiled.core().compile_model(folder / "openvino_model.xml", "CPU", exact)

    def run(tokens):
        ids = tokens.numpy()
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        logits = model.create_infer_request().infer(inputs | {"beam_idx": np.zeros(1, np.int32)})[0]
        return type("Output", (), {"logits": torch.from_numpy(logits)})

    return run


@pytest.mark.parametrize("kind", ["fp16", "int8", "int4"])
def test_an_export_gives_its_own_logits_cold_cached_and_swapped(kind, monkeypatch):
    monkeypatch.setattr(compiled, "ACTIVATION_GROUP", 0)  # that rounding would hide a small error
    folder = exports() / kind
    with load(folder, kv_cache_size=None, num_kv_blocks=10, max_model_len=128) as llm:
        outputs = [llm.generate(random_prompt(70), greedy(12))[0] for _ in range(2)]
        outputs += llm.generate([random_prompt(9 + seed, seed) for seed in range(8)], greedy(60))
        assert outputs[1].num_cached_tokens == 64 and llm.counters.swapped_in_blocks > 0
    model = unpaged(folder)
    assert max(largest_error(model, output) for output in outputs) < 1e-3


def test_a_short_prompt_and_then_one_of_1024_tokens_stream_from_an_fp16_export():
    model = unpaged(exports() / "fp16")
    with launched(exports() / "fp16", "--device", "openvino", "--kv-cache-size", "16MiB", "--threads", "1") as server:
        for length in (16, 1024):
            prompt = random_prompt(length)["prompt_token_ids"]
            stream = server.stream(prompt=prompt, temperature=0, min_tokens=16, max_tokens=16, logprobs=0)
            expected = []
            for _ in range(16):
                logprobs = expected_logprobs(model, prompt)[-1].clone()
                logprobs[2] = -torch.inf  # min_tokens bans the end token
                prompt = [*prompt, int(logprobs.argmax())]
                expected.append(float(logprobs.max()))
            assert stream.result()[0]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
            assert stream.usage["prompt_tokens"] == length


def test_an_export_without_kv_inputs_is_refused_with_the_command_that_works():
    with pytest.raises(ConfigError, match=f"no KV inputs, as happens with --task text-generation.*{COMMAND}"):
        load(exports() / "no-kv")


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("openvino_model.bin", lambda data: data[:1000], "has 1,000 of its"),
        ("openvino_model.xml", lambda data: data[:1000], "is unreadable"),
        ("openvino_model.xml", lambda data: data.replace(b'type="Swish"', b'type="Wish"'), "can't page its attention"),
    ],
)
def test_a_damaged_export_is_refused(tmp_path, name, damage, reason):
    path = shutil.copytree(exports() / "fp16", tmp_path / "copy") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=f"{reason}.*{COMMAND}"):
        load(path.parent)


@pytest.mark.parametrize(
    ("settings", "remedy"), [({"device": "cpu"}, "Set device to openvino"), ({"quantization": "int8"}, "export again")]
)
def test_settings_that_an_export_cannot_honour_are_refused(settings, remedy):
    with pytest.raises(ConfigError, match=remedy):
        load(exports() / "fp16", **settings)
