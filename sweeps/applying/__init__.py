"""The real training with a recipe: by the `apply` command, or by a line in the script."""
