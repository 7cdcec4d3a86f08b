"""Records a release: `python tests/release/record.py FOLDER`, with PYTHONPATH=tests:scripts and that release installed.

Run it once for each release. A recorded folder is never edited.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import yaml

from kvferry import engine
from kvferry.deployments import cli
from support import surface
from support.hub import local_hub
from support.internals import Unit, cache_naming, read_config
from support.models import TINY, random_model, random_prompt, tiny
from support.servers import ROOT, launched
from support.tokenizers import byte_tokenizer

DOCUMENTED = {
    "kvferry.engine": engine.__all__,
    "kvferry.engine.outputs": ["RequestMetrics", "EmbeddingOutput", "EmbeddingRequestOutput"],
    "kvferry.deployments.app": ["build"],
    "kvferry.deployments.cli": ["main"],
    "kvferry.deployments.client": ["Client", "AsyncClient", "Sampling"],
    "kvferry.deployments.grpc.service": ["add_to_server"],
    "kvferry.deployments.grpc.inference_pb2_grpc": ["InferenceStub", "add_InferenceServicer_to_server"],
    # What a back end in another package is written against.
    "kvferry.kernels.registry": ["Candidate", "Option"],
    "kvferry.kernels.devices": ["Placement"],
    "kvferry.kernels.contract": [
        *("Backend", "QuantizingBackend", "StaticBackend", "QueuedBackend"),
        *("KVStore", "SwapSpace", "AttentionKernel", "Matrix", "MemoryUse"),
    ],
    "kvferry.kernels.operands": ["KVShape", "Batch", "Bounds", "Norm", "AttentionLayer", "Draw"],
}
ENCODINGS = ["float32", "float16", "bfloat16", "uint8"]
SMALL = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 259, "sliding_window": 24}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
# As people write them: whole numbers where floats are usual, older spellings, and the published models' depths.
EDITED = [
    {"model_type": "llama", "rope_theta": 500000, "rope_scaling": LLAMA3},
    {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}, "rms_norm_eps": 1e-05},
    {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2}, "hidden_act": "gelu_new"},
    {"model_type": "llama", "num_hidden_layers": 1, "sliding_window": 64},
    {"model_type": "qwen2", "rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2.0, "truncate": False}},
    {"model_type": "qwen3", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}, "attention_bias": True},
    {"model_type": "qwen3", "rope_scaling": YARN | {"attention_factor": 1.5}, "tie_word_embeddings": True},
    {"model_type": "mistral", "sliding_window": None},
    {"model_type": "gemma2", "num_hidden_layers": 46, "query_pre_attn_scalar": 144, "attn_logit_softcapping": None},
    {"model_type": "gemma3_text", "num_hidden_layers": 62, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    {"model_type": "gemma3_text", "num_hidden_layers": 26, "final_logit_softcapping": 30.0},
    {"model_type": "opt", "enable_bias": False, "_remove_final_layer_norm": True},
    {"model_type": "gpt2", "scale_attn_weights": False, "n_inner": 100, "tie_word_embeddings": False},
]
SETTINGS = [
    {},
    {"quantization": "int8"},
    {"quantization": "int4"},
    {"kv_cache_dtype": "u8"},
    {"quantization": "int8", "kv_cache_dtype": "u8", "device": "openvino"},
    {"load_format": "dummy", "seed": 7},
]


def write(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def record_models(folder):
    """Two layer groups, one of them windowed. The other two folders hold its weights in other kinds of file."""
    model = random_model("gemma3", **SMALL, layer_types=["sliding_attention", "full_attention"])
    model.save_pretrained(folder / "whole")
    byte_tokenizer().save_pretrained(folder / "whole")
    model.bfloat16().save_pretrained(folder / "sharded", max_shard_size="20KB")
    model.config.save_pretrained(folder / "bin")
    torch.save(model.state_dict(), folder / "bin" / "pytorch_model.bin")


def record_identities(folder, scratch):
    by_config, by_files = [], []
    for config in [*(json.loads((tiny(name) / "config.json").read_text()) for name in TINY), *EDITED]:
        write(scratch / "config.json", config)
        by_config.append({"config": config, "naming": cache_naming(scratch, load_format="dummy")})
    with local_hub(scratch / "hub") as hub:
        for name in ("whole", "sharded", "bin"):
            model = hub.models[f"release/{name}"] = folder / "models" / name
            for settings in SETTINGS if name == "whole" else [{}]:
                namings = {
                    "folder": cache_naming(model, **settings),
                    "hub": cache_naming(f"release/{name}", **settings),
                }
                by_files.append({"model": name, "settings": settings} | namings)
    write(folder / "identities.json", {"by_config": by_config, "by_files": by_files})


def record_server(folder, scratch):
    """A real server fills the disk tier. Then each prompt's units are put in another encoding."""
    args = {"model": str(folder / "models" / "whole"), "engine": {"kv_cache_size": "1MiB"}}
    args["cache"] = {"disk_dir": str(folder / "disk"), "disk_size": "1MiB"}
    application = {"import_path": "kvferry.deployments.app:build", "args": args}
    (scratch / "serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    prompts = {name: random_prompt(35, seed, 259)["prompt_token_ids"] for seed, name in enumerate(ENCODINGS)}
    with launched(scratch / "serve.yaml") as server:
        for name, describe in surface.WITH_A_SERVER.items():
            write(folder / f"{name}.json", sorted(set(describe(server))))
    expected = {}
    for name, prompt in prompts.items():
        before = set((folder / "disk").rglob("*.kvu"))
        with launched(scratch / "serve.yaml") as server:
            server.stream(prompt=prompt, max_tokens=1).wait()
            server.wait_until_idle()
            server.process.interrupt()
        for path in sorted(set((folder / "disk").rglob("*.kvu")) - before):
            unit = Unit.from_bytes(path.read_bytes(), bytes.fromhex(path.parent.name)).converted(getattr(torch, name))
            path.write_bytes(unit.to_bytes())
            values = unit.converted(torch.float32).data
            corner = values[-1, :, -1, -1, -4:].flatten().tolist()
            expected[path.name] = {"encoding": name, "shape": list(values.shape), "corner": corner}
    write(folder / "units.json", {"prompts": prompts, "units": expected})


def record_batch(folder):
    bodies = surface.ASKED | {"/v1/unknown": {}}
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items() if url.startswith("/v1")]
    (folder / "batch-in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = [str(folder / f"batch-{name}.jsonl") for name in ("in", "out")]
    assert not cli.main(["batch", *files, "--model", str(folder / "models" / "whole"), "--served-model-name", "tiny"])


def main(folder, scratch):
    names = [f"{module}:{name}" for module, names in DOCUMENTED.items() for name in names]
    write(folder / "names.json", {key: facts for name in names for key, facts in surface.describe_name(name).items()})
    for name, describe in surface.WITHOUT_A_SERVER.items():
        write(folder / f"{name}.json", sorted(set(describe())))
    shutil.copytree(ROOT / "configs", folder / "configs")
    shutil.copytree(ROOT / "helm" / "kvferry" / "examples", folder / "chart-examples")
    configs = sorted((folder / "configs").iterdir())
    write(folder / "configs.json", {path.name: read_config(path).model_dump(exclude_unset=True) for path in configs})
    record_models(folder / "models")
    record_identities(folder, scratch)
    record_batch(folder)
    record_server(folder, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(scratch))
