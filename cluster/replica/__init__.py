"""One engine replica."""
