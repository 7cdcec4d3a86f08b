"""How a model's embeddings are made, from the files that sentence-transformers saves with it."""

from dataclasses import dataclass
from typing import Any

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.loading.source import ModelSource, read_json
from kvferry.engine.request import Embedding, Pooling

MODULES = "modules.json"
POOLINGS: dict[str, Pooling] = {"mean": "mean", "lasttoken": "last"}
# Older files have a switch for each mode.
SWITCHES = {"pooling_mode_mean_tokens": "mean"}
# Arguments for the tokenizer that are applied, or that change no embedding.
TOKENIZER_ARGUMENTS = {"model_max_length", "padding_side", "trust_remote_code"}


@dataclass(frozen=True)
class EmbeddingConfig:
    """The defaults are for a model with no such files."""

    mode: str = "mean"  # as sentence-transformers names it
    normalize: bool = True
    prompt: str = ""  # goes before each text
    as_chat: bool = False  # the prompt and the text are messages for the chat template
    lower_case: bool = False
    truncates: bool = False
    max_tokens: int | None = None  # where it truncates. By default, where its tokenizer does, or at `positions`
    positions: int | None = None  # the context that config.json gives
    unsupported: str = ""  # a step that kvferry lacks

    def for_request(self, pooling: str) -> Embedding:
        """A `pooling` other than `auto` wins over the model's."""
        if pooling not in ("auto", *POOLINGS.values()):
            raise InvalidRequest(f"There is no pooling '{pooling}'. Use auto, mean or last.", "pooling")
        if self.unsupported:
            raise InvalidRequest(f"This model's embeddings need {self.unsupported}, which kvferry lacks. Use another.")
        if pooling == "auto" and self.mode not in POOLINGS:
            raise InvalidRequest(
                f"This model pools by '{self.mode}', which kvferry lacks. Use another, or set pooling to mean or last."
            )
        chosen = POOLINGS[self.mode] if pooling == "auto" else pooling
        return Embedding("last" if chosen == "last" else "mean", self.normalize)


def read_embedding_config(source: ModelSource) -> EmbeddingConfig:
    names = source.names()
    if path := MODULES in names and source.file(MODULES):
        listed = (module for module in read_json(path, list) if isinstance(module, dict))
        steps = [(_kind(str(module.get("type"))), module.get("path")) for module in listed]
    elif names & {"1_Pooling", "1_Pooling/config.json"}:
        steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "")]
    else:
        return EmbeddingConfig()
    kinds = [kind for kind, _ in steps]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return EmbeddingConfig(unsupported=f"the modules {', '.join(kinds)} of {MODULES}")
    if not (path := source.file(name := f"{steps[1][1]}/config.json")):
        raise source.lacks(f"'{source.model}' lacks {name}, which says how it pools. Download or copy the model again.")

    pooling = read_json(path)
    text, overall = (
        source.settings(name) for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    prompt = (overall.get("prompts") or {}).get(overall.get("default_prompt_name")) or ""
    mode, as_chat = _mode(pooling), "message" in (text.get("modality_config") or ())
    config, arguments = source.settings("config.json"), text.get("tokenizer_args") or text.get("processor_kwargs") or {}
    needs = {
        "include_prompt: false": prompt and mode == "mean" and not (as_chat or pooling.get("include_prompt", True)),
        "truncate_dim": overall.get("truncate_dim"),
        **{key: text.get(key) for key in ("processing_kwargs", "query_length", "document_length", "query_expansion")},
        **{key: text.get(key) for key in ("config_args", "config_kwargs", "tokenizer_name_or_path")},
        **{f"the tokenizer argument {key}": key not in TOKENIZER_ARGUMENTS for key in arguments},
    }
    return EmbeddingConfig(
        mode=mode,
        normalize="Normalize" in kinds,
        prompt=prompt,
        as_chat=as_chat,
        lower_case=bool(text.get("do_lower_case")),
        truncates=True,
        max_tokens=arguments.get("model_max_length") or text.get("max_seq_length"),
        positions=config.get("max_position_embeddings") or config.get("n_positions"),
        unsupported=" and ".join(key for key, needed in needs.items() if needed),
    )


def _kind(module: str) -> str:
    """A class in the checkpoint's own code keeps its full name, since it may do anything."""
    return module.rpartition(".")[2] if module.startswith("sentence_transformers.") else module


def _mode(pooling: dict[str, Any]) -> str:
    switched = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
    given = pooling.get("pooling_mode") or [SWITCHES.get(key, key.removeprefix("pooling_mode_")) for key in switched]
    return given if isinstance(given, str) else " and ".join(given) or "mean"
