"""Quantized checkpoints, written by their formats' libraries and held to transformers on the weights they read back."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvferry.deployments.cli import main
from kvferry.engine import ConfigError, EngineSettings
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.loader import load_weights
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.shard import Shard
from kvferry.kernels.contract import SplitMatrix
from kvferry.kernels.reference.backend import ReferenceBackend
from kvferry.kernels.reference.packed import PackedMatrix
from support import quantized
from support.hub import local_hub
from support.models import edit_json, expected_logprobs, greedy, judge, largest_error, quick_llm, random_prompt, tiny
from support.quantized import WRITERS, original, written
from support.thread_ranks import logprobs_of_ranks

pytestmark = pytest.mark.usefixtures("without_self_test")

RECORDED = Path(__file__).parent / "quantized"
RECORDS = sorted(path.parent.name for path in RECORDED.glob("*/config.json"))
TOKENS = random_prompt(16)["prompt_token_ids"]
Q_PROJ = "model.layers.0.self_attn.q_proj"


def resolved(folder, **settings):
    return ResolvedConfig.of(str(folder), EngineSettings(**settings))


def checkpoint(name):
    """Its folder, some tokens, and their logprobs."""
    if name in RECORDS:
        expected = load_file(RECORDED / name / "expected.safetensors")
        return RECORDED / name, expected["tokens"].tolist(), expected["logprobs"]
    folder, floats = written(name)
    return folder, TOKENS, expected_logprobs(judge(floats), TOKENS)


def edited(name, folder, drop=(), tensors=None, **changes):
    """A copy with changes to its quantization_config and to its tensors."""
    shutil.copytree(RECORDED / name if name in RECORDS else written(name)[0], folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | changes)
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items() if name not in drop}
    save_file(stored | (tensors or {}), folder / "model.safetensors")
    return folder


def held(config, shard):
    """The bytes of a rank's matrices on the reference, and their packings."""
    weights = load_weights(config, shard, ReferenceBackend())
    whole = [*weights.matrices.values(), *(each for stack in weights.stacks.values() for each in stack.matrices)]
    matrices = [part for each in whole for part in (each.parts if isinstance(each, SplitMatrix) else [each])]
    fields = [each for matrix in matrices for name, each in vars(matrix).items() if name != "bias"]
    size = sum(each.nbytes for each in fields if isinstance(each, torch.Tensor))
    return size, {each.packing for each in matrices if isinstance(each, PackedMatrix)}


def our_warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.name.startswith("kvferry") and each.levelno > 20]


@pytest.mark.parametrize("name", [*RECORDS, *WRITERS])
def test_a_scheme_matches_transformers_on_any_ranks_and_stays_small(name, caplog):
    folder, tokens, expected = checkpoint(name)
    config = resolved(folder, dtype="float32")
    for ranks in (1, 2, 3):
        assert (logprobs_of_ranks(config, tokens, ranks) - expected).abs().max() < 1e-3, ranks
    assert not our_warnings(caplog)

    config = resolved(folder, attention_backend="reference")
    size, _ = held(config, Shard())
    assert size < 1.15 * sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    assert config.weight_bytes == [pytest.approx(size, rel=0.02)]
    by_config = resolved(folder, attention_backend="reference", load_format="dummy")
    assert by_config.weight_bytes == [pytest.approx(size, rel=0.05)]
    halves = config.split(2)
    for shard in halves.shards:  # the self-test runs just what each rank holds
        assert {packing for _, packing in halves.needs(shard).packings} == held(halves, shard)[1] != set()


@pytest.mark.parametrize("name", ["gptq-4-ordered", "mxfp4"])
def test_a_device_without_packed_weights_widens_them_and_says_so(name, caplog, capsys):
    folder, tokens, expected = checkpoint(name)
    config = resolved(folder, dtype="float32", attention_backend="xla-cpu")
    assert (logprobs_of_ranks(config, tokens, 3, even=True) - expected).abs().max() < 1e-3
    (warning,) = our_warnings(caplog)
    assert "widened to float32" in warning and not config.needs(Shard()).packings
    assert config.weight_bytes == [pytest.approx(held(config, Shard())[0], rel=0.02)]
    assert main(["plan", str(folder), "--device", "openvino"]) == 0
    assert "widened as it loads" in capsys.readouterr().out


def test_the_plan_counts_a_quantized_embedding_as_packed_on_the_fast_path():
    fast, plain = (resolved(written("ct-mixed")[0], attention_backend=name) for name in ("cpu", "reference"))
    assert fast.weight_bytes == plain.weight_bytes and "packed_embed" in fast.needs(Shard()).uses


def test_experts_that_are_stored_in_different_ways_are_widened(caplog):
    config = {"quant_method": "fp8"}
    packers = {r"experts\.[01].*_proj": quantized.by_transformers_fp8(None)}
    folder, floats = quantized.write(original("qwen3-moe"), config, packers)
    logprobs = logprobs_of_ranks(resolved(folder, dtype="float32"), TOKENS, 1)
    assert (logprobs - expected_logprobs(judge(floats), TOKENS)).abs().max() < 1e-3
    assert "6 quantized weight(s)" in our_warnings(caplog)[0]


def test_stacked_fp8_experts_may_be_transposed():
    packers = {r"experts\.\w+_proj$": quantized.by_transformers_fp8([32, 32], transposed=True)}
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    folder, floats = quantized.write(original("qwen3-moe", stacked=True), config, packers)
    logprobs = logprobs_of_ranks(resolved(folder, dtype="float32"), TOKENS, 2)
    assert (logprobs - expected_logprobs(judge(floats), TOKENS)).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["gpt-oss", "granitemoe", "gemma4-moe", "mixtral"])
def test_any_familys_experts_load_one_by_one_as_quantizing_tools_write_them(name, tmp_path):
    model, tensors = judge(tiny(name)), {}
    for key, tensor in model.state_dict().items():
        module, _, kind = key.rpartition(".")
        if not module.endswith(".experts"):
            tensors[key.replace("moe.router.", "moe.router.layer.")] = tensor.clone()  # Granite's published name
            continue
        for number, own in enumerate(tensor.mT if name == "gpt-oss" and tensor.ndim == 3 else tensor):
            gate, up = (own[::2], own[1::2]) if name == "gpt-oss" else own.chunk(2)
            for part, value in ({"down": own} if "down" in kind else {"gate": gate, "up": up}).items():
                tensors[f"{module}.{number}.{part}_proj.{'bias' if 'bias' in kind else 'weight'}"] = value.clone()
    shutil.copy(tiny(name) / "config.json", tmp_path)
    save_file({key: each.contiguous() for key, each in tensors.items()}, tmp_path / "model.safetensors")
    assert (logprobs_of_ranks(resolved(tmp_path), TOKENS, 1) - expected_logprobs(model, TOKENS)).abs().max() < 1e-3


def test_fp8_is_rounded_as_it_loads_and_to_the_same_codes_on_any_ranks():
    def by_row(name, weight):
        scales = weight.float().abs().amax(1, keepdim=True) / 448
        return {name: weight}, (weight / scales).to(torch.float8_e4m3fn).float() * scales

    folder, floats = quantized.write(original("qwen3-moe"), None, {quantized.PROJECTIONS: by_row})
    config = resolved(folder, dtype="float32", quantization="fp8")
    for ranks in (1, 2):
        assert (logprobs_of_ranks(config, TOKENS, ranks) - expected_logprobs(judge(floats), TOKENS)).abs().max() < 1e-3
    assert config.weight_bytes == [pytest.approx(held(config, Shard())[0], rel=0.02)]
    assert model_identity(config) != model_identity(resolved(folder))
    with pytest.raises(ConfigError, match="'fp8' doesn't run on device 'openvino'"):
        resolved(folder, quantization="fp8", device="openvino")


@pytest.mark.parametrize("name", ["gptq-4-ordered", "modelopt-nvfp4", "fp8-blocks", "mxfp4"])
def test_dummy_weights_have_the_packing_of_the_config_and_agree_on_any_ranks(name):
    folder, tokens, _ = checkpoint(name)
    config = resolved(folder, dtype="float32", load_format="dummy")
    one, two = (logprobs_of_ranks(config, tokens, ranks)[0] for ranks in (1, 2))
    assert (one - two).abs().max() < 1e-4 < one.std()
    assert held(config, Shard())[1] == held(resolved(folder), Shard())[1]


def test_the_second_gptq_format_and_pickled_files_give_the_same_logprobs(tmp_path):
    folder, tokens, expected = checkpoint("gptq-4-ordered")
    stored = load_file(folder / "model.safetensors")
    edited("gptq-4-ordered", tmp_path, checkpoint_format="gptq_v2")
    (tmp_path / "model.safetensors").unlink()
    stored |= {name: each + 0x11111111 for name, each in stored.items() if name.endswith("qzeros")}
    torch.save(stored, tmp_path / "pytorch_model.bin")
    assert (logprobs_of_ranks(resolved(tmp_path, dtype="float32"), tokens, 2) - expected).abs().max() < 1e-3


def test_older_modelopt_checkpoints_say_it_only_in_their_own_file(tmp_path, caplog):
    caplog.set_level("INFO", "kvferry")
    edited("modelopt-fp8", tmp_path, tensors={"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())})
    edit_json(tmp_path / "config.json", quantization_config=None)
    _, tokens, expected = checkpoint("modelopt-fp8")
    assert (logprobs_of_ranks(resolved(tmp_path, dtype="float32"), tokens, 1) - expected).abs().max() < 1e-3
    assert "KV scales are not used" in caplog.text and not our_warnings(caplog)


def test_the_identity_covers_how_codes_are_read_and_not_a_flag_that_agrees(tmp_path):
    folder = RECORDED / "gptq-8"
    plain = model_identity(resolved(folder))
    assert plain == model_identity(resolved(folder, quantization="gptq_marlin", device="openvino"))
    second = {"quantization_config": {"checkpoint_format": "gptq_v2"}}
    assert plain != model_identity(resolved(folder, hf_overrides=second))
    floats = shutil.copytree(tiny("llama"), tmp_path / "floats")
    shutil.copy(RECORDED / "modelopt-fp8" / "hf_quant_config.json", floats)
    assert model_identity(resolved(floats)) == model_identity(resolved(tiny("llama")))


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("awq", ["awq", "awq_marlin", "moe_wna16"], ["gptq", "fp8", "int4"]),
        ("modelopt-fp8", ["modelopt", "fp8"], ["compressed-tensors", "int8"]),
        ("modelopt-nvfp4", ["modelopt_fp4"], ["fp8", "mxfp4"]),
    ],
)
def test_the_quantization_setting_must_agree_with_the_checkpoint(name, accepted, refused):
    for value in accepted:
        assert resolved(RECORDED / name, quantization=value).settings.quantization is None
    for value in refused:
        with pytest.raises(ConfigError, match=f"quantization is '{value}', but .* is already quantized"):
            resolved(RECORDED / name, quantization=value)
    with pytest.raises(ConfigError, match="are not quantized"):
        resolved(tiny("llama"), quantization=accepted[0])


def group_of(**weights):
    return {"quant_method": "compressed-tensors", "format": "pack-quantized"} | {
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}
    }


ROTATION = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantized by bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "names no quant_method"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin format"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "gptq with 2 bits"),
        ({"quant_method": "gptq"}, "invalid: it lacks 'bits'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "invalid: 0 is no size"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv layout"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (group_of(num_bits=2), "2-bit int weights"),
        (group_of(num_bits=4) | {"format": "marlin-24"}, "marlin-24"),
        (group_of(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (group_of(num_bits=4) | {"transform_config": ROTATION}, "hadamard transform"),
        ("awq", "invalid"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_scheme_is_refused_by_name_from_the_config_alone(config, message, tmp_path):
    shutil.copy(RECORDED / "awq" / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(ConfigError, match=message):
        resolved(tmp_path)


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("awq", {"group_size": 16}, r"scales .* has the shape \[2, 64\], not \[4, 64\]"),
        ("awq", {"drop": [f"{Q_PROJ}.qzeros"]}, "qzeros .* is missing"),
        ("gptq-8", {"bits": 4}, "qweight .* has the shape"),
        ("gptq-8", {"checkpoint_format": "gptq_v2"}, "zero points in .* are not all 128"),
        ("gptq-4-ordered", {"desc_act": False}, "holds an activation order"),
        ("gptq-4-ordered", {"drop": [f"{Q_PROJ}.g_idx"]}, "g_idx .* is missing"),
        ("gptq-4-ordered", {"tensors": {f"{Q_PROJ}.g_idx": torch.full((64,), 2).int()}}, "groups that have no scales"),
        ("modelopt-fp8", {"tensors": {f"{Q_PROJ}.weight": torch.ones(64, 64)}}, "floats in place of its codes"),
        ("modelopt-fp8", {"tensors": {f"{Q_PROJ}.weight": torch.ones(64, 64).to(torch.float8_e5m2)}}, "F8_E5M2"),
        ("modelopt-nvfp4", {"tensors": {f"{Q_PROJ}.pre_quant_scale": torch.ones(64)}}, "factors for its activations"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tensors_that_disagree_with_their_config_are_refused(name, edits, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        load_weights(resolved(edited(name, tmp_path, **edits)), Shard(), ReferenceBackend())


@pytest.mark.parametrize(("name", "message"), [("awq", "no quantization_config says how"), ("modelopt-fp8", "F8_E4M3")])
def test_codes_without_a_config_are_refused(name, message, tmp_path):
    edit_json(edited(name, tmp_path) / "config.json", quantization_config=None)
    (tmp_path / "hf_quant_config.json").unlink(missing_ok=True)
    with pytest.raises(ConfigError, match=message):
        resolved(tmp_path).check_checkpoint()


def test_a_hub_checkpoint_is_checked_and_sized_before_its_download(tmp_path):
    with local_hub(tmp_path / "cache") as hub:
        hub.models |= {"some/good": RECORDED / "awq", "some/bad": edited("awq", tmp_path / "bad", group_size=16)}
        assert resolved("some/good").weight_bytes == resolved(RECORDED / "awq").weight_bytes
        with pytest.raises(ConfigError, match="has the shape"):
            resolved("some/bad").check_checkpoint()
    assert "model.safetensors" not in hub.downloads


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-4-ordered", "modelopt-nvfp4", "fp8-hybrid", "mxfp4", "ct-mixed"])
def test_a_scheme_matches_transformers_on_the_fast_path(name):
    """Each packing takes seconds to compile, and the conformance checks have the others."""
    folder, tokens, expected = checkpoint(name)
    with quick_llm(folder, attention_backend="cpu", dtype="float32", max_model_len=32) as llm:
        (output,) = llm.generate({"prompt_token_ids": tokens}, greedy(1, prompt_logprobs=5), use_tqdm=False)
    pairs = zip(expected, output.prompt_logprobs[1:], strict=False)
    assert max(abs(row[token] - entry.logprob) for row, entries in pairs for token, entry in entries.items()) < 1e-3


@pytest.mark.slow
def test_two_processes_share_an_activation_order_on_the_fast_path():
    folder, floats = written("ct-int4-ordered")
    with quick_llm(folder, attention_backend="cpu", dtype="float32", max_model_len=32, tensor_parallel_size=2) as llm:
        assert largest_error(judge(floats), llm.generate(random_prompt(20), greedy(4), use_tqdm=False)[0]) < 1e-3
