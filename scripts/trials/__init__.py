"""Measurements of a running cluster: chaos, transfers, drains, the cache manager and memory."""
