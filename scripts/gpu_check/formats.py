"""One back end's kernels for one packing of weights, for an FP8 cache or for LoRA: alone, in graphs and invariant."""

import sys
from dataclasses import replace

from kvferry.kernels import registry
from kvferry.kernels.conformance import CACHE_CHECKS
from kvferry.kernels.cuda.gpus import describe_gpu
from kvferry.kernels.packing import SAMPLES, Packing, Use
from kvferry.kernels.registry import FIRST_WITH_BFLOAT16, FP8_NAME, INVARIANT, Needs
from kvferry.kernels.selftest.process import SelfTest, first_failure

PLAIN = Needs(8, 2, 128, dtype="bfloat16", kv_dtype="bfloat16", masks=((False, False),))
IN_GRAPHS = ("graphs", "mixed_graphs", INVARIANT.name)


def _packed(packing: Packing) -> Needs:
    """With an adapter over it."""
    uses: tuple[Use, ...] = ("linear", "experts") if packing.ordered else ("linear", "experts", "embed")
    return replace(PLAIN, features=("experts", "lora"), packings=tuple((use, packing) for use in uses))


FORMATS = {name: _packed(packing) for name, packing in SAMPLES.items()} | {
    "fp8_kv": replace(PLAIN, kv_dtype=FP8_NAME, masks=((False, False), (True, True))),
    "lora": replace(PLAIN, features=("lora",)),
}


def main(device: str, name: str, kind: str) -> None:
    candidate = next(each for each in registry.candidates() if (each.device, each.name) == (device, name))
    gpu, needs = describe_gpu(0) if device == "cuda" else None, FORMATS[kind]
    too_old = "it has no Triton kernels for this card" if gpu and gpu.capability < FIRST_WITH_BFLOAT16 else None
    if reason := too_old or candidate.misfit(needs, gpu):
        print(f"skipped  {name}, {kind}: {reason}")
        return
    for invariant in (False, True) if INVARIANT in candidate.options else (False,):
        needs = replace(needs, batch_invariant=invariant)
        options = [option for option in candidate.options_for(gpu) if option.serves(needs)]
        own = [check for each in options if each.feature or each.name in IN_GRAPHS for check in each.checks]
        checks = tuple(dict.fromkeys([*(CACHE_CHECKS if kind == "fp8_kv" else needs.uses), *own]))
        names = tuple(option.name for option in options)
        if failure := first_failure(SelfTest(candidate, needs, checks, gpu, options=names)):
            sys.exit(f"with batch_invariant, {failure}" if invariant else str(failure))
        print(f"passed   {name}, {kind}: {len(checks)} checks with {list(names)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
