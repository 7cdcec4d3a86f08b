"""What the `openai` package can send, and what comes back, through `kvferry batch` so that no server is needed."""

import json
import shutil

import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from tokenizers import AddedToken

from kvferry.deployments.cli import main
from kvferry.deployments.protocols.bodies import parse
from kvferry.deployments.protocols.openai.schema import ChatBody, CompletionBody, EmbeddingBody
from kvferry.engine import InvalidRequest
from kvferry.engine.text.tokenizer import Tokenizer
from support.models import random_model, tiny
from support.tokenizers import byte_tokenizer, save_sentencepiece

ASK = {"messages": [{"role": "user", "content": "Hi"}]}


def answer(folder, model, url, *bodies, flags=()):
    lines = [json.dumps({"custom_id": str(n), "url": url, "body": body}) for n, body in enumerate(bodies)]
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("\n".join(lines))
    output.unlink(missing_ok=True)
    assert main(["batch", str(source), str(output), "--model", str(model), "--kv-cache-size", "8MiB", *flags]) == 0
    answers = sorted(map(json.loads, output.read_text().splitlines()), key=lambda each: int(each["custom_id"]))
    return [each["response"]["body"] | {"status": each["response"]["status_code"]} for each in answers]


@pytest.fixture
def model(tmp_path):
    """It has special tokens for Hermes calls, and one other."""
    folder, tokenizer = shutil.copytree(tiny("llama"), tmp_path / "model"), byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool_call>", "</tool_call>", "<other>"]})
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (ChatBody, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        (EmbeddingBody, embedding_create_params.EmbeddingCreateParams),
    ],
)
def test_every_field_of_the_openai_package_is_known(kind, params):
    assert params.__annotations__.keys() - {*kind.model_fields, *kind.ignored, *kind.neutral} == set()


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"functions": [{"name": "clock"}]}, "Use tools"),
        ({"reasoning_effort": "some"}, "minimal"),
        ({"web_search_options": {}}, "Leave it out"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "Put the schema under"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused_with_a_remedy(fields, remedy):
    with pytest.raises(InvalidRequest, match=remedy):
        parse(ChatBody, ASK | fields)


def test_hints_nulls_and_our_own_replies_are_accepted(tmp_path, model):
    call = {"id": None, "index": 0, "type": None, "function": {"name": "clock", "arguments": ""}}
    said = {"role": "assistant", "content": None, "refusal": None, "audio": None, "tool_calls": [call]}
    bodies = [
        ASK | {"prediction": {"type": "content", "content": "Hi"}, "prompt_cache_retention": "24h", "functions": []},
        ASK | {"response_format": {"type": "json_schema", "json_schema": {"name": "anything"}}},
        {"messages": [*ASK["messages"], said, {"role": "tool", "content": [{"type": "text", "text": "Noon"}]}]},
    ]
    replies = answer(tmp_path, model, "/v1/chat/completions", *(body | {"max_tokens": 1} for body in bodies))
    assert [reply["status"] for reply in replies] == [200] * 3


def test_vllms_further_fields(tmp_path, model):
    greedy = {"prompt": "Some text", "temperature": 0, "return_token_ids": True, "ignore_eos": True}
    guided = [{"guided_regex": "a"}, {"guided_choice": ["b"]}, {"guided_json": '{"const": 3}'}]
    guided += [{"guided_grammar": 'root ::= "d"', "guided_decoding_backend": "auto"}]
    letters = {"prompt": "x", "guided_regex": "[ab]{40}", "max_tokens": 40, "seed": 1}
    bodies = [greedy | {"request_id": "mine", "priority": -3}, greedy | {"truncate_prompt_tokens": 4}]
    bodies += [
        greedy | {"prompt": "long " * 9999, "truncate_prompt_tokens": -1},
        letters,
        letters | {"bad_words": ["ab"]},
    ]
    bodies += [{"prompt": "x"} | each for each in guided]
    refused = [guided[0] | guided[1], {"guided_choice": []}, {"truncate_prompt_tokens": 0}, {"bad_words": [" "]}]
    refused += [{"prompt": "long " * 9999}, {"prompt": [5] * 9999}, {"max_tokens": 99999}]
    replies = answer(tmp_path, model, "/v1/completions", *bodies, *({"prompt": "x"} | each for each in refused))
    whole, cut, fitted, free, banned, *constrained = (each["choices"][0] for each in replies[: len(bodies)])
    assert replies[0]["id"] == "cmpl-mine" and len(whole["token_ids"]) == 16
    assert whole["prompt_token_ids"] == byte_tokenizer().encode("Some text")
    assert cut["prompt_token_ids"] == whole["prompt_token_ids"][-4:] and len(fitted["token_ids"]) == 16
    assert "ab" in free["text"] and "ab" not in banned["text"]
    assert [each["text"] for each in constrained] == ["a", "b", "3", "d"]
    errors = [each["error"] for each in replies[len(bodies) :]]
    assert [each["param"] for each in errors[:4]] == [
        "guided_regex",
        "guided_choice",
        "truncate_prompt_tokens",
        "bad_words",
    ]
    for error in errors[4:]:  # litellm looks for these words
        assert "this model's maximum context length is" in error["message"].lower()
        assert error["code"] == "context_length_exceeded"


def test_long_prompts_cost_no_more_tokenizing_than_a_few_that_fit(tmp_path, model, monkeypatch):
    lengths, encode = [], Tokenizer.encode

    def counted(tokenizer, text, *more, **options):
        lengths.append(len(text))
        return encode(tokenizer, text, *more, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    bodies = [{"prompt": ["word " * 120_000] * 25}, {"prompt": ["a" * 300] * 100}]
    replies = answer(tmp_path, model, "/v1/completions", *bodies, flags=["--max-model-len", "256"])
    assert [reply["error"]["code"] for reply in replies] == ["context_length_exceeded"] * 2
    assert sum(lengths) < 20 * 256


def test_a_long_text_that_its_tokenizer_shrinks_to_fit_is_served(tmp_path, model):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<eats>", rstrip=True)])  # as Phi-3's special tokens do
    tokenizer.save_pretrained(model)
    body = {"prompt": "a" * 250 + "<eats>" + " " * 100_000 + "end", "max_tokens": 1}
    (reply,) = answer(tmp_path, model, "/v1/completions", body, flags=["--max-model-len", "256"])
    assert reply["usage"]["total_tokens"] == 256


def test_a_text_to_embed_is_truncated_to_its_beginning(tmp_path, model):
    bodies = [{"input": "Some"}, {"input": "Some text" * 9999, "truncate_prompt_tokens": 5}]
    short, cut = answer(tmp_path, model, "/v1/embeddings", *bodies)
    assert short == cut


THINKS = (
    '{{ tools | tojson }} <tool_call>{"name": {% for m in messages %}[{{ m.role }}]{{ m.reasoning }}{{ m.content }}'
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)


def test_a_model_thinks_and_then_answers_or_calls(tmp_path, model):
    (model / "chat_template.jinja").write_text(THINKS)
    ask = ASK | {"seed": 1, "max_tokens": 120, "thinking_token_budget": 10, "return_token_ids": True}
    ask |= {"logit_bias": dict.fromkeys(map(str, byte_tokenizer().encode("abc")[1:]), 30)}
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}}
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'a"\\n'}}
    custom = {"type": "custom", "custom": {"name": "patch", "format": grammar}}
    odd = {"type": "function", "function": {"name": "odd", "parameters": {"properties": {"a": {"uniqueItems": True}}}}}
    call = ask | {"tools": [custom], "tool_choice": {"type": "custom", "custom": {"name": "patch"}}, "request_id": "r"}
    bodies = [ask, ask | schema, ask | schema | {"reasoning_effort": "none"}, call, call, call | {"n": 2}]
    bodies += [
        call | {"max_tokens": 60},
        ask | {"tools": [custom, odd]},
        ask | {"tools": [odd], "tool_choice": "required"},
    ]
    *replies, unenforceable = answer(tmp_path, model, "/v1/chat/completions", *bodies)
    free, held, off, called, again, _, cut, loose = (each["choices"][0]["message"] for each in replies)
    thought = [each["usage"]["completion_tokens_details"]["reasoning_tokens"] for each in replies]
    assert thought[:4] == [17, 17, 0, 17] and thought[5] == 34  # all but the last of the closer's 8 tokens count
    assert (
        len(free["reasoning"]) == 10 and len(free["content"]) == 102 and free["reasoning_content"] == held["reasoning"]
    )
    assert held["content"] == "[1]" and off == {"role": "assistant", "content": "[1]"}
    assert called["tool_calls"][0]["custom"] == {"name": "patch", "input": 'a"\n'} and called == again
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in replies[5]["choices"]}) == 2
    assert [replies[number]["choices"][0]["finish_reason"] for number in (3, 6)] == ["tool_calls", "length"]
    assert loose["reasoning"] and unenforceable["error"]["param"] == "tools"

    result = {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "Done"}
    histories = [ask | {"messages": [*ASK["messages"], said, result]} for said in (called, cut)]
    following = answer(tmp_path, model, "/v1/chat/completions", *histories)
    prompt = byte_tokenizer().decode(following[0]["prompt_token_ids"])
    assert called["reasoning"] + '{"name": "patch", "arguments": {"input": "a\\"\\n"}}[tool]Done' in prompt
    assert following[1]["status"] == 200


def test_an_unknown_tool_format_is_announced_and_tools_are_refused(tmp_path, model, capfd):
    (model / "chat_template.jinja").write_text("{{ tools }} Write <call f(a=1)>. {{ messages }}")
    ask = ASK | {"max_tokens": 1}
    plain, refused = answer(
        tmp_path, model, "/v1/chat/completions", ask, ask | {"tools": [{"function": {"name": "f"}}]}
    )
    assert plain["status"] == 200 and "set tool_call_format" in refused["error"]["message"]
    assert refused["error"]["message"] in capfd.readouterr().err


def test_a_top_p_of_zero_is_greedy(tmp_path, model):
    bodies = [{"prompt": "Hi"} | each for each in ({"temperature": 0}, {"top_p": 0, "temperature": 2})]
    greedy, zero = answer(tmp_path, model, "/v1/completions", *bodies)
    assert greedy["choices"] == zero["choices"]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_offsets_index_the_returned_text(tmp_path, kind):
    folder = tmp_path / "model"
    random_model("llama", vocab_size=400).save_pretrained(folder)
    save_sentencepiece(folder) if kind == "sentencepiece" else byte_tokenizer().save_pretrained(folder)
    common = {"logprobs": 1, "max_tokens": 40, "ignore_eos": True, "logit_bias": {"1": 3}, "seed": 1}
    prompts = ["You may  obtain é🙂 a copy", " the</s> License", [1, 200, 2, 30, 250, 90]]
    bodies = [common | {"prompt": prompt, "echo": echo} for prompt in prompts for echo in (True, False)]
    choices = [reply["choices"][0] for reply in answer(tmp_path, folder, "/v1/completions", *bodies)]
    assert all(choice["text"].startswith(prompt) for choice, prompt in zip(choices[::2], prompts[:2], strict=False))
    stop = choices[1]["text"][8:12]
    (stopped,) = answer(tmp_path, folder, "/v1/completions", bodies[1] | {"stop": stop})[0]["choices"]
    assert stopped["finish_reason"] == "stop" and max(stopped["logprobs"]["text_offset"]) == len(stopped["text"])
    for choice in choices:
        text, tokens, offsets = choice["text"], choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert "<s>" in tokens and "<s>" not in text and offsets == sorted(offsets) and offsets[-1] <= len(text)
        for token, offset in zip(tokens, offsets, strict=True):
            # SentencePiece puts a space of its own before the first word. A stray byte spoils the bytes next to it.
            shown = text[offset:].startswith((token, "\ufffd")) or (offset == 0 and text.startswith(token[1:]))
            assert shown or token.startswith("bytes:") or token in ("<s>", "</s>", "<unk>", "<pad>"), (token, offset)


def test_no_special_token_shows_in_a_reply_with_tools(tmp_path, model):
    tools = {"tools": [{"type": "function", "function": {"name": "clock"}}], "parallel_tool_calls": True}
    babble = ASK | tools | {"logit_bias": dict.fromkeys(["1", "259", "260", "261"], 6), "max_tokens": 60, "seed": 1}
    forced = ASK | tools | {"tool_choice": {"type": "function", "function": {"name": "clock"}}}
    bodies = [babble, babble | {"skip_special_tokens": False}, forced]
    hidden, shown, call = (each["choices"][0] for each in answer(tmp_path, model, "/v1/chat/completions", *bodies))
    for token in ("<s>", "<tool_call>", "</tool_call>", "<other>"):
        assert token in shown["message"]["content"] and token not in hidden["message"]["content"]
    assert call["message"]["tool_calls"][0]["function"] == {"name": "clock", "arguments": "{}"}


def test_the_pooling_flag_overrules_the_model(tmp_path, model):
    auto, mean, last = (
        answer(tmp_path, model, "/v1/embeddings", {"input": "Hi"}, flags=["--pooling", pooling])[0]["data"]
        for pooling in ("auto", "mean", "last")
    )
    assert auto == mean != last


def test_a_fault_of_ours_is_a_500_with_a_logged_traceback_and_costs_one_line(tmp_path, model, monkeypatch, capfd):
    monkeypatch.setattr(Tokenizer, "encode", lambda _, text, *__, **___: [5] * (1 // (text != "fault")))
    failed, good = answer(tmp_path, model, "/v1/completions", {"prompt": "fault"}, {"prompt": "good"})
    assert (failed["status"], failed["error"]["type"], good["status"]) == (500, "server_error", 200)
    assert "ZeroDivisionError" in capfd.readouterr().err
