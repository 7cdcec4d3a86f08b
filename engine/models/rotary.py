"""Rotary position angles, with the ways of stretching them over a longer context."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvferry.engine.errors import ConfigError

KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")


@dataclass(frozen=True)
class Rotary:
    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_context: int = 0
    # Pairs that turn fewer times than this over the original context are stretched; those that turn more are kept.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    magnitude: float = 1.0
    whole_pairs: bool = True
    pair_factors: tuple[float, ...] = ()  # each pair is stretched by its own. Infinity keeps it from turning
    channels: int | None = None  # at the start of each head, if the others don't turn

    @classmethod
    def partial(cls, parameters: dict[str, Any], context: int, dim: int) -> "Rotary":
        """For the families that turn only `partial_rotary_factor` of each head."""
        share = parameters.get("partial_rotary_factor") or 1
        if share == 1 or parameters.get("rope_type") == "proportional":
            return cls.from_config(parameters, context, dim)
        channels = int(dim * share)
        if not 0 < channels < dim or channels % 2:
            raise ConfigError(
                f"partial_rotary_factor is {share}, which leaves {channels} of {dim} channels to turn in pairs. "
                "Correct config.json."
            )
        return replace(cls.from_config(parameters | {"partial_rotary_factor": 1}, context, channels), channels=channels)

    @classmethod
    def from_config(cls, parameters: dict[str, Any], context: int, dim: int) -> "Rotary":
        given = {key: value for key, value in parameters.items() if value is not None}
        kind, theta = given.get("rope_type", "default"), float(given["rope_theta"])
        if kind not in KINDS:
            raise ConfigError(f"The rope_type '{kind}' is not supported. Use a model with: {', '.join(KINDS)}.")
        if kind == "default":  # transformers turns whole heads here, whatever partial_rotary_factor says
            return cls(theta)
        share = given.get("partial_rotary_factor", 1)
        if kind == "proportional":
            turning = int(share * dim // 2)
            factors = (float(given.get("factor", 1)),) * turning + (math.inf,) * (dim // 2 - turning)
            return cls(theta, kind, pair_factors=factors)
        if share != 1:
            raise ConfigError(
                f"partial_rotary_factor is {share}, which this family doesn't have with the rope_type '{kind}'. "
                "Correct config.json."
            )
        original = given.get("original_max_position_embeddings", context)
        factor = float(given.get("factor", context / original))
        if kind == "llama3":
            return cls(theta, kind, factor, original, given["low_freq_factor"], given["high_freq_factor"])
        if kind == "yarn":
            turns = given.get("beta_slow") or 1, given.get("beta_fast") or 32
            return cls(
                theta, kind, factor, original, *turns, _yarn_magnitude(given, factor), given.get("truncate", True)
            )
        if kind == "longrope":
            if len(factors := tuple(map(float, given["short_factor"]))) != dim // 2:
                raise ConfigError(f"short_factor has {len(factors)} numbers, not {dim // 2}. Correct config.json.")
            magnitude = given.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
            return cls(theta, kind, original_context=original, magnitude=float(magnitude), pair_factors=factors)
        # Within the model's context, `dynamic` changes nothing.
        return cls(theta, kind, factor, original) if kind == "linear" else cls(theta)

    def table(self, dim: int, positions: int) -> Tensor:
        """[position, cos|sin, pairs], in float32 throughout: models were trained with its rounding."""
        dim = self.channels or dim
        periods = self.theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        if self.pair_factors:
            periods = periods * torch.tensor(self.pair_factors)
        plain, kept = 1.0 / periods, self._share_kept(1.0 / periods, dim)
        angles = torch.outer(
            torch.arange(positions, dtype=torch.float32), plain * kept + plain / self.factor * (1 - kept)
        )
        return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude)

    def _share_kept(self, frequencies: Tensor, dim: int) -> Tensor:
        if self.kind == "llama3":
            turns = frequencies * (self.original_context / (2 * math.pi))
            return ((turns - self.slow_turns) / max(self.fast_turns - self.slow_turns, 1e-6)).clamp(0, 1)
        if self.kind == "yarn":
            first, last = (
                dim / 2 * math.log(self.original_context / (2 * math.pi * turns), self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.whole_pairs:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, dim - 1)
            return 1 - ((torch.arange(dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
        return torch.zeros_like(frequencies)


def _yarn_magnitude(given: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return float(
            given.get("attention_factor", (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"]))
        )
    return float(given.get("attention_factor", 1 + growth))
