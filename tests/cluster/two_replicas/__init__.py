"""These tests share one server, which has two like replicas on two nodes."""
