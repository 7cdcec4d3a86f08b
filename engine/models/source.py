"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from kvferry.engine.errors import ConfigError

SMALL_FILES = ["*.json", "*.jinja", "tokenizer*.model", "merges.txt"]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may have an index


@dataclass(frozen=True)
class ModelSource:
    """It holds no local path of a hub model, so that another node can use it."""

    model: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.model).expanduser().is_dir()

    @property
    def export(self) -> Path | None:
        """The graph in a folder that optimum-intel has exported."""
        path = Path(self.model).expanduser() / "openvino_model.xml"
        return path if self.is_folder and path.exists() else None

    def pinned(self) -> "ModelSource":
        """At one commit: its files then agree with each other, and cached ones are found without asking the hub."""
        return self if self.is_folder else replace(self, revision=self.folder().name)

    def folder(self) -> Path:
        """The folder with the config and the tokenizer. This downloads no weights."""
        if self.is_folder:
            return Path(self.model).expanduser()
        if self.model.startswith(("/", ".", "~")):
            raise ConfigError(f"The model folder '{self.model}' doesn't exist. Give a folder or a Hugging Face name.")
        with self._hub_errors():
            # One file first: a gated model lists its files to anyone, and says that it is gated only here.
            folder = Path(huggingface_hub.hf_hub_download(self.model, "config.json", revision=self.revision)).parent
            with suppress(errors.LocalEntryNotFoundError):  # offline, with part of the files: it may be enough
                huggingface_hub.snapshot_download(
                    self.model,
                    revision=folder.name,
                    allow_patterns=SMALL_FILES,
                    ignore_patterns="*/*",
                    tqdm_class=_Quiet,
                )
        return folder

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        folder = self.folder()
        for name in WEIGHT_FILES:
            if (index := folder / f"{name}.index.json").exists():
                shards = sorted(set(read_json(index).get("weight_map", {}).values()))
                return [self._fetch(folder, shard) or self._missing(shard, index) for shard in shards]
            if single := self._fetch(folder, name):
                return [single]
        raise ConfigError(
            f"'{self.model}' has no {' or '.join(WEIGHT_FILES)}, whole or sharded. "
            "Use a checkpoint saved by transformers, or load_format: dummy."
        )

    def _fetch(self, folder: Path, name: str) -> Path | None:
        if not (folder / name).exists() and not self.is_folder:
            with self._hub_errors(), suppress(errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(self.model, name, revision=folder.name)
        return folder / name if (folder / name).exists() else None

    def _missing(self, shard: str, index: Path) -> Path:
        raise ConfigError(f"'{self.model}' lacks {shard}, which {index.name} lists. Download or copy the model again.")

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise ConfigError(
                f"'{self.model}' is gated. Accept its licence at https://huggingface.co/{self.model}, "
                "then set HF_TOKEN or run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise ConfigError(f"'{self.model}' has no revision '{self.revision}'. Check the revision.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ConfigError(
                f"'{self.model}' is neither a folder nor a model on the Hugging Face hub. "
                "Check the name; a private model needs HF_TOKEN."
            ) from None
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, OSError) as error:
            raise ConfigError(
                f"Couldn't get '{self.model}' from the Hugging Face hub ({str(error).splitlines()[0]}). "
                "Check the name, the connection and HF_TOKEN, or give a local folder."
            ) from None


class _Quiet(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"Can't read {path} ({error}). Use a model folder saved by transformers.") from None
