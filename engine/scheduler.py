"""Which tokens run in each step. It has no tensors and no clock, and never waits for the cache manager."""

import heapq
import itertools
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

import numpy as np

from kvferry.engine.cache.keys import KEY_TOKENS, STATE
from kvferry.engine.cache.messages import Fetch, Grant, Handoff, ReceivedKV, Report
from kvferry.engine.counters import Counters
from kvferry.engine.decode_batch import DecodeBatch
from kvferry.engine.lease import Lease
from kvferry.engine.lora.slots import AdapterSlots
from kvferry.engine.params import SamplingParams
from kvferry.engine.plan import Chunk, Outcome, Plan, Sample, SamplingMetadata, Score
from kvferry.engine.request import Request, TokenEvent, TokenLogprobs
from kvferry.engine.sampling.grammars import GrammarMatcher
from kvferry.engine.sampling.ngram import NgramProposer
from kvferry.engine.sequence import Sequence, Status
from kvferry.engine.settings import LOOKUP
from kvferry.engine.speculation.proposer import PromptLookup, Proposer
from kvferry.engine.step import Entry, Step


class Scheduler:
    def __init__(self, lease: Lease, max_num_seqs: int, identity: bytes | None, speculative_tokens: int = 0) -> None:
        """`identity` names the model in prefix keys. None turns prefix caching off."""
        self.lease, self.max_num_seqs, self.speculative_tokens = lease, max_num_seqs, speculative_tokens
        if lease.slots:
            lease.slots.drafts, self.max_num_seqs = speculative_tokens, min(max_num_seqs, lease.layout.most_running)
        self.counters = Counters()
        self.decodes = DecodeBatch(lease, min(self.max_num_seqs, lease.layout.chunk))
        self.ranks_count_tokens = False  # so that a sequence with a penalty may join the decode batch
        self.adapters: AdapterSlots | None = None  # with LoRA enabled
        # Both in order of precedence, among requests of one priority.
        self.waiting: dict[int, Sequence] = {}
        self.running: dict[int, Sequence] = {}
        self._by_request: dict[str, dict[int, Sequence]] = {}
        self._handed_off: dict[str, list[Sequence]] = {}
        self._fetching: set[int] = set()  # each keeps a place among max_num_seqs
        self._identity = identity
        self._ids = itertools.count()
        self.proposer: Proposer = PromptLookup()
        self.lookup = LOOKUP  # for the n-gram proposers
        self._has_priorities = False  # until then, nothing is sorted by them

    @property
    def is_idle(self) -> bool:
        return not self._by_request

    @property
    def queue_depth(self) -> int:
        """Sequences that wait for admission, or for a share of the token budget. Any thread may read it."""
        return len(self.waiting) + sum(each.status is Status.ADMITTED for each in list(self.running.values()))

    @property
    def utilization(self) -> float:
        """The larger of the shares of `max_num_seqs` and of the blocks that are in use. Any thread may read it."""
        running, layout = list(self.running.values()), self.lease.layout
        blocks = sum(layout.peak_blocks(len(sequence.tokens)) for sequence in running)
        return min(1.0, max(len(running) / self.max_num_seqs, blocks / layout.num_blocks))

    def add(
        self,
        request: Request,
        matchers: Mapping[int, GrammarMatcher] | None = None,
        handoffs: Mapping[int, Handoff] | None = None,
        cache: bool = True,
    ) -> None:
        """Choices that have no tokens yet wait as one sequence, so that the prompt is computed once.

        A request with a grammar comes with a matcher for each choice.
        """
        assert (matchers is None) == (request.grammar is None)
        if request.adapter:
            assert self.adapters, "LoRA is not enabled"
            self.adapters.enter(request)
        self._has_priorities |= request.priority != 0
        fresh = [choice for choice, generated in request.choices.items() if not generated]
        for choice, generated in request.choices.items():
            if generated or choice == fresh[0]:
                sequence = self._new_sequence(request, choice, request.prompt + generated)
                sequence.keys = sequence.keys if cache else None
                sequence.matcher = matchers[choice] if matchers else None
                sequence.handoff = handoffs.get(choice) if handoffs else None
                if request.embedding and request.embedding.pooling == "last":
                    sequence.pooled = len(request.prompt) - 1
                self.waiting[sequence.id] = sequence
                if not generated:
                    sequence.followers = fresh[1:]
                    sequence.scores = None if request.params.prompt_logprobs is None else []
        if handoffs:  # streams that are under way go before new requests, in the order in which they came
            _choose_leader(self.sequences(request.id))
            self.waiting = dict(sorted(self.waiting.items(), key=lambda item: not _is_under_way(item[1])))

    def prefetch(self, keys: list[bytes]) -> None:
        """Bring a prefix into the cache from wherever it lies. It is never computed: we have only its keys."""
        placeholder, params = [0] * (len(keys) * KEY_TOKENS + 1), SamplingParams(max_tokens=0)
        request = Request(f"prefetch-{keys[-1].hex()}", placeholder, params, frozenset(), {0: []}, prefetch=True)
        sequence = self._new_sequence(request, 0, placeholder)
        assert sequence.keys, "only a prefix cache can be warmed"
        sequence.keys.assume(keys)
        sequence.cached_tokens = 0
        self.waiting[sequence.id] = sequence

    def sequences(self, request_id: str) -> list[Sequence]:
        return list(self._by_request.get(request_id, {}).values())

    def holds(self, request_id: str) -> bool:
        """Whether the request has sequences here, or blocks that wait for another replica."""
        return request_id in self._by_request or request_id in self._handed_off

    def deliver(self, order: Fetch, received: ReceivedKV | None, bytes_per_second: float = 0.0) -> None:
        """End a fetch. If it has brought nothing, the sequence computes the tokens."""
        sequence = self.waiting.get(order.sequence)
        if sequence and sequence.fetch is order:
            sequence.status, sequence.fetch, sequence.received = Status.FETCHED, None, received
            self.lease.fetched(sequence, bytes_per_second)
            self._fetching.discard(sequence.id)
            # It follows only those fetched before it: it holds host memory, and others may be waiting for its prefix.
            self.waiting = dict(sorted(self.waiting.items(), key=lambda item: item[1].status is not Status.FETCHED))

    def hand_off(self, request_id: str) -> dict[int, Handoff]:
        """End a request here. Returns where each choice's KV can be fetched. `abort` lets go of that."""
        handoffs = {}
        for sequence in self.sequences(request_id):
            has_kv = sequence.id in self.running and sequence.computed and not sequence.is_gathering
            kept = self.lease.hand_off(sequence) if has_kv else None
            self._remove(sequence, release=not kept)
            if kept:
                self._handed_off.setdefault(request_id, []).append(sequence)
            if handoff := kept or sequence.handoff:  # one that has yet to be fetched is passed on
                handoffs[sequence.choice] = handoff
        return handoffs

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """End a request, or one choice that has had a token. One that has ended already is ignored."""
        for sequence in self.sequences(request_id):
            if choice is None or (choice == sequence.choice and not sequence.followers):
                self._remove(sequence)
        for sequence in self._handed_off.pop(request_id, ()) if choice is None else ():
            self.lease.release(sequence)

    def assign_adapters(self) -> list[TokenEvent]:
        """Find waiting requests their adapters' slots. Returns the last events of those that can't have one."""
        events = []
        for request, error in self.adapters.assign() if self.adapters else ():
            self.abort(request.id)
            for choice, tokens in request.choices.items():
                end = TokenEvent(request.id, choice, len(tokens), [], finish_reason="error")
                events.append(replace(end, error=error, internal_error=True))
        return events

    def report(self, now: bool = False) -> Report | None:
        room = max(0, self.max_num_seqs - len(self.running) - len(self._fetching))
        waiting = self.waiting
        ready = (each for each in waiting.values() if each.status is not Status.FETCHING and each.leader not in waiting)
        if self.adapters and (slotless := self.adapters.waiting):
            ready = (sequence for sequence in ready if sequence.request.id not in slotless)
        first = heapq.nsmallest(room, ready, _priority) if self._has_priorities else list(itertools.islice(ready, room))
        return self.lease.report(self.running.values(), first, now)

    def receive(self, grant: Grant | None) -> bool:
        """None means that no answer will come. Returns whether the grant's fetches and spills are to be done."""
        if grant is None:
            self.lease.lose_touch()
            self._fetching.clear()
            for sequence in self.waiting.values():  # their sources are no longer pinned
                if sequence.status is not Status.WAITING:
                    sequence.status, sequence.fetch, sequence.received = Status.FETCHED, None, None
        if grant is None or not self.lease.accept(grant):
            return False
        for fetch in grant.fetches:
            if fetcher := self.waiting.get(fetch.sequence):
                fetcher.status, fetcher.fetch, fetcher.handoff = Status.FETCHING, fetch, None
                self._fetching.add(fetcher.id)
        for admission in grant.admissions:
            if admission.sequence not in self.waiting:
                continue  # aborted meanwhile: its release is on the way
            sequence = self.waiting.pop(admission.sequence)
            self.counters.recomputed_tokens += max(0, sequence.computed - admission.computed)
            self.lease.settle(sequence, admission)
            if self.adapters and sequence.request.adapter:
                sequence.adapter_slot = self.adapters.slot_of(sequence.request)
            self.running[sequence.id], sequence.status = sequence, Status.ADMITTED
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(admission.computed, len(sequence.request.prompt))
                self.counters.cached_tokens += sequence.cached_tokens
        for admission in grant.admissions:  # only now, since each has taken its slots from the spare ones
            if admission.sequence in self.running:
                self._share_prompt(self.running[admission.sequence])
        return True

    def plan(self, copies_only: bool = False, after: Step | None = None) -> Step | None:
        """Spend one token budget on the running sequences. None if there is nothing to do until a grant comes.

        `after` is a step in flight, whose sequences go on from tokens that the executor has yet to sample.
        None may then also mean that it has to be committed first.
        """
        if after and self._must_commit(after):
            return None
        ahead = self._samplings_to_follow(after) if after else {}
        if not copies_only and self.lease.exhausted and self._is_anyone_stuck():
            self._preempt(max(reversed(self.running.values()), key=_priority))
        step = Step(Plan(copies=[]), self.lease.granted)
        candidates = [] if copies_only else self._plan_decodes(step, ahead)
        drafts = self._propose(candidates) if self.speculative_tokens and not copies_only else {}
        for sequence in candidates:
            budget = self.lease.layout.chunk - step.rows
            if budget == 0 or len(step.members) + len(step.entries) == self.max_num_seqs:
                break
            end = self.lease.extend(
                sequence, min(len(sequence.tokens) + (sequence in ahead), sequence.planned + budget)
            )
            if sequence.request.prefetch:
                at, nothing = sequence.planned, slice(0)
                step.entries.append(Entry(sequence, sequence.version, at, at, nothing, nothing, nothing, []))
            elif end > sequence.planned:  # or else it sits this step out
                self._enter(step, sequence, end, ahead.get(sequence))
                if sequence in drafts and end == len(sequence.tokens):
                    others = len(candidates) - len(step.entries)  # each keeps a row
                    self._speculate(step, drafts[sequence][: max(0, self.lease.layout.chunk - step.rows - others)])
        step.plan.copies, self.lease.copies = self.lease.copies, []
        return step if step.members or step.entries or step.plan.copies else None

    def commit(self, step: Step, outcome: Outcome) -> list[TokenEvent]:
        self._count(step)
        self.lease.stepped(step.granted, only_decodes=not step.entries)
        events, others = self.decodes.commit(step.members, outcome.samples)
        self.counters.generated_tokens += len(events)
        events += [self._append(sequence, [sample], None) for sequence, sample in others]
        own_samples = outcome.samples[len(step.members) :]
        for sequence, version, _, end, samplings, scores, pools, drafts in step.entries:
            if sequence.version != version:
                continue  # aborted or preempted since the step was planned
            self.decodes.advance(sequence, end)
            if sequence.scores is not None:
                sequence.scores += outcome.scores[scores]
            for part in outcome.sums[pools]:
                sequence.hidden_sum, sequence.pooled = sequence.hidden_sum + part, end
            if sequence.request.prefetch:
                self._remove(sequence)
            elif end == len(sequence.tokens):
                prompt_scores, sequence.scores = sequence.scores, None
                samples = own_samples[samplings]
                kept = 1 + self._count_right(drafts, samples)
                for number, each in enumerate([sequence, *self._fork(sequence)]):
                    events.append(self._append(each, samples[number : number + kept], prompt_scores))
        return events

    def held_samplings(self, step: Step) -> list[SamplingMetadata]:
        """The samplings of a step in flight, now that the tokens before them have been committed."""
        samplings = step.plan.samplings[:]
        for sequence, version, _, _, own, *_ in step.entries:
            if sequence.version == version and sequence.generated and _reads_its_tokens(sequence):
                rows = (each.row for each in samplings[own])
                samplings[own] = [sequence.sampling(row, sequence.generated, sequence.matcher, []) for row in rows]
        return samplings

    def roll_back(self, step: Step) -> None:
        """Forget a step that may have run in part. Running it again is harmless, except to recurrent state."""
        self.lease.copies[:0] = step.plan.copies
        for member in step.members:
            member.sequence.planned = member.sequence.computed
        # The ranks may have missed what the step said of the decode batch.
        for sequence in list(self.decodes.members) if step.members else ():
            self.decodes.leave(sequence)
        for entry in step.entries:
            if entry.sequence.version == entry.version:
                entry.sequence.planned = entry.start
        if self.lease.slots:  # all of them: a fork's copy can't be repeated once its parent has moved on
            for sequence in reversed(list(self.running.values())):
                self._preempt(sequence, intact=False)

    def _new_sequence(self, request: Request, choice: int, tokens: list[int]) -> Sequence:
        keys = None if self._identity is None else request.prefix_keys(self._identity)
        sequence = Sequence(next(self._ids), request, choice, tokens, keys, proposer=NgramProposer(self.lookup))
        self._by_request.setdefault(request.id, {})[choice] = sequence
        return sequence

    def _must_commit(self, step: Step) -> bool:
        """A commit may save a preemption, and ends a sequence's time alone."""
        return self.lease.exhausted or any(entry.sequence.runs_alone for entry in step.entries)

    def _samplings_to_follow(self, step: Step) -> dict[Sequence, int]:
        """Not those that end with their sampling, nor those that fork at it."""
        return {
            sequence: len(step.members) + samplings.start
            for sequence, version, _, _, samplings, *_ in step.entries
            if sequence.version == version
            and len(step.plan.samplings[samplings]) == 1 < sequence.max_tokens - sequence.generated
        }

    def _plan_decodes(self, step: Step, ahead: Mapping[Sequence, int]) -> list[Sequence]:
        """Give the decode batch its rows. Returns the other sequences that have tokens to compute."""
        members = self.decodes.members
        others = self._candidates([each for each in self.running.values() if each not in members], ahead)
        if others and others[0].runs_alone:
            return others
        for sequence in others:
            if self._only_decodes(sequence, ahead):
                self.decodes.join(sequence, ahead.get(sequence))
        step.members, step.plan.decodes = self.decodes.plan()
        step.rows = len(step.members)
        return [each for each in others if each not in members]

    def _only_decodes(self, sequence: Sequence, ahead: Container[Sequence]) -> bool:
        """Whether each of its steps from now on takes one token, and nothing more from the host."""
        request, is_ahead = sequence.request, sequence in ahead
        if self.speculative_tokens or sequence.matcher or request.bad_words:
            return False
        is_replying = sequence.generated + is_ahead > 0 and len(sequence.tokens) + is_ahead == sequence.planned + 1
        return is_replying and (self.ranks_count_tokens or not request.params.has_penalties)

    def _candidates(self, sequences: Iterable[Sequence], ahead: Container[Sequence] = ()) -> list[Sequence]:
        ready = [each for each in sequences if each.planned < len(each.tokens) or each in ahead]
        if self._has_priorities:
            ready.sort(key=_priority)
        # Streams that are under way come first, so that a long prompt doesn't stall them.
        ready.sort(key=lambda each: not each.generated or len(each.tokens) - each.planned > 1)
        return [sequence for sequence in ready if sequence.runs_alone][:1] or ready

    def _is_anyone_stuck(self) -> bool:
        first = self._candidates(self.running.values())[: self.max_num_seqs]
        return any(self.lease.extend(sequence, sequence.planned + 1) <= sequence.planned for sequence in first)

    def _enter(self, step: Step, sequence: Sequence, end: int, carried: int | None) -> None:
        plan, params, start = step.plan, sequence.request.params, sequence.planned
        samplings, scores, pools = len(plan.samplings), len(plan.scores), len(plan.pools)
        tokens = sequence.tokens[start:end] if carried is None else [~carried]
        generated = sequence.generated + (carried is not None)
        is_held = carried is not None and _reads_its_tokens(sequence)
        plan.holds_sampling |= is_held
        state = self.lease.slots.plan(sequence, start, end) if self.lease.slots else None
        tables = [table[:] for table in sequence.tables.groups]
        plan.chunks.append(Chunk(start, tokens, tables, state, sequence.adapter_slot))
        if sequence.scores is not None:
            for position in range(max(start, len(sequence.scores)), min(end, len(sequence.tokens) - 1)):
                row = step.rows + position - start
                plan.scores.append(Score(row, sequence.tokens[position + 1], params.prompt_logprobs or 0))
        if sequence.request.embedding and end > sequence.pooled:
            plan.pools.append(slice(step.rows + max(0, sequence.pooled - start), step.rows + end - start))
        step.rows += end - start
        if end >= len(sequence.tokens) and sequence.max_tokens:
            sampling = sequence.sampling(step.rows - 1, generated, None if is_held else sequence.matcher, [])
            plan.samplings += [sampling, *(sampling._replace(choice=choice) for choice in sequence.followers)]
        spans = slice(samplings, len(plan.samplings)), slice(scores, len(plan.scores)), slice(pools, len(plan.pools))
        step.entries.append(Entry(sequence, sequence.version, start, end, *spans, []))
        sequence.planned, sequence.status = end, Status.RUNNING

    def _propose(self, candidates: list[Sequence]) -> Mapping[Sequence, list[int]]:
        """Drafts for the sequences that are replying. Each takes a row, and a slot if there is recurrent state."""
        rows, slots = max(0, self.lease.layout.chunk - len(candidates)), self.lease.slots
        replying = (each for each in candidates[: self.max_num_seqs] if each.generated)
        wanted = {each: min(self.speculative_tokens, each.max_tokens - each.generated - 1) for each in replying}
        return self.proposer.propose(wanted, len(candidates), min(rows, len(slots.spare)) if slots else rows)

    def _speculate(self, step: Step, drafts: list[int]) -> None:
        """Add drafts to the last entry. A wrong one leaves KV past the committed tokens, which is written over."""
        entry, chunk, slots = step.entries[-1], step.plan.chunks[-1], self.lease.slots
        sequence, matcher = entry.sequence, None
        for token in drafts[: len(slots.spare)] if slots else drafts:
            if sequence.matcher:
                matcher = matcher or sequence.matcher.copy()
                matcher.advance(token)
            end = entry.end + len(entry.drafts) + 1
            if (matcher and matcher.is_over) or self.lease.extend(sequence, end) < end:
                break
            entry.drafts.append(token)
            if slots and chunk.state:
                slots.add_draft(sequence, chunk.state, end)
            step.plan.samplings.append(
                sequence.sampling(step.rows, sequence.generated + len(entry.drafts), matcher, entry.drafts)
            )
            step.rows += 1
        if entry.drafts:
            tables = [table[:] for table in sequence.tables.groups]
            step.plan.chunks[-1] = chunk._replace(token_ids=chunk.token_ids + entry.drafts, tables=tables)
            step.entries[-1] = entry._replace(samplings=slice(entry.samplings.start, len(step.plan.samplings)))

    def _count_right(self, drafts: list[int], samples: list[Sample]) -> int:
        """A draft is right if it was sampled. Then so is the sample after it: the noise depends on position alone."""
        right = next((n for n, draft in enumerate(drafts) if draft != samples[n].token), len(drafts))
        self.counters.guessed_tokens += len(drafts)
        self.counters.accepted_tokens += right
        return right

    def _fork(self, parent: Sequence) -> list[Sequence]:
        children = [self._new_sequence(parent.request, choice, parent.tokens[:]) for choice in parent.followers]
        parent.followers = []
        for child in children:
            child.cached_tokens, child.matcher = parent.cached_tokens, parent.matcher and parent.matcher.copy()
            child.adapter_slot = parent.adapter_slot
            if self.lease.fork(parent, child):
                self.running[child.id], child.status = child, Status.ADMITTED
            else:  # it will start from the prompt's snapshot
                self.waiting = {child.id: child} | self.waiting
        return children

    def _share_prompt(self, leader: Sequence) -> None:
        """Start the siblings of a sequence that has just been admitted. One that can't fork fetches its own KV."""
        siblings, leader.siblings = leader.siblings, []
        for sibling in siblings:
            sibling.leader = None
            is_alike = sibling.id in self.waiting and leader.computed == len(leader.request.prompt)
            if is_alike and self.lease.fork(leader, sibling):
                self.running[sibling.id] = self.waiting.pop(sibling.id)
                sibling.status, sibling.handoff = Status.ADMITTED, None
                sibling.cached_tokens, sibling.adapter_slot = leader.cached_tokens, leader.adapter_slot

    def _append(self, sequence: Sequence, samples: list[Sample], scores: list[TokenLogprobs] | None) -> TokenEvent:
        event = TokenEvent(sequence.request.id, sequence.choice, sequence.generated, [], prompt_logprobs=scores)
        event.cached_tokens = sequence.cached_tokens or 0
        for token, logprobs in samples:
            sequence.tokens.append(token)
            event.token_ids.append(token)
            if logprobs:
                event.logprobs = (*event.logprobs, logprobs)
            if token in sequence.request.stop_ids:
                event.finish_reason = "stop"
                event.stop_reason = token if token in sequence.request.params.stop_token_ids else None
            if matcher := sequence.matcher:
                matcher.advance(token)
                event.error = matcher.error
                event.finish_reason = "error" if event.error else "stop" if matcher.is_over else event.finish_reason
                sequence.matcher = None if matcher.is_spent else matcher
            if event.finish_reason:
                break
        if len(event.token_ids) > 1:  # the drafts that were right have their KV
            sequence.planned = len(sequence.tokens) - 1
            self.lease.advance(sequence, sequence.planned)
        if self.lease.slots and sequence.state.drafts:
            self.lease.slots.accept_drafts(sequence, len(event.token_ids) - 1)
        if embedding := sequence.request.embedding:
            summed = 1 if embedding.pooling == "last" else len(sequence.request.prompt)
            divisor = max(float(np.linalg.norm(sequence.hidden_sum)), 1e-30) if embedding.normalize else summed
            event.embedding = np.asarray(sequence.hidden_sum / divisor, "<f4").tobytes()
        self.counters.generated_tokens += len(event.token_ids)
        if not event.finish_reason and sequence.generated >= sequence.max_tokens:
            event.finish_reason = "length"
        if event.finish_reason:
            self._remove(sequence)
        return event

    def _preempt(self, sequence: Sequence, intact: bool = True) -> None:
        self.counters.preemptions += 1
        self.decodes.leave(sequence)
        self.lease.preempt(self.running.pop(sequence.id), intact)
        sequence.status, sequence.version = Status.WAITING, sequence.version + 1
        self.waiting = {sequence.id: sequence} | self.waiting

    def _remove(self, sequence: Sequence, release: bool = True) -> None:
        self.decodes.leave(sequence)
        self.running.pop(sequence.id, None)
        self.waiting.pop(sequence.id, None)
        self._fetching.discard(sequence.id)
        if release:
            self.lease.release(sequence)
        sequence.status, sequence.version = Status.FINISHED, sequence.version + 1
        choices = self._by_request[sequence.request.id]
        del choices[sequence.choice]
        if not choices:
            del self._by_request[sequence.request.id]
            if self.adapters and sequence.request.adapter:
                self.adapters.leave(sequence.request)

    def _count(self, step: Step) -> None:
        counters, kinds = self.counters, [copy.kind for copy in step.plan.copies if copy.group != STATE]
        counters.steps += 1
        counters.copied_blocks += kinds.count("copy")
        counters.swapped_out_blocks += kinds.count("swap_out")
        counters.swapped_in_blocks += kinds.count("swap_in")
        counters.transferred_blocks += kinds.count("import")
        kinds = [copy.kind for copy in step.plan.copies if copy.group == STATE]
        counters.copied_states += kinds.count("copy")
        counters.swapped_states += kinds.count("swap_out")
        counters.transferred_states += kinds.count("import")
        for sequence, _, start, end, *_ in step.entries:
            decodes = sequence.generated > 0 and end >= len(sequence.tokens)
            counters.prefill_tokens += end - start - decodes


def _reads_its_tokens(sequence: Sequence) -> bool:
    """Whether what the host says of its next sampling depends on its last token."""
    return bool(sequence.matcher or sequence.request.bad_words or sequence.request.params.has_penalties)


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


def _choose_leader(sequences: list[Sequence]) -> None:
    alike = [each for each in sequences if each.handoff and each.generated == 1]
    for sibling in alike[1:]:
        alike[0].siblings.append(sibling)
        sibling.leader = alike[0].id


def _is_under_way(sequence: Sequence) -> bool:
    return bool(sequence.handoff or sequence.generated or sequence.status is not Status.WAITING)
