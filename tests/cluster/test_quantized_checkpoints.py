"""SmolLM2 in FP8 and in 4-bit integers, as compressed-tensors writes them. One server is enough for both kinds."""

import pytest
import torch
import transformers

from kvferry.engine import LLM, SamplingParams
from support import quantized
from support.models import SMOLLM, downloaded, expected_logprobs, judge
from support.servers import config_file
from trials.compress import config_of, scheme_of

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENGINE = {"quantization": "compressed-tensors", "kv_cache_size": "64MiB", "max_model_len": 256, "threads": 1}


def smollm2(preset, **weights):
    """Its folder, and that of the floats that it stands for."""
    scheme = scheme_of(preset, **weights)
    packers = {quantized.PROJECTIONS: quantized.by_compressed_tensors(scheme)}
    return quantized.write(downloaded(SMOLLM), config_of(scheme, ignore=["lm_head"]), packers)


def check(text, logprobs, floats):
    assert "Paris" in text
    tokenizer = transformers.AutoTokenizer.from_pretrained(floats)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(text, add_special_tokens=False)
    rows = expected_logprobs(judge(floats), prompt + reply)[len(prompt) - 1 : -1]
    expected = rows.gather(1, torch.tensor(reply)[:, None]).flatten().tolist()
    assert logprobs[: len(reply)] == pytest.approx(expected, abs=0.15)  # a product may round its inputs to 8 bits


@pytest.mark.extended
def test_smollm2_in_4_bits_is_served_and_answers_as_transformers_does(ray):
    (folder, floats), config = smollm2("W4A16_ASYM", group_size=32), config_file("smollm2.yaml")
    config["applications"][0]["args"] = {"model": str(folder), "engine": ENGINE}
    with ray.serve(config) as server:
        body = {"messages": QUESTION, "temperature": 0, "max_tokens": 8, "logprobs": True}
        (choice,) = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    check(choice["message"]["content"], [entry["logprob"] for entry in choice["logprobs"]["content"]], floats)


def test_smollm2_in_fp8_answers_as_transformers_does():
    folder, floats = smollm2("FP8_DYNAMIC")
    with LLM(folder, **ENGINE) as llm:
        (reply,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=8, logprobs=0))[0].outputs
    check(reply.text, [row[token].logprob for row, token in zip(reply.logprobs, reply.token_ids, strict=True)], floats)
