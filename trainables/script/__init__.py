"""Measures a training script from outside, without edits."""
