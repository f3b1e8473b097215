"""Find mistakes in a DeepSpeed or accelerate config."""
