"""Conversations as clients send them fit templates as model makers publish them."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from kvferry.engine import LLM, ConfigError, InvalidRequest, SamplingParams
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.text.tokenizer import Tokenizer
from support.models import tiny_chat_model
from support.tokenizers import TEMPLATE, byte_tokenizer

PUBLISHED = Path(__file__).parents[3] / "shared" / "published" / "templates"
TURN = "[{{ m.role }}]{{ m.content }}"
OWN = {
    "gemma-2's rules": TEMPLATE,
    "drops the system": "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}",
    "tools as a message's text": "{% for m in messages %}" + TURN + "{{ '|' + m.tools if m.tools }}{% endfor %}",
    "tools as a message's list": (
        "{% for m in messages %}" + TURN + "{% for t in m.tools %}{{ t.function | tojson }}{% endfor %}{% endfor %}"
    ),
    "mistral's rules": (
        "{{ tools | tojson }}{% set turns = namespace(count=0) %}{% for m in messages %}"
        "{% if m.role in ('user', 'assistant') and 'tool_calls' not in m %}"
        "{% if (m.role == 'user') != (turns.count % 2 == 0) %}{{ raise_exception('Alternate') }}{% endif %}"
        "{% set turns.count = turns.count + 1 %}{% endif %}" + TURN + "{% for call in m.tool_calls %}"
        "{{ call.function.name + call.function.arguments if call.id | length == 9 else raise_exception('Id') }}"
        "{% endfor %}{{ raise_exception('Id') if m.role == 'tool' and m.tool_call_id | length != 9 }}{% endfor %}"
    ),
}
THEIRS = ["deepseekv3", "diffusion_gemma", "gemma", "gemma3", "glm4moe", "gptoss", "llama3_1", "phi3", "qwen2_5"]
THEIRS += ["qwen3", "qwen3_5_think"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]


def turns(*roles):
    return [{"role": role, "content": f"Text{number}."} for number, role in enumerate(roles)]


def called(*arguments):
    calls = [
        {"id": f"call_{number:024}", "type": "function", "function": {"name": "weather", "arguments": given}}
        for number, given in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Result{n}."} for n, call in enumerate(calls)]
    return [*turns("system", "user"), {"role": "assistant", "content": None, "tool_calls": calls}, *results]


CONVERSATIONS = {
    "system": turns("system", "user"),
    "developer": turns("developer", "user"),
    "two systems": turns("system", "developer", "user"),
    "a late system": turns("user", "assistant", "system", "user"),
    "a last system": turns("user", "system"),
    "repeats": turns("user", "user", "assistant", "assistant", "user"),
    "a greeting": turns("system", "assistant", "user"),
    "no calls": [*turns("user"), {"role": "assistant", "content": "Well.", "tool_calls": []}, *turns("user")],
    "a refusal": [*turns("user"), {"role": "assistant", "content": [{"refusal": "No."}]}, *turns("user")],
    "parallel calls": called('{"city": "Rome"}', {"city": "Oslo"}),
    "odd arguments": called("", None, "null", "[1]", '{"city": "Ro'),
    "a user after a result": [*called('{"city": "Rome"}'), {"role": "user", "content": "Thanks."}],
    "the older way to call": [
        *turns("user"),
        {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"city": "Rome"}'}},
        {"role": "function", "name": "weather", "content": "Result0."},
    ],
}


@functools.cache
def tokenizer():
    return Tokenizer(ModelSource(str(tiny_chat_model("llama"))))


def template(name):
    if name in THEIRS and not PUBLISHED.exists():
        pytest.skip(f"the published templates are not in {PUBLISHED}")
    return OWN.get(name) or (PUBLISHED / f"{name}.jinja").read_text()


@pytest.mark.parametrize("name", [*OWN, *THEIRS])
def test_no_text_call_result_or_tool_is_refused_or_lost(name):
    words = [f"{kind}{number}." for kind in ("Text", "Result") for number in range(5)]
    words += ["Rome", "Oslo", "Well.", "No.", "Thanks."]
    for tools in ([], TOOLS):
        for title, messages in CONVERSATIONS.items():
            prompt = tokenizer().render(messages, template(name), tools=tools)
            expected = [word for word in words if word in json.dumps(messages)] + ["clock"] * bool(tools)
            assert [word for word in expected if word not in prompt] == [], (title, prompt)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "gptoss", "glm4moe"])
def test_a_conversation_that_fits_is_written_as_transformers_writes_it(name):
    messages = [{**each, "content": each["content"] or ""} for each in called({"city": "Rome"})]
    options = {"chat_template": template(name), "tools": TOOLS[:1], "add_generation_prompt": True}
    expected = byte_tokenizer().apply_chat_template(messages, tokenize=False, **options)
    assert tokenizer().render(messages, **options) == expected
    assert tokenizer().render(called(""), **options) == tokenizer().render(called("{}"), **options)


def test_the_system_text_leads_the_first_user_turn_and_turns_are_merged():
    with LLM(tiny_chat_model("gemma2"), kv_cache_size="1MiB") as llm:
        (output,) = llm.chat(turns("system", "developer", "user", "user"), SamplingParams(max_tokens=1))
    assert output.prompt == "<s>[user] Text0.\n\nText1.\n\nText2.\n\nText3.\n[assistant] "


def test_results_follow_their_own_calls_when_a_template_takes_one_call_a_turn():
    *start, first, second = called({"city": "Rome"}, {"city": "Oslo"})
    prompt = tokenizer().render([*start, second, first], template("llama3_1"), tools=TOOLS)
    places = [prompt.index(word) for word in ("Rome", "Result0.", "Oslo", "Result1.")]
    assert places == sorted(places)


def test_tools_are_spelled_out_for_a_template_that_lacks_them():
    prompt = tokenizer().render(called('{"city": "Rome"}', ""), tools=TOOLS[1:])
    assert prompt.startswith('<s>[user] These functions are available:\n{"name": "clock"}\n')
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>' in prompt
    assert "[user] <tool_response>\nResult0.\n</tool_response>\n<tool_response>\nResult1.\n</tool_response>" in prompt


def test_tools_that_still_miss_the_prompt_are_refused():
    forgetful = "{{ tools[0] }}{{ messages }}"
    with pytest.raises(InvalidRequest, match="The template in chat_template leaves the tool 'clock' out"):
        tokenizer().render(turns("user"), forgetful, tools=TOOLS)


def test_a_model_with_several_templates_uses_the_one_for_tools(tmp_path):
    folder = shutil.copytree(tiny_chat_model("llama"), tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    for name in ("tool_use", "terse"):
        (folder / "additional_chat_templates" / f"{name}.jinja").write_text(name + "{{ tools }}{{ messages }}")
    several, terse = (Tokenizer(ModelSource(str(folder)), name) for name in (None, "terse"))
    assert several.render(turns("user")).startswith("<s>[user]")
    assert several.render(turns("user"), tools=TOOLS).startswith("tool_use")
    assert terse.render(turns("user")).startswith("terse")


def test_a_file_name_is_not_taken_for_a_template():
    with pytest.raises(ConfigError, match="no Jinja in it"):
        Tokenizer(ModelSource(str(tiny_chat_model("llama"))), "templates/chat.jinja")
    with pytest.raises(InvalidRequest, match="no Jinja in it"):
        tokenizer().render(turns("user"), "templates/chat.jinja")
