"""NVIDIA GPUs. All of it also runs on CPU tensors, Triton through its interpreter, which is how CI tests it."""
