"""How a job scales over GPUs: measured, and predicted."""
