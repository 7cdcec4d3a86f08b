import json
import re

import jsonschema
import pytest

from kvferry.engine import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from kvferry.engine.request import Request
from kvferry.engine.sampling.grammars import Grammars, call_grammar, json_value
from kvferry.engine.text.tools import FORMATS, CallParser, ToolUse
from support.models import SMOLLM, tiny_chat_model
from support.schemas import SCHEMAS

CHAIN = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(6000)} | {"d6000": {"type": "null"}}


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_chat_model("llama"), kv_cache_size="32MiB") as llm:
        yield llm


def replies(llm, n=20, max_tokens=150, sampling=None, **constraint):
    params = SamplingParams(
        n=n, seed=0, max_tokens=max_tokens, structured_outputs=StructuredOutputsParams(**constraint), **sampling or {}
    )
    return llm.generate("Answer in JSON: ", params, use_tqdm=False)[0].outputs


@pytest.mark.parametrize("model", ["tiny", pytest.param(SMOLLM, marks=pytest.mark.slow)])
def test_200_sampled_replies_under_ten_schemas_all_validate(llm, model):
    llm = llm if model == "tiny" else LLM(model, kv_cache_size="256MiB")
    results = [(schema, reply) for schema in SCHEMAS for reply in replies(llm, json=schema)]
    whole = [(schema, reply.text) for schema, reply in results if reply.finish_reason != "length"]
    assert len(results) == 200 and len(whole) >= 190 and len({text for _, text in whole}) > 100
    for schema, text in whole:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_regex_choice_and_any_object(llm):
    pattern = r'\d{2}/[a-cé"]+\n'
    assert all(re.fullmatch(pattern, reply.text) for reply in replies(llm, regex=pattern))
    choices = ["yes", "yes, sir", 'n"ö\\', ""]
    assert {reply.text for reply in replies(llm, n=100, choice=choices)} == set(choices)
    closing = {"logit_bias": dict.fromkeys(llm.tokenizer.encode('"}]', add_special_tokens=False), 5)}
    objects = [
        json.loads(each.text)
        for each in replies(llm, sampling=closing, json_object=True)
        if each.finish_reason == "stop"
    ]
    assert len(objects) > 10 and all(isinstance(each, dict) for each in objects)


def test_a_finished_constraint_ends_the_reply_whatever_else_is_asked(llm):
    (reply,) = replies(
        llm, n=1, sampling={"ignore_eos": True, "min_tokens": 50, "logit_bias": {9: 100}}, choice=["abc"]
    )
    assert (reply.text, reply.finish_reason, len(reply.token_ids)) == ("abc", "stop", 3)
    assert {
        len(each.text) for each in replies(llm, sampling={"min_tokens": 6, "logit_bias": {2: 100}}, regex="a{1,9}")
    } == {6}


@pytest.mark.parametrize("swap_space", [1, 0])
def test_a_constraint_survives_swap_and_recomputing(llm, swap_space):
    with LLM(tiny_chat_model("llama"), num_kv_blocks=12, max_model_len=180, swap_space=swap_space) as cramped:
        assert replies(cramped, json=SCHEMAS[0]) == replies(llm, json=SCHEMAS[0])
        assert (cramped.counters.swapped_in_blocks if swap_space else cramped.counters.recomputed_tokens) > 0


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"json": {"type": "nonsense"}}, "nonsense"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"json": {"$defs": CHAIN, "$ref": "#/$defs/d0"}}, "nested too deeply"),
        ({"regex": "a?" * 100_000}, "too costly"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_constraint_is_refused_with_the_reason(llm, constraint, reason):
    with pytest.raises(InvalidRequest, match=reason):
        replies(llm, **constraint)
    assert replies(llm, n=1, choice=[reason])[0].text == reason


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_required_calls_follow_their_schemas_in_every_format(llm, name, parallel):
    schemas, grammars = {"person": SCHEMAS[0], "tree": SCHEMAS[5]}, Grammars.of(llm.resolved.source, llm.limits)
    grammar = call_grammar(ToolUse(schemas, True, parallel), FORMATS[name], grammars.marker, None)
    params = SamplingParams(n=20, seed=0, max_tokens=1000)
    parsers, calls = [CallParser(FORMATS[name], list(schemas)) for _ in range(20)], [[] for _ in range(20)]
    for event in llm.run(
        [Request("r", [1], params, frozenset({2}), {choice: [] for choice in range(20)}, grammar=grammar)]
    ):
        content, made = parsers[event.choice].feed(event.text, last=bool(event.finish_reason))
        assert content == "" or event.finish_reason == "length"  # a call that is cut short is no call
        calls[event.choice] += made
    assert min(map(len, calls)) == 1 and (max(map(len, calls)) > 1) == parallel
    for call in sum(calls, []):  # noqa: RUF017
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])


def test_an_opener_that_is_a_special_token_is_asked_for_by_its_id(llm):
    grammars = Grammars.of(llm.resolved.source, llm.limits)
    assert (grammars.marker("<s>"), grammars.marker("<tool_call>")) == ("<[1]>", '"<tool_call>"')


@pytest.mark.parametrize(
    ("year", "day", "is_real"),
    [("0000", "01", False), ("1900", "29", False), ("2000", "29", True), ("2024", "29", True), ("0001", "28", True)],
)
def test_only_real_dates_are_allowed(llm, year, day, is_real):
    grammar = f"start: {json_value({'type': 'string', 'format': 'date'})}"
    tokens = llm.tokenizer.encode(f'"{year}-02-{day}"', add_special_tokens=False)
    request = Request("r", [1], SamplingParams(), frozenset(), {0: tokens}, grammar=grammar)
    assert (Grammars.of(llm.resolved.source, llm.limits).matchers(request)[0].error is None) == is_real
