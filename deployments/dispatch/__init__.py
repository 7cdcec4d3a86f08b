"""Sees each request through to its end, on however many replicas that takes."""
