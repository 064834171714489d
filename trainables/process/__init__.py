"""Starts a trial's processes, watches them from outside, and ends them."""
