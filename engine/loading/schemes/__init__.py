"""The ways in which checkpoints store quantized weights, one file each."""
