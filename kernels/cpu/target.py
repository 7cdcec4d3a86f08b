"""The processor that code is generated for."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # LLVM's spelling: "+avx2,+fma,-avx512f"
    amx: bool = False  # this process may use its tiles, and they have passed their self-test

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """Floats in a vector."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.lanes == 16 else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def has_vnni(self) -> bool:
        """x86's integer dot products, at the width of our vectors."""
        return self.has("avx512vnni" if self.lanes == 16 else "avxvnni")

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")


@cache
def host() -> Target:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't list them on some systems; the processor's name implies enough
        features = ""
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)
