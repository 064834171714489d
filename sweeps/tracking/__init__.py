"""Keeps a running sweep's results: Parquet first, then MLflow."""
