"""Finds the ops that do more than compute a value from their inputs.

These ops draw random numbers, keep state, read files, or have side effects such as writing files. A
graph may run ops with side effects only if the user trusts it.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum

from persistor.errors import ModelError
from persistor.graphdef.causes import Instability, ReadsFiles, UnrepeatableOp
from persistor.graphdef.functions import BRANCHES, FunctionLibrary
from persistor.graphdef.graph import Graph, NodeIndex, pre_order
from persistor.graphdef.nodes import (
    attribute,
    callees,
    constant_values,
    data_inputs,
    input_ports,
    is_stateful,
    output_types,
    source_node,
)
from persistor.graphdef.tensorflow import FunctionDef, NodeDef, tf
from persistor.graphdef.variables import WRITES, session_state
from persistor.tensors import plain_name


class SideEffect(StrEnum):
    """A side effect that is allowed only if the user sets `trust`. Messages show the value."""

    PYTHON = "calls Python"
    FILES = "writes files"
    CONNECTIONS = "opens connections"
    FILE_SYSTEM = "changes the file system's settings"
    GIVEN_GRAPH = "runs a graph that cannot be checked"


RANDOM_PREFIXES = (
    *("Random", "Stateful", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial"),
    *("SampleDistortedBoundingBox", "Rng", "Timestamp", "NonDeterministicInts"),
    *("ShuffleDataset", "ShuffleAndRepeatDataset", "GlobalShuffleDataset", "SamplingDataset"),
    *("ExperimentalRandomDataset", "RecordInput", "Skipgram", "NegTrain"),
)
# Ops are matched by the start of their name, which also covers versions such as V2.
UNTRUSTED_PREFIXES = {
    SideEffect.PYTHON: ("PyFunc", "EagerPyFunc"),
    SideEffect.FILES: (
        *("WriteFile", "Save", "MergeV2Checkpoints", "CreateSummaryFileWriter", "CreateSummaryDb"),
        *("DatasetToTFRecord", "ExperimentalDatasetToTFRecord", "CacheDataset", "DistributedSave"),
        *("SnapshotDataset", "SnapshotChunkDataset", "SnapshotNestedDataset"),
        *("DebugIdentity", "DebugNanCount", "DebugNumericSummary", "DumpTensor"),
        *("CalibrationStatisticsSaver", "StoreMinibatchStatisticsInFdo", "SerializeTRTResource"),
    ),
    SideEffect.CONNECTIONS: (
        *("Rpc", "TryRpc", "DataServiceDataset", "RegisterDataset", "RemoteCall"),
        *("SqlDataset", "ExperimentalSqlDataset"),
    ),
    SideEffect.FILE_SYSTEM: ("FileSystemSetConfiguration",),
    # These run a serialised graph, whose ops we cannot check.
    SideEffect.GIVEN_GRAPH: ("DatasetFromGraph", "TRTEngineOp", "InitializeTRTResource"),
}
# TensorFlow marks these ops as stateful, but they change nothing besides variables for a later run.
_STATELESS_ACROSS_RUNS = (
    *(*WRITES, "TemporaryVariable", "DestroyTemporaryVariable", "LookupTableExport"),
    *("VarHandleOp", "Variable", "VarIsInitializedOp", "ReadVariableOp", "ResourceGather"),
    *("While", "If", "Case", "StatefulPartitionedCall", "Assert", "Print", "CheckNumerics"),
    *("TensorArray", "Stack", "HashTable", "MutableHashTable", "MutableDenseHashTable"),
    *("LookupTableFind", "LookupTableSize", "LookupTableImport", "InitializeTable", "ReadFile"),
)
_ANY_UNTRUSTED = tuple(prefix for group in UNTRUSTED_PREFIXES.values() for prefix in group)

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
# These ops only hold, select or move strings. Any other op that outputs a string makes new text.
_KEEPING_STRINGS = (
    *("Const", "Placeholder", "Identity", "Variable", "ReadVariableOp", "MatchingFiles"),
    *("Reshape", "Squeeze", "ExpandDims", "Slice", "StridedSlice", "Gather", "Pack", "Unpack"),
    *("Concat", "Select", "Switch", "Merge", "Enter", "Exit", "NextIteration", "EnsureShape"),
    *("TensorList", "TensorArray", "RandomShuffle"),
)
_COMPUTED = "\0"  # Among a tensor's strings, this stands for new text. No path can contain it.
_STRING = tf.string.as_datatype_enum
TRUST_REMEDY = (
    "If you trust the model, set `trust: true` in its manifest entry, or pass --trust (trust=True "
    "in Python)."
)


def is_random(node: NodeDef) -> bool:
    """Returns whether a node may give different values for the same inputs."""
    if node.op == "StatefulPartitionedCall":
        return False
    if node.op == "Empty":
        return not ("init" in node.attr and node.attr["init"].b)
    if node.op in ("FractionalAvgPool", "FractionalMaxPool"):
        return not ("deterministic" in node.attr and node.attr["deterministic"].b)
    return node.op.startswith(RANDOM_PREFIXES) or node.op.endswith("CandidateSampler")


def is_unseeded(node: NodeDef) -> bool:
    return is_random(node) and not (attribute(node, "seed").i or attribute(node, "seed2").i)


def unrepeatable_ops(
    graph: Graph, outputs: Iterable[str], fed: Collection[str] = ()
) -> tuple[UnrepeatableOp, ...]:
    """Returns the ops, such as random ops, that may make `outputs` differ from run to run.

    If one op is certain to change the values, only that op is returned.
    """
    found: dict[Instability, UnrepeatableOp] = {}
    for node in graph.executed(outputs, fed):
        if (instability := _instability(node)) is not None:
            found[instability] = UnrepeatableOp(node.name, node.op, instability)
    for certain in (Instability.UNINITIALISED, Instability.UNSEEDED):
        if certain in found:
            return (found[certain],)
    return tuple(found[kind] for kind in Instability if kind in found)


def _instability(node: NodeDef) -> Instability | None:
    if node.op in ("TopK", "TopKV2") and not attribute(node, "sorted").b:
        return Instability.UNSORTED
    if not is_random(node):
        return None
    if node.op == "Empty":
        return Instability.UNINITIALISED
    return Instability.UNSEEDED if is_unseeded(node) else Instability.SEEDED


def random_nodes(graph: Graph, outputs: Iterable[str], fed: Collection[str] = ()) -> list[NodeDef]:
    """Returns the random ops that `outputs` depend on, including those inside functions."""
    return [node for node in graph.executed(outputs, fed) if is_random(node)]


def lasting_ops(graph: Graph, outputs: Iterable[str], fed: Collection[str] = ()) -> list[NodeDef]:
    """Returns the ops, other than variables, that may remember a run, such as random ops."""
    return [
        node
        for node in graph.executed(outputs, fed)
        if is_random(node)
        or (not node.op.startswith(_STATELESS_ACROSS_RUNS) and is_stateful(node.op))
    ]


def leaves_state(graph: Graph, outputs: Sequence[str], fed: Collection[str] = ()) -> bool:
    """Returns whether computing `outputs` may change the result of the Session's next run."""
    return bool(lasting_ops(graph, outputs, fed) or session_state(graph, outputs, fed))


def check_side_effects(graph: Graph, outputs: Iterable[str], fed: Collection[str] = ()) -> None:
    """Raises a ModelError if computing `outputs` has a side effect, such as writing a file."""
    if not any(map(side_effect, graph.all_nodes)):
        return
    for node in graph.executed(outputs, fed):
        if effect := side_effect(node):
            raise ModelError(
                f"node '{node.name}' is a {node.op} op, which {effect}. {TRUST_REMEDY}"
            )


def check_reads_no_files(graph: Graph, outputs: Iterable[str], fed: Collection[str]) -> None:
    """Raises a ModelError if computing `outputs` would read a file, even at a path that is fed."""
    if not any(map(_is_reader, graph.all_nodes)):
        return
    if node := next(filter(_is_reader, graph.executed(outputs, fed)), None):
        raise ModelError(
            f"node '{node.name}' is a {node.op} op, which reads files on this machine, and their "
            "content could end up in a report. If you trust the fixture, pass --trust "
            "(trust=True in Python)."
        )


def _is_reader(node: NodeDef) -> bool:
    if node.op == "FixedUnigramCandidateSampler":  # Its file is optional.
        return bool(attribute(node, "vocab_file").s)
    return node.op in READERS


def side_effect(node: NodeDef) -> SideEffect | None:
    """Returns a node's unsafe side effect, such as writing files; None if it has none."""
    if node.op == "PrintV2" and "output_stream" in node.attr:
        return SideEffect.FILES if node.attr["output_stream"].s.startswith(b"file:") else None
    if not node.op.startswith(_ANY_UNTRUSTED):
        return None
    return next(effect for effect, ops in UNTRUSTED_PREFIXES.items() if node.op.startswith(ops))


def file_reads(graph: Graph, outputs: Sequence[str], fed: Collection[str]) -> list[ReadsFiles]:
    """Returns the ops that `outputs` need and that read files at paths stored in the graph.

    A path that comes only from the `fed` tensors is the user's own choice, so it does not count.
    """
    if not any(map(_is_reader, graph.all_nodes)):
        return []
    top = _StringScope(graph.needed(outputs, fed), dict.fromkeys(map(plain_name, fed), ()))
    return [
        ReadsFiles(op, tuple(path for path in paths if path != _COMPUTED), _COMPUTED in paths)
        for op, paths in dict.fromkeys(_reads(top, FunctionLibrary(graph.proto)))
        if paths
    ]


class _StringScope:
    """The nodes of a graph or of one function, and the constant strings passed into it."""

    def __init__(self, nodes: Sequence[NodeDef], outer: Mapping[str, Sequence[str]]) -> None:
        self.nodes = NodeIndex(nodes).nodes
        self._outer = outer

    def texts(self, edges: Sequence[str]) -> tuple[str, ...]:
        """Returns the string constants from which the tensors in `edges` are computed."""
        found: list[str] = []
        for edge in pre_order(edges, self._sources):
            node = self.nodes.get(source_node(edge))
            if edge in self._outer or node is None:
                found += self._outer.get(edge, ())
            elif node.op == "Const" and node.attr["dtype"].type == _STRING:
                found += map(os.fsdecode, constant_values(node).ravel())
            elif _makes_text(node):
                found.append(_COMPUTED)
        return tuple(dict.fromkeys(filter(None, found)))

    def _sources(self, edge: str) -> list[str]:
        node = self.nodes.get(source_node(edge))
        return [] if edge in self._outer or node is None else data_inputs(node)


def _makes_text(node: NodeDef) -> bool:
    types = output_types(node)
    return (types is None or tf.string in types) and not node.op.startswith(_KEEPING_STRINGS)


def _reads(top: _StringScope, library: FunctionLibrary) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the type and the paths of each op that reads files, also inside called functions."""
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
                        pending.append(_StringScope(library.body(name).nodes, arguments))


def _paths(reader: NodeDef, scope: _StringScope) -> tuple[str, ...]:
    labels = READERS[reader.op]
    ports = zip(data_inputs(reader), input_ports(reader), strict=False)
    edges = [edge for edge, port in ports if port.label.partition(":")[0] in labels]
    if labels == ("queue_handle",):  # Other ops put the paths into this queue.
        fillers = (n for n in scope.nodes.values() if n.op.startswith("QueueEnqueue"))
        edges = [e for n in fillers if data_inputs(n)[:1] == edges for e in data_inputs(n)[1:]]
    named = (attribute(reader, label).s for label in labels)
    return (*scope.texts(edges), *(os.fsdecode(path) for path in named if path))


def _arguments(
    call: NodeDef, function: FunctionDef, scope: _StringScope
) -> dict[str, tuple[str, ...]]:
    """Returns the constant strings that a call may pass to each string argument.

    A dataset op may pass any of its inputs to any argument of its function.
    """
    edges = data_inputs(call)[1:] if call.op in BRANCHES else data_inputs(call)
    declared = function.signature.input_arg
    is_one_to_one = len(edges) == len(declared) and "Dataset" not in call.op
    return {
        argument.name: scope.texts([edges[position]] if is_one_to_one else edges)
        for position, argument in enumerate(declared)
        if argument.type in (_STRING, tf.variant.as_datatype_enum)
    }
