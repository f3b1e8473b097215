"""Start, call, watch and stop processes. This folder knows nothing about models."""
