"""A trial: what watches a running training, counts its samples, and reports on it."""
