"""Runs conformance checks in a child process, where a kernel that aborts or hangs harms nothing."""
