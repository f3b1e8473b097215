"""Measure what freezing the embeddings costs when a base model learns to chat."""

from .results import Results, load
from .study import ARMS, compare, untrained_tokens

__all__ = ["ARMS", "Results", "compare", "load", "untrained_tokens"]
