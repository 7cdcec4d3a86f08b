"""Packed weights, and the matrix products and lookups that read them."""
