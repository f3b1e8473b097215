"""Turn shards into the partition table, and into whole tensors."""
