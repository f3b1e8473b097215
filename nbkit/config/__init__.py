"""What to build, and reading users' files. Loads neither torch nor DeepSpeed."""
