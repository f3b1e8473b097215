"""Turn DataFrames into figures, HTML and widgets."""
