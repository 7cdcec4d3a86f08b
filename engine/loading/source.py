"""Finds a model's files, in a folder or on the Hugging Face hub."""

import fnmatch
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from tqdm.auto import tqdm

from kvferry.engine.errors import ConfigError

SMALL_FILES = ["*.json", "*.jinja", "tokenizer*.model", "merges.txt"]
MORE_TEMPLATES = "additional_chat_templates/*.jinja"
ADAPTER_CONFIG = "adapter_config.json"
NO_CONFIG = (
    "'{}' has no config.json, so it is no transformers checkpoint. "
    "For a GGUF file, use the original model. For a LoRA adapter, serve its base model with lora_modules."
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """It holds no local path of a hub model, so that another node can use it."""

    model: str
    revision: str | None = None
    first_file: str = "config.json"  # which it can't lack. A tokenizer may be published without a model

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
        if self.is_folder:
            return self
        source = replace(self, revision=self.folder().name)
        if not constants.HF_HUB_OFFLINE and (problem := source._hub_problem()):
            logger.warning("%s Going on with the files in the cache, which may not be all of the model's.", problem)
        return source

    def folder(self) -> Path:
        """The folder with the config and the tokenizer. This downloads no weights."""
        folder = self._snapshot()
        if self.is_folder:
            return folder
        try:
            with self._hub_errors():
                huggingface_hub.snapshot_download(
                    self.model,
                    revision=folder.name,
                    allow_patterns=SMALL_FILES,
                    ignore_patterns="*/*",
                    tqdm_class=_Quiet,
                )
        except ConfigError:
            if not constants.HF_HUB_OFFLINE:  # offline, a part of the files may be enough
                raise
        for name in fnmatch.filter(self._listing(folder) or (), MORE_TEMPLATES):
            self.file(name)
        return folder

    def names(self) -> set[str]:
        """The files that the model has, downloaded or not. Without the hub's list, those in the cache."""
        folder = self._snapshot()
        listed = None if self.is_folder else self._listing(folder)
        return {path.name for path in folder.iterdir()} if listed is None else listed

    def cached(self, name: str) -> Path | None:
        path = self._snapshot() / name
        return path if path.exists() else None

    def file(self, name: str) -> Path | None:
        """Downloads it if need be. None if the model has no such file."""
        snapshot = self._snapshot()
        path = snapshot / name
        if self.is_folder and path.is_symlink() and not path.exists():
            raise ConfigError(f"{path} is a link to a file that is gone. Copy the model again, following its links.")
        if not path.exists() and not self.is_folder and name in (self._listing(snapshot) or {name}):
            with self._hub_errors(), suppress(errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(self.model, name, revision=snapshot.name)
        return path if path.exists() else None

    def settings(self, name: str) -> dict[str, Any]:
        """The contents of a JSON file that a model may lack."""
        path = self.file(name) if name in self.names() else None
        return read_json(path) if path else {}

    def lacks(self, message: str) -> ConfigError:
        """The error for a missing file. If the hub can't be reached, that is the cause."""
        return ConfigError(message if self.is_folder else self._hub_problem() or message)

    def _snapshot(self) -> Path:
        if self.is_folder:
            return Path(self.model).expanduser()
        if Path(self.model).expanduser().is_file():
            raise ConfigError(f"'{self.model}' is a file. Give the folder that holds the model's {self.first_file}.")
        if self.model.startswith(("/", ".", "~")):
            raise ConfigError(f"The model folder '{self.model}' doesn't exist. Give a folder or a Hugging Face name.")
        with self._hub_errors():
            # One file first: a gated model lists its files to anyone, and says that it is gated only here.
            return Path(huggingface_hub.hf_hub_download(self.model, self.first_file, revision=self.revision)).parent

    def _listing(self, snapshot: Path) -> set[str] | None:
        try:
            return {each.path for each in huggingface_hub.get_cached_repo_tree(self.model, revision=snapshot.name)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _hub_problem(self) -> str | None:
        """Why the hub's list of files is unknown. The hub's client falls back to its cache without saying."""
        if self._listing(snapshot := self._snapshot()) is None:
            try:
                with self._hub_errors():
                    huggingface_hub.list_repo_files(self.model, revision=snapshot.name)
            except ConfigError as error:
                return str(error)
        return None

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
        except errors.RemoteEntryNotFoundError:
            messages = {
                "config.json": NO_CONFIG,
                ADAPTER_CONFIG: f"'{{}}' has no {ADAPTER_CONFIG}. Give an adapter that PEFT has saved.",
            }
            no_tokenizer = f"'{{}}' has no {self.first_file}. Set tokenizer to a model that has."
            raise ConfigError(messages.get(self.first_file, no_tokenizer).format(self.model)) from None
        except (errors.EntryNotFoundError, httpx2.HTTPError, OSError) as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            reason = str(cause or error).strip().partition("\n")[0] or type(cause or error).__name__
            raise ConfigError(
                f"Couldn't get '{self.model}' from the Hugging Face hub ({reason}). "
                "Check the name, the connection and HF_TOKEN, or give a local folder."
            ) from None


class _Quiet(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        if not isinstance(contents := json.loads(path.read_bytes()), kind):
            raise ValueError(f"it holds a {type(contents).__name__}, not a {kind.__name__}")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Can't read {path} ({error}). Use a model folder saved by transformers.") from None
    return contents
