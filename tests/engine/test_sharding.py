"""Every later family's split over ranks."""

import pytest

from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from support.models import LATER, expected_logprobs, judge, random_prompt, tiny
from support.thread_ranks import logprobs_of_ranks

TOKENS = random_prompt(16)["prompt_token_ids"]


@pytest.mark.parametrize("name", LATER)
def test_each_rank_gets_the_logits_of_transformers(name):
    resolved, expected = (
        ResolvedConfig.of(str(tiny(name)), EngineSettings()),
        expected_logprobs(judge(tiny(name)), TOKENS),
    )
    for ranks, even in ((2, False), (2, True), (3, False)):
        assert (logprobs_of_ranks(resolved, TOKENS, ranks, even) - expected).abs().max() < 1e-3
