import pytest
import torch

from kvferry.engine import LLM
from support.models import greedy, judge, random_prompt, tiny

PROMPTS = [random_prompt(length, length) for length in (1, 16, 45, 100)]


def embed(llm, pooling):
    return torch.tensor([output.outputs.embedding for output in llm.embed(PROMPTS, pooling=pooling, use_tqdm=False)])


@pytest.mark.parametrize("pooling", ["mean", "last"])
@pytest.mark.parametrize("name", ["gemma2", "opt-350m"])
def test_embeddings_are_transformers_pooled_hidden_states_whether_cached_or_chunked(name, pooling):
    with torch.no_grad():
        states = [judge(tiny(name)).base_model(torch.tensor([each["prompt_token_ids"]]))[0][0] for each in PROMPTS]
    expected = torch.stack([each.mean(0) if pooling == "mean" else each[-1] for each in states])
    settings = {"skip_tokenizer_init": True, "max_model_len": 110}
    with LLM(tiny(name), **settings) as llm, LLM(tiny(name), max_num_batched_tokens=7, **settings) as chunked:
        cold = embed(llm, pooling)
        torch.testing.assert_close(cold, torch.nn.functional.normalize(expected), atol=1e-4, rtol=0)
        llm.generate(PROMPTS, greedy(1), use_tqdm=False)
        before = llm.counters.cached_tokens
        assert torch.equal(embed(llm, pooling), cold) and torch.equal(embed(chunked, pooling), cold)
        assert (llm.counters.cached_tokens > before) == (pooling == "last")
