"""What a grammar lets a model write, in every format, is what the parser reads and the schemas allow."""

import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from kvferry.engine import SamplingParams, StructuredOutputsParams
from kvferry.engine.request import Request
from kvferry.engine.sampling.grammars import UNCONSTRAINED
from kvferry.engine.text.lark import Unenforceable
from kvferry.engine.text.regular import as_regex
from kvferry.engine.text.thinking import ThinkingTracker
from kvferry.engine.text.tool_use import Tool, ToolUse
from kvferry.engine.text.tools import FORMATS, THINKING, reasoning_of
from support.formats import TEMPLATES, form_of, grammars, parse, summary, template, through_template, tokenizer
from support.schemas import SCHEMAS

EOS = 2
EVERY_FORMAT = pytest.mark.parametrize("kind", FORMATS)
EITHER_TOKENIZER = pytest.mark.parametrize("special", [False, True], ids=["spelled", "special"])
MIXED = {
    "type": "object",
    "$defs": {"unit": {"enum": ["C", "null", "1"]}},
    "properties": {
        "free": {"type": "string", "maxLength": 6},
        "unit": {"$ref": "#/$defs/unit"},
        "maybe": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
        "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 7, "maximum": 9}]},
        "day": {"type": "string", "format": "date"},
        "odd key": {"type": "array", "items": {"type": "object", "properties": {"u": {"$ref": "#/$defs/unit"}}}},
    },
    "required": ["unit", "either"],
}
PATCH = r"""
start: "Begin" LF line+ "End" LF?  // a comment
line: ("+" | "-") /(.{0,3})/ LF -> change
    | "\"" DIGIT~2 LF
%import common.LF
%import common.DIGIT
"""
TOOLS = [
    Tool("get", parameters=MIXED),
    Tool("get.person", parameters=SCHEMAS[0]),
    Tool("tree", parameters=SCHEMAS[5]),
    Tool("clock"),
    Tool("patch", custom=True, syntax="lark", grammar=PATCH),
    Tool("code", custom=True, syntax="regex", grammar=r'^[a-c"\\]{2}\n$'),
]
INPUTS = {"patch": r'Begin\n([+-].{0,3}\n|"\d\d\n)+End\n?', "code": r'[a-c"\\]{2}\n'}


def request_for(form, use, special, budget=None, **constraint):
    """Returns the form as the server would complete it, too."""
    thinking = form.thinking._replace(budget=budget)
    form = replace(form, tools=tuple(use.callable), constrained=frozenset(tool.name for tool in use.callable))
    grammar = grammars(special).of_reply(form, use, StructuredOutputsParams(**constraint) if constraint else None)
    assert grammars(special).problem(grammar) is None
    return form, Request("r", [1], SamplingParams(), frozenset(), {0: []}, grammar=grammar, thinking=thinking)


def accepts(request, special, text):
    (matcher,) = grammars(special).matchers(request).values()
    for token in tokenizer(special).encode(text, add_special_tokens=False):
        matcher.advance(token)
    return not matcher.error and (matcher.is_over or bool(matcher.allowed(())[0] >> EOS & 1))


def sample(request, special, seed, begun=""):
    """A reply of random allowed tokens. One that goes on from any of its tokens draws the same."""
    tokens = [*request.choices[0]] or tokenizer(special).encode(begun, add_special_tokens=False)
    (matcher,) = grammars(special).matchers(replace(request, choices={0: tokens})).values()
    while not matcher.is_over and len(tokens) < 600:
        allowed = np.unpackbits(np.frombuffer(matcher.allowed(()), np.uint8), bitorder="little").nonzero()[0]
        tokens.append(int(allowed[hash((seed, len(tokens))) % 10007 % len(allowed)]))
        matcher.advance(tokens[-1])
    assert matcher.error is None
    return tokens


def text_of(tokens, special):
    return tokenizer(special).decode([token for token in tokens if token != EOS])


@pytest.mark.parametrize("special", [pytest.param(False, marks=pytest.mark.slow), True], ids=["spelled", "special"])
@EVERY_FORMAT
def test_required_calls_follow_thinking_and_their_schemas(kind, special):
    names, most = set(), {}
    for parallel in (False, True):
        form, request = request_for(form_of(kind), ToolUse(TOOLS, "required", parallel=parallel), special, budget=3)
        for seed in range(14):
            if len(tokens := sample(request, special, seed + 25 * parallel)) == 600:
                continue
            _, text, calls = summary(parse(form, text_of(tokens, special)))
            assert calls and not text, text_of(tokens, special)
            most[parallel] = max(most.get(parallel, 0), len(calls))
            for name, given in calls:
                names.add(name)
                if name in INPUTS:
                    assert re.fullmatch(INPUTS[name], given)
                else:
                    jsonschema.validate(given, form.tools[[tool.name for tool in TOOLS].index(name)].schema)
    assert len(names) >= 5 and most[False] == 1 and (most[True] > 1) == (kind != "harmony")


@EITHER_TOKENIZER
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_strict_call_may_follow_thinking_and_text_as_the_template_writes_them(name, special):
    kind = TEMPLATES[name][0]
    reasoning = "Hm, <tool_call> or not?" if reasoning_of(template(name)) else ""
    content = "" if kind in ("llama3", "harmony") else "Let me look."
    good = {"city": "a <b>\nc", "days": [1], "note": "null or so"}
    form, reply = through_template(name, reasoning, content, [("weather", good)])
    reply = re.sub(r', "id": "\w+"', "", reply).replace("\n<|tool_call|>", "<|tool_call|>")
    _, request = request_for(form, ToolUse(form.tools, parallel=False), special)
    assert accepts(request, special, reply)
    assert not accepts(request, special, reply.replace("[1]", "1"))
    assert not accepts(request, special, reply.replace("weather", "whether"))
    only_text = (
        "<|channel|>final<|message|>No." if kind == "harmony" else "</think>" * (form.thinking.start == "inside")
    )
    assert accepts(request, special, only_text + "[1] No call.")

    # A tool whose schema can't be enforced takes any arguments.
    loose = replace(request, grammar=grammars(special).of_reply(form, ToolUse(form.tools), None))
    assert accepts(loose, special, reply.replace("[1]", "1"))


@EITHER_TOKENIZER
@pytest.mark.parametrize("start", ["before", "inside", "after"])
@pytest.mark.parametrize("kind", ["hermes", "mistral", "gemma4", "harmony", "granite"])
def test_a_constraint_begins_where_thinking_ends(kind, start, special):
    for constraint, answers in (({"json": {"enum": [[1]]}}, {"[1]"}), ({"choice": ["\n a", "b"]}, {"\n a", "b"})):
        form, request = request_for(form_of(kind, start), ToolUse(), special, budget=12, **constraint)
        begun = form.thinking.opener * (start == "before")
        for seed in range(4):
            reasoning, text, _ = summary(parse(form, text_of(sample(request, special, seed, begun), special)))
            assert text in answers and (len(reasoning) > 1) == (start != "after")


@EITHER_TOKENIZER
@pytest.mark.parametrize("budget", [0, 1, 20])
@pytest.mark.parametrize("name", THINKING)
def test_thinking_ends_at_its_budget_and_counts_as_that(name, budget, special):
    span = THINKING[name]._replace(budget=budget)
    request = Request("r", [1], SamplingParams(), frozenset(), {0: []}, grammar=UNCONSTRAINED, thinking=span)
    opener, closer = (tokenizer(special).encode(each, add_special_tokens=False) for each in span[:2])
    letters = tokenizer(special).encode("a" * max(0, budget - 1) + "é" * bool(budget), add_special_tokens=False)
    (matcher,) = grammars(special).matchers(request).values()
    tracker = ThinkingTracker(span)
    for token in (*opener, *letters, *closer):  # a character that has begun is finished first
        is_closing = tracker.inside and tracker.tokens >= len(letters)
        assert matcher.allowed(()) == ((1 << token).to_bytes(36, "little") if is_closing else None)
        matcher.advance(token)
        tracker.add(tokenizer(special).spelling(token))
    assert matcher.allowed(()) is None and not matcher.is_over and matcher.is_spent != span.anywhere
    assert not tracker.inside and tracker.tokens == len(letters) + len(closer) - 1


@EITHER_TOKENIZER
@EVERY_FORMAT
def test_a_reply_goes_on_the_same_from_its_tokens_alone(kind, special):
    form, request = request_for(form_of(kind, "inside"), ToolUse(TOOLS[-2:], "required", parallel=False), special, 9)
    tokens = sample(request, special, seed=1)
    assert all(summary(parse(form, text_of(tokens, special)))[::2])
    for count in [*range(1, 30, 2), len(tokens) // 2, len(tokens) - 3]:
        assert sample(replace(request, choices={0: tokens[:count]}), special, seed=1) == tokens


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: e\n?e: "(" e ")" | INT\n%import common.INT', ["((12))", "3"], ["((1)", ""]),
        ('start: "a"i ["."] "0".."3"~1..2', ["A.03", "a1"], ["a4", "ax1", "a111"]),
        ('start: W ("," W)*\nW.2: /[a-z]/+\n%import common (WS, INT)\n%ignore WS', ["a , bc"], ["a b"]),
        ('start: "#\\x41\\\\" /\\/./s  # why', ["#A\\/\n"], ["#A/a"]),
    ],
)
def test_a_tools_lark_grammar_as_a_regular_expression(grammar, good, bad):
    pattern = re.compile(as_regex("lark", grammar))
    assert [text for text in good + bad if pattern.fullmatch(text)] == good


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("start: other", "doesn't define 'other'"),
        ("start: <|a|>", "can't be read"),
        ("start: X\n%import python.X", "common terminals"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"', "too large"),
    ],
    ids=range(4),
)
def test_a_tools_grammar_that_cannot_be_enforced_is_refused(grammar, reason):
    with pytest.raises(Unenforceable, match=reason):
        as_regex("lark", grammar)


def test_tagged_arguments_need_a_schema_that_lists_them():
    use = ToolUse([Tool("f", parameters={"anyOf": [{"required": ["a"]}, {"required": ["b"]}]})])
    form = replace(form_of("qwen_xml"), constrained=frozenset("f"))
    assert "only list its properties" in grammars(False).problem(grammars(False).of_reply(form, use, None))
    assert grammars(False).problem(grammars(False).of_reply(replace(form, format=FORMATS["gemma4"]), use, None)) is None
