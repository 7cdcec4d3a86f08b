"""What replicas share across a Ray cluster."""
