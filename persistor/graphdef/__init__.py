"""Reads, analyses and edits TensorFlow graphs without running them.

Start with `graph.Graph`, the index over a GraphDef that the other modules take and return.
`tensorflow` is the one module that imports TensorFlow, and only `causes` works without it.
"""
