"""Inspects TensorFlow graphs.

Each function takes a live `tf.Graph`, a MetaGraphDef, a GraphDef or a model's path. With a path,
the keywords `signature`, `tags`, `weights` and `trust` mean the same as in a manifest.
"""

from persistor.graphdef.fingerprint import Fingerprint
from persistor.graphs.contents import (
    ParameterCounts,
    asset_annotations,
    collection_defs,
    count_parameters,
    node_names_in_collections,
    train_ops,
    variables_to_save,
)
from persistor.graphs.summaries import Summary, fingerprints, summary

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
