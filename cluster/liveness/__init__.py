"""Telling a hung process from a busy one, ending it, and noticing from any node that it has gone."""
