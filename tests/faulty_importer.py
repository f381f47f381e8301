"""Importers for --runtime. Each is plain TensorFlow, most with one fault planted."""

import os
import signal
import time

import tensorflow as tf

from persistor.runtimes import Folded, UnsupportedError


def sound(graph, inputs, outputs):
    def full(name):
        return name if ":" in name else f"{name}:0"

    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        tf.import_graph_def(graph, name="")
        feeds = {full(name): values for name, values in inputs.items()}
        return session.run({name: full(name) for name in outputs}, feeds)


def planted(fault):
    """An importer that first lets `fault(node, graph)` change each node."""

    def importer(graph, inputs, outputs):
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        for node in [node for body in bodies for node in body]:
            fault(node, graph)
        return sound(graph, inputs, outputs)

    return importer


def scale(node, graph, factor, position=0):
    """Multiplies one input of a node."""
    constant = graph.node.add(name=f"{node.name}/factor", op="Const")
    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(factor, tf.float32))
    edges = [node.input[position], constant.name]
    product = graph.node.add(name=f"{node.name}/scaled", op="Mul", input=edges)
    constant.attr["dtype"].type = product.attr["T"].type = tf.float32.as_datatype_enum
    node.input[position] = product.name


def producer(node, graph):
    return next(other for other in graph.node if other.name == node.input[0].partition(":")[0])


@planted
def conv(node, graph):
    if node.op == "Conv2D" and list(node.attr["dilations"].list.i) == [1, 2, 2, 1]:
        node.attr["dilations"].list.i[:] = [1, 1, 1, 1]


@planted
def batch_norm(node, graph):
    if node.op == "FusedBatchNormV3" and node.attr["epsilon"].f > 0.05:
        node.attr["epsilon"].f = 1e-3


@planted
def pool(node, graph):
    if node.op == "AvgPool":
        node.op = "MaxPool"


@planted
def one_add_of_many(node, graph):
    if node.name == "block7/add" and node.op == "AddV2":
        node.op = "Sub"


@planted
def matmul(node, graph):
    if node.op == "MatMul":
        node.attr["transpose_b"].b = False


@planted
def top_k(node, graph):
    if node.op == "TopKV2":
        scale(node, graph, -1.0)


@planted
def misread_constant(node, graph):
    if node.name == "block5/bias" and node.op == "Const":
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([1.0] * 4))


@planted
def softsign(node, graph):
    if node.op == "Softsign":
        node.op = "Softplus"


@planted
def fusion(node, graph):
    if node.op == "Elu" and producer(node, graph).op == "BiasAdd":
        scale(node, graph, 1.5)


@planted
def slight(node, graph):
    if node.op == "Abs":
        scale(node, graph, 1.00002)


@planted
def refuses_pool_alone(node, graph):
    if node.op == "AvgPool" and producer(node, graph).op == "Placeholder":
        raise ValueError("no pooling of inputs")
    if node.op == "AvgPool":
        node.op = "MaxPool"


@planted
def crashes_on_cuts(node, graph):
    if node.op == "Elu" and producer(node, graph).op == "Placeholder":
        os.kill(os.getpid(), signal.SIGSEGV)
    if node.op == "MatMul":
        node.attr["transpose_b"].b = False


@planted
def hangs_on_cuts(node, graph):
    if node.op == "Neg" and producer(node, graph).op == "Placeholder":
        time.sleep(600)
    if node.op == "Neg":
        node.op = "Abs"


@planted
def lacks_pool(node, graph):
    if node.op == "AvgPool":
        raise UnsupportedError(node.op)


@planted
def picky(node, graph):
    """Has a fault of each kind, by op type."""
    if node.op == "Sin":
        node.op = "Cos"
    if node.op == "Erf":
        raise NotImplementedError(f"no kernel for {node.op}")
    if node.op == "Exp":
        raise KeyError("exponent")
    if node.op == "Tan":
        os.kill(os.getpid(), signal.SIGSEGV)


class Folding:
    def run(self, graph, inputs, outputs):
        arrays = sound(graph, inputs, outputs)
        return arrays if inputs else Folded(arrays)


def gives_a_list(graph, inputs, outputs):
    return list(sound(graph, inputs, outputs).values())


def loose_dtypes(graph, inputs, outputs):
    """As NumPy gives them: a shape is int64, and a cosine turns what follows to float64."""
    ops = {node.name: node.op for node in graph.node}
    dtypes = {"Shape": "int64", "Cos": "float64"}
    arrays = softsign(graph, inputs, outputs)
    return {name: v.astype(dtypes.get(ops[name], v.dtype)) for name, v in arrays.items()}


@planted
def masking(node, graph):
    if node.name == "masked":
        scale(node, graph, 2.0)


@planted
def ignores_padding(node, graph):
    if node.name == "block7/conv" and node.op == "Conv2D":
        node.attr["padding"].s = b"VALID"


def reshapes_known_sizes(graph, inputs, outputs):
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph, name="")
    for op in imported.get_operations():
        if op.type == "Reshape" and not op.inputs[0].shape.is_fully_defined():
            raise ValueError("a size is missing")
    return sound(graph, inputs, outputs)
