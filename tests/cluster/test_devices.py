"""Blocks between the CPU, XLA and OpenVINO pools. `scripts/test-neuron` runs this where all three are installed."""

import itertools

import pytest

from kvferry.engine import LLM, SamplingParams
from kvferry.kernels.registry import installed
from support.models import random_prompt, tiny_chat_model
from support.servers import faulty_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xla,
    pytest.mark.skipif(not installed("torch-xla"), reason="torch-xla needs torch 2.9: scripts/test-neuron runs this"),
]
ENGINE = {"dtype": "float32", "num_kv_blocks": 300, "max_model_len": 128, "max_num_seqs": 4, "threads": 1}
PARAMS = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "logprobs": 0}
OTHERS = {
    # The two ranks share three KV heads, so one head is on both.
    "xla": {"device": "neuron", "attention_backend": "xla-cpu", "tensor_parallel_size": 2, "block_size": 64},
    "openvino": {"device": "openvino"},
}


@pytest.mark.parametrize(("others", "cpu"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_prompt_is_decoded_on_another_device_with_the_same_text_and_no_second_prefill(ray, others, cpu):
    model, seeds, prompt_tokens = str(tiny_chat_model("qwen2")), itertools.count(), 0
    pools = {name: pool | {"role": others} for name, pool in OTHERS.items()} | {"cpu": {"device": "cpu", "role": cpu}}
    with (
        ray.serve(faulty_config(model=model, engine=ENGINE, pools=pools)) as server,
        LLM(model, device="cpu", **ENGINE) as llm,
    ):
        server.process.wait_for(lambda: len(server.serving()) == 3, "all three pools")

        def every_pool_has_served():
            """The router chooses, so send rounds until it has chosen each."""
            nonlocal prompt_tokens
            prompts = [random_prompt(length, next(seeds)) for length in (40, 64, 71, 99)]
            streams = [server.stream(prompt=prompt["prompt_token_ids"], **PARAMS) for prompt in prompts]
            for stream, output in zip(streams, llm.generate(prompts, SamplingParams(**PARAMS)), strict=True):
                reply, choice = output.outputs[0], stream.result()[0]
                logprobs = [entry.logprob for each in reply.logprobs for entry in each.values()]
                assert (choice["text"], choice["token_logprobs"]) == (reply.text, pytest.approx(logprobs, abs=1e-3))
                prompt_tokens += len(output.prompt_token_ids)
            server.wait_until_idle()
            return all(replica["blocks"]["cached"] for replica in server.serving())

        server.process.wait_for(every_pool_has_served, "a request on each pool")
        counters = server.counters()
        assert (counters["prefill_tokens"], counters["recomputed_tokens"]) == (prompt_tokens, 0)
        assert counters["transferred_blocks"] > 0
        assert "running on XLA's CPU device" in server.process.log()
