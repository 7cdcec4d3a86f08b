"""Passes what a request asks of thinking on to the chat template and to the engine."""

from typing import Any, Literal

from kvferry.deployments.processing.request import Conversation, Thinking
from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.formats.harmony import EFFORTS
from kvferry.engine.text.messages import REASONING_KEYS, normalized
from kvferry.engine.text.tools import THINKING, ReasoningName, names_in

SWITCHES = ("enable_thinking", "thinking")  # templates have either


class ThinkingControl:
    def __init__(self, name: ReasoningName | None, template: str) -> None:
        self._span = THINKING[name] if name else None
        self._efforts = EFFORTS if name == "harmony" else {}
        # In Harmony's template, `thinking` is a message's field.
        names = set() if name == "harmony" else names_in(template)
        self._switch = next((switch for switch in SWITCHES if switch in names), None)

    def variables(self, asked: Thinking) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self._switch and asked.is_on is not None:
            variables[self._switch] = asked.is_on
        if asked.effort:
            variables["reasoning_effort"] = self._efforts.get(asked.effort, asked.effort)
        return variables

    def span(self, conversation: Conversation, prompt: str, max_tokens: int | None) -> ThinkingSpan | None:
        """For a conversation that was rendered as `prompt`."""
        if self._span is None:
            return None
        start, budget = _start(self._span, conversation, prompt), conversation.thinking.budget
        is_off = conversation.thinking.is_on is False and not conversation.variables.get(self._switch or "")
        if is_off and (start == "inside" or not self._switch):  # the template can't turn it off
            budget = 0
        can_think = start != "after" or self._span.anywhere
        is_reached = budget is not None and (max_tokens is None or budget < max_tokens)
        return self._span._replace(start=start, budget=budget if can_think and is_reached else None)


def _start(span: ThinkingSpan, conversation: Conversation, prompt: str) -> Literal["before", "inside", "after"]:
    opener, ending = span.opener.rstrip(), prompt.rstrip()
    if ending.endswith(opener):
        return "inside"
    if ending.endswith(span.closer):
        return "after"
    if not (continued := conversation.variables.get("continue_final_message")):
        return "before"
    if continued in REASONING_KEYS:  # transformers takes the name of the field to continue
        return "inside"
    begun = normalized(conversation.messages[-1])["content"]
    return "inside" if begun.rfind(opener) > begun.rfind(span.closer) else "after"
