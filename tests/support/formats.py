"""A chat template of each tool format, and tokenizers that have the formats' markers as special tokens."""

import functools
import itertools
import json
import tempfile
from pathlib import Path

import pytest

from kvferry.engine.loading.source import ModelSource
from kvferry.engine.sampling.grammars import Grammars
from kvferry.engine.text.parser import ReplyForm, ReplyParser
from kvferry.engine.text.parts import CallStart, Reasoning, Text, joined
from kvferry.engine.text.tokenizer import Tokenizer
from kvferry.engine.text.tool_use import Tool
from kvferry.engine.text.tools import FORMATS, THINKING
from support.tokenizers import byte_tokenizer

PUBLISHED = Path(__file__).parents[3] / "shared" / "published" / "templates"
SPECIAL = """<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|python_tag|>
[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] <|tool_call|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>
<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>""".split()  # noqa: SIM905


def _mistral(calls):
    return (
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
        "{% if m.role == 'assistant' %}{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}{{ raise_exception('Id') if m.tool_calls[0].id | length != 9 }}"
        + calls
        + "{% endif %}</s>"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )


_NAMED = "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}ID[ARGS]{{ c.function.arguments | tojson }}"
# For the formats whose templates are not among the published ones.
OWN = {
    "mistral_list": _mistral(
        '[TOOL_CALLS] [{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}'
        "{{ ', ' if not loop.last }}{% endfor %}]"
    ),
    "mistral_ids": _mistral(_NAMED.replace("ID", "[CALL_ID]{{ c.id }}") + "{% endfor %}"),
    "mistral_args": _mistral(_NAMED.replace("ID", "") + "{% endfor %}"),
    "granite": (
        "{% if tools %}<tools>Answer with <|tool_call|> and a list. {{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    ),
}


def template(name):
    if name not in OWN and not PUBLISHED.exists():
        pytest.skip(f"the published templates are not in {PUBLISHED}")
    return OWN.get(name) or (PUBLISHED / f"{name}.jinja").read_text()


@functools.cache
def tokenizer(special):
    """A token for each byte, and if `special`, one for each marker."""
    pretrained = byte_tokenizer()
    pretrained.add_tokens(SPECIAL * special, special_tokens=True)
    with tempfile.TemporaryDirectory() as folder:
        pretrained.save_pretrained(folder)
        (Path(folder) / "config.json").write_text(json.dumps({}))
        return Tokenizer(ModelSource(folder))


@functools.cache
def grammars(special):
    return Grammars(tokenizer(special).as_json(), len(tokenizer(special).pretrained), [2])


TYPES = {"city": "string", "days": "array", "hot": "boolean", "note": ["string", "null"], "zip": "string"}
TOOLS = (
    Tool("weather", "Today's", {"type": "object", "properties": {key: {"type": TYPES[key]} for key in TYPES}}),
    Tool("search", "Finds", {"type": "object", "properties": {"query": {"type": "string"}, "by": {"type": "object"}}}),
    Tool("patch", custom=True),
)
WEATHER = {"city": 'Zürich\n "Nord" \\', "days": [1, -2.5], "hot": True, "note": None, "zip": "8001"}
SEARCH = {"by": {"a": [{"b": "c, d: e"}]}, "query": 'a } or "</tool_call>" or </parameter> <b> [TOOL_CALLS]'}
BOTH = [("weather", WEATHER), ("search", SEARCH)]
THINKS = {"harmony": "harmony", "gemma4": "gemma4", "mistral": "mistral", "granite": "granite"}


def form_of(kind, start="before", **more):
    return ReplyForm(FORMATS[kind], TOOLS, thinking=THINKING[THINKS.get(kind, "think")]._replace(start=start), **more)


def parse(form, text, cuts=()):
    parser, parts = ReplyParser(form), []
    for start, end in itertools.pairwise([0, *cuts, None]):
        parts += parser.feed(text[start:end], last=end is None)
    assert all(isinstance(part, CallStart) or part.text for part in parts)
    return joined(parts)


def summary(parts):
    """The reasoning, the text, and each call's name and arguments."""
    calls = [
        (start.name, given.text if start.custom else json.loads(given.text))
        for start, given in itertools.pairwise(parts)
        if isinstance(start, CallStart)
    ]
    return *("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Text)), calls


# Each template, with its format and what ends a turn in it.
TEMPLATES = {
    "qwen2_5": ("hermes", "<|im_end|>"),
    "qwen3": ("hermes", "<|im_end|>"),
    "qwen3_5_think": ("qwen_xml", "<|im_end|>"),
    "llama3_1": ("llama3", "<|eot_id|>"),
    "glm4moe": ("glm", "<|observation|>"),
    "diffusion_gemma": ("gemma4", "<|tool_response>"),
    "gptoss": ("harmony", "<|call|>"),
    "granite": ("granite", "</s>"),
    **dict.fromkeys(("mistral_list", "mistral_ids", "mistral_args"), ("mistral", "</s>")),
}


def through_template(name, reasoning, content, calls):
    """The reply that the template writes for a message, and the form in which to read it."""
    kind, ending = TEMPLATES[name]
    listed = [
        {"id": f"call_{number}", "custom": {"name": tool, "input": given}}
        if isinstance(given, str)
        else {"id": f"call_{number}", "function": {"name": tool, "arguments": json.dumps(given)}}
        for number, (tool, given) in enumerate(calls)
    ]
    question = [{"role": "user", "content": "Well?"}]
    turn = [{"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": listed}]
    turn += [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in listed]
    options = {"chat_template": template(name), "tools": [tool.for_template() for tool in TOOLS]}
    prompt, whole = (tokenizer(False).render(messages, **options) for messages in (question, question + turn))
    assert whole.startswith(prompt), "the next turn would miss the prefix cache"
    start = "inside" if prompt.endswith("<think>\n") else "before"
    return form_of(kind, start), whole.removeprefix(prompt).partition(ending)[0]
