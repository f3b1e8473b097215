"""Start, talk to, watch and stop ranks. Knows nothing about models."""
