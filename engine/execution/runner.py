"""One rank: its shard of the model, its cache memory, and the steps that it runs on them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvferry.engine.adapter import Adapter
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.batches import BatchBuilder, select_rows
from kvferry.engine.execution.drafter import Drafter
from kvferry.engine.execution.profile_run import profile_pass, profile_plans
from kvferry.engine.execution.sizing import head_rows, kv_memory, size_cache
from kvferry.engine.execution.stores import RankStores
from kvferry.engine.loading.loader import load_weights
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.lora.rank import RankAdapters
from kvferry.engine.models.decoder import Decoder
from kvferry.engine.models.layers.part import Weights
from kvferry.engine.models.mtp import MtpSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.plan import Decodes, Draft, DraftPass, Outcome, Plan, Sample, SamplingMetadata, Score
from kvferry.engine.request import TokenLogprobs
from kvferry.engine.sampling.sampler import Sampler
from kvferry.engine.sampling.token_counts import tested_token_counts
from kvferry.engine.sizes import format_size
from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.contract import (
    Backend,
    Forward,
    Head,
    KVStore,
    MemoryUse,
    QueuedBackend,
    StaticBackend,
)
from kvferry.kernels.devices import open_backend
from kvferry.kernels.operands import Bounds
from kvferry.kernels.platform import DeviceMissing, StepLimits
from kvferry.kernels.selection import NoBackend


class Traits(NamedTuple):
    """What a rank has settled for its device."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    step_limits: StepLimits
    overlaps: bool  # a step may start before the last one's tokens are read


class Runner:
    def __init__(self, resolved: ResolvedConfig, group: Rendezvous = ALONE) -> None:
        settings, self.shard = resolved.settings, resolved.shards[group.rank]
        platform = resolved.platform
        try:
            platform.require(group.gpu + 1, group.size)
            self._memory = platform.memory(group.gpu, group.local_size)
            self.resolved = resolved = resolved.fitted_to(platform.gpu(group.gpu)).sized_for(self._memory)
            # Refuse what can't work before any download.
            self._estimate = size_cache(resolved, kv_memory(resolved, self._memory), quiet=True)
            needs = resolved.needs(self.shard)
            self.backend = open_backend(platform.name, settings.attention_backend, settings.threads, group, needs)
            self._model, self._adapters, self._draft_weights = _load_model(resolved, self.shard, self.backend)
        except (DeviceMissing, NoBackend) as error:
            raise ConfigError(str(error)) from None
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"The GPU has no room for {format_size(resolved.all_weight_bytes[group.rank])} of weights. "
                "Stop the other processes that use it, or raise tensor_parallel_size."
            ) from None
        self._head_rows = head_rows(resolved.settings)
        self._overlaps = isinstance(self.backend, QueuedBackend) and not settings.enforce_eager
        self._sequences = min(resolved.settings.max_num_seqs, resolved.settings.max_num_batched_tokens)  # in a step
        counts = None
        if self._overlaps and group.rank == 0:
            counts = tested_token_counts(self.backend, self._sequences, resolved.spec.vocab_size)
        self._sampler, self._counts_tokens = Sampler(self.backend, self._sequences, counts), counts is not None
        self._held: Callable[[list[SamplingMetadata]], None]
        self._drafter: Drafter | None = None
        self._pending: Callable[[], Outcome] | None = None
        self._sampled: Tensor | None = None  # the last step's tokens, on the device

    @property
    def store(self) -> KVStore:
        """The KV store, or the first if layers differ in their heads."""
        return self.stores.kv[0]

    def traits(self) -> Traits:
        settings = self.resolved.settings
        limits = StepLimits(settings.max_num_batched_tokens, settings.max_num_seqs)
        return Traits(self.resolved.dtype, self.resolved.kv_dtype, limits, self._overlaps)

    def counts_tokens(self) -> bool:
        """Whether this rank's sampler applies penalties to the decode batch."""
        return self._counts_tokens

    def kv_memory(self) -> int:
        self.backend.enter_thread()
        return kv_memory(self.resolved, self._memory, self._profile() if self.backend.memory_use() else None)

    def allocate(self, layout: CacheLayout, max_model_len: int) -> None:
        backend, resolved, settings = self.backend, self.resolved, self.resolved.settings
        backend.enter_thread()
        self.stores = RankStores(resolved, self.shard, backend, layout)
        self._forward, self._head = self._model(self.stores, max_model_len)
        self._batches = BatchBuilder(layout, self._sequences, settings.enable_lora)
        bounds = Bounds(len(layout.groups), self._sequences, layout.blocks_for(max_model_len))
        if isinstance(backend, StaticBackend):
            rows = min(layout.chunk, max_model_len)
            self._forward, self._head = backend.compile_ahead(self._forward, self._head, rows, self._head_rows, bounds)
        elif not settings.enforce_eager:
            self._forward = backend.capture(backend.compile(self._forward, layout.chunk), bounds)
            if self.shard.ranks == 1:  # ranks join their logits in Python
                self._head = backend.compile_head(self._head, resolved.spec.output_size, self._head_rows)
        if self._draft_weights:
            self._drafter = Drafter(resolved, self.shard, backend, self._draft_weights, layout, max_model_len)

    def run(self, plan: Plan) -> Outcome:
        """Only rank 0 samples. The others return an empty outcome."""
        return self._start(plan)()

    def advance(self, plan: Plan | None) -> Outcome | None:
        """Queue this plan, so that the device has work when it finishes the last one. Returns that one's outcome."""
        last, self._pending = self._pending, None
        self._pending = self._start(plan) if plan else None
        return last() if last else None

    def sample_held(self, samplings: list[SamplingMetadata]) -> None:
        """Queue the sampling of a plan that `advance` has started, and that holds it."""
        self._held(samplings)
        del self._held  # with its logits

    def draft(self, work: DraftPass) -> list[Draft]:
        assert self._drafter
        self.backend.enter_thread()
        return self._drafter.run(work)

    def export(self, blocks: list[int], group: int) -> NDArray[np.uint8]:
        """This rank's heads in the portable layout, of blocks that have the shape of this layer group's."""
        self.backend.enter_thread()
        return self.stores.export(blocks, group)

    def export_state(self, slot: int) -> NDArray[np.float32]:
        self.backend.enter_thread()
        return self.stores.export_state(slot)

    def keep_adapters(self, adapters: list[Adapter], seconds: float) -> dict[str, str | None]:
        assert self._adapters
        return self._adapters.keep(adapters, seconds)

    def fill_adapter(self, slot: int, digest: str) -> None:
        assert self._adapters
        self.backend.enter_thread()
        self._adapters.fill(slot, digest)

    def close(self) -> None:
        self.backend.close()

    def _profile(self) -> MemoryUse | None:
        """The peak of the largest steps. Everything but the cache is as it will be, graphs included."""
        layout, context = self._estimate
        try:
            self.allocate(replace(layout, num_blocks=1, num_slots=min(1, layout.num_slots)), context)
            for plan in profile_plans(layout, context, self.resolved.settings.max_num_seqs, self._head_rows):
                self.run(plan)
                if draft := self.resolved.draft:
                    self.draft(profile_pass(plan, self._sequences, draft.spec.context))
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"A step of {layout.chunk:,} tokens at a context of {context:,} doesn't fit on the GPU beside the "
                "weights. Lower max_num_batched_tokens or max_model_len, or raise tensor_parallel_size."
            ) from None
        measured = self.backend.memory_use()
        del self.stores, self._head, self._forward
        self._drafter = None
        self.backend.release_memory()
        return measured

    def _start(self, plan: Plan) -> Callable[[], Outcome]:
        """Queue a step, and return a function that waits for it. On a CPU the work is done by then."""
        self.backend.enter_thread()
        self.stores.move(plan.copies)
        if self._drafter:
            self._drafter.move(plan.copies)
        if not (plan.chunks or plan.decodes):
            return lambda: Outcome([], [])
        hidden = self._forward(self._batches.build(plan, self._sampled))
        if self._drafter:
            self._drafter.follow(hidden)
        sums, scores = _sums(hidden, plan), self._score(hidden, plan.scores)
        samples: list[Callable[[], list[Sample]]] = []  # it gets the function that waits for them
        if plan.samplings or plan.decodes:
            sample = self._logits(hidden, plan)
            if plan.holds_sampling:
                self._held = lambda samplings: samples.append(sample(samplings))
            else:
                samples.append(sample(plan.samplings))
        return lambda: Outcome(samples[0]() if samples else [], [each for wait in scores for each in wait()], sums)

    def _logits(self, hidden: Tensor, plan: Plan) -> Callable[[list[SamplingMetadata]], Callable[[], list[Sample]]]:
        """The head runs once, on all the rows that are sampled. Returns the function that samples them."""
        count = len(plan.decodes.numbers) if plan.decodes else 0
        place = {row: index for index, row in enumerate(sorted({each.row for each in plan.samplings}), count)}
        logits = self._head(select_rows(self.backend, hidden, [*range(count), *place]))
        return lambda given: self._sample(logits, [each._replace(row=place[each.row]) for each in given], plan.decodes)

    def _sample(
        self, logits: Tensor, samplings: list[SamplingMetadata], decodes: Decodes | None
    ) -> Callable[[], list[Sample]]:
        wait: Callable[[], list[Sample]] = list
        if self.shard.rank == 0:
            self._sampler.join(decodes.joined if decodes else [], self._sampled)
            tokens, wait = self._sampler.sample(logits, samplings, decodes)
        else:
            count = len(samplings) + len(decodes.numbers if decodes else ())
            tokens = torch.zeros(count, dtype=torch.int64, device=logits.device)
        if self._overlaps:  # the other ranks get rank 0's tokens through a sum
            self._sampled = self.backend.all_reduce(tokens)
        return wait

    def _score(self, hidden: Tensor, scores: list[Score]) -> list[Callable[[], list[TokenLogprobs]]]:
        """A prompt's logprobs, in parts: a whole chunk's logits could take gigabytes."""
        waits = []
        for start in range(0, len(scores), self._head_rows):
            rows, tokens, tops = map(list, zip(*scores[start : start + self._head_rows], strict=True))
            logits = self._head(select_rows(self.backend, hidden, rows))
            if self.shard.rank == 0:
                waits.append(self._sampler.score(logits, tokens, tops))
        return waits


def _load_model(
    resolved: ResolvedConfig, shard: Shard, backend: Backend
) -> tuple[Callable[[RankStores, int], tuple[Forward, Head]], RankAdapters | None, Weights | None]:
    """Load the weights, and any draft's. The function takes the stores and the context's length, settled later."""
    if resolved.platform.traces_model:
        from kvferry.engine.loading.openvino import load_graph  # imports OpenVINO

        graph = load_graph(resolved, backend)
        return lambda stores, context: graph(stores.kv[0], context), None, None
    weights = load_weights(resolved, shard, backend)

    def bind(stores: RankStores, context: int) -> tuple[Forward, Head]:
        decoder = Decoder(resolved.spec, shard, backend, weights, stores.kv, context, stores.states)
        return decoder.forward, decoder.logits

    adapters = RankAdapters(resolved, shard, backend, weights) if resolved.settings.enable_lora else None
    if not (draft := resolved.draft):
        return bind, adapters, None
    draft_weights = load_weights(draft, shard, backend)
    if isinstance(draft.spec, MtpSpec):
        borrowed = weights.matrices.keys() & {"embedding", "head"}
        draft_weights.matrices.update({key: weights.matrices[key] for key in borrowed})
    return bind, adapters, draft_weights


def _sums(hidden: Tensor, plan: Plan) -> list[NDArray[np.float64]]:
    """In float64, so that where a prompt was cut into chunks is lost in the rounding to float32."""
    return [hidden[rows].float().cpu().numpy().sum(0, dtype=np.float64) for rows in plan.pools]
