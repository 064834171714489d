"""A model's passes as CUDA graphs."""
