"""Reads, analyses and edits TensorFlow graphs without running them.

Start with `graph.Graph`, the index over a GraphDef that the other modules take and return.
`tensorflow` is the one module that imports TensorFlow, and only `causes` works without it.
"""

DECISIONS = frozenset(
    {"ArgMax", "ArgMin", "TopK", "TopKV2", "Greater", "GreaterEqual", "Less", "LessEqual"}
    | {"Round", "Rint", "Floor", "Ceil", "Sign", "Bucketize", "Cast"}
)
"""The ops whose result may jump by a whole step if a float input changes in its last bit."""
