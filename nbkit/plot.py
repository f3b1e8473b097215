"""Pictures of nbkit's DataFrames. Each returns a matplotlib `Figure`."""

from .views.embeddings import embeddings
from .views.memory import memory
from .views.partitions import partitions

__all__ = ["embeddings", "memory", "partitions"]
