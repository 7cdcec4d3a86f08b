"""gpt-oss's Harmony. A reply is several messages, each with a header that names its channel and any recipient.

<|channel|>analysis<|message|>Thinking.<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
<|start|>assistant<|channel|>final<|message|>Text.<|return|>
"""

import re
from collections.abc import Container, Sequence

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.formats.base import Answer, CallFormat, for_grammar
from kvferry.engine.text.formats.json_calls import read_arguments
from kvferry.engine.text.formats.parameters import enforced_schema
from kvferry.engine.text.lark import Lark, either
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool, ToolUse

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
CALL, RETURN = "<|call|>", "<|return|>"
HEADER_STARTS = (START, CHANNEL, " to=")
BODY_ENDS = (END, CALL, RETURN, START, CHANNEL)
RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")
THINKING = ThinkingSpan(f"{CHANNEL}analysis{MESSAGE}", END, anywhere=True)
# It knows three efforts, and always thinks.
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Harmony(CallFormat):
    signs = (r"<\|channel\|>", r"<\|message\|>")
    openers = ()
    markers = (*BODY_ENDS, CONSTRAIN, MESSAGE)
    ends = (CALL,)

    def read_reply(self, reader: Reader) -> Steps[None]:
        is_thinking = reader.thinking is not None and reader.thinking.start == "inside"
        while True:
            # A reply that continues a message has no header.
            if not is_thinking and (yield from reader.peek(*HEADER_STARTS)):
                pieces: list[str] = []
                yield from reader.until((MESSAGE,), pieces.append)
                header = "".join(pieces)
                is_thinking = reader.thinking is not None and f"{CHANNEL}analysis" in header
                if recipient := RECIPIENT.search(header):
                    yield from read_arguments(reader, recipient[1])
            found = yield from reader.prose(BODY_ENDS, reader.reasoning if is_thinking else reader.text)
            if not found:
                return
            if found in HEADER_STARTS:
                reader.unread(found)
            is_thinking = False

    def read_calls(self, reader: Reader) -> Steps[None]:
        """A call is a message like any other."""
        return self.read_reply(reader)

    def reply_grammar(
        self,
        lark: Lark,
        use: ToolUse,
        constrained: Container[str],
        thinking: ThinkingSpan | None,
        answer: Answer | None,
    ) -> str:
        text = lark.text(without=self.markers)
        whole = f"{lark.anything_through(END, self.markers)} {lark.markup(f'{START}assistant')}"
        start = thinking.start if thinking else "before"
        final = "" if start == "after" else lark.markup(f"{CHANNEL}final{MESSAGE}")
        answers = [] if use.choice == "required" else [f"{final} ({answer.item if answer else text})"]
        if tools := for_grammar(use, constrained):
            call = lark.rule(self.calls_grammar(lark, tools, use.parallel))
            if start == "after":
                answers.append(f"{whole} {call}")
            elif use.choice == "required" or answer:
                answers.append(call)
            else:
                answers.append(f"({lark.markup(f'{CHANNEL}commentary{MESSAGE}')} {whole})? {call}")
        thought = {"before": f"({lark.markup(THINKING.opener)} {whole})?", "inside": whole, "after": ""}[start]
        return f"{thought if thinking else ''} {either(answers)}"

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """A reply ends with its first call. The model writes the first header, and its template the second."""

        def call(tool: Tool) -> str:
            recipient = f" to=functions.{tool.name}"
            headers = (f"{CHANNEL}commentary{recipient} {CONSTRAIN}json", f"{recipient}{CHANNEL}commentary json")
            return f"{either(lark.markup(header + MESSAGE) for header in headers)} {lark.json(enforced_schema(tool))}"

        return either(map(call, tools))
