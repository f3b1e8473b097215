"""Draw nbkit's DataFrames. Each function returns a matplotlib `Figure`."""

from .views.embeddings import embeddings
from .views.memory import memory
from .views.partitions import partitions
from .views.trace import trace
from .views.verification import verify

__all__ = ["embeddings", "memory", "partitions", "trace", "verify"]
