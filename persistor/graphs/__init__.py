"""Inspects TensorFlow graphs.

Each function takes a live `tf.Graph`, a MetaGraphDef, a GraphDef or a model's path. With a path,
the keywords `signature`, `tags`, `weights` and `trust` mean what they do in a manifest.
"""

# First, so that TensorFlow loads quietly and pinned, whichever submodule is imported.
from persistor.graphdef import tensorflow  # noqa: F401
from persistor.graphdef.fingerprint import Fingerprint
from persistor.graphs.graph_collections import (
    asset_annotations,
    collection_defs,
    node_names_in_collections,
    train_ops,
)
from persistor.graphs.model_fingerprints import fingerprints
from persistor.graphs.parameters import ParameterCounts, count_parameters, variables_to_save
from persistor.graphs.summaries import Summary, summary

__all__ = [
    "Fingerprint",
    "ParameterCounts",
    "Summary",
    "asset_annotations",
    "collection_defs",
    "count_parameters",
    "fingerprints",
    "node_names_in_collections",
    "summary",
    "train_ops",
    "variables_to_save",
]
