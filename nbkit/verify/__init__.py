"""Compare a sharded setup with one plain process."""
