"""Running totals of an engine's work. Each is also a metric, with this description."""

from dataclasses import dataclass
from typing import Annotated


@dataclass
class Counters:
    steps: Annotated[int, "Engine steps."] = 0
    generated_tokens: Annotated[int, "Tokens sampled."] = 0
    prefill_tokens: Annotated[int, "Prompt tokens computed, and tokens computed again."] = 0
    cached_tokens: Annotated[int, "Prompt tokens that were taken from a cache."] = 0
    guessed_tokens: Annotated[int, "Draft tokens that speculation proposed."] = 0
    accepted_tokens: Annotated[int, "Draft tokens that were right."] = 0
    preemptions: Annotated[int, "Sequences stopped for lack of blocks."] = 0
    recomputed_tokens: Annotated[int, "Tokens whose KV was dropped at a preemption."] = 0
    copied_blocks: Annotated[int, "Blocks copied on write."] = 0
    swapped_out_blocks: Annotated[int, "Blocks moved to swap space."] = 0
    swapped_in_blocks: Annotated[int, "Blocks moved back from swap space."] = 0
    transferred_blocks: Annotated[int, "Blocks brought in from another replica or a tier."] = 0
    spilled_blocks: Annotated[int, "Blocks evicted to a tier."] = 0
    copied_states: Annotated[int, "Recurrent states copied from a snapshot, or for another choice."] = 0
    swapped_states: Annotated[int, "Recurrent states moved to swap space."] = 0
    transferred_states: Annotated[int, "Recurrent states brought in from another replica or a tier."] = 0
    spilled_states: Annotated[int, "Snapshots evicted to a tier."] = 0
    migrations: Annotated[int, "Requests taken over from a live replica."] = 0
    resumes: Annotated[int, "Requests taken over after a crash."] = 0
