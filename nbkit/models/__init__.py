"""Describe, analyze and build the model of a Setup."""
