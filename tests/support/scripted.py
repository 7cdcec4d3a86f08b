"""The graph, with a model that says what its prompt tells it to. Everything but the forward pass is real."""

import json
import re
import sys
import time
from functools import partial

from tokenizers import Tokenizer

from kvferry.cluster.replica.replica import Replica
from kvferry.deployments import app, cli
from kvferry.deployments.engine import EngineDeployment
from kvferry.engine.plan import Outcome, Sample
from kvferry.engine.scheduler import Scheduler

# It thinks between <think> tags, and calls tools as Hermes does.
TEMPLATE = (
    "{% if tools %}[tools] Write a call as <tool_call>JSON</tool_call>.\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}{% endif %}"
    "{% for message in messages %}[{{ message.role }}] "
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
ENDLESS_STEP_SECONDS = 0.005


def script(*replies):
    """A user's message that dictates the next replies. In them, RESULTS stands for the tools' results since."""
    return "Script: " + json.dumps(replies).replace("<", "\\u003c")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def reply_to(prompt):
    _, found, rest = prompt.rpartition("Script: ")
    if not found:
        return "Hello."
    replies, end = json.JSONDecoder().raw_decode(rest)
    results = re.findall(r"\[tool\] (.*?)</s>", rest[end:], re.S)
    turn = min(rest[end:].count("[assistant] "), len(replies)) - 1
    return replies[turn].replace("RESULTS", ", ".join(results))


class ScriptedReplica(Replica):
    def make_executor(self):
        executor, add = super().make_executor(), Scheduler.add
        tokenizer = Tokenizer.from_file(f"{self.spec.resolved.source.folder()}/tokenizer.json")
        replies = {}  # by seed, which a step's samplings have too
        decoding = {}  # by their number in the decode batch

        def scripted_add(scheduler, request, *more, **options):
            reply = reply_to(tokenizer.decode(request.prompt, skip_special_tokens=False))
            replies[request.params.seed] = tokenizer.encode(reply + "</s>", add_special_tokens=False).ids
            return add(scheduler, request, *more, **options)

        def scripted_run(plan):
            wanted = []  # each sampling's params, and how many tokens its sequence has generated
            if decodes := plan.decodes:
                decoding.update((each.number, each) for each in decodes.joined)
                for number, position in zip(decodes.numbers, decodes.positions, strict=True):
                    wanted.append((decoding[number].params, position + 1 - decoding[number].prompt_length))
            wanted += [(each.params, each.generated) for each in plan.samplings]
            if any(params.ignore_eos for params, _ in wanted):
                time.sleep(ENDLESS_STEP_SECONDS)
            scripts = [(replies[params.seed], generated) for params, generated in wanted]
            return Outcome([Sample(ids[generated % len(ids)], None) for ids, generated in scripts], [])

        Scheduler.add, executor.run = scripted_add, scripted_run
        return executor


class ScriptedEngine(EngineDeployment):
    replica_class = ScriptedReplica


def main():
    """`kvferry`'s command line."""
    app.build_graph = partial(app.build_graph, engine_class=ScriptedEngine)
    sys.exit(cli.main())
