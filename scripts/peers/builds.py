"""Things that are built once and kept in the user's cache: environments, binaries and converted models."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kvferry.deployments.bench.workloads import BenchError

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kvferry" / "peers"

Command = Sequence[str | Path]

# optimum-intel needs an older transformers than ours. llama.cpp's converter runs on the same packages.
_EXPORT_PINS = (
    "optimum-intel==2.2.0",
    "optimum==2.3.0",
    "nncf==3.4.0",
    "openvino==2026.4.1",
    "openvino-tokenizers==2026.4.1.0",
    "sentencepiece==0.2.3",
    "torch==2.13.0",
    "transformers==5.5.4",
)


def build_once(folder: Path, *commands: Command) -> None:
    """Fill `folder` by running the commands in it, unless the same commands have already done so."""
    lines = [shlex.join(map(str, command)) for command in commands]
    recipe = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    stamp, log_path = folder / "recipe.sha256", folder / "build.log"
    if stamp.exists():
        if stamp.read_text() == recipe:
            return
        shutil.rmtree(folder)  # an unfinished build has no stamp, so it resumes
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Building {folder.name}, once. Log: {log_path}", file=sys.stderr)
    with log_path.open("w") as log:
        for command, line in zip(commands, lines, strict=True):
            print(f"$ {line}", file=log, flush=True)
            try:
                subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=True)
            except FileNotFoundError:
                raise BenchError(f"Building {folder.name} needs {command[0]}. Install it and run again.") from None
            except subprocess.CalledProcessError:
                raise BenchError(f"`{line}` failed. See {log_path}, or leave this peer out of --engines.") from None
    stamp.write_text(recipe)


def environment(name: str, pins: Sequence[str]) -> Path:
    """The `bin` folder of a virtual environment that holds these packages."""
    folder = CACHE / name
    pip: Command = [folder / "bin" / "python", "-m", "pip"]
    build_once(
        folder,
        [Path(sys.executable).resolve(), "-m", "venv", folder],  # resolved, so that checkouts share the recipe
        [*pip, "install", "--no-compile", *pins],
        # OpenVINO and NNCF fall back to a stub without this package, so nothing can be sent.
        # torchvision is unused, and breaks transformers when it doesn't match torch's build.
        [*pip, "uninstall", "--yes", "openvino-telemetry", "torchvision"],
    )
    return folder / "bin"


def export_environment() -> Path:
    """The `bin` folder of the environment that converts the model for both peers."""
    return environment("export-env", _EXPORT_PINS)
