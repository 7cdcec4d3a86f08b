"""What an operator sees: the cluster's state, metrics, a log line and a status page."""
