"""Which NeuronCores this process may use. It imports no part of the SDK, which would claim them."""

import os
from pathlib import Path

ROOT = Path("/")
VISIBLE = "NEURON_RT_VISIBLE_CORES"
CORE_MEMORY = 16 << 30  # of inf2 and trn1; later chips have more
CORES_PER_CHIP = 2  # if the driver doesn't say


def visible_cores(root: Path = ROOT) -> list[int]:
    """Empty without the driver. Ray and Kubernetes narrow them with the variable, as in `0,2-3`."""
    chips = [path.name for path in (root / "dev").glob("neuron[0-9]*")]
    if chips and (given := os.environ.get(VISIBLE)):
        spans = [span.strip().partition("-") for span in given.split(",")]
        if not all(first.isdigit() and (last.isdigit() or not dash) for first, dash, last in spans):
            raise ValueError(f"{VISIBLE} is '{given}'. Set it to core numbers and ranges, such as 0,2-3.")
        return [core for first, _, last in spans for core in range(int(first), int(last or first) + 1)]
    return list(range(sum(_cores_of(root, chip) for chip in chips)))


def _cores_of(root: Path, chip: str) -> int:
    try:
        return int((root / "sys/devices/virtual/neuron_device" / chip / "core_count").read_text())
    except (OSError, ValueError):
        return CORES_PER_CHIP
