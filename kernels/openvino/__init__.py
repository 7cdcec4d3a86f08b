"""OpenVINO on the CPU: the whole step is one graph, whose paged attention reads and writes our store."""
