"""Shows that a training step with levers is the script's own step, up to rounding."""
