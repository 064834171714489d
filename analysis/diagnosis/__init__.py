"""What holds a point back, and how far its figure can be trusted."""
