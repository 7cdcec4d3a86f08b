"""Command lines as vLLM's users have them."""

import json
import re
import shlex

import pytest

from kvferry.cluster.config import AppSettings
from kvferry.deployments.cli import main
from kvferry.deployments.commands import launcher


@pytest.fixture
def serve(monkeypatch):
    """The settings with which a command line would start a server."""
    started = []
    monkeypatch.setattr(launcher, "launch", lambda file, *_: started.append(AppSettings.parse(file.args)) or 0)

    def run(line):
        assert main(["serve", *shlex.split(line)]) == 0
        return started.pop()

    return run


def test_a_whole_command_line_keeps_its_meaning(serve, tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}\r\n")
    settings = serve(
        f"""org/model --served-model-name one two --enable-auto-tool-choice --tool-call-parser llama3_json
        --reasoning-parser deepseek_r1 --chat-template {tmp_path}/chat.jinja --tokenizer org/other -dp 3
        --generation-config vllm --hf-overrides '{{"rope_theta": 5.0}}' --enable-chunked-prefill --trust-remote-code
        --speculative-config '{{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}}'
        --load-format safetensors --max_model_len=32k --max-num-batched-tokens 8K --scheduling-policy priority"""
    )
    assert (settings.model, settings.names, settings.chat_template) == ("org/model", ["one", "two"], "{{ messages }}\n")
    assert (settings.tool_call_format, settings.reasoning_format) == ("llama3", "think")
    (pool,) = settings.pools.values()
    engine = pool.engine
    assert (pool.min_replicas, pool.max_replicas, engine.max_model_len) == (3, 3, 32_000)
    assert (engine.speculative_tokens, engine.speculative_config.lookup) == (5, range(2, 5))
    assert (engine.tokenizer, engine.hf_overrides) == ("org/other", {"rope_theta": 5.0})
    assert (engine.load_format, engine.max_num_batched_tokens) == ("safetensors", 8192)
    assert type(engine).parse(json.loads(engine.model_dump_json(exclude_unset=True))) == engine


@pytest.mark.parametrize(
    "line",
    [
        "--served-model-name a m",
        "m --served-model-name a",
        "--model m --served-model-name a",
        "--port 1 m --served_model_name=a",
    ],
)
def test_the_model_may_stand_anywhere(serve, line):
    settings = serve(line)
    assert (settings.model, settings.names) == ("m", ["a"])


def test_a_mapping_may_be_given_key_by_key(serve):
    engine = serve("m --speculative-config.num_speculative_tokens 3 --hf-overrides.rope_scaling.rope_type=yarn").engine
    assert (engine.speculative_tokens, engine.hf_overrides) == (3, {"rope_scaling": {"rope_type": "yarn"}})


@pytest.mark.parametrize(
    ("given", "tokens"), [("25.6k", 25_600), ("1M", 1 << 20), ("4096", 4096), ("auto", None), ("-1", None)]
)
def test_lengths_are_read_as_vllm_reads_them(serve, given, tokens):
    assert serve(f"m --max-model-len {given}").engine.max_model_len == tokens


def test_all_unknown_flags_are_reported_at_once(capsys):
    with pytest.raises(SystemExit):
        main(shlex.split("serve m --enable-sleep-mode -pp 2 --max-num-seq 4 --kv-events-config={}"))
    said = capsys.readouterr().err
    assert all(
        f"no option '{flag}'. Leave it out" in said for flag in ("--enable-sleep-mode", "-pp", "--kv-events-config")
    )
    assert "Did you mean '--max-num-seqs'?" in said and "'2'" not in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "no model to serve"),
        ("m --model n", "Give one"),
        ("m -dp 2 --max-replicas 4", "fixes the number of replicas"),
        ("m --no-enable-chunked-prefill", "raise max_num_batched_tokens"),
        ("m --chat-template gone.jinja", "Can't read the chat template gone.jinja"),
        ("m --tool-call-parser pythonic", "tool_call_format.*'hermes'"),
        ("m --hf-overrides {a:1}", "hf_overrides: It is not valid JSON"),
        ("m --max-model-len 1.5K", "max_model_len"),
        ("m --speculative-config.method eagle", "speculative_config: method.*'ngram'"),
        ("m --speculative-tokens 2 --speculative-config.num_speculative_tokens 3", "disagree"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_cause(serve, capsys, flags, message):
    assert main(["serve", *shlex.split(flags)]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_lora_modules_are_read_in_both_of_vllms_forms(serve, monkeypatch):
    settings = serve("""m --lora-modules a=x/y '{"name": "b", "path": "z=1", "base_model_name": "m"}' --max-loras 3""")
    assert [(each.name, each.path) for each in settings.lora_modules] == [("a", "x/y"), ("b", "z=1")]
    assert settings.pools["main"].engine.enable_lora and not settings.allow_runtime_lora_updating
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    assert serve("m --enable-lora").allow_runtime_lora_updating


@pytest.mark.parametrize(
    "flags, cause",
    [("a", "NAME=PATH"), ("a=x a=y", "'a' is taken"), ("m=x", "'m' is taken"), ("a=x --no-enable-lora", "enable_lora")],
)
def test_lora_modules_that_are_ambiguous_are_refused(serve, capsys, flags, cause):
    assert main(["serve", "m", "--lora-modules", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
