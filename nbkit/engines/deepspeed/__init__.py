"""Read DeepSpeed's engines. Importing this package loads neither torch nor DeepSpeed."""
