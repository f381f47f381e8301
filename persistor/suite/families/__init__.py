"""The definitions of the ops: each module here is a family of ops, and lists them as `OPS`."""
