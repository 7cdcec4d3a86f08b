"""The self-tests of the speed-ups that the conformance suite doesn't reach by itself."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, product

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.adapter_checks import adapt, merged_product
from kvferry.kernels.conformance import two_layers
from kvferry.kernels.cuda.backend import CudaBackend
from kvferry.kernels.feature_checks import expect_same_states
from kvferry.kernels.operands import AttentionLayer, Batch, Bounds, Draw, Norm, Routing
from kvferry.kernels.packed_checks import packed_matrices, packed_stacks, packings
from kvferry.kernels.trial import BLOCKS, Trial, expect_close


def check_work_lists(trial: Trial) -> None:
    """Long keys: whole tiles inside a wide window, short chunks in several parts, and a decode batch in one."""
    case, (ours, theirs), backend = trial.case, trial.stores(), trial.backend
    assert isinstance(backend, CudaBackend)
    streams, mixed = backend.streams, [(3, 1), (270, 2), (230, 70)]
    sinks = 2 + trial.random(case.heads) if "sinks" in case.features else None
    steps = ((mixed, streams.multiprocessors), ([(40, 1), (3, 1), (150, 1), (0, 1)], 1))
    for (windowed, capped), (spans, multiprocessors) in product(case.masks, steps):
        window = 200 if windowed else None
        layer = AttentionLayer(1, 1, case.heads, case.head_dim**-0.5, window, 2.0 if capped else None, sinks=sinks)
        given = layer if sinks is None else replace(layer, sinks=sinks.to(backend.device))
        batch = trial.batch(spans, window)
        queries = trial.random(batch.rows, case.heads * case.head_dim, scale=3)
        real, streams.multiprocessors = streams.multiprocessors, multiprocessors
        result = backend.attention(trial.give(queries), ours, given, batch)
        streams.multiprocessors = real
        trial.expect(result, trial.reference.attention(queries, theirs, layer, batch))


def check_routes(trial: Trial) -> None:
    """Among many experts: rows that each get a tile, small groups, and large groups with more pairs than one scan."""
    backend, count, routing = trial.backend, 17, Routing(2, "silu")
    weights = trial.random(3, count, 32, 32, scale=32**-0.5)
    stacks = []
    for each, dtype in ((backend, trial.case.dtype), (trial.reference, torch.float32)):
        up, down = (each.new_matrix_stack(count, 32, 32, dtype, gated) for gated in (True, False))
        for expert in range(count):
            up.matrices[expert].fill(0, weights[0, expert], 0)
            up.matrices[expert].fill(0, weights[1, expert], 1)
            down.matrices[expert].fill(0, weights[2, expert])
        stacks.append((up, down))
    for rows in (2, 9, 90, 550):
        x, scores = trial.random(rows, 32), trial.random(rows, count)
        scores[:, 3] = 2  # most rows choose it, so it has several tiles
        result = backend.experts(trial.give(x), trial.give(scores), *stacks[0], routing)
        trial.expect(result, trial.reference.experts(x, scores, *stacks[1], routing))


def check_wide_lora(trial: Trial) -> None:
    """Inputs in several parts, and segments of several tiles."""
    ours, theirs = trial.matrices(336, 2100)
    merged = adapt(trial, ours, theirs, (304, 32))
    batch = replace(trial.batch([(0, 18), (5, 1), (0, 2)]), adapter_slots=np.array([3, -1, 0], np.int32))
    x = trial.random(batch.rows, ours.inputs)
    trial.expect(trial.backend.adapted_linear(trial.give(x), ours, batch), merged_product(trial, x, merged, batch))


def check_packed_tiles(trial: Trial) -> None:
    """Every size of tile, with the columns in parts and whole. FP8 holds these inputs exactly."""
    for packing in packings(trial, "linear"):
        ours, theirs = packed_matrices(trial, packing, 48, 1136, bias=True)
        for rows in (3, 40, 130, 1030 if packing.fp8_inputs else 1):
            x = torch.randint(-8, 9, (rows, ours.inputs), generator=trial.generator) / 8
            residual = trial.random(rows, ours.outputs)
            result = trial.backend.linear(trial.give(x), ours, add_to=trial.give(residual))
            trial.expect(result, trial.reference.linear(x, theirs, add_to=residual))


def check_packed_routes(trial: Trial) -> None:
    """Small groups with their columns in parts, and an expert with several large tiles."""
    for packing in packings(trial, "experts"):
        ups, downs = packed_stacks(trial, packing, 2, 16, 1024, True), packed_stacks(trial, packing, 2, 1024, 16, False)
        for rows in (3, 150):
            x, scores = trial.random(rows, 1024, scale=0.5), trial.random(rows, 2) + torch.tensor([2, 0])
            result = trial.backend.experts(trial.give(x), trial.give(scores), ups[0], downs[0], Routing(1, "silu"))
            expected = trial.reference.experts(x, scores, ups[1], downs[1], Routing(1, "silu"))
            trial.expect(result, expected, trial.pass_precision)


def check_residual(trial: Trial) -> None:
    backend = trial.backend
    assert isinstance(backend, CudaBackend)
    for width, centered, post_norm in product((77, 1100), (False, True), (False, True)):
        biases = trial.random(2, width) if centered else (None, None)
        first = Norm(trial.random(width), 0.1, centered, biases[0])
        second = Norm(trial.random(width), 0.5, centered, biases[1])
        x, residual = trial.random(2, 3, width) + 1
        added, next_norm = trial.give(residual), trial.give_norm(second)
        if post_norm:
            result = backend.norm_add_norm(trial.give(x), trial.give_norm(first), added, next_norm)
        else:
            result = backend.all_reduce_norm(trial.give(x), added, next_norm)
        expected = residual + (trial.reference.norm(x, first) if post_norm else x)
        trial.expect(added, expected)
        trial.expect(result, trial.reference.norm(expected, second))


def check_top_p(trial: Trial) -> None:
    """Over several tiles of the vocabulary, with ties at the edge of the nucleus."""
    logits = torch.randn(2, 20_000, generator=trial.generator) * 2
    logits[1] = logits[1].round()
    settings = product(range(2), (-np.inf, 3.0), (1.0, 0.9, 0.3, 1e-6))
    draws = [
        Draw(row, 0.8, 0xD1B54A32D192ED03 * (number + 1) % 2**64, floor, top_p)
        for number, (row, floor, top_p) in enumerate(settings)
    ]
    tokens = trial.backend.draw(logits.to(trial.backend.device), draws)
    expect_close(torch.tensor(tokens), torch.tensor(trial.reference.draw(logits, draws)), 0)


def check_mixed_graphs(trial: Trial) -> None:
    """One bucket replays a full mixed step, draft tokens with padding, and a lone prompt."""
    backend, forward = trial.backend, two_layers(trial, embedding_scale=1.0)[0]
    captured = backend.capture(backend.compile(forward, 32), Bounds(2, 3, BLOCKS))
    for spans in ([(150, 1), (20, 30), (3, 1)], [(70, 6), (200, 6), (33, 5)], [(0, 19)], [(40, 2)]):
        batch = trial.batch(spans)
        carrying = replace(
            batch,
            token_ids=np.concatenate([[~1], batch.token_ids[1:]], dtype=np.int32),
            carried=backend.upload(torch.tensor([0, batch.token_ids[0]])),
        )
        if "delta_net" in trial.case.features:
            expect_same_states(trial, partial(captured, carrying), partial(forward, batch))
        trial.expect(captured(carrying).cpu(), forward(batch).cpu(), trial.pass_precision)


def check_head_graphs(trial: Trial) -> None:
    backend, (ours, theirs) = trial.backend, trial.matrices(77, 40)
    head = backend.compile_head(lambda x: backend.linear(x, ours, soft_cap=2.0).float(), 40, 4)
    for rows in (4, 1, 3, 5):
        x = trial.random(rows, 40)
        trial.expect(head(trial.give(x)), trial.reference.linear(x, theirs, soft_cap=2.0))


def check_invariance(trial: Trial, lengths: tuple[int, int] = (100, 150)) -> None:
    """A sequence gives the same bits whole beside another as alone in chunks, down to one token."""
    forward = two_layers(trial, embedding_scale=1.0)[0]
    tables = trial.batch([(0, length) for length in lengths]).tables
    tokens = torch.randint(50, (max(lengths),), generator=trial.generator).int().numpy()

    def run(*chunks: tuple[int, int, int]) -> Tensor:
        """Each chunk is a sequence, its first position and its end."""
        positions = np.concatenate([np.arange(first, end, dtype=np.int32) for _, first, end in chunks])
        starts = np.array([0, *accumulate(end - first for _, first, end in chunks)], np.int32)
        sequences = [sequence for sequence, _, _ in chunks]
        sources = np.array([sequence if first else -1 for sequence, first, _ in chunks], np.int32)
        targets = np.full((2, len(positions)), -1, np.int32)
        targets[0, starts[1:] - 1] = sequences
        adapters = np.array(sequences, np.int32)
        batch = Batch(tokens[positions], positions, starts, tables[:, sequences], None, sources, targets, adapters)
        return forward(batch).cpu()

    together = run((0, 0, lengths[0]), (1, 0, lengths[1]))
    half = lengths[1] // 2
    cuts = (0, half - 4, half - 3, half + 2, lengths[1] - 1, lengths[1])
    apart = [run((1, first, end)) for first, end in pairwise(cuts)]
    expect_close(torch.cat(apart), together[lengths[0] :], 0)
