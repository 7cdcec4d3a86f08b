"""LoRA adapters: their files, the slots that requests share, and the weights that a rank holds."""
