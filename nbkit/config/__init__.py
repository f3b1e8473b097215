"""Describe what to build. Loads neither torch nor DeepSpeed."""
