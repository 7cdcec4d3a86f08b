"""Tests that share one SmolLM2 server."""
