import functools
import random
import tempfile
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.engine import LLM, InvalidRequest, SamplingParams
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.text.detokenizer import Detokenizer
from kvferry.engine.text.tokenizer import Tokenizer
from support.models import SMOLLM, tiny_chat_model
from support.tokenizers import BOS, save_sentencepiece

KINDS = ["smollm2", "sentencepiece"]
TEXTS = st.lists(
    st.sampled_from(["the", " the", " License", " ", "  ", "\n", ".", "é", "日本", "🙂", " a", "ab"]), max_size=12
).map("".join)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@functools.cache
def load(kind):
    if kind != "sentencepiece":
        return Tokenizer(ModelSource(SMOLLM if kind == "smollm2" else str(tiny_chat_model("llama"))))
    with tempfile.TemporaryDirectory() as folder:
        save_sentencepiece(Path(folder))
        return Tokenizer(ModelSource(folder))


def stream(tokenizer, prompt, tokens, resume_at=None, seed=0, **params):
    """The events for these tokens, in groups of random size, perhaps with a new detokenizer from some token on."""
    chance, events, index = random.Random(seed), [], 0
    while index < len(tokens) and not (events and events[-1].finish_reason):
        if index == 0 or (resume_at is not None and index >= resume_at):
            detokenizer = Detokenizer(tokenizer)
            detokenizer.open(
                Request("r", prompt, SamplingParams(max_tokens=99, **params), frozenset(), {0: tokens[:index]})
            )
        end = index + chance.randint(1, 3)
        finish = "length" if end >= len(tokens) else None
        events.append(detokenizer.process(TokenEvent("r", 0, index, tokens[index:end], finish_reason=finish)))
        index = end
    return events


def text_of(events):
    return "".join(event.text for event in events)


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(TEXTS, st.integers(0, 12), st.integers(0, 9))
def test_pieces_add_up_to_the_whole_text_wherever_a_stream_resumes(kind, text, resume_at, seed):
    tokenizer = load(kind)
    ids = tokenizer.encode("Work\n" + text)
    cut = len(tokenizer.encode("Work"))
    whole = tokenizer.decode(ids, True).removeprefix("Work")
    events = stream(tokenizer, ids[:cut], ids[cut:], resume_at, seed)
    assert text_of(events) == whole and "\ufffd" not in whole


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(TEXTS, st.sampled_from(["e t", "a", "本🙂", "\n.", "se a"]), st.integers(0, 12), st.booleans())
def test_text_ends_at_the_first_stop_string_inside_or_across_tokens(kind, text, stop, resume_at, include):
    tokenizer = load(kind)
    ids, cut = tokenizer.encode("Work:" + text + stop + " more"), len(tokenizer.encode("Work"))
    whole = tokenizer.decode(ids, True).removeprefix("Work")
    events = stream(tokenizer, ids[:cut], ids[cut:], resume_at, stop=[stop], include_stop_str_in_output=include)
    assert text_of(events) == whole[: whole.index(stop) + include * len(stop)]
    assert (events[-1].finish_reason, events[-1].stop_reason) == ("stop", stop)
    used = cut + sum(len(event.token_ids) for event in events)
    assert stop in tokenizer.decode(ids[cut - 1 : used]) and stop not in tokenizer.decode(ids[cut - 1 : used - 1])


def test_repeated_tokens_and_tokens_past_a_stop_are_dropped():
    tokenizer = load("smollm2")
    one, two, three, four = tokenizer.encode(" one two three four")
    detokenizer = Detokenizer(tokenizer)
    detokenizer.open(Request("r", [one], SamplingParams(stop=["three"]), frozenset(), {0: []}))
    assert detokenizer.process(TokenEvent("r", 0, 0, [one])).text == " one"
    assert detokenizer.process(TokenEvent("r", 0, 0, [one])) is None
    event = detokenizer.process(TokenEvent("r", 0, 0, [one, two, three, four]))
    assert (event.index, event.token_ids, event.text) == (1, [two, three], " two ")
    assert detokenizer.process(TokenEvent("r", 0, 4, [four])) is None


@pytest.mark.parametrize("kind", KINDS)
def test_the_spellings_of_a_split_character_add_up_to_its_bytes(kind):
    tokenizer = load(kind)
    ids = tokenizer.encode("Work 🙂 the")[len(tokenizer.encode("Work")) :]
    assert b"".join(map(tokenizer.spelling, ids)) == " 🙂 the".encode()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("run", ["special", "padding", "stray bytes"])
def test_a_long_run_of_tokens_without_text_takes_linear_work(kind, run, monkeypatch):
    tokenizer, decoded = load(kind), []
    (work, *_), the = tokenizer.encode("Work", False), tokenizer.encode("Work the", False)[-1]
    stray = next(token for token in range(400) if tokenizer.spelling(token) == b"\x80")
    tokens = [{"special": 1, "padding": 60_000, "stray bytes": stray}[run]] * 3000 + [the]
    whole, decode = tokenizer.decode([work, *tokens], True).removeprefix(tokenizer.decode([work])), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    assert text_of(stream(tokenizer, [work], tokens)) == whole
    assert sum(decoded) < 20 * len(tokens)


def test_a_sentencepiece_model_alone_tokenizes_as_sentencepiece_does(tmp_path):
    save_sentencepiece(tmp_path)
    text = "You may obtain a copy of the License 🙂"
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    assert Tokenizer(ModelSource(str(tmp_path))).encode(text, add_special_tokens=False) == expected


def test_a_tokenizer_and_a_template_that_each_add_a_bos_give_one():
    with LLM(tiny_chat_model("llama"), kv_cache_size="1MiB") as llm:
        outputs = [*llm.chat([{"role": "user", "content": "hi"}]), *llm.generate("hi")]
    assert [(each.prompt_token_ids[0], each.prompt_token_ids.count(BOS)) for each in outputs] == [(BOS, 1)] * 2


def test_a_chat_template_runs_in_a_sandbox():
    with pytest.raises(InvalidRequest, match="unsafe"):
        load("bytes").render([{"role": "user", "content": "hi"}], "{{ messages.__class__.__mro__ }}")


def test_a_model_with_no_template_says_so():
    with pytest.raises(InvalidRequest, match="no chat template"):
        load("sentencepiece").render([{"role": "user", "content": "hi"}])
