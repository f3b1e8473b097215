"""Turn shards into the partition table, into statistics, and into whole tensors."""
