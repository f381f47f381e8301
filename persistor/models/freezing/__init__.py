"""Puts a model's variables and tables into its graph, so that the graph stands alone."""
