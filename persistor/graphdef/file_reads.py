"""Finds the files that a graph reads at paths of its own choosing."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from persistor.errors import listed
from persistor.graphdef.functions import BRANCHES, Library
from persistor.graphdef.graph import pre_order
from persistor.graphdef.nodes import (
    all_nodes,
    attribute,
    callees,
    data_inputs,
    input_ports,
    needed_nodes,
    source_node,
)
from persistor.graphdef.tensorflow import FunctionDef, GraphDef, NodeDef, tf
from persistor.tensors import plain_name

# The inputs or attributes from which each op takes its paths.
READERS = {
    **dict.fromkeys(
        ("ReadFile", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2", "Skipgram"),
        ("filename",),
    ),
    **dict.fromkeys(
        (
            *("TextLineDataset", "TFRecordDataset", "TFRecordDatasetV2", "CSVDataset"),
            *("CSVDatasetV2", "ExperimentalCSVDataset", "LMDBDataset", "ExperimentalLMDBDataset"),
            *("FixedLengthRecordDataset", "FixedLengthRecordDatasetV2"),
        ),
        ("filenames",),
    ),
    **dict.fromkeys(("MatchingFilesDataset", "ExperimentalMatchingFilesDataset"), ("patterns",)),
    **dict.fromkeys(("Restore", "RestoreSlice", "RecordInput"), ("file_pattern",)),
    **dict.fromkeys(("RestoreV2", "DTensorRestoreV2"), ("prefix",)),
    **dict.fromkeys(
        ("ReaderRead", "ReaderReadV2", "ReaderReadUpTo", "ReaderReadUpToV2"), ("queue_handle",)
    ),
    "MatchingFiles": ("pattern",),
    "ImmutableConst": ("memory_region_name",),
    "FixedUnigramCandidateSampler": ("vocab_file",),
    "GenerateVocabRemapping": ("new_vocab_file", "old_vocab_file"),
    "LoadAndRemapMatrix": ("ckpt_path",),
    "LoadDataset": ("path",),
    "ListSnapshotChunksDataset": ("snapshot_path",),
}
_LONGEST_PATH = 300
_STRING = tf.string.as_datatype_enum


def file_warnings(graph: GraphDef, outputs: Sequence[str], given: Collection[str]) -> list[str]:
    """A warning for each op behind `outputs` that reads at a path other than the `given` tensors.

    Paths are quoted as the graph spells them, so the text is the same on every machine.
    """
    if not any(node.op in READERS for node in all_nodes(graph)):
        return []
    top = _Scope(needed_nodes(graph, outputs, given), dict.fromkeys(map(plain_name, given), ()))
    warnings = [
        f"the graph's {op} op reads {listed((f'{path!r}' for path in paths), 3)}, outside the "
        "model. The golden may hold what is there, and may not repeat elsewhere. Make it an asset "
        "or feed its content."
        for op, paths in _reads(top, Library(graph))
        if paths
    ]
    return list(dict.fromkeys(warnings))


class _Scope:
    """A graph's nodes or a function's, with the texts that come in from outside."""

    def __init__(self, nodes: Sequence[NodeDef], outer: Mapping[str, Sequence[str]]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self._outer = outer

    def texts(self, edges: Sequence[str]) -> tuple[str, ...]:
        """The constant strings that the tensors are made of."""
        found: list[str] = []
        for edge in pre_order(edges, self._sources):
            node = self.nodes.get(source_node(edge))
            if edge in self._outer or node is None:
                found += self._outer.get(edge, ())
            elif node.op == "Const" and node.attr["dtype"].type == _STRING:
                found += map(_path_text, tf.make_ndarray(node.attr["value"].tensor).ravel())
        return tuple(dict.fromkeys(filter(None, found)))

    def _sources(self, edge: str) -> list[str]:
        node = self.nodes.get(source_node(edge))
        return [] if edge in self._outer or node is None else data_inputs(node)


def _reads(top: _Scope, library: Library) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each reading op with its paths, inside functions too."""
    visited = set()
    pending = [top]
    while pending:
        scope = pending.pop()
        for node in scope.nodes.values():
            if node.op in READERS:
                yield node.op, _paths(node, scope)
            for name in callees(node):
                if name in library.functions:
                    arguments = _arguments(node, library.functions[name], scope)
                    if (call := (name, *arguments.values())) not in visited:
                        visited.add(call)
                        pending.append(_Scope(library.body(name).nodes, arguments))


def _paths(reader: NodeDef, scope: _Scope) -> tuple[str, ...]:
    labels = READERS[reader.op]
    ports = zip(data_inputs(reader), input_ports(reader), strict=False)
    edges = [edge for edge, port in ports if port.label.partition(":")[0] in labels]
    if labels == ("queue_handle",):  # The paths are what other ops put into that queue.
        fillers = (n for n in scope.nodes.values() if n.op.startswith("QueueEnqueue"))
        edges = [e for n in fillers if data_inputs(n)[:1] == edges for e in data_inputs(n)[1:]]
    named = (attribute(reader, label).s for label in labels)
    return (*scope.texts(edges), *(_path_text(path) for path in named if path))


def _arguments(call: NodeDef, function: FunctionDef, scope: _Scope) -> dict[str, tuple[str, ...]]:
    """The texts behind each string argument. A data set's function may get any of its inputs."""
    edges = data_inputs(call)[1:] if call.op in BRANCHES else data_inputs(call)
    declared = function.signature.input_arg
    is_one_to_one = len(edges) == len(declared) and "Dataset" not in call.op
    return {
        argument.name: scope.texts([edges[position]] if is_one_to_one else edges)
        for position, argument in enumerate(declared)
        if argument.type in (_STRING, tf.variant.as_datatype_enum)
    }


def _path_text(path: bytes) -> str:
    return path[:_LONGEST_PATH].decode(errors="replace")
