"""A node's host-memory and disk tiers."""
