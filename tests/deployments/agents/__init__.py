"""The APIs that agents speak, with and without a server."""
