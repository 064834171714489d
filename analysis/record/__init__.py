"""The result files: their columns, and how they are stored."""
