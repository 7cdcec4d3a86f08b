"""The code behind `scripts/bench-peers`."""
