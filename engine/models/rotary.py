"""Rotary position angles, with the ways of stretching them over a longer context."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvferry.engine.errors import ConfigError

KINDS = ("default", "dynamic", "linear", "llama3", "yarn")  # dynamic changes nothing within the model's context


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

    @classmethod
    def from_config(cls, parameters: dict[str, Any], context: int) -> "Rotary":
        given = {key: value for key, value in parameters.items() if value is not None}
        kind, theta = given.get("rope_type", "default"), float(given["rope_theta"])
        if kind not in KINDS or given.get("partial_rotary_factor", 1) != 1:
            raise ConfigError(f"The rotary settings {given} are not supported. Use a model with: {', '.join(KINDS)}.")
        original = given.get("original_max_position_embeddings", context)
        factor = float(given.get("factor", context / original))
        if kind == "llama3":
            return cls(theta, kind, factor, original, given["low_freq_factor"], given["high_freq_factor"])
        if kind == "yarn":
            turns = given.get("beta_slow") or 1, given.get("beta_fast") or 32
            return cls(
                theta, kind, factor, original, *turns, _yarn_magnitude(given, factor), given.get("truncate", True)
            )
        return cls(theta, kind, factor, original) if kind == "linear" else cls(theta)

    def table(self, dim: int, positions: int) -> Tensor:
        """[position, cos|sin, dim / 2], in float32 throughout: models were trained with its rounding."""
        periods = self.theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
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
