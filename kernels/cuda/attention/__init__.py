"""The attention kernels, a module each. Only the one that is chosen imports its library."""
