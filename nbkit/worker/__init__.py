"""Runs on a rank. The only place that touches DeepSpeed's private attributes."""
