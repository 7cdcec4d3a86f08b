"""From a model's files to its resolved config and its weights."""
