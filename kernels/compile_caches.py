"""Where the GPU libraries keep the kernels that they compile."""

import contextlib
import os

from kvferry.kernels.host import cache_folder

# Each library's variable, and its folder under ours. Left alone, they write to the home folder or to /tmp.
FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attn",
    # flash-attn 4 is built on these three.
    "CUTE_DSL_CACHE_DIR": "cute-dsl",
    "QUACK_CACHE_DIR": "quack",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",  # the driver's own, for code that it compiles from PTX
}
FLASH_ATTENTION_SWITCH = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"  # without it, flash-attn 4 saves nothing


def compile_cache_variables() -> dict[str, str]:
    """The variables that put those kernels in our cache folder, less any that the user has set."""
    folder = cache_folder().absolute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        return {}  # Triton and FlashInfer can't compile into a read-only folder
    variables = {name: str(folder / own) for name, own in FOLDERS.items()} | {FLASH_ATTENTION_SWITCH: "1"}
    if os.environ.get("TRITON_HOME"):  # Triton's cache follows this too
        del variables["TRITON_CACHE_DIR"]
    return {name: value for name, value in variables.items() if not os.environ.get(name)}
