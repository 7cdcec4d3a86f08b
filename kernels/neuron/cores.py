"""Which NeuronCores this process may use. It imports no part of the SDK, which would claim them."""

import os
from pathlib import Path

from kvferry.kernels.host import read_text

ROOT = Path("/")
VISIBLE = "NEURON_RT_VISIBLE_CORES"
CORE_MEMORY = 16 << 30  # of inf2 and trn1; later chips have more
CORES_PER_CHIP = 2  # if the driver doesn't say
# The numbers of ranks that the runtime's collectives can join, beside the multiples of `RANK_STEP`.
RANKS_ON_ANY_CHIP = (1, 2, 4, 8, 12, 16, 24)
RANKS_ON_TRN1 = (1, 2, 8, 16)
RANK_STEP = 32


def visible_cores(root: Path = ROOT) -> list[int]:
    """Empty without the driver. Ray and Kubernetes narrow them with the variable, as in `0,2-3`."""
    chips = [path.name for path in (root / "dev").glob("neuron[0-9]*")]
    if chips and (given := os.environ.get(VISIBLE)):
        spans = [span.strip().partition("-") for span in given.split(",")]
        if not all(first.isdigit() and (last.isdigit() or not dash) for first, dash, last in spans):
            raise ValueError(f"{VISIBLE} is '{given}'. Set it to core numbers and ranges, such as 0,2-3.")
        return [core for first, _, last in spans for core in range(int(first), int(last or first) + 1)]
    return list(range(sum(_cores_of(root, chip) for chip in chips)))


def instance_family(root: Path = ROOT) -> str:
    """Such as `inf2` or `trn1`. Empty if the driver doesn't say."""
    chip = next((root / "dev").glob("neuron[0-9]*"), None)
    return _fact(root, chip.name, "info/architecture/instance_type").lower() if chip else ""


def ranks_problem(ranks: int, family: str = "") -> str | None:
    """Why Neuron can't join this many ranks. Without an instance family, it allows what some family can."""
    on_trn1 = family.startswith("trn1")
    allowed = RANKS_ON_TRN1 if on_trn1 else RANKS_ON_ANY_CHIP
    if ranks in allowed or ranks % RANK_STEP == 0:
        return None
    return (
        f"tensor_parallel_size is {ranks}, but Neuron's collectives{' on trn1' if on_trn1 else ''} can't join that "
        f"many cores. Set it to {', '.join(map(str, allowed))} or a multiple of {RANK_STEP}."
    )


def _cores_of(root: Path, chip: str) -> int:
    count = _fact(root, chip, "core_count")
    return int(count) if count.isdigit() else CORES_PER_CHIP


def _fact(root: Path, chip: str, name: str) -> str:
    return read_text(root / "sys/devices/virtual/neuron_device" / chip / name).strip()
