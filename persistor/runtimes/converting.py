"""What the built-in runtimes share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from persistor.errors import PersistorError
from persistor.execution.pieces import Piece
from persistor.graphdef.nodes import (
    PLUMBING,
    Port,
    all_nodes,
    input_ports,
    nodes_by_name,
    output_ports,
    output_types,
)
from persistor.graphdef.slicing import unique_name
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import Arrays, split_name


@contextlib.contextmanager
def explaining(explain: Callable[[str, Piece], PersistorError], piece: Piece) -> Iterator[None]:
    """Raises what `explain` makes of the text of any exception of the runtime's."""
    try:
        yield
    except Exception as error:
        raise explain(str(error), piece) from error


def add_output_nodes(graph: GraphDef, outputs: Sequence[str]) -> list[str]:
    """Gives each output an Identity of its own, in place: converters lose other names."""
    nodes = nodes_by_name(graph)
    scope = unique_name("persistor_output", {name.partition("/")[0] for name in nodes})
    names = [f"{scope}/{number}" for number in range(len(outputs))]
    for name, output in zip(names, outputs, strict=True):
        source, index = split_name(output)
        identity = graph.node.add(name=name, op="Identity", input=[output])
        if types := output_types(nodes[source], graph):
            identity.attr["T"].type = types[index].as_datatype_enum
    return names


def give_ranks(graph: GraphDef, inputs: Arrays) -> None:
    """In place. Converters take unknown sizes, but no unknown rank."""
    for node in graph.node:
        is_fed = node.op == "Placeholder" and node.name in inputs
        if is_fed and ("shape" not in node.attr or node.attr["shape"].shape.unknown_rank):
            shape = tf.TensorShape([None] * inputs[node.name].ndim)
            node.attr["shape"].shape.CopyFrom(shape.as_proto())


def op_behind(name: str, graph: GraphDef) -> str | None:
    """The op type of the node after which a converter named one of its own."""
    ops = [node for node in all_nodes(graph) if node.op not in PLUMBING]
    origins = [node for node in ops if name.startswith(node.name) or len(ops) == 1]
    return max(origins, key=lambda node: len(node.name)).op if origins else None


def ops_taking(graph: GraphDef, is_lacking: Callable[[Port], bool]) -> list[str]:
    """For a converter that refuses a kind of tensor without saying where."""
    ops = (node for node in all_nodes(graph) if node.op not in PLUMBING)
    return [node.op for node in ops if any(map(is_lacking, input_ports(node, graph)))]


def lacking_dtype(graph: GraphDef, dtype: str, converter: str) -> UnsupportedError:
    kind = tf.as_dtype(dtype).as_datatype_enum
    ops = [
        node.op
        for node in all_nodes(graph)
        if node.op not in PLUMBING
        if kind in {port.type for port in (*input_ports(node, graph), *output_ports(node, graph))}
    ]
    return UnsupportedError(*ops or ["Placeholder"], reason=f"{converter} takes no {dtype}")


def depends_on_inputs(
    steps: Iterable[tuple[bool, Iterable[object], Iterable[object]]], inputs: Iterable[object]
) -> bool:
    """Whether a converted model computes anything from its inputs.

    Each step, in the order of running, says whether it computes, what it reads and what it writes.
    """
    live = set(inputs)
    for computes, reads, writes in steps:
        if not live.isdisjoint(reads):
            if computes:
                return True
            live.update(writes)
    return False
