import json
import re

import jsonschema
import pytest

from kvferry.engine import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from kvferry.engine.request import Request
from kvferry.engine.sampling.grammars import Grammars, json_value
from kvferry.engine.text.parser import ReplyForm
from kvferry.engine.text.tool_use import Tool, ToolUse
from kvferry.engine.text.tools import FORMATS, THINKING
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


@pytest.mark.parametrize("grammar", ['start: "(" start ")" | "x"  // Lark', 'root ::= e\ne ::= "(" e ")" | "x"'])
def test_a_grammar_in_lark_or_gbnf(llm, grammar):
    texts = {reply.text for reply in replies(llm, grammar=grammar) if reply.finish_reason == "stop"}
    assert len(texts) > 1 and all(text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2) for text in texts)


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
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "neither Lark"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"regex": "\ud800"}, "surrogate"),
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


def test_an_engine_goes_on_from_the_middle_of_thinking_or_of_a_call(llm):
    span = THINKING["think"]._replace(start="inside", budget=20)
    use = ToolUse([Tool("person", parameters=SCHEMAS[0])], "required", parallel=False)
    form = ReplyForm(FORMATS["qwen_xml"], constrained=frozenset({"person"}), thinking=span)
    grammar = Grammars.of(llm.resolved.source, llm.limits).of_reply(form, use, None)

    def run(tokens):
        params = SamplingParams(seed=1, max_tokens=400)
        events = list(llm.run([Request("r", [1], params, frozenset({2}), {0: tokens}, grammar=grammar, thinking=span)]))
        return tokens + [token for event in events for token in event.token_ids], events[-1].thinking_tokens

    whole, thought = run([])
    assert 20 <= thought < 32 and llm.tokenizer.decode(whole).endswith("</function>\n</tool_call>")
    for count in (5, thought - 3, thought + 20, len(whole) - 30):
        assert run(whole[:count]) == (whole, thought)


def test_an_opener_that_is_a_special_token_is_asked_for_by_its_id(llm):
    grammars = Grammars.of(llm.resolved.source, llm.limits)
    assert grammars.split("a<s>b<tool_call>") == ["a", 1, "b<tool_call>"]


@pytest.mark.parametrize(
    ("year", "day", "is_real"),
    [("0000", "01", False), ("1900", "29", False), ("2000", "29", True), ("2024", "29", True), ("0001", "28", True)],
)
def test_only_real_dates_are_allowed(llm, year, day, is_real):
    grammar = f"start: {json_value({'type': 'string', 'format': 'date'})}"
    tokens = llm.tokenizer.encode(f'"{year}-02-{day}"', add_special_tokens=False)
    request = Request("r", [1], SamplingParams(), frozenset(), {0: tokens}, grammar=grammar)
    assert (Grammars.of(llm.resolved.source, llm.limits).matchers(request)[0].error is None) == is_real
