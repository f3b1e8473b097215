"""DataFrames in; figures and HTML out."""
