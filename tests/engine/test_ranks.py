import psutil
import pytest

from kvferry.engine import LLM
from kvferry.engine.errors import EngineFailure
from kvferry.engine.execution.ranks import cores_of_rank
from support.models import greedy, judge, largest_error, random_prompt, tiny


@pytest.mark.parametrize(
    ("nodes", "ranks", "expected"),
    [
        ([{0, 1}, {2, 3}], 2, [{0, 1}, {2, 3}]),
        ([{0}, {1}], 4, [{0}, {0}, {1}, {1}]),
        ([{0}, {1}, {2}, {3}], 2, [{0, 1}, {2, 3}]),
        ([{0, 1, 2, 3}], 2, [None, None]),
    ],
)
def test_ranks_are_pinned_one_to_a_numa_node(nodes, ranks, expected):
    assert [cores_of_rank(nodes, rank, ranks) for rank in range(ranks)] == expected


def test_ranks_that_share_a_kv_head_match_transformers_over_gloo_and_a_dead_one_ends_them_all():
    before = set(psutil.Process().children())
    settings = {"tensor_parallel_size": 2, "attention_backend": "reference", "kv_cache_size": "1MiB"}
    llm = LLM(tiny("mistral"), skip_tokenizer_init=True, **settings)
    assert largest_error(judge(tiny("mistral")), llm.generate(random_prompt(40), greedy(8))[0]) < 1e-3
    first, second = set(psutil.Process().children()) - before
    first.kill()
    with pytest.raises(EngineFailure, match="rank"):
        llm.generate(random_prompt(40), greedy(8))
    assert not second.is_running()
