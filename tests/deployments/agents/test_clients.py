"""Real clients, against a scripted model on two engine replicas behind two ingress replicas."""

import argparse
import json
import re
import sys
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest
import yaml
from codex_cli_bin import bundled_codex_path
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from kvferry.deployments.bench import command as bench
from support import scripted
from support.agent_types import RESPONSE_EVENT, checked_message, checked_message_events, checked_response
from support.loopback import run_isolated, unshare
from support.models import random_model
from support.scripted import call, script
from support.servers import ROOT, config_file, launched
from support.tokenizers import byte_tokenizer
from trials.client import Client, wait_for
from trials.servers import replica_pids

pytestmark = pytest.mark.slow
needs_isolation = pytest.mark.skipif(not unshare(), reason="`unshare --net` can't give this client its own network")

KEY, MODEL, CONTEXT = "sesame", "scripted", 65_536
HTTP_PORTS = range(30_000, 31_001)  # from which Serve gives each ingress replica one
ASK = script(
    "<think>Where is she?</think>Let me look." + call("locate", person="Ada"),
    "<think>Now the weather.</think>" + call("weather", city="Oslo"),
    "It is RESULTS.",
)
ANSWER = "It is Oslo, Sleet."
RESULTS = {("locate", "Ada"): "Oslo", ("weather", "Oslo"): "Sleet"}
SCHEMAS = {
    name: {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    for name, key in (("locate", "person"), ("weather", "city"))
}


def run_tool(name, arguments):
    (value,) = (json.loads(arguments) if isinstance(arguments, str) else arguments).values()
    return RESULTS[name, value]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = scripted.TEMPLATE
    tokenizer.save_pretrained(folder)
    random_model("llama", max_position_embeddings=CONTEXT).save_pretrained(folder)
    engine = {"threads": 1, "kv_cache_size": "256MiB", "attention_backend": "reference"}
    args = {"model": str(folder), "served_model_name": MODEL, "engine": engine, "frontend_replicas": 2}
    config, path = config_file("smollm2.yaml"), folder / "serve.yaml"
    config["applications"][0]["args"] = args | {"pools": {"main": {"min_replicas": 2}}}
    path.write_text(yaml.safe_dump(config))
    command = [sys.executable, "-c", "from support.scripted import main; main()", "serve"]
    with launched(path, command=command, api_key=KEY, env={"PYTHONPATH": str(ROOT / "tests")}) as server:
        server.process.wait_for(lambda: len(server.serving()) == len(ingresses(server)) == 2, "every replica")
        yield server


def ingresses(server):
    """A client for each ingress replica's own port, to which the proxy passes requests."""
    pids = replica_pids("Ingress", psutil.Process(server.process.popen.pid))
    ports = [each.laddr.port for pid in pids for each in psutil.Process(pid).net_connections() if not each.raddr]
    return [Client(f"http://127.0.0.1:{port}") for port in sorted(ports) if port in HTTP_PORTS]


def openai_at(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, http_client=direct)


def anthropic_at(server, key=KEY):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=direct, timeout=240)


@pytest.mark.parametrize("stream", [False, True])
def test_openai_finishes_a_tool_loop_over_chat(server, stream):
    chat, messages = openai_at(server).chat.completions, [{"role": "user", "content": ASK}]
    tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
    for _ in range(3):
        if stream:
            with chat.stream(model=MODEL, messages=messages, tools=tools) as events:
                for event in (each for each in events if each.type == "chunk"):
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
                message = events.get_final_completion().choices[0].message
        else:
            reply = chat.create(model=MODEL, messages=messages, tools=tools)
            message = ChatCompletion.model_validate(reply.to_dict()).choices[0].message
        messages.append(message.to_dict())
        for each in message.tool_calls or ():
            result = run_tool(each.function.name, each.function.arguments)
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
    assert message.content == ANSWER and messages[1]["reasoning"] == "Where is she?"


@pytest.mark.parametrize("stream", [False, True])
def test_openai_finishes_a_tool_loop_over_responses_changing_ingress_each_turn(server, stream):
    tools = [{"type": "function", "name": name, "parameters": each} for name, each in SCHEMAS.items()]
    turn, seen = {"input": ASK}, []
    for number in range(3):
        responses = openai_at(ingresses(server)[number % 2]).responses
        if stream:
            with responses.stream(model=MODEL, tools=tools, **turn) as events:
                for event in events:
                    RESPONSE_EVENT.validate_python(event.to_dict(warnings=False))
                response = events.get_final_response()
        else:
            response = responses.create(model=MODEL, tools=tools, **turn)
            checked_response(response.to_dict())
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": run_tool(each.name, each.arguments)}
            for each in response.output
            if each.type == "function_call"
        ]
        turn, seen = {"input": results, "previous_response_id": response.id}, [*seen, response]
    assert response.output_text == ANSWER
    assert [item.type for item in seen[0].output] == ["reasoning", "message", "function_call"]
    assert seen[0].usage.output_tokens_details.reasoning_tokens >= len("Where is she?")
    assert len(list(responses.input_items.list(response.id, limit=2))) == 8
    assert responses.input_tokens.count(model=MODEL, tools=tools, input=ASK).input_tokens == seen[0].usage.input_tokens
    openai_at(ingresses(server)[1]).responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)


def test_a_background_response_outlives_its_stream_and_is_cancelled_at_the_other_ingress(server):
    here, there = (openai_at(each).responses for each in ingresses(server))
    with here.create(input="Hi", background=True, stream=True, extra_body={"ignore_eos": True}) as events:
        name = next(events).response.id
    before = server.counters()["generated_tokens"]
    wait_for(lambda: server.counters()["generated_tokens"] > before + 100, "it to run on")
    assert there.retrieve(name).status == "in_progress" and there.cancel(name).status == "cancelled"
    server.wait_until_idle()
    assert here.retrieve(name).status == "cancelled"
    name = here.create(input="Hi", background=True).id
    assert wait_for(lambda: there.retrieve(name).output_text, "the response") == "Hello."


def test_a_custom_tool_in_a_namespace_is_called_within_its_grammar(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /[a-z"]+/ "\\n")+'}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    tools[0]["tools"][0]["format"] = grammar
    ask = script(call("files__patch", input='+a"b\n+c\n'), "RESULTS")
    responses = openai_at(server).responses
    first = responses.create(input=ask, tools=tools)
    (item,) = first.output
    assert (item.type, item.namespace, item.name, item.input) == ("custom_tool_call", "files", "patch", '+a"b\n+c\n')
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Patched"}
    assert responses.create(input=[result], tools=tools, previous_response_id=first.id).output_text == "Patched"


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_finishes_a_tool_loop_that_hits_the_cache_despite_the_billing_line(server, stream):
    client, messages, seen = anthropic_at(server), [{"role": "user", "content": ASK}], []
    tools = [{"name": name, "input_schema": each} for name, each in SCHEMAS.items()]
    for number in range(3):
        system = [
            {"type": "text", "text": each} for each in (f"x-anthropic-billing-header: cch={number};", "Go. " * 300)
        ]
        ask = {"model": MODEL, "system": system, "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
        count = client.messages.count_tokens(**ask).input_tokens
        if stream:
            with client.messages.stream(max_tokens=2 * CONTEXT, **ask) as events:
                # The other events are the package's own.
                sent = [each.to_dict(warnings=False) for each in events if each.type.startswith(("message", "content"))]
                message = events.get_final_message()
            checked_message_events(sent)
        else:
            message = client.messages.create(max_tokens=2 * CONTEXT, **ask)
            checked_message(message.to_dict())
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
        assert not seen or message.usage.cache_read_input_tokens > 0.9 * seen[-1][1]
        results = [
            {"type": "tool_result", "tool_use_id": each.id, "content": run_tool(each.name, each.input)}
            for each in message.content
            if each.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        seen.append((message, count))
    assert [block.type for block in seen[0][0].content] == ["thinking", "text", "tool_use"]
    assert (message.content[0].text, message.stop_reason) == (ANSWER, "end_turn")


def test_anthropic_raises_its_own_errors(server):
    ask = {"model": MODEL, "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic_at(server, "wrong").messages.create(**ask)
    messages = anthropic_at(server).messages
    with pytest.raises(anthropic.NotFoundError, match=f"Use '{MODEL}'"):
        messages.create(**ask | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(system="a" * CONTEXT, **ask)
    with pytest.raises(anthropic.BadRequestError, match="limits.max_stop_strings"):
        messages.create(stop_sequences=["a"] * 65, **ask)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60_000}),
    ],
)
def test_hanging_up_aborts_the_request(server, path, body):
    with server.http.stream("POST", path, json=body | {"stream": True, "ignore_eos": True}) as response:
        assert any("delta" in line for line in response.iter_lines())
    server.wait_until_idle()


@needs_isolation
def test_openai_agents_finishes_a_tool_loop_with_its_defaults(server, tmp_path):
    env = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY, "OPENAI_DEFAULT_MODEL": MODEL}
    env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    command = [sys.executable, Path(__file__).with_name("agents_sdk_client.py"), ASK]
    done = run_isolated(command, httpx.URL(server.url).port, env=env)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["outputs"] == [ANSWER, ANSWER]
    assert [RESPONSE_EVENT.validate_python(each).type for each in result["events"]].count("response.completed") == 3


CODEX_OFFLINE = """
[analytics]
enabled = false
[feedback]
enabled = false
[otel]
exporter = "none"
metrics_exporter = "none"
"""


@needs_isolation
def test_the_codex_cli_completes_a_turn_with_the_manuals_config(server, tmp_path):
    (config,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "agents.md").read_text(), re.S)
    config = config.replace("http://localhost:8000", server.url).replace("MODEL", MODEL)
    config = config.replace("32000", str(CONTEXT))
    (tmp_path / "config.toml").write_text(f"check_for_update_on_startup = false\n{config}{CODEX_OFFLINE}")
    ask = script("<think>Ask the shell.</think>" + call("exec_command", cmd="echo $((6 * 7)) apples"), "RESULTS")
    # Its own sandbox can't be counted on inside ours, and the command is this test's.
    command = [bundled_codex_path(), "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", ask]
    command += ["--disable", "plugins", "--disable", "apps"]
    env = {"HOME": str(tmp_path), "CODEX_HOME": str(tmp_path), "KVFERRY_API_KEY": KEY, "PATH": "/usr/bin:/bin"}
    done = run_isolated(command, httpx.URL(server.url).port, env=env, cwd=tmp_path)
    assert done.returncode == 0 and "42 apples" in done.stdout, done.stderr


def test_the_agent_workload_hits_the_cache_over_each_protocol(server, capsys, monkeypatch):
    for name, value in {"TURNS": 4, "SYSTEM_TOKENS": 200, "OUTPUT_TOKENS": 4}.items():
        monkeypatch.setattr(bench.agent, name, value)
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    flags = ["--url", server.url, "--api-key", KEY, "--workloads", "agent", "--rounds", "1", "--json"]
    assert bench.run(parser.parse_args(flags), {}) == 0
    figures = json.loads(capsys.readouterr().out)["agent"]
    assert list(figures) == ["chat", "responses", "messages"]
    assert all(0.9 <= each["cache_hits"] <= 1 for each in figures.values()), figures
    assert "| messages " in bench.agent.format_figures(figures)
