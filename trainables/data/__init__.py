"""Faster ways to serve a DataLoader's own batches, and the guards that keep them its own."""
