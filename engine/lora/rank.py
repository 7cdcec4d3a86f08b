"""One rank's share of the adapters: in the slots that its kernels read, and in host memory."""

import io
import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait

import safetensors.torch
import torch
from torch import Tensor

from kvferry.engine.adapter import Adapter
from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.lora.files import read_weights
from kvferry.engine.lora.peft import TOWERS, Scaling, factor_of, plain_name
from kvferry.engine.lora.targets import Segment, adapted_sources, parts_of, shape_of
from kvferry.engine.models.layers.part import Weights
from kvferry.engine.models.shard import Shard
from kvferry.kernels.adapters import LowRank, MatrixAdapters
from kvferry.kernels.contract import Backend

Updates = list[list[LowRank | None]]  # for each segment of each matrix

logger = logging.getLogger(__name__)


class RankAdapters:
    def __init__(self, resolved: ResolvedConfig, shard: Shard, backend: Backend, weights: Weights) -> None:
        self._dtype = resolved.dtype
        self._matrices: list[tuple[MatrixAdapters, list[Segment]]] = []
        for key, source in adapted_sources(resolved.spec, shard).items():
            for matrix, segments in parts_of(weights.matrices[key], source):
                matrix.adapters = backend.new_adapters(matrix, shape_of(segments, resolved.settings))
                self._matrices.append((matrix.adapters, segments))
        self._kept: dict[str, Future[Updates]] = {}
        self._reader = ThreadPoolExecutor(2, "kvferry-adapters")  # so that no step waits for a disk or a download

    def keep(self, adapters: list[Adapter], seconds: float) -> dict[str, str | None]:
        """Hold these in host memory, and no others. It waits this long for those that have yet to be read.

        Returns, by digest, None for each that is ready and the cause for each that has failed.
        """
        old, self._kept = self._kept, {}
        for adapter in adapters:
            digest = adapter.digest
            self._kept[digest] = old.pop(digest) if digest in old else self._reader.submit(self._read, adapter)
        for reading in old.values():
            reading.cancel()
        wait(self._kept.values(), seconds)
        errors = {digest: each.exception() for digest, each in self._kept.items() if each.done()}
        return {digest: str(error) if error else None for digest, error in errors.items()}

    def fill(self, slot: int, digest: str) -> None:
        for (adapters, _), updates in zip(self._matrices, self._kept[digest].result(), strict=True):
            adapters.fill(slot, updates)

    def _read(self, adapter: Adapter) -> Updates:
        try:
            modules = self._factors(adapter, _tensors(adapter))
            return [
                [each.share(modules[each.module]) if each.module in modules else None for each in segments]
                for _, segments in self._matrices
            ]
        except Exception as error:  # it costs only this adapter's requests
            message = f"The LoRA adapter '{adapter.name}' can't be read: {error}"
            logger.error("%s", message, exc_info=not isinstance(error, ConfigError))
            raise ConfigError(message) from None

    def _factors(self, adapter: Adapter, tensors: dict[str, Tensor]) -> dict[str, LowRank]:
        scaling, modules = Scaling.model_validate_json(adapter.scaling), {}
        for name in tensors:
            if (factor := factor_of(name)) and factor.side == "A" and not TOWERS.search(name):
                a, b = (tensors[each].to(self._dtype) for each in (name, name.replace(".lora_A.", ".lora_B.")))
                if not (a.isfinite().all() and b.isfinite().all()):
                    raise ConfigError(f"its weights for {factor.module} are not finite in {self._dtype}.")
                modules[plain_name(factor.module)] = LowRank(a, b, scaling.scale(factor.module))
        return modules


def _tensors(adapter: Adapter) -> dict[str, Tensor]:
    contents = read_weights(adapter)
    if adapter.file.endswith(".safetensors"):
        return safetensors.torch.load(contents)
    return dict(torch.load(io.BytesIO(contents), "cpu", weights_only=True))
