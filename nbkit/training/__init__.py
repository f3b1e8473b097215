"""Deal examples to an engine, take steps, and run scripts."""
