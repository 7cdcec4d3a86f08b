"""The processors that the CPU fast path generates code for, by their best instructions."""

from kvferry.kernels.cpu.target import Target

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "sse2": Target(X86, "x86-64", "+sse2"),
    "avx2": Target(X86, "haswell", "+avx2,+fma,+f16c"),
    "avxvnni": Target(X86, "haswell", "+avx2,+fma,+f16c,+avxvnni"),
    "avx512bw": Target(X86, "skylake-avx512", "+avx2,+fma,+f16c,+avx512bw"),
    "avx512vnni": Target(X86, "cascadelake", "+avx2,+fma,+f16c,+avx512bw,+avx512vnni"),
    "dotprod": Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod"),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
SAPPHIRE_RAPIDS = Target(
    X86, "sapphirerapids", f"{TARGETS['avx512vnni'].features},+amx-tile,+amx-bf16,+amx-int8", amx=True
)
