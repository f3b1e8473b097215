"""Make this a regular package: otherwise IPython 7's own `tests` package hides it from the ranks."""
