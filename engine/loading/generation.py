"""What a model's generation_config.json says: its end tokens, and the defaults of sampling."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvferry.engine.errors import ConfigError, explain
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.params import SamplingParams
from kvferry.engine.settings import GENERATION_CONFIGS

FILE = "generation_config.json"
# transformers' names, and those of `SamplingParams`.
APPLIED = {
    **{key: key for key in ("temperature", "top_k", "top_p", "min_p")},
    **{key: key for key in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
# Keys that change what transformers generates, and the value at which each doesn't.
NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "top_h"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("penalty_alpha", "dola_layers", "watermarking_config", "token_healing"), None),
}
# Old versions of transformers wrote these into every config.json, so they say nothing of a model.
OLD_DEFAULTS = {"do_sample": False, "top_k": 50}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerationConfig:
    eos_ids: frozenset[int]
    defaults: dict[str, Any]  # fields of `SamplingParams`
    not_applied: tuple[str, ...] = ()

    def announce(self) -> None:
        # A warning, so that `LLM` shows it where logging isn't set up.
        if self.defaults:
            logger.warning(
                "The model's generation config sets these defaults: %s. To ignore them, set generation_config to none.",
                ", ".join(f"{key}={value}" for key, value in self.defaults.items()),
            )
        if self.not_applied:
            logger.warning("kvferry doesn't apply the model's generation settings %s.", ", ".join(self.not_applied))


def read_generation_config(source: ModelSource, config: Any, setting: str) -> GenerationConfig:
    """Like transformers, it reads config.json where the model has no file for this."""
    if setting not in GENERATION_CONFIGS:
        if not Path(setting, FILE).is_file():
            raise ConfigError(f"generation_config is '{setting}'. Set it to auto, none, or a folder that has {FILE}.")
        own = read_generation_config(source, config, "none")
        other = read_generation_config(ModelSource(setting), config, "auto")
        return replace(other, eos_ids=own.eos_ids | other.eos_ids)
    file = FILE if FILE in source.names() else "config.json"
    given = {key: value for key, value in source.settings(file).items() if value is not None}
    if file != FILE:
        given = {key: value for key, value in given.items() if OLD_DEFAULTS.get(key) != value}
    eos_ids = frozenset([*_token_ids(config.eos_token_id, "config.json"), *_token_ids(given.get("eos_token_id"), file)])
    if setting != "auto":
        return GenerationConfig(eos_ids, {})
    asked = {name: given[key] for key, name in APPLIED.items() if key in given}
    if given.get("do_sample") is False:
        asked["temperature"] = 0
    try:
        checked, usual = SamplingParams(**asked), SamplingParams(max_tokens=None)
    except ValidationError as error:
        raise ConfigError(
            f"The {file} of '{source.model}' has a bad value. {explain(error.errors())} "
            "Correct it, or set generation_config to none."
        ) from None
    defaults = {name: getattr(checked, name) for name in asked if getattr(checked, name) != getattr(usual, name)}
    not_applied = tuple(key for key, neutral in NOT_APPLIED.items() if given.get(key) and given[key] != neutral)
    return GenerationConfig(eos_ids, defaults, not_applied)


def _token_ids(given: Any, file: str) -> list[int]:
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in ids):
        raise ConfigError(f"eos_token_id is {given!r} in the model's {file}. Make it a token id, or a list of them.")
    return ids
