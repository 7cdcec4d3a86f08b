"""How tensor-parallel ranks find each other, and their sum through torch.distributed."""

from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Rendezvous:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on this host
    local_size: int = 1
    gpu: int = 0  # among the GPUs or NeuronCores that this process sees
    host: str = "127.0.0.1"  # where rank 0 listens, for torch.distributed
    port: int = 0
    shared_file: str = ""  # a path that is free on this host, for shared memory

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.size


ALONE = Rendezvous()


class TorchCollective:
    """NCCL between GPUs and gloo between CPUs. A process can be in one group only."""

    def __init__(self, group: Rendezvous, device: torch.device) -> None:
        self._size = group.size
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=f"tcp://{group.host}:{group.port}",
            rank=group.rank,
            world_size=group.size,
            timeout=timedelta(minutes=30),  # one rank may still be downloading
        )

    def all_reduce(self, x: Tensor, add_to: Tensor | None) -> Tensor:
        if x.is_cuda:
            distributed.all_reduce(x)
        else:  # gloo's own order of summing depends on the tensor's size, and so on the batch
            parts = [torch.empty_like(x) for _ in range(self._size)]
            distributed.all_gather(parts, x)
            x = sum(parts[1:], parts[0])
        return x if add_to is None else add_to.add_(x)
