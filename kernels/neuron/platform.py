"""NeuronCores, as the engine sees them."""

from kvferry.kernels.neuron import cores
from kvferry.kernels.platform import DeviceMissing, Platform, Wants
from kvferry.kernels.registry import XLA_CPU, installed


class NeuronPlatform(Platform):
    def is_usable(self) -> bool:
        return bool(installed("torch-neuronx") and cores.visible_cores())

    def absence(self) -> str | None:
        try:
            return None if cores.visible_cores() else "there is no /dev/neuron device"
        except ValueError as error:
            return str(error)

    def require(self, count: int, ranks: int) -> None:
        try:
            found = len(cores.visible_cores())
        except ValueError as error:
            raise DeviceMissing(str(error)) from None
        if found < count:
            raise DeviceMissing(
                f"device 'neuron' needs {count} NeuronCore(s), but {found} are visible. Run on an inf2 or trn instance "
                f"with the Neuron driver, lower tensor_parallel_size, or set attention_backend to {XLA_CPU} to test "
                "on XLA's CPU device."
            )
        if problem := cores.ranks_problem(ranks, cores.instance_family()):  # only a rank knows its chip
            raise DeviceMissing(problem)

    def memory(self, index: int, local_ranks: int) -> int:
        return cores.CORE_MEMORY

    def refusal(self, wants: Wants) -> str | None:
        return super().refusal(wants) or cores.ranks_problem(wants.ranks)


# Ray finds the cores, and shows each actor its own in NEURON_RT_VISIBLE_CORES.
NEURON = NeuronPlatform("neuron", "neuron_cores", even_shards=True, holds_scores=True, compiled_only=True)
# Its cache is small: it is allocated whole, and in 16 bits each step converts all of it.
NEURON_ON_CPU = Platform("neuron", default_kv_bytes=128 << 20, even_shards=True, holds_scores=True, compiled_only=True)
