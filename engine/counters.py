"""Running totals of an engine's work."""

from dataclasses import dataclass


@dataclass
class Counters:
    steps: int = 0
    generated_tokens: int = 0
    prefill_tokens: int = 0  # really computed: recomputing counts, and cache hits don't
    cached_tokens: int = 0
    guessed_tokens: int = 0  # by speculation
    accepted_tokens: int = 0  # the guesses that were right
    preemptions: int = 0
    recomputed_tokens: int = 0
    copied_blocks: int = 0
    swapped_out_blocks: int = 0
    swapped_in_blocks: int = 0
    transferred_blocks: int = 0  # brought in from another replica or a tier
    spilled_blocks: int = 0  # evicted to a tier
    migrations: int = 0  # requests taken over from a live replica
    resumes: int = 0  # requests taken over after a crash
