"""A model's generation_config.json gives the defaults of sampling."""

import random
import shutil

import pytest
import torch

from kvferry.engine import ConfigError, SamplingParams
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from support.models import edit_json, judge, quick_llm, random_prompt, tiny

FILE = "generation_config.json"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def settled(folder, params, **settings):
    limits = ResolvedConfig.of(str(folder), EngineSettings(**settings)).limits(100, frozenset())
    return limits.make_request("id", [3], params, random.Random(0), None).params


def test_a_request_that_sets_nothing_generates_what_transformers_does(folder, caplog):
    edit_json(folder / FILE, do_sample=True, top_k=1, repetition_penalty=1.8)
    prompt = random_prompt(100)
    expected = judge(folder).generate(torch.tensor([prompt["prompt_token_ids"]]), max_new_tokens=16)[0, 100:].tolist()
    with quick_llm(folder) as llm:
        default, unpenalized = (
            llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids
            for params in (None, SamplingParams(repetition_penalty=1))
        )
    assert default == expected != unpenalized
    assert "defaults: top_k=1, repetition_penalty=1.8. To ignore them, set generation_config to none" in caplog.text


def test_a_request_wins_even_with_the_usual_value(folder):
    edit_json(folder / FILE, do_sample=True, temperature=0.6, top_p=0.9, min_p=0.1, stop_strings="END")
    params = settled(folder, SamplingParams(temperature=1, top_p=0.5))
    assert (params.temperature, params.top_p, params.min_p, list(params.stop)) == (1, 0.5, 0.1, ["END"])


def test_do_sample_false_is_greedy(folder):
    edit_json(folder / FILE, do_sample=False, temperature=0.6)
    assert settled(folder, SamplingParams()).temperature == 0


def test_max_new_tokens_is_for_a_request_with_no_limit(folder):
    edit_json(folder / FILE, max_new_tokens=30)
    asked = [SamplingParams(max_tokens=None), SamplingParams(), SamplingParams(max_tokens=50)]
    assert [settled(folder, params).max_tokens for params in asked] == [30, 16, 50]


def test_config_json_gives_them_where_there_is_no_such_file(folder):
    edit_json(folder / "config.json", repetition_penalty=1.3, do_sample=False, top_k=50)
    assert settled(folder, SamplingParams()).repetition_penalty == 1
    (folder / FILE).unlink()
    assert ResolvedConfig.of(str(folder), EngineSettings()).generation.defaults == {"repetition_penalty": 1.3}


def test_none_ignores_the_defaults_but_not_the_end_tokens(folder, caplog):
    edit_json(folder / FILE, top_k=1, temperature=-1, num_beams=4, eos_token_id=[7])
    with quick_llm(folder, generation_config="none") as llm:
        assert not llm.limits.defaults and llm.limits.eos_ids == {2, 7}
    assert "generation" not in caplog.text


def test_a_setting_that_is_not_applied_is_named(folder, caplog):
    edit_json(folder / FILE, num_beams=4, no_repeat_ngram_size=3, typical_p=1.0)
    quick_llm(folder).close()
    assert "doesn't apply the model's generation settings num_beams, no_repeat_ngram_size." in caplog.text


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_p": "high"}, {"eos_token_id": "</s>"}], ids=str)
def test_a_bad_value_is_refused_by_name(folder, bad):
    edit_json(folder / FILE, **bad)
    with pytest.raises(ConfigError, match=next(iter(bad))):
        ResolvedConfig.of(str(folder), EngineSettings())
