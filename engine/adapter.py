"""How a caller names a LoRA adapter, and how a request refers to one version of it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for `LLM`. `lora_path` is a PEFT folder or a Hugging Face name.

    Adapters are told apart by their contents, so the name and the id need not be unique.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None


@dataclass(frozen=True)
class Adapter:
    """An adapter that has been checked against the model. It says enough for any replica to find its weights."""

    name: str
    path: str  # an absolute folder, or a hub name
    revision: str | None  # of a hub adapter, a commit
    file: str
    file_digest: str
    scaling: str  # the keys of adapter_config.json that give each module's scale, as JSON
    keep_copy: bool = False  # so that its streams can move after its folder has changed

    @cached_property
    def digest(self) -> str:
        """Names its contents. It is part of its requests' prefix keys."""
        return hashlib.sha256(f"kvferry adapter 1 {self.file_digest} {self.scaling}".encode()).hexdigest()
