"""Runs the planners' trials on Ray Tune."""
