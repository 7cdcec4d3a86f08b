"""Histograms of the waits for tokens, as flat totals that add up across replicas."""

import bisect
import itertools
import math
from collections.abc import Mapping
from typing import Literal

Kind = Literal["first_token", "between_tokens"]
BOUNDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, math.inf)  # seconds


def observe(totals: dict[str, float], kind: Kind, seconds: float, count: int = 1) -> None:
    for key, amount in ((f"{kind} {bisect.bisect_left(BOUNDS, seconds)}", count), (f"{kind} sum", count * seconds)):
        totals[key] = totals.get(key, 0) + amount


def histogram(totals: Mapping[str, float], kind: Kind) -> tuple[list[tuple[float, float]], float]:
    """How many were within each bound, and their sum."""
    counts = itertools.accumulate(totals.get(f"{kind} {number}", 0) for number in range(len(BOUNDS)))
    return list(zip(BOUNDS, counts, strict=True)), totals.get(f"{kind} sum", 0)
