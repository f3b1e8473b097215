"""Serve the notebook's requests inside a rank."""
