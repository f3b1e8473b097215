"""Compute the table of a run without running it."""
