"""SmolLM2 in FP8 and in 4-bit integers, as compressed-tensors writes them, behind a server."""

import pytest
import torch
import transformers

from support import quantized
from support.models import SMOLLM, downloaded, expected_logprobs, judge
from support.servers import config_file
from trials.compress import config_of, scheme_of

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize(("preset", "weights"), [("FP8_DYNAMIC", {}), ("W4A16_ASYM", {"group_size": 32})], ids=str)
def test_a_quantized_smollm2_answers_as_transformers_does(preset, weights, ray):
    scheme = scheme_of(preset, **weights)
    packers = {quantized.PROJECTIONS: quantized.by_compressed_tensors(scheme)}
    folder, floats = quantized.write(downloaded(SMOLLM), config_of(scheme, ignore=["lm_head"]), packers)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]

    config = config_file("smollm2.yaml")
    engine = {"quantization": "compressed-tensors", "kv_cache_size": "64MiB", "max_model_len": 256, "threads": 1}
    config["applications"][0]["args"] = {"model": str(folder), "engine": engine}
    with ray.serve(config) as server:
        body = {"messages": QUESTION, "temperature": 0, "max_tokens": 8, "logprobs": True}
        (choice,) = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
        assert "widened" not in server.process.log()

    assert "Paris" in choice["message"]["content"]
    reply = tokenizer.encode(choice["message"]["content"], add_special_tokens=False)
    rows = expected_logprobs(judge(floats), prompt + reply)[len(prompt) - 1 : -1]
    found = [entry["logprob"] for entry in choice["logprobs"]["content"]][: len(reply)]
    # In bfloat16 a product may round its inputs to 8 bits.
    assert found == pytest.approx(rows.gather(1, torch.tensor(reply)[:, None]).flatten().tolist(), abs=0.15)
