"""What is kept of each request: its log line, its share of the metrics, and its spans."""
