"""From trials to points, with intervals."""
