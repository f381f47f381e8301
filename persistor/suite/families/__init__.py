"""The definitions of the ops: a file for each family, which lists them as `OPS`."""
