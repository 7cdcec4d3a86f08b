"""Streams that outlive their connection and their ingress."""
