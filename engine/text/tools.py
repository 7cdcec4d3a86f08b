"""The formats in which models write tool calls and thinking, and which of them a chat template uses."""

from typing import Literal

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.formats import gemma4, glm, granite, harmony, hermes, llama3, mistral, qwen_xml
from kvferry.engine.text.formats.base import CallFormat

FormatName = Literal["hermes", "qwen_xml", "llama3", "mistral", "gemma4", "harmony", "glm", "granite"]
ReasoningName = Literal["think", "mistral", "gemma4", "harmony", "granite"]

# The first whose signs are in a template is its format.
FORMATS: dict[FormatName, CallFormat] = {
    "harmony": harmony.Harmony(),
    "gemma4": gemma4.Gemma4(),
    "mistral": mistral.Mistral(),
    "granite": granite.Granite(),
    "qwen_xml": qwen_xml.QwenXml(),
    "glm": glm.Glm(),
    "hermes": hermes.Hermes(),
    "llama3": llama3.Llama3(),
}
THINKING: dict[ReasoningName, ThinkingSpan] = {
    "harmony": harmony.THINKING,
    "gemma4": gemma4.THINKING,
    "mistral": mistral.THINKING,
    "granite": granite.THINKING,
    "think": ThinkingSpan("<think>", "</think>", gap="\n\n"),
}


def format_of(template: str) -> FormatName | None:
    """None for a format that we don't know. A template that knows nothing of tools is taught the Hermes format."""
    for name, each in FORMATS.items():
        if each.is_in(template):
            return name
    return None if names_in(template) & {"tools", "tool_calls"} else "hermes"


def reasoning_of(template: str) -> ReasoningName | None:
    for name, span in THINKING.items():
        if span.opener.strip() in template or (name == "think" and span.closer in template):
            return name
    return None


def markers_of(calls: FormatName | None, reasoning: ReasoningName | None) -> list[str]:
    """The texts that the two formats look for. They may be, or have in them, special tokens."""
    texts = [*FORMATS[calls].openers, *FORMATS[calls].markers, *FORMATS[calls].ends] if calls else []
    return [*texts, THINKING[reasoning].opener, THINKING[reasoning].closer] if reasoning else texts


def names_in(template: str) -> set[str]:
    """The variables and fields that a template may read, without the words of its prose."""
    import jinja2

    try:
        tokens = list(jinja2.Environment().lex(template))
    except jinja2.TemplateSyntaxError:  # rendering will report it
        return set()
    return {text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string")}
