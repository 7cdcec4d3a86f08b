"""The CPU fast path on this host: the conformance suite, and its speed with and without AMX."""

import os
import sys
import tempfile
from dataclasses import replace

import transformers

from gpu_check.shapes import TINY
from kvferry.deployments.bench.in_process import InProcessTarget
from kvferry.deployments.bench.workloads import WORKLOADS, measure
from kvferry.kernels import registry
from kvferry.kernels.conformance import CACHE_CHECKS, COMPUTE_CHECKS
from kvferry.kernels.host import processor, usable_cores
from kvferry.kernels.registry import AMX, Needs
from kvferry.kernels.selftest.process import SelfTest, first_failure

SMOLLM2_135M = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
CHECKS = tuple(dict.fromkeys([*CACHE_CHECKS, *COMPUTE_CHECKS, *AMX.checks, "experts"]))


def rates(tiny: bool, quantization: str | None) -> str:
    workloads = [WORKLOADS[name] for name in ("single", "batch32", "long")]
    if tiny:
        workloads = [replace(each, prompt_tokens=8, output_tokens=2) for each in workloads]
    config = transformers.AutoConfig.for_model("llama", dtype="bfloat16", **TINY if tiny else SMOLLM2_135M)
    config.architectures = ["LlamaForCausalLM"]
    settings = {"device": "cpu", "attention_backend": "cpu", "quantization": quantization, "kv_cache_size": "512MiB"}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        target = InProcessTarget(folder, settings | {"load_format": "dummy", "skip_tokenizer_init": True})
    with target.llm:
        rounds = measure(target.generate, workloads, 1, target.vocab_size)
        return ", ".join(f"{each.workload.name} {each.tokens_per_second:.1f}" for each in rounds)


def main(_device: str, size: str) -> None:
    candidate = next(each for each in registry.BUILT_IN if each.name == "cpu")
    options = tuple(option.name for option in candidate.options_for(None))
    test = SelfTest(candidate, Needs(dtype="bfloat16", kv_dtype="bfloat16"), CHECKS, options=options)
    host = f"{usable_cores()} cores of {processor()[0]}, {'with' if options else 'without'} AMX"
    if failure := first_failure(test):
        sys.exit(f"{host}: {failure}")
    print(f"passed   cpu, {host}: {len(CHECKS)} conformance checks")
    for tiles in (True, False) if options else (False,):
        os.environ[AMX.switch] = str(int(tiles))
        for quantization in (None, "int8"):
            kind = f"{quantization or 'bfloat16'}{' on AMX' if tiles else ''}"
            print(f"cpu      {kind}, tokens/s: {rates(size == 'tiny', quantization)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
