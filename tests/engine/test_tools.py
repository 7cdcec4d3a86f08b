import itertools
import json

import pytest

from kvferry.engine.text.tools import FORMATS, Call, CallParser, format_of

NAMES = ["weather", "search"]
WEATHER, SEARCH = {"city": "Zürich", "days": [1, 2]}, {"query": 'a } or "</tool_call>" or [TOOL_CALLS]'}
BOTH = [("weather", WEATHER), ("search", SEARCH)]


def written(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


REPLIES = [
    ("hermes", tagged(written(*BOTH[0])), "", BOTH[:1]),
    (
        "hermes",
        "Let me look.\n\n" + "\n".join(tagged(written(*each)) for each in BOTH) + "\nDone.",
        "Let me look.Done.",
        BOTH,
    ),
    ("hermes", "<tool_call>" + written(*BOTH[0]), "", BOTH[:1]),
    ("mistral", f"[TOOL_CALLS] [{', '.join(written(*each) for each in BOTH)}]", "", BOTH),
    (
        "mistral",
        "Sure " + "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}" for name, given in BOTH),
        "Sure",
        BOTH,
    ),
    ("llama3", "; ".join(written(*each, key="parameters") for each in BOTH), "", BOTH),
    ("llama3", "<|python_tag|>" + written(*BOTH[1], key="parameters"), "", BOTH[1:]),
    ("llama3", "\n" + written(*BOTH[0], key="parameters"), "", BOTH[:1]),
]
NOT_CALLS = [
    ("hermes", "Use <tool> if 1 < 2. \n<tool_ca"),
    ("hermes", tagged('{"name": "weather", "arguments": {"city": ')),
    ("hermes", tagged(written("unknown", {})) + " so"),
    ("hermes", tagged("[1, 2]")),
    ("hermes", tagged('{"name": ["weather"]}')),
    ("mistral", "[TOOL_CALLS] are a thing"),
    ("llama3", '{"answer": 42} and more '),
    ("llama3", "It looks like " + written(*BOTH[0], key="parameters")),
]


def parse(kind, text, cuts):
    parser, content, calls = CallParser(FORMATS[kind], NAMES), "", []
    for start, end in itertools.pairwise([0, *cuts, None]):
        more, made = parser.feed(text[start:end], last=end is None)
        content, calls = content + more, calls + made
    return content, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize(
    ("kind", "text", "content", "calls"), [*REPLIES, *[(*each, each[1], []) for each in NOT_CALLS]]
)
def test_the_same_calls_in_every_split(kind, text, content, calls):
    places = range(len(text) + 1)
    for cuts in [(), places, *itertools.combinations_with_replacement(places, 2)]:
        assert parse(kind, text, cuts) == (content, calls), cuts


def test_content_is_not_held_back_and_a_call_is_given_as_soon_as_it_is_whole():
    parser = CallParser(FORMATS["hermes"], NAMES)
    assert parser.feed("One moment <tool") == ("One moment", [])
    assert parser.feed('_call>{"name": "search", "arguments": {}}') == ("", [Call("search", "{}")])


def test_the_format_follows_the_chat_template():
    templates = ["{{ '<tool_call>' }}", "{{ '[TOOL_CALLS] [' }}", "{{ 'Environment: ipython' }}", ""]
    assert list(map(format_of, templates)) == ["hermes", "mistral", "llama3", "hermes"]


@pytest.mark.parametrize(("start", "piece"), [("", " "), ("", ""), ('<tool_call>{"a": [', '{"b": "}"}, ')])
def test_held_text_is_not_read_again_for_each_piece(start, piece, monkeypatch):
    parser, passes, read = CallParser(FORMATS["hermes"], NAMES), [], CallParser._skip_separators
    monkeypatch.setattr(CallParser, "_skip_separators", lambda *given: passes.append(1) or read(*given))
    content = [parser.feed(text)[0] for text in (start, *[piece] * 3000)] + [parser.feed("", last=True)[0]]
    assert "".join(content) == start + piece * 3000 and len(passes) <= 2
