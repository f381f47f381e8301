"""The dtypes that a piece's graph declares for its outputs."""

from persistor.execution.pieces import Piece
from persistor.graphdef.nodes import nodes_by_name, output_types
from persistor.graphdef.tensorflow import tf
from persistor.tensors import split_name


def output_dtypes(piece: Piece) -> dict[str, tf.DType]:
    """The output of an op that TensorFlow does not know is left out."""
    nodes, dtypes = nodes_by_name(piece.graph), {}
    for name in piece.outputs:
        node, index = split_name(name)
        types = output_types(nodes[node], piece.graph) or []
        if index < len(types):
            dtypes[name] = types[index]
    return dtypes
