"""Goes first on a watched script's PYTHONPATH, for its sitecustomize."""
