"""Ops that do more than compute: random ones, and those that a stranger's graph may not run."""

from collections.abc import Collection, Iterable
from enum import StrEnum

from persistor.errors import ModelError
from persistor.graphdef.nodes import all_nodes, is_stateful, needed_nodes, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef, NodeDef


class SideEffect(StrEnum):
    """What an op does that needs `trust`, in the words of the refusal."""

    PYTHON = "calls Python"
    FILES = "writes files"
    CONNECTIONS = "opens connections"
    FILE_SYSTEM = "changes how files are reached"
    GIVEN_GRAPH = "runs a graph that it is given"


RANDOM_PREFIXES = (
    *("Random", "Stateful", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial"),
    *("SampleDistortedBoundingBox", "Rng", "Timestamp", "NonDeterministicInts"),
    *("ShuffleDataset", "ShuffleAndRepeatDataset", "GlobalShuffleDataset", "SamplingDataset"),
    *("ExperimentalRandomDataset", "RecordInput", "Skipgram", "NegTrain"),
)
# The start of an op's name stands for its later versions too.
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
    # Their ops are bytes in a tensor, an attribute or a file, where none of them can be refused.
    SideEffect.GIVEN_GRAPH: ("DatasetFromGraph", "TRTEngineOp", "InitializeTRTResource"),
}
# TensorFlow calls these stateful, yet a run leaves nothing by them that the next would see.
_FORGETFUL_PREFIXES = (
    *("VarHandleOp", "VariableShape", "VarIsInitializedOp", "ReadVariableOp", "ResourceGather"),
    *("While", "If", "Case", "StatefulPartitionedCall", "Assert", "Print", "CheckNumerics"),
    *("TensorArray", "Stack", "HashTable", "MutableHashTable", "MutableDenseHashTable"),
    *("LookupTableFind", "LookupTableSize", "LookupTableImport", "InitializeTable", "ReadFile"),
)
_ANY_UNTRUSTED = tuple(prefix for group in UNTRUSTED_PREFIXES.values() for prefix in group)


def is_random(node: NodeDef) -> bool:
    """Whether an op may give other values for the same inputs."""
    if node.op == "StatefulPartitionedCall":
        return False
    if node.op == "Empty":
        return not ("init" in node.attr and node.attr["init"].b)
    if node.op in ("FractionalAvgPool", "FractionalMaxPool"):
        return not ("deterministic" in node.attr and node.attr["deterministic"].b)
    return node.op.startswith(RANDOM_PREFIXES) or node.op.endswith("CandidateSampler")


def random_nodes(
    graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()
) -> list[NodeDef]:
    """The random ops that `outputs` depend on, inside functions too."""
    nodes = with_function_bodies(graph, needed_nodes(graph, outputs, fed))
    return [node for node in nodes if is_random(node)]


def leaves_state(graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()) -> bool:
    """Whether computing `outputs` may change what the next run of the same Session gives."""
    nodes = list(with_function_bodies(graph, needed_nodes(graph, outputs, fed)))
    ops = {node.op for node in nodes if not node.op.startswith(_FORGETFUL_PREFIXES)}
    return any(map(is_stateful, ops)) or any(map(is_random, nodes))


def refuse_untrusted(graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()) -> None:
    """Raises where computing `outputs` would write a file, open a connection or call Python."""
    if not any(map(side_effect, all_nodes(graph))):
        return
    for node in with_function_bodies(graph, needed_nodes(graph, outputs, fed)):
        if effect := side_effect(node):
            raise ModelError(
                f"node '{node.name}' is a {node.op} op, which {effect}. If you trust the model, "
                "put `trust: true` on its entry, or pass --trust (trust=True in Python)."
            )


def side_effect(node: NodeDef) -> SideEffect | None:
    if node.op == "PrintV2" and "output_stream" in node.attr:
        return SideEffect.FILES if node.attr["output_stream"].s.startswith(b"file:") else None
    if not node.op.startswith(_ANY_UNTRUSTED):
        return None
    return next(effect for effect, ops in UNTRUSTED_PREFIXES.items() if node.op.startswith(ops))
