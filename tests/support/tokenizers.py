"""Small tokenizers that are made on the spot."""

from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

# Like Gemma-2's, it writes its own BOS, has no system role, and insists that turns alternate.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('This model takes no system message') }}{% endif %}"
    "{% if (message.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Turns alternate') }}{% endif %}"
    "{% if message.name == 'Nobody' %}{{ raise_exception('This model talks to somebody') }}{% endif %}"
    "[{{ message.role }}] {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
BOS = 1


def byte_tokenizer():
    """A token for each byte. It adds a BOS to plain text."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)


def save_sentencepiece(folder):
    """Only `tokenizer.model` and its config, as older Llama checkpoints have. Rare characters fall back to bytes."""
    lines = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
