"""The OpenAI-compatible HTTP protocol."""
