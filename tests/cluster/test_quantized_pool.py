"""Two replicas with 4-bit weights, 8-bit KV and speculation, held to `LLM` without speculation."""

import pytest

from kvferry.engine import LLM, SamplingParams
from support.models import random_prompt, tiny_chat_model
from support.servers import faulty_config
from trials.client import wait_for

pytestmark = pytest.mark.slow

ENGINE = {"quantization": "int4", "kv_cache_dtype": "u8", "num_kv_blocks": 400, "max_model_len": 1024, "threads": 1}
# Two letters, so that some drafts are right.
SAMPLING = {"max_tokens": 600, "temperature": 2, "logit_bias": {70: 50, 71: 50}}


def test_a_drained_stream_moves_with_its_8_bit_blocks_and_keeps_its_text(ray):
    model, prompts = str(tiny_chat_model("gemma2")), [random_prompt(40, seed) for seed in range(4)]
    with LLM(model, **ENGINE) as llm:
        outputs = llm.generate(prompts, SamplingParams(seed=1, **SAMPLING))
    config = faulty_config(model=model, engine=ENGINE | {"speculative_tokens": 4}, pools={"main": {"min_replicas": 2}})
    with ray.serve(config) as server:
        wait_for(lambda: len(server.serving()) == 2, "two replicas")
        streams = [server.stream(prompt=each["prompt_token_ids"], seed=1, **SAMPLING) for each in prompts]
        wait_for(lambda: all(stream.pieces for stream in streams), "every stream to be under way")
        server.drain(max(server.serving(), key=lambda replica: replica["running"]))
        for stream, output in zip(streams, outputs, strict=True):
            assert stream.wait().usage["completion_tokens"] == 600
            assert "".join(piece["text"] for piece in stream.pieces) == output.outputs[0].text != ""
        counters = server.counters()
    assert counters["migrations"] and counters["transferred_blocks"] and counters["prefill_tokens"] <= 4 * 40
    assert 0 < counters["accepted_tokens"] < counters["guessed_tokens"]
