import inspect
import pkgutil
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from kvferry.engine import SamplingParams
from kvferry.engine.plan import SamplingMetadata
from kvferry.engine.sampling.sampler import Sampler
from kvferry.kernels import conformance
from kvferry.kernels.adapters import AdapterShape, LowRank
from kvferry.kernels.conformance import ALL_CHECKS, BLOCKS, Case, Trial, WrongNumbers
from kvferry.kernels.contract import Placement
from kvferry.kernels.cuda import fused, speedups
from kvferry.kernels.cuda.graphs import buckets, mixed_buckets
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Bounds, Draw
from kvferry.kernels.packing import SAMPLES
from kvferry.kernels.reference import backend as reference
from kvferry.kernels.reference.backend import ReferenceAttention
from kvferry.kernels.registry import BUILT_IN, FEATURES, Needs
from support.gpu import CHECKS, DenseAttention, TapedStreams, simulated

SMALL = Case(4, 2, 8)


@pytest.mark.parametrize("case", [SMALL, replace(SMALL, dtype=torch.bfloat16, kv_dtype=torch.float16)], ids=str)
@pytest.mark.parametrize("check", ALL_CHECKS)
def test_the_plain_operations_conform(check, case):
    ALL_CHECKS[check](Trial(simulated(), case))


@pytest.mark.parametrize("check", [*Needs(features=tuple(FEATURES)).feature_checks, "residual", "top_p"])
def test_the_plain_operations_have_every_feature(check):
    CHECKS[check](Trial(simulated(lambda _: ReferenceAttention(), options=()), SMALL))


@pytest.mark.parametrize("feature", ["experts", "delta_net", "lora"])
def test_no_graph_holds_an_operation_that_reads_the_batch_on_the_host(caplog, feature):
    backend = simulated(strict=False)
    conformance.check_capture(Trial(backend, replace(SMALL, features=(feature,))))
    assert not backend.streams.replays and "a graph can't hold the plain" in caplog.text


def test_the_head_is_replayed_for_few_rows():
    backend = simulated(options=("head_graphs",))
    CHECKS["head_graphs"](Trial(backend, SMALL))
    assert backend.streams.replays == 3


def test_mixed_graphs_that_fail_leave_the_decode_graphs(caplog):
    class ForDecodeOnly(DenseAttention):
        def attend(self, queries, cache, layer, step):
            if not step.is_decode:
                step.refuse_graph("this kernel")
            return super().attend(queries, cache, layer, step)

    trial = Trial(simulated(ForDecodeOnly, ("graphs", "mixed_graphs"), strict=False), SMALL)
    trial.backend.compile(None, 32)
    conformance.check_capture(trial)
    (line,) = caplog.messages
    assert "'mixed_graphs' has failed" in line and trial.backend.streams.replays == 3


@pytest.mark.parametrize(("rows", "expected"), [(2, [2]), (24, [8, 16, 24]), (8192, [1280, 1536, 2048])])
def test_mixed_buckets_reach_the_token_budget(rows, expected):
    assert mixed_buckets(rows)[-3:] == expected


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        ("norm", "+ norm.eps", "+ 0"),
        ("norm", "y - y.mean(-1, keepdim=True)", "y"),
        ("norm", "y + norm.bias", "y"),
        ("norm", "add_to.add_(result)", "result"),
        ("embed", "* inside[:, None]", ""),
        ("embed", "* scale", ""),
        ("embed", ")) + offset", "))"),
        ("compile", "weight[ids * inside]", "weight[ids * 0]"),
        ("linear", "torch.tanh(y / soft_cap)", "torch.tanh(y)"),
        ("activations", "y * parts[:, outputs:]", "y + parts[:, outputs:]"),
        ("activations", ', approximate="tanh"', ""),
        ("rotate_and_cache", "low * cos - high * sin", "low * cos + high * sin"),
        ("rotate_and_cache", "self.norm(keys, layer.key_norm)", "self.norm(keys, layer.query_norm)"),
    ],
)
def test_a_fault_in_the_code_inherited_from_the_reference_is_caught(monkeypatch, check, right, wrong):
    """The fault is in the reference itself, so a check that took its expected values from there would pass."""
    source = inspect.getsource(reference)
    assert source.count(right) == 1
    faulty = {"__name__": reference.__name__}
    exec(source.replace(right, wrong), faulty)
    for name in ("embed", "norm", "linear", "rotate_and_cache"):
        monkeypatch.setattr(reference.ReferenceBackend, name, getattr(faulty["ReferenceBackend"], name))
    monkeypatch.setattr("kvferry.kernels.cuda.backend.activate", faulty["activate"])
    faulty["DenseMatrix"] = reference.DenseMatrix  # for its isinstance checks
    with pytest.raises(WrongNumbers):
        ALL_CHECKS[check](Trial(simulated(), SMALL))


@pytest.mark.parametrize("check", conformance.CACHE_CHECKS)
def test_the_reference_kernel_reads_the_cuda_store(check):
    ALL_CHECKS[check](Trial(simulated(lambda _: ReferenceAttention(), options=()), Case(3, 3, 12, 32, torch.float16)))


def test_only_decode_batches_are_replayed():
    backend = simulated()
    conformance.check_capture(Trial(backend, SMALL))
    assert backend.streams.replays == 3


def test_a_kernel_that_bakes_the_hosts_lengths_into_its_graph_is_caught():
    class Baking(DenseAttention):
        def attend(self, queries, cache, layer, step):
            return super().attend(queries, cache, replace(layer, window=int(step.host_lengths.max())), step)

    with pytest.raises(WrongNumbers):
        conformance.check_capture(Trial(simulated(Baking), SMALL))


def test_the_padding_of_a_graph_writes_to_no_block():
    trial = Trial(simulated(), SMALL)
    store, backend = trial.stores()[0], trial.backend
    table, layer = trial.matrices(50, 64)[0], conformance.AttentionLayer(1, 1, 4, 1.0)
    before = store.export_blocks(range(BLOCKS))
    captured = backend.capture(
        lambda batch: backend.rotate_and_cache(backend.embed(table, batch), store, layer, batch), Bounds(2, 8, BLOCKS)
    )
    captured(trial.batch([(3, 1)] * 5))
    assert backend.streams.replays == 1
    assert (store.export_blocks(range(BLOCKS)) != before).flatten(4).any(-1).sum() == 5 * 2  # keys and values


@pytest.mark.parametrize(
    ("sequences", "expected"), [(1, [1]), (3, [1, 2, 3]), (20, [1, 2, 4, 8, 16, 20]), (4096, [448, 480, 512])]
)
def test_buckets_reach_the_largest_batch(sequences, expected):
    assert buckets(sequences)[-len(expected) :] == expected


def test_a_failed_capture_falls_back_to_plain_steps_with_one_line(monkeypatch, caplog):
    def recorder(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(TapedStreams, "recorder", recorder)
    conformance.check_capture(Trial(simulated(strict=False), SMALL))
    (line,) = caplog.messages
    assert "'graphs' has failed" in line and "stream is capturing" in line
    with pytest.raises(RuntimeError, match="capturing"):  # in the self-test
        conformance.check_capture(Trial(simulated(), SMALL))


@pytest.mark.parametrize(
    ("option", "check"),
    [
        *(("fused", check) for check in ("norm", "activations", "rotate_and_cache", "draw", "multiply")),
        ("fused_experts", "experts"),
        ("fused_lora", "lora"),
        ("fused_packed", "packed_linear"),
        ("fused_residual", "residual"),
        ("fused_top_p", "draw"),
    ],
)
def test_a_fused_kernel_that_fails_is_replaced_with_one_line(monkeypatch, caplog, option, check):
    class Broken:
        def __getattr__(self, name):
            raise RuntimeError("ptxas failed")

    monkeypatch.setattr("kvferry.kernels.cuda.backend.kernels", Broken)
    case = replace(SMALL, packings=(("linear", SAMPLES["gptq_ordered"]),))
    CHECKS[check](Trial(simulated(options=(option,), strict=False), case))
    (line,) = caplog.messages
    assert f"'{option}' has failed" in line and "ptxas" in line
    with pytest.raises(RuntimeError, match="ptxas"):  # the plain way would give other bits
        CHECKS[check](Trial(simulated(options=(option, "batch_invariant"), strict=False), case))


def test_a_triton_that_cannot_be_imported_leaves_the_plain_operations(monkeypatch, caplog):
    speedups.kernels.cache_clear()
    monkeypatch.setitem(sys.modules, f"{fused.__name__}.library", None)
    conformance.check_norm(Trial(simulated(options=("fused",), strict=False), SMALL))
    assert "'fused' has failed" in caplog.text


def test_a_step_keeps_its_tensors_on_the_device_and_reads_none_back():
    """A meta tensor has no values to read, and most operations refuse to mix it with the host's."""
    trial = Trial(simulated(options=(), streams=lambda: Streams(torch.device("meta"))), SMALL)
    backend, forward = trial.backend, conformance.two_layers(trial, 1.0)[0]
    batch = trial.batch([(20, 7), (3, 1)])
    batch.token_ids[0] = ~0
    hidden = forward(replace(batch, carried=torch.zeros(1, dtype=torch.int64, device="meta")))
    assert backend.queue_draws(hidden, [Draw(0), Draw(3, 0.7, 2**64 - 1, 0.0, 0.5)]).is_meta
    with pytest.raises(NotImplementedError):
        backend.draw(hidden, [Draw(0)])


def test_a_slot_is_refilled_in_stream_order_and_nothing_is_read_back(monkeypatch):
    backend = simulated(options=(), streams=lambda: Streams(torch.device("meta")))
    adapters = backend.new_adapters(backend.new_matrix(8, 4, torch.float16), AdapterShape(2, 4, (5, 3), 4))
    copy, blocking = torch.Tensor.copy_, []

    def watched(target, source):
        blocking.append(target.device != source.device)
        return copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", watched)
    adapters.fill(1, [None, LowRank(torch.ones(2, 4), torch.ones(3, 2), 0.5)])
    assert blocking and not any(blocking)


def test_weights_are_widened_as_they_load_where_no_kernel_keeps_them_packed():
    backend = simulated(options=("fused_packed",))
    kept = [backend.keeps_packed(SAMPLES["awq"], torch.float16, use) for use in ("linear", "embed", "experts")]
    assert kept == [True, True, False]
    assert not simulated().keeps_packed(SAMPLES["awq"], torch.float16, "linear")


def test_the_devices_way_of_masking_tokens_conforms(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    conformance.check_token_masks(Trial(simulated(options=()), SMALL))


def test_the_sampler_keeps_its_tensors_on_the_device_and_reads_none_back(monkeypatch):
    backend = simulated(options=(), streams=lambda: Streams(torch.device("meta")))
    monkeypatch.setattr(backend, "download", lambda data: data.cpu)
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "logit_bias": {3: 1.0}}
    params = SamplingParams(seed=0, top_k=5, min_p=0.1, top_p=0.9, logprobs=2, **penalties)
    plain = SamplingMetadata(1, SamplingParams(seed=0), 0, 0, frozenset(), [])
    samplings = [SamplingMetadata(0, params, choice, 2, frozenset({4}), [1, 2, 2], bytes(8)) for choice in range(2)]
    tokens, wait = Sampler(backend).sample(torch.empty(2, 50, device="meta"), [*samplings, plain])
    assert tokens.is_meta and len(tokens) == 3
    with pytest.raises(NotImplementedError):
        wait()


@pytest.mark.parametrize("candidate", [each for each in BUILT_IN if each.device == "cuda"], ids=lambda each: each.name)
def test_every_candidate_opens_with_its_own_attention_kernel(monkeypatch, candidate):
    module = candidate.opener.partition(":")[0]
    for library in ("flash_attn", "flash_attn.cute", "flashinfer", "xformers", "xformers.ops"):
        monkeypatch.setitem(sys.modules, library, Mock())
    if candidate.name == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr("kvferry.kernels.cuda.backend.Streams", lambda _: TapedStreams())
    attention = pkgutil.resolve_name(candidate.opener)(Placement()).attention
    assert type(attention).__module__ == (reference.__name__ if candidate.name == "reference" else module)
