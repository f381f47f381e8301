"""What TensorFlow infers of a piece's outputs without running it."""

from persistor.errors import ModelError
from persistor.execution.pieces import Piece
from persistor.execution.session import fault_text
from persistor.graphdef.functions import copy_of
from persistor.graphdef.tensorflow import GRAPH_FAULTS, tf
from persistor.tensors import split_name


def output_specs(piece: Piece) -> list[tf.TensorSpec]:
    names = ["{}:{}".format(*split_name(name)) for name in piece.outputs]
    try:
        with tf.Graph().as_default():
            tensors = tf.import_graph_def(copy_of(piece.graph), return_elements=names, name="")
    except GRAPH_FAULTS as error:
        raise ModelError(f"TensorFlow cannot import the graph: {fault_text(error)}") from error
    return [tf.TensorSpec(tensor.shape, tensor.dtype.base_dtype) for tensor in tensors]
