"""Exports of a tiny Qwen2. As a program, in the environment of optimum-intel, this file makes them."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

KINDS = {
    "fp16": "--task text-generation-with-past --weight-format fp16",
    "int8": "--task text-generation-with-past --weight-format int8",
    "int4": "--task text-generation-with-past --weight-format int4 --group-size 32 --ratio 1",
    "no-kv": "--task text-generation --weight-format fp16",
}
# Sizes that int4's groups divide. The second layer has a window.
SIZES = {"hidden_size": 96, "intermediate_size": 128, "max_position_embeddings": 2048}

_folder = tempfile.TemporaryDirectory(prefix="kvferry-exports-")


@functools.cache
def exports():
    """A folder with the checkpoint in `original`, and a folder for each kind."""
    from peers.builds import export_environment
    from support.models import random_model
    from support.tokenizers import byte_tokenizer

    root = Path(_folder.name)
    random_model("qwen2", **SIZES).save_pretrained(root / "original")
    subprocess.run([export_environment() / "python", "-P", __file__, root], check=True)
    for name in ("original", *KINDS):
        byte_tokenizer().save_pretrained(root / name)
    return root


if __name__ == "__main__":
    from optimum.commands.optimum_cli import main

    models = Path(sys.argv[1])
    for kind, flags in KINDS.items():
        sys.argv[1:] = ["export", "openvino", "--model", str(models / "original"), *flags.split(), str(models / kind)]
        main()
