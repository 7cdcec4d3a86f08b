"""The reply parser, in every format."""

import itertools
import json
import random
import re

import pytest

from kvferry.engine.text.parser import ReplyParser
from kvferry.engine.text.parts import Arguments, CallStart, Reasoning, Text, joined
from kvferry.engine.text.scanner import Scanner
from kvferry.engine.text.tools import FORMATS, format_of, reasoning_of
from support.formats import BOTH, SPECIAL, TEMPLATES, form_of, parse, summary, template, through_template


def written(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def in_every_cut(form, text):
    whole, places = parse(form, text), range(len(text) + 1)
    for cuts in [places, *([place] for place in places)]:
        assert parse(form, text, cuts) == whole, (text, cuts)
    return whole


XML = "<tool_call>\n<function=weather>\n{}</function>\n</tool_call>"
HARMONY_CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Rome"}<|call|>'
ROME = [("weather", {"city": "Rome"})]
# What models write, beyond what their templates do.
REPLIES = [
    ("hermes", f"Let me look.\n\n{tagged(written(*BOTH[0]))}\nDone.", "", "Let me look.Done.", BOTH[:1]),
    ("hermes", "<tool_call>" + written(*BOTH[0]) + "</tool_", "", "", BOTH[:1]),
    ("hermes", tagged('{"arguments": {"city": "Rome"}, "name": "weather"}'), "", "", ROME),
    ("hermes", tagged(written("weather", '{"city": "Rome"}')), "", "", ROME),
    ("hermes", tagged('{"name": "weather"}'), "", "", [("weather", {})]),
    (
        "hermes",
        f"\n<think> Use {tagged(written(*ROME[0]))} </think>\n\nNo ",
        f"Use {tagged(written(*ROME[0]))}",
        "No ",
        [],
    ),
    ("hermes", "<think>Cut </thi", "Cut </thi", "", []),
    (
        "hermes",
        tagged(json.dumps({"name": "patch", "arguments": {"input": 'a\n"😀\ud800'}})),
        "",
        "",
        [("patch", 'a\n"😀�')],
    ),
    ("hermes", tagged(written("patch", {"lines": 3})), "", "", [("patch", '{"lines": 3}')]),
    ("mistral", 'Sure [TOOL_CALLS]weather{"city": "Rome"}', "", "Sure", ROME),
    ("mistral", f"[TOOL_CALLS][{written(*ROME[0])}, {written('other', {})}]", "", written("other", {}) + "]", ROME),
    ("llama3", "\n" + "; ".join(written(*each, key="parameters") for each in BOTH), "", "", BOTH),
    (
        "llama3",
        'So <|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Rome"}}',
        "",
        "So",
        ROME,
    ),
    ("granite", json.dumps([{"arguments": {"city": "Rome"}, "name": "weather"}], indent=4), "", "", ROME),
    ("granite", "Here is my thought process: Hm. Here is my response: Yes", "Hm.", "Yes", []),
    ("qwen_xml", XML.format("<parameter=city>Rome</parameter>"), "", "", ROME),
    ("qwen_xml", XML.format("<parameter=days>\nsoon\n</parameter>\n"), "", "", [("weather", {"days": "soon"})]),
    ("qwen_xml", XML.format("<parameter=new>\n[1]\n</parameter>\n"), "", "", [("weather", {"new": [1]})]),
    ("qwen_xml", XML.format("<parameter=note>\n7\n</parameter>\n"), "", "", [("weather", {"note": "7"})]),
    ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Rome</arg_value></tool_call>", "", "", ROME),
    ("glm", "<tool_call>weather</tool_call>", "", "", [("weather", {})]),
    ("gemma4", '<|tool_call>call:weather{ "city": "Rome" }<tool_call|>', "", "", ROME),
    ("gemma4", "A<|channel>thought\nHm<channel|>B", "Hm", "AB", []),
    ("harmony", f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}", "", "Wait.", ROME),
    ("harmony", "<|channel|>analysis to=python<|message|>1 + 1<|call|>", "1 + 1", "", []),
    ("harmony", "goes on.<|return|>", "", "goes on.", []),
]
NOT_CALLS = [
    ("hermes", " Use <tool> or <think> if 1 < 2. \n<tool_ca"),
    ("hermes", tagged(written("unknown", {})) + " so"),
    ("hermes", tagged("[1, 2]")),
    ("hermes", tagged('{"name": ["weather"]}')),
    ("hermes", tagged(json.dumps({"arguments": {"long": "x" * 300}}))),
    ("mistral", "[TOOL_CALLS] are a thing"),
    ("llama3", '{"name": "weather", "age": 42} and more '),
    ("llama3", "It looks like " + written(*ROME[0], key="parameters")),
    ("granite", "[A link](there)"),
    ("qwen_xml", XML.replace("weather", "unknown")),
    ("glm", "<tool_call>weather is nice"),
    ("gemma4", "<|tool_call>call:unknown{}<tool_call|>"),
]


@pytest.mark.parametrize("reply", [*REPLIES, *[(kind, text, "", text, []) for kind, text in NOT_CALLS]])
def test_a_reply_is_read_the_same_wherever_it_is_cut(reply):
    kind, text, *expected = reply
    assert list(summary(in_every_cut(form_of(kind), text))) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back_in_every_cut(name):
    kind = TEMPLATES[name][0]
    assert format_of(template(name)) == kind
    reasoning = "Hm.\n\nSo <b>" if reasoning_of(template(name)) else ""
    is_single = kind in ("llama3", "harmony")  # these write one call a turn, with no text
    content = "" if is_single else "Let me look."
    calls = [*BOTH, ("patch", '+ a\n- "b"\n'), ("weather", {})]
    for some in [[call] for call in calls] if is_single else [calls]:
        form, reply = through_template(name, reasoning, content, some)
        assert summary(in_every_cut(form, reply)) == (reasoning, content, some)


@pytest.mark.parametrize("kind", FORMATS)
def test_damaged_replies_are_read_the_same_wherever_they_are_cut_and_show_no_special_token(kind):
    chance = random.Random(kind)
    samples = [text for each, text, *_ in REPLIES + NOT_CALLS if each == kind and len(text) < 200]
    for _ in range(40):
        pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|\W", "".join(chance.choices(samples, k=2)))
        for _ in range(chance.randrange(4)):
            pieces[chance.randrange(len(pieces))] = chance.choice([*SPECIAL, *pieces, *'"\\{[ \n', ""])
        text, form = "".join(pieces), form_of(kind, chance.choice(["before", "inside", "after"]), hidden=(*SPECIAL,))
        whole = parse(form, text)
        for cuts in (range(len(text)), *(sorted(chance.sample(range(len(text)), 4)) for _ in range(4))):
            assert parse(form, text, cuts) == whole, (text, cuts)
        shown = [part.text for part in whole if isinstance(part, Text | Reasoning)]
        assert [marker for marker in SPECIAL if any(marker in each for each in shown)] == [], text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_200_kb_argument_streams_and_no_text_is_read_twice(name, monkeypatch):
    long = "def f(x):\n    return {'a': \"<b>\"}[x] # and so on and so forth, in words\n" * 2800
    form, reply = through_template(name, "", "", [("search", {"query": long})])
    held, add = [], Scanner.add
    monkeypatch.setattr(Scanner, "add", lambda self, *given: (add(self, *given), held.append(len(self._text))))
    parser = ReplyParser(form)
    batches = [parser.feed(reply[start : start + 100]) for start in range(0, len(reply), 100)]
    assert len(long) > 200_000 and max(held) < 130 and all(batches[1:-1])
    assert summary(joined([*itertools.chain(*batches), *parser.feed("", last=True)]))[2] == [
        ("search", {"query": long})
    ]


def test_text_and_arguments_are_not_held_back():
    parser = ReplyParser(form_of("hermes"))
    assert parser.feed("One moment <tool") == [Text("One moment")]
    assert parser.feed('_call>{"name": "search", "arguments": {"qu') == [
        CallStart(0, "0", "search"),
        Arguments(0, '{"qu'),
    ]
    assert not parser.has_called
    assert parser.feed('ery": 1}') == [Arguments(0, 'ery": 1}')] and parser.has_called
    assert ReplyParser(form_of("llama3")).feed('{"answer": 4') == [Text('{"answer": 4')]


def test_a_format_is_never_guessed():
    knows_no_tools = "You have no tools. {{ 'Nor tools here' }}{{ messages }}"
    assert [format_of(each) for each in (knows_no_tools, "", template("gemma3"))] == ["hermes"] * 3
    others = ["{{ tools }}<seed:tool_call><function=f><parameter=a>", "{{ m['tools'] }}", template("deepseekv3")]
    assert list(map(format_of, others)) == [None] * 3
    names = ["qwen3", "deepseekv3", "gptoss", "diffusion_gemma", "mistral_args", "qwen2_5"]
    assert [reasoning_of(template(name)) for name in names] == ["think", "think", "harmony", "gemma4", "mistral", None]
