"""Triton kernels that each replace several of torch's."""
