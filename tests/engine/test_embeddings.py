import json
import shutil

import pytest
import torch
from tokenizers import processors

from kvferry.engine import LLM, ConfigError, InvalidRequest
from support.models import edit_json, greedy, judge, quick_llm, random_model, random_prompt, tiny, tiny_chat_model
from support.tokenizers import byte_tokenizer

PROMPTS = [random_prompt(length, length) for length in (1, 16, 45, 100)]
TEXTS = ["a", " Spaces and CAPITALS around it \n", "A longer text, with é in it. " * 3]
PROMPT = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "query"}


def embed(llm, pooling):
    return torch.tensor([output.outputs.embedding for output in llm.embed(PROMPTS, pooling=pooling, use_tqdm=False)])


@pytest.mark.parametrize("pooling", ["mean", "last"])
@pytest.mark.parametrize("name", ["gemma2", "opt-350m"])
def test_embeddings_are_transformers_pooled_hidden_states_whether_cached_or_chunked(name, pooling):
    with torch.no_grad():
        states = [judge(tiny(name)).base_model(torch.tensor([each["prompt_token_ids"]]))[0][0] for each in PROMPTS]
    expected = torch.stack([each.mean(0) if pooling == "mean" else each[-1] for each in states])
    settings = {"skip_tokenizer_init": True, "max_model_len": 110}
    with LLM(tiny(name), **settings) as llm, LLM(tiny(name), max_num_batched_tokens=7, **settings) as chunked:
        cold = embed(llm, pooling)
        torch.testing.assert_close(cold, torch.nn.functional.normalize(expected), atol=1e-4, rtol=0)
        llm.generate(PROMPTS, greedy(1), use_tqdm=False)
        before = llm.counters.cached_tokens
        assert torch.equal(embed(llm, pooling), cold) and torch.equal(embed(chunked, pooling), cold)
        assert (llm.counters.cached_tokens > before) == (pooling == "last")


def publish(
    folder, mode="lasttoken", more=("Normalize",), text=None, overall=None, pooling=None, name="qwen3", changes=()
):
    """A model with no head, in the files that sentence-transformers 2 to 5 write. Its tokenizer closes each text."""
    random_model(name).base_model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.save_pretrained(folder)
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(["Transformer", "Pooling", *more])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    switches = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=72, **switches, **pooling or {})
    edit_json(folder / "sentence_bert_config.json", **text or {})
    edit_json(folder / "config_sentence_transformers.json", **overall or {})
    if changes:
        file, key, value = changes
        edit_json(folder / f"{file}.json", **{key: value})
    return folder


def vectors(folder, texts=TEXTS, **options):
    with quick_llm(folder, skip_tokenizer_init=False) as llm:
        return torch.tensor([output.outputs.embedding for output in llm.embed(texts, use_tqdm=False, **options)])


@pytest.mark.slow
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"mode": "mean_tokens", "more": ()},
        {"mode": "mean_tokens", "overall": PROMPT, "name": "gpt2"},
        {"overall": PROMPT, "pooling": {"include_prompt": False}},
        {"text": {"max_seq_length": 20}, "overall": PROMPT, "name": "mistral"},
        {"text": {"do_lower_case": True}, "overall": PROMPT},
        {"text": {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 30}}},
        {"text": {"max_seq_length": 20}, "overall": PROMPT, "changes": ("tokenizer_config", "truncation_side", "left")},
        {"changes": ("config", "max_position_embeddings", 32)},
    ],
    ids=str,
)
def test_embeddings_are_those_of_sentence_transformers(tmp_path, files, saved_again):
    from sentence_transformers import SentenceTransformer

    folder = publish(tmp_path / "old", **files)
    if saved_again:  # in the format of the installed version
        SentenceTransformer(str(folder), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
        folder = tmp_path / "new"
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1, convert_to_tensor=True)
    torch.testing.assert_close(vectors(folder), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("prompt", [{}, PROMPT], ids=["plain", "prompt"])
def test_a_chat_model_that_sentence_transformers_saved_embeds_through_its_template(tmp_path, prompt):
    from sentence_transformers import SentenceTransformer

    base = shutil.copytree(tiny_chat_model("qwen3"), tmp_path / "base")
    (base / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}")
    SentenceTransformer(str(base), device="cpu", **prompt).save(str(tmp_path / "new"), create_model_card=False)
    model = SentenceTransformer(str(tmp_path / "new"), device="cpu")
    expected = model.encode(TEXTS, batch_size=1, convert_to_tensor=True)
    torch.testing.assert_close(vectors(tmp_path / "new"), expected, atol=1e-4, rtol=0)


def test_the_models_own_pooling_is_used_unless_one_is_asked_for(tmp_path):
    last, mean = (publish(tmp_path / mode, mode) for mode in ("lasttoken", "mean_tokens"))
    ids = torch.tensor([[1, *byte_tokenizer().encode("a", add_special_tokens=False), 2]])
    with torch.no_grad():
        states = random_model("qwen3").base_model(ids)[0]
    expected = torch.nn.functional.normalize(torch.cat([states[:, -1], states.mean(1)]))
    for pair in (
        [vectors(last, "a"), vectors(mean, "a")],
        [vectors(mean, "a", pooling="last"), vectors(last, "a", pooling="mean")],
    ):
        torch.testing.assert_close(torch.cat(pair), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_a_model_with_no_head_embeds_but_refuses_to_generate(tmp_path, architecture):
    edit_json(publish(tmp_path) / "config.json", architectures=[architecture])
    with quick_llm(tmp_path) as llm:
        assert len(llm.embed(PROMPTS[1], use_tqdm=False)[0].outputs.embedding) == 72
        with pytest.raises(InvalidRequest, match="no output head"):
            llm.generate(PROMPTS[1])


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"more": ("Dense", "Normalize")}, "Dense"),
        ({"mode": "weightedmean_tokens"}, "weightedmean"),
        ({"pooling": {"pooling_mode_max_tokens": True}}, "lasttoken and max"),
        ({"mode": "mean_tokens", "overall": PROMPT, "pooling": {"include_prompt": False}}, "include_prompt"),
        ({"overall": {"truncate_dim": 8}}, "truncate_dim"),
        ({"text": {"config_args": {"is_causal": False}}}, "config_args"),
        ({"text": {"tokenizer_args": {"add_eos_token": True}}}, "add_eos_token"),
    ],
)
def test_a_step_that_is_not_implemented_is_refused_by_name(tmp_path, files, named):
    with pytest.raises(InvalidRequest, match=named):
        vectors(publish(tmp_path, **files))


def test_a_module_in_the_checkpoints_own_code_is_refused(tmp_path):
    path = publish(tmp_path) / "modules.json"
    path.write_text(path.read_text().replace("sentence_transformers.models.Transformer", "own_code.Transformer"))
    with pytest.raises(InvalidRequest, match="own_code.Transformer"):
        vectors(tmp_path)


def test_a_missing_pooling_file_is_named(tmp_path):
    shutil.rmtree(publish(tmp_path) / "1_Pooling")
    with pytest.raises(ConfigError, match="lacks 1_Pooling/config.json"):
        vectors(tmp_path)


def test_a_text_is_never_cut_shorter_than_the_model_would_cut_it(tmp_path):
    for folder in (publish(tmp_path, text={"max_seq_length": 64}), tiny_chat_model("qwen3")):
        with (
            quick_llm(folder, skip_tokenizer_init=False, max_model_len=32) as llm,
            pytest.raises(InvalidRequest, match="32"),
        ):
            llm.embed(TEXTS[-1])
